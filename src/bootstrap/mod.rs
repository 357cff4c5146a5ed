//! Listening and connecting on a group of loops.

mod acceptor;
mod bind;
mod client;
mod handover;
mod inherit;
mod listener;
mod placement;
mod server;

use std::fmt;

pub use self::client::Client;
pub use self::inherit::{inherited_fds, pass_fds};
pub use self::listener::Listener;
pub use self::placement::{Fixed, Placement, Rebalanced};
pub use self::server::Server;
use crate::event_loop::LoopHandle;
use crate::group::{EventLoopGroup, GroupHandle};

/// The loops that a [`Server`] or a [`Client`] uses: a reference to a group, or to a single loop's
/// handle, converts to this.
pub struct Workers<S: 'static = ()>(Kind<S>);

enum Kind<S: 'static> {
    One(LoopHandle<S>),
    Group(GroupHandle<S>),
}

impl<S> Workers<S> {
    fn all(&self) -> &[LoopHandle<S>] {
        match &self.0 {
            Kind::One(only) => std::slice::from_ref(only),
            Kind::Group(group) => group.loops(),
        }
    }

    fn next(&self, key: Option<impl std::hash::Hash>) -> &LoopHandle<S> {
        match (&self.0, key) {
            (Kind::One(only), _) => only,
            (Kind::Group(group), Some(key)) => group.next_for(key),
            (Kind::Group(group), None) => group.next(),
        }
    }

    fn any(&self) -> &LoopHandle<S> {
        self.next(None::<()>)
    }
}

impl<S> From<&LoopHandle<S>> for Workers<S> {
    fn from(handle: &LoopHandle<S>) -> Workers<S> {
        Workers(Kind::One(handle.clone()))
    }
}

impl<S> From<&GroupHandle<S>> for Workers<S> {
    fn from(group: &GroupHandle<S>) -> Workers<S> {
        Workers(Kind::Group(group.clone()))
    }
}

impl<S> From<&EventLoopGroup<S>> for Workers<S> {
    fn from(group: &EventLoopGroup<S>) -> Workers<S> {
        group.handle().into()
    }
}

impl<S> Clone for Workers<S> {
    fn clone(&self) -> Self {
        match &self.0 {
            Kind::One(only) => only.into(),
            Kind::Group(group) => group.into(),
        }
    }
}

impl<S> fmt::Debug for Workers<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.all()).finish()
    }
}
