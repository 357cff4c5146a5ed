//! Whether a server's channels stay where its chooser has put them.

use std::fmt;

use crate::channel::{Handler, Movable};

/// What a [`Server`](crate::Server) demands of its handler `H`: nothing if it is [`Fixed`], and to be
/// `Send`, with its codec, if it is [`Rebalanced`].
pub trait Placement<H, S: 'static>: sealed::Sealed<H, S> {}

impl<H, S: 'static, P: sealed::Sealed<H, S>> Placement<H, S> for P {}

/// Marks a server whose channels move only by [`move_to`](crate::Channel::move_to).
#[derive(Debug)]
pub enum Fixed {}

/// Marks a server that [rebalances](crate::Server::rebalance).
#[derive(Debug)]
pub enum Rebalanced {}

pub(super) mod sealed {
    use super::*;

    /// Wrapped, so that the trait's method names no private type.
    pub struct Proof<S: 'static>(pub(crate) Option<Movable<S>>);

    impl<S> fmt::Debug for Proof<S> {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.debug_struct("Proof").finish_non_exhaustive()
        }
    }

    pub trait Sealed<H, S: 'static>: 'static {
        fn movable() -> Proof<S>;
    }

    impl<H, S: 'static> Sealed<H, S> for Fixed {
        fn movable() -> Proof<S> {
            Proof(None)
        }
    }

    impl<H: Handler<S, Codec: Send> + Send, S: 'static> Sealed<H, S> for Rebalanced {
        fn movable() -> Proof<S> {
            Proof(Some(Movable::of::<H>()))
        }
    }
}
