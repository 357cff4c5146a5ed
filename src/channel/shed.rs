//! Gives memory back: what a group over its budget has condemned, and what a burst has left spare.

use super::STREAM_TAG;
use crate::error::Error;
use crate::event_loop::{Context, Shedding};
use crate::table::Key;

impl<S> Context<S> {
    /// It calls no handler, so it can run inside one.
    #[inline]
    pub(super) fn shed_if_pressed(&mut self) {
        if self.channels().account.is_pressed() {
            self.shed();
        }
    }

    #[cold]
    pub(super) fn shed(&mut self) {
        let now = self.clock().now();
        for owner in self.channels().account.take_condemned(now) {
            if let (STREAM_TAG, key) = Key::from_token(owner) {
                self.hear_channel(key);
            }
            let ((tag, key), channels) = (Key::from_token(owner), self.channels());
            let charge = match tag {
                STREAM_TAG => channels.streams.charge(key),
                _ => channels.datagrams.charge(key),
            };
            let Some(held) = charge.and_then(|it| channels.account.review(it, now)) else {
                continue;
            };
            let cause = Error::OverBudget { held, limit: channels.account.limit() };
            let is_shed = match tag {
                STREAM_TAG => self.shed_channel(key, &cause),
                _ => self.shed_datagrams(key, &cause),
            };
            if is_shed {
                self.count_shedding(Shedding::Memory, cause);
            }
        }
    }

    pub(super) fn trim_channels(&mut self) {
        for owner in self.channels().account.trim() {
            if let (STREAM_TAG, key) = Key::from_token(owner) {
                self.compact_channel(key);
            }
        }
        let channels = self.channels();
        channels.streams.trim();
        channels.datagrams.trim();
        channels.is_trim_scheduled = false;
    }
}
