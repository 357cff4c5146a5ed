//! Every operation of a channel, in combination, against a reference model.
//!
//! A [`subject`] is a handler that obeys [`command`]s and keeps a [`record`] of what it was told. A
//! [`connection`] joins it to its [`peer`], and the [`audit`] holds both ends to the rules on endings
//! in `docs/guarantees.md`. Two drivers use them: [`random`] on real loops and sockets, and
//! [`exhaustive`] on test loops.

mod audit;
mod command;
mod connection;
mod datagrams;
mod exhaustive;
mod faults;
#[cfg(feature = "async")]
mod futures;
mod peer;
mod pipeline;
mod random;
mod record;
mod relay;
mod subject;
pub mod work;
