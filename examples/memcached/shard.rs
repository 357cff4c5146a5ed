//! One loop's part of the cache.

use std::collections::HashMap;
use std::time::SystemTime;

use netloop::Bytes;

use crate::protocol::{LONGEST_VALUE, Operation, Response, Store, TOO_LARGE};

/// Past this, the items that were stored first are dropped.
const MOST_BYTES: usize = 256 << 20;
/// What an item counts for, beside its key and its value.
const OVERHEAD: usize = 128;

struct Item {
    value: Bytes,
    flags: u32,
    expires: Option<SystemTime>,
    /// Differs for each change, and grows.
    cas: u64,
}

#[derive(Default)]
pub struct Shard {
    items: HashMap<Vec<u8>, Item>,
    bytes: usize,
    last_cas: u64,
    flush_at: Option<SystemTime>,
}

fn has_passed(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= SystemTime::now())
}

fn weight(key: &[u8], item: &Item) -> usize {
    key.len() + item.value.len() + OVERHEAD
}

impl Shard {
    pub fn flush(&mut self, at: Option<SystemTime>) -> Response {
        self.flush_if_due();
        self.flush_at = at.or(Some(SystemTime::UNIX_EPOCH));
        self.flush_if_due();
        Response::Nothing
    }

    fn flush_if_due(&mut self) {
        if has_passed(self.flush_at) {
            *self = Shard { last_cas: self.last_cas, ..Shard::default() };
        }
    }

    pub fn apply(&mut self, key: Vec<u8>, operation: Operation) -> Response {
        self.flush_if_due();
        if self.items.get(&key).is_some_and(|item| has_passed(item.expires)) {
            self.remove(&key);
        }
        match (operation, self.items.get_mut(&key)) {
            (Operation::Get { .. }, None) => Response::Nothing,
            (Operation::Get { with_cas }, Some(Item { value, flags, cas, .. })) => {
                Response::Value {
                    key,
                    flags: *flags,
                    value: value.clone(),
                    cas: with_cas.then_some(*cas),
                }
            }
            (Operation::Store { how, value, flags, expires }, old) => {
                let joined =
                    |parts: [&[u8]; 2], old: &Item| (parts.concat().into(), old.flags, old.expires);
                let (value, flags, expires): (Bytes, _, _) = match (how, old) {
                    (Store::Set, _) | (Store::Add, None) | (Store::Replace, Some(_)) => {
                        (value, flags, expires)
                    }
                    (Store::Append, Some(old)) => joined([&old.value, &value], old),
                    (Store::Prepend, Some(old)) => joined([&value, &old.value], old),
                    (Store::Cas(cas), Some(old)) if cas == old.cas => (value, flags, expires),
                    (Store::Cas(_), Some(_)) => return Response::Line("EXISTS"),
                    (Store::Cas(_), None) => return Response::Line("NOT_FOUND"),
                    _ => return Response::Line("NOT_STORED"),
                };
                if value.len() > LONGEST_VALUE {
                    return TOO_LARGE;
                }
                self.insert(key, value, flags, expires);
                Response::Line("STORED")
            }
            (_, None) => Response::Line("NOT_FOUND"),
            (Operation::Delete, Some(_)) => {
                self.remove(&key);
                Response::Line("DELETED")
            }
            (Operation::Touch(expires), Some(item)) => {
                item.expires = expires;
                Response::Line("TOUCHED")
            }
            (Operation::Count { step, by }, Some(&mut Item { ref value, flags, expires, .. })) => {
                let Some(old) = crate::protocol::number(value.trim_ascii_end()) else {
                    return Response::Line(
                        "CLIENT_ERROR cannot increment or decrement non-numeric value",
                    );
                };
                let new = step(old, by);
                self.insert(key, new.to_string().into(), flags, expires);
                Response::Number(new)
            }
        }
    }

    fn remove(&mut self, key: &[u8]) {
        self.bytes -= self.items.remove(key).map_or(0, |item| weight(key, &item));
    }

    fn insert(&mut self, key: Vec<u8>, value: Bytes, flags: u32, expires: Option<SystemTime>) {
        self.remove(&key);
        self.last_cas += 1;
        let item = Item { value, flags, expires, cas: self.last_cas };
        self.bytes += weight(&key, &item);
        self.items.insert(key, item);
        if self.bytes > MOST_BYTES {
            self.drop_older_half();
        }
    }

    fn drop_older_half(&mut self) {
        let mut ages: Vec<u64> = self.items.values().map(|item| item.cas).collect();
        let median = *ages.select_nth_unstable(self.items.len() / 2).1;
        self.items.retain(|_, item| item.cas >= median);
        self.bytes = self.items.iter().map(|(key, item)| weight(key, item)).sum();
    }
}
