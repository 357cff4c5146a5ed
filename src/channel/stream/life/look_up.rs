//! Looking host names up for connects. Equal look-ups merge, and one is withdrawn when its last connect ends.

use std::collections::{BTreeMap, HashMap};
use std::io;

use crate::error::duplicate;
use crate::event_loop::{Context, OffloadId, Time};
use crate::table::Key;
use crate::wire::Address;

struct LookUp {
    id: OffloadId,
    /// With their deadlines.
    connects: BTreeMap<Key, Time>,
}

#[derive(Default)]
pub(crate) struct LookUps(HashMap<Address, LookUp>);

impl<S> Context<S> {
    pub(super) fn dial_once_found(&mut self, key: Key, name: Address, deadline: Time) {
        if let Some(look_up) = self.streams().look_ups.0.get_mut(&name) {
            look_up.connects.insert(key, deadline);
            return;
        }
        let (asked, answered) = (name.clone(), name.clone());
        let done = move |cx: &mut Context<S>, _: &mut S, found: io::Result<_>| {
            cx.finish_look_up(&answered, &found.and_then(|found| found));
        };
        match self.look_up(move || asked.resolve(), done) {
            Ok(id) => {
                let connects = BTreeMap::from([(key, deadline)]);
                self.streams().look_ups.0.insert(name, LookUp { id, connects });
            }
            Err(error) => self.dial(key, Err(error), deadline),
        }
    }

    fn finish_look_up(&mut self, name: &Address, found: &io::Result<Vec<Address>>) {
        for (key, deadline) in self.streams().look_ups.remove(name) {
            self.dial(key, found.as_ref().cloned().map_err(duplicate), deadline);
        }
    }

    /// The channel has ended. A look-up that has begun stays, for a later connect to join.
    pub(super) fn leave_look_up(&mut self, key: Key, name: &Address) {
        let Some(look_up) = self.streams().look_ups.0.get_mut(name) else { return };
        look_up.connects.remove(&key);
        let (id, is_abandoned) = (look_up.id, look_up.connects.is_empty());
        if is_abandoned && self.withdraw_look_up(id) {
            self.streams().look_ups.remove(name);
        }
    }
}

impl LookUps {
    fn remove(&mut self, name: &Address) -> BTreeMap<Key, Time> {
        let connects = self.0.remove(name).map(|it| it.connects).unwrap_or_default();
        if self.0.capacity() > 8 * self.0.len() + 64 {
            self.0.shrink_to_fit();
        }
        connects
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, RwLock};
    use std::time::Duration;

    use crate::channel::stream::life::Deaf;

    use crate::codec::Raw;
    use crate::event_loop::EventLoop;

    #[test]
    fn equal_look_ups_merge_and_go_with_their_last_connect_and_hold_no_shutdown_up() {
        let (mut event_loop, gate) = (EventLoop::new(()).unwrap(), Arc::new(RwLock::new(())));
        // Every thread is taken, so no name is really looked up.
        let _closed = gate.write().unwrap();
        for gate in std::iter::repeat_n(Arc::clone(&gate), 100) {
            event_loop.look_up(move || drop(gate.read()), |_, _, _| ()).unwrap();
        }
        let ids = ["localhost:1", "localhost:1", "localhost:2"]
            .map(|name| event_loop.connect(name, Raw, Deaf).unwrap());
        for (id, left) in ids.into_iter().zip([2, 1, 0]) {
            event_loop.channel(id).unwrap().abort();
            event_loop.turn(Some(Duration::ZERO)).unwrap();
            assert_eq!(event_loop.streams().look_ups.0.len(), left);
        }
        _ = event_loop.loop_handle().shutdown_gracefully(Duration::ZERO, Duration::MAX);
        assert!((0..10).any(|_| !event_loop.turn(Some(Duration::ZERO)).unwrap()));
    }
}
