//! Using a channel from any thread.
//!
//! Handles share one mailbox with their channel. It keeps their operations in order, also across a
//! move to another loop. A write that it accepts is never refused later for lack of room.

mod handle;
mod mailbox;
mod reply;

pub use self::handle::ChannelHandle;
pub(super) use self::mailbox::Mailbox;
pub use self::reply::Reply;
