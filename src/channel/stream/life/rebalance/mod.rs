//! Moving channels from a loop that stays busy to one that does not.
//!
//! A loop that has such channels reviews its load as a turn ends, so an idle one does nothing. Only
//! while the loads are uneven does it time its channels.

mod party;
mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use self::plan::{Plan, is_uneven};
use super::migrate::Movable;
use crate::channel::stream::calls::ChannelId;
use crate::event_loop::{Context, LOAD_WINDOW, Line, LoopHandle, Status, Time};
use crate::table::Key;

/// At how many reviews in a row the loads must be uneven.
const REVIEWS_BEFORE_MOVING: u32 = 3;

/// The most channels that one review considers, from the busiest down.
const MOST_CANDIDATES: usize = 4096;

/// The kinds of handler that may move with one of a server's channels.
pub(crate) type Movables<S> = Arc<[Movable<S>]>;

/// What has been measured since the loads became uneven.
struct Survey {
    began: Time,
    io_time_before: Duration,
    reviews: u32,
    worked: BTreeMap<Key, Duration>,
}

pub(crate) struct Balancer {
    next_review: Time,
    survey: Option<Survey>,
}

impl Balancer {
    pub(crate) fn new() -> Balancer {
        Balancer { next_review: Time::NEVER, survey: None }
    }

    /// The loop has a channel that may be moved.
    pub(super) fn enable(&mut self) {
        if self.next_review == Time::NEVER {
            self.next_review = Time::default();
        }
    }

    #[inline]
    pub(crate) fn is_review_due(&self, now: Time) -> bool {
        now >= self.next_review
    }

    #[inline]
    pub(crate) fn is_timing(&self) -> bool {
        self.survey.is_some()
    }
}

impl<S> Context<S> {
    pub(crate) fn allow_rebalancing<M: ?Sized>(&mut self, id: ChannelId<M>, movables: Movables<S>) {
        if let Some(entry) = self.entry(id.key) {
            entry.conn.extras().portable.movables = Some(movables);
            entry.common.balancer.enable();
        }
    }

    #[cold]
    pub(crate) fn count_work(&mut self, key: Key, began: Time) {
        let (took, common) = (self.clock().now().since(began), &mut self.streams().common);
        if let Some(survey) = &mut common.balancer.survey {
            *survey.worked.entry(key).or_default() += took;
        }
    }

    pub(crate) fn review_load_if_due(&mut self) {
        let turn_began = self.turn_began();
        if !self.streams().common.balancer.is_review_due(turn_began) {
            return;
        }
        let (now, own) = (self.clock().now(), self.loop_handle().snapshot());
        let mut siblings = self.group().map_or_else(Vec::new, |group| group.loops().to_vec());
        siblings.retain(|it| it != self.loop_handle() && it.status() == Status::Running);
        let loads: Vec<f32> = siblings.iter().map(LoopHandle::load).collect();
        let is_uneven = self.is_serving() && is_uneven(own.load, &loads);

        let balancer = &mut self.streams().common.balancer;
        balancer.next_review = now + LOAD_WINDOW;
        let earlier = balancer.survey.take();
        if !is_uneven {
            return;
        }
        let (io_time_before, worked) = (own.io_time, BTreeMap::new());
        let mut survey =
            earlier.unwrap_or(Survey { began: now, io_time_before, reviews: 0, worked });
        survey.reviews += 1;
        if survey.reviews < REVIEWS_BEFORE_MOVING {
            balancer.survey = Some(survey);
            return;
        }
        // Sends are not timed per channel, so their time is divided in proportion to the channels'
        // callback time.
        let io_load =
            (own.io_time - survey.io_time_before).div_duration_f32(now.since(survey.began));
        let plan = Plan { own: own.load, siblings: loads };
        self.give_away(&survey.worked, io_load, plan, &siblings);
    }

    fn give_away(
        &mut self,
        worked: &BTreeMap<Key, Duration>,
        io_load: f32,
        mut plan: Plan,
        siblings: &[LoopHandle<S>],
    ) {
        let (total, now) = (worked.values().sum::<Duration>(), self.clock().now());
        let mut busiest: Vec<_> = worked.iter().map(|(&key, &time)| (time, key)).collect();
        busiest.sort_unstable_by(|a, b| b.cmp(a));
        let (mut seen, mut parties) = (BTreeSet::new(), Vec::new());
        for (_, key) in busiest.into_iter().take(MOST_CANDIDATES) {
            if !seen.contains(&key) {
                let members = self.party_of(key);
                if self.may_rebalance(&members) {
                    parties.push((
                        members.iter().filter_map(|it| worked.get(it)).sum::<Duration>(),
                        key,
                    ));
                }
                seen.extend(members);
            }
        }
        parties.sort_unstable_by(|a, b| b.cmp(a));
        let mut claims = vec![None; siblings.len()];
        for (time, key) in parties {
            let Some(index) = plan.place(io_load * time.div_duration_f32(total)) else { continue };
            // Claim the target first, or several busy loops would each fill the same idle one.
            if *claims[index].get_or_insert_with(|| siblings[index].metrics().claim(now)) {
                let target = siblings[index].clone();
                self.wait_in(Line::Sockets, move |cx, _| cx.gather_party(key, target));
            }
        }
    }
}
