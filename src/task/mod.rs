//! Futures on a loop's thread, beside its callbacks. This needs the `async` feature.
//!
//! ```
//! use std::io;
//! use netloop::task::{self, Stream};
//! use netloop::{EventLoop, Server, codec::Lines};
//!
//! async fn shout(stream: Stream<Lines>) -> io::Result<()> {
//!     while let Some(line) = stream.recv().await? {
//!         stream.send(&line.to_ascii_uppercase()).await?;
//!     }
//!     Ok(())
//! }
//!
//! let mut event_loop = EventLoop::new(())?;
//! let server = Server::new(event_loop.loop_handle());
//! let listener = server.bind("127.0.0.1:0", |_| task::serve(Lines::default(), shout)).wait()?;
//! let reply = event_loop.block_on(async move {
//!     let stream = Stream::connect(listener.local_address(), Lines::default()).await?;
//!     stream.send(b"hello").await?;
//!     stream.recv().await
//! })??;
//! assert_eq!(reply.unwrap(), b"HELLO");
//! # io::Result::Ok(())
//! ```
//!
//! A future stays on its loop, so it need not be `Send`, and any thread can wake it. Futures share the loop by
//! time, as all work does. A graceful shutdown tells them, through [`draining`], and waits for them; those left at its
//! timeout are dropped on the loop's thread.
//!
//! This module's streams, sockets and timers are `Send`, for libraries that ask for it, but work only in futures
//! on the loop that made them. Elsewhere a stream or a socket gives an error.
//!
//! # Panics
//!
//! [`spawn`], [`with_loop`], [`sleep`], [`timeout`] and [`draining`] panic outside a future on a loop.

mod datagrams;
mod executor;
mod home;
mod host;
#[cfg(feature = "hyper")]
mod hyper;
mod io_traits;
mod join;
mod lull;
mod session;
mod shared;
mod signals;
mod spawn;
mod stream;
mod supervised;
mod time;
mod waiters;

pub use self::datagrams::Datagrams;
#[cfg(feature = "hyper")]
pub use self::hyper::Hyper;
pub use self::join::JoinHandle;
pub use self::session::serve;
pub use self::signals::Signals;
pub use self::spawn::{draining, offload, spawn, with_loop, yield_now};
pub use self::stream::Stream;
pub use self::time::{Sleep, sleep, sleep_until, timeout};
