//! Futures on a loop, and the streams and sockets that they use.

#[path = "../common/mod.rs"]
mod common;

mod datagrams;
mod endings;
mod forwarding;
mod sharing;
mod shutdown;
mod streams;
mod tasks;
#[cfg(feature = "rustls")]
#[path = "../stress/tls.rs"]
mod tls;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use netloop::codec::Lines;
use netloop::task::{self, Stream};
use netloop::{ChannelId, ChannelOptions, Pipeline, TestLoop};

/// Opens a channel that `run` serves.
fn serve<C: Pipeline, F: Future<Output = io::Result<()>> + 'static>(
    test: &mut TestLoop,
    codec: C,
    run: impl FnOnce(Stream<C>) -> F + 'static,
) -> ChannelId<C::Out> {
    serve_with(test, &ChannelOptions::new(), codec, run)
}

fn serve_with<C: Pipeline, F: Future<Output = io::Result<()>> + 'static>(
    test: &mut TestLoop,
    options: &ChannelOptions,
    codec: C,
    run: impl FnOnce(Stream<C>) -> F + 'static,
) -> ChannelId<C::Out> {
    let (codec, handler) = task::serve(codec, run);
    test.open_with(options, codec, handler)
}

async fn echo_lines(stream: Stream<Lines>) -> io::Result<()> {
    while let Some(line) = stream.recv().await? {
        stream.send(&line).await?;
    }
    Ok(())
}

/// What futures have done, for the test to read.
#[derive(Clone, Default)]
struct Log(Rc<RefCell<Vec<String>>>);

impl Log {
    fn add(&self, entry: impl ToString) {
        self.0.borrow_mut().push(entry.to_string());
    }

    fn take(&self) -> Vec<String> {
        self.0.take()
    }
}

/// Runs a closure when it is dropped.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
