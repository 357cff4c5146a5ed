//! The handler behind an async stream: it records what happens to the channel, and wakes those who wait for it.

use std::io;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use super::executor::Executor;
use super::shared::{News, Shared};
use super::stream::Stream;
use crate::channel::pull::{AnyPipeline, PulledChannels};
use crate::channel::{Channel, ChannelOptions, Handler};
use crate::codec::Raw;
use crate::error::{Error, duplicate};
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, HangUp, Pipeline};
use crate::wire::Address;

type Start = Box<dyn FnOnce(&Executor, Arc<Shared>)>;

struct Session<C> {
    /// There is none until a channel that is served has been established.
    shared: Option<Arc<Shared>>,
    start: Option<Start>,
    codec: PhantomData<C>,
}

/// Resets a served stream if its future panics, even if a clone lives on.
struct PanicGuard(Arc<Shared>);

impl Drop for PanicGuard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.after_poll(|shared, host, panic| shared.release(host, panic));
        }
    }
}

/// Returns a codec and a handler that serve one channel with an `async fn`: for
/// [`Server::bind`](crate::Server::bind), or wherever else a handler goes. `run` starts once the channel is through its
/// handshakes.
///
/// If `run` fails, the stream is reset after what was queued, as are other streams that it drops as it returns.
/// So a part never passes for the whole. The exception is an [`Error::Draining`] from this stream's own `recv`, which
/// closes it cleanly.
#[track_caller]
pub fn serve<S: 'static, C: Pipeline, F>(
    codec: C,
    run: impl FnOnce(Stream<C>) -> F + 'static,
) -> (C, impl Handler<S, Codec = C>)
where
    F: Future<Output = io::Result<()>> + 'static,
{
    let origin = Location::caller();
    let start = move |executor: &Executor, shared: Arc<Shared>| {
        let (stream, own) = (Stream::new(Arc::clone(&shared)), PanicGuard(shared));
        let future = async move {
            if let Err(error) = run(stream).await {
                let failure = Some(&error).filter(|error| !own.0.is_own_drain(error));
                _ = own.0.home.with_host(|host, _| own.0.release(host, failure));
                Executor::expect_current().finish_poll(Some(&error));
            }
        };
        executor.spawn(future, origin);
    };
    (codec, Session { shared: None, start: Some(Box::new(start)), codec: PhantomData })
}

pub(super) fn connect<S>(
    cx: &mut Context<S>,
    address: Address,
    options: &ChannelOptions,
    pipeline: AnyPipeline,
) -> io::Result<Arc<Shared>> {
    let session = Session::<Raw> { shared: None, start: None, codec: PhantomData };
    let key = cx.connect_with(address, options, Raw, session)?.key;
    let shared = Shared::new(&Executor::of(cx), key);
    cx.set_pulled_pipeline(key, pipeline);
    cx.plain_channel(key)?.handler_mut::<Session<Raw>>()?.shared = Some(Arc::clone(&shared));
    Ok(shared)
}

impl<C> Session<C> {
    /// Records an event, and polls those who wait.
    fn tell<S>(&self, cx: &mut Context<S>, state: &mut S, news: News) -> io::Result<()> {
        if let Some(shared) = &self.shared {
            shared.record(news);
            Executor::of(cx).wake_now(cx, state, || shared.wake_all());
        }
        Ok(())
    }

    fn come_up<M: ?Sized, S>(
        &mut self,
        ch: &mut Channel<'_, M, S>,
        state: &mut S,
    ) -> io::Result<()> {
        let (key, peer) = (ch.id().key, ch.peer_address().clone());
        if !ch.is_established(key) {
            return Ok(());
        }
        let executor = Executor::of(ch);
        let shared = self.shared.get_or_insert_with(|| Shared::new(&executor, key));
        shared.peer.get_or_init(|| peer);
        // The peer may have left during the handshake, or before an upgrade to this handler.
        ch.hang_up(key).into_iter().for_each(|how| shared.record(News::HangUp(how)));
        std::rc::Rc::clone(&executor).wake_now(ch, state, || match self.start.take() {
            Some(start) => start(&executor, Arc::clone(shared)),
            None => shared.wake_all(),
        });
        Ok(())
    }
}

impl<S: 'static, C: Pipeline> Handler<S> for Session<C> {
    type Codec = C;

    fn is_pulled(&self) -> bool {
        true
    }

    fn on_open(&mut self, ch: &mut Channel<'_, C::Out, S>, state: &mut S) -> io::Result<()> {
        self.come_up(ch, state)
    }

    fn on_handshake(&mut self, ch: &mut Channel<'_, C::Out, S>, state: &mut S) -> io::Result<()> {
        self.come_up(ch, state)
    }

    fn on_read(
        &mut self,
        _: &mut Channel<'_, C::Out, S>,
        _: &mut S,
        _: C::In<'_>,
    ) -> io::Result<()> {
        unreachable!("messages are pulled")
    }

    fn on_read_complete(
        &mut self,
        ch: &mut Channel<'_, C::Out, S>,
        state: &mut S,
    ) -> io::Result<()> {
        if let Some(shared) = &self.shared {
            Executor::of(ch).wake_now(ch, state, || shared.readers.wake_all());
        }
        Ok(())
    }

    fn on_writability(
        &mut self,
        ch: &mut Channel<'_, C::Out, S>,
        state: &mut S,
        is_writable: bool,
    ) -> io::Result<()> {
        if is_writable { self.tell(ch, state, News::Other) } else { Ok(()) }
    }

    fn on_sent(
        &mut self,
        ch: &mut Channel<'_, C::Out, S>,
        state: &mut S,
        tag: u64,
    ) -> io::Result<()> {
        self.tell(ch, state, News::Sent(tag))
    }

    fn on_hang_up(
        &mut self,
        ch: &mut Channel<'_, C::Out, S>,
        state: &mut S,
        how: HangUp,
    ) -> io::Result<()> {
        self.tell(ch, state, News::HangUp(how))
    }

    // Whoever pulled the end knows of it, and other readers may be waiting.
    fn on_end_of_input(
        &mut self,
        ch: &mut Channel<'_, C::Out, S>,
        state: &mut S,
    ) -> io::Result<()> {
        self.tell(ch, state, News::Other)
    }

    fn on_drain(&mut self, ch: &mut Channel<'_, C::Out, S>, state: &mut S) -> io::Result<()> {
        let key = ch.id().key;
        if self.shared.is_none() {
            ch.close();
        }
        // A stream that a future has connected may have a request in flight.
        if ch.is_accepted(key) { self.tell(ch, state, News::Drain) } else { Ok(()) }
    }

    fn on_error(&mut self, ch: &mut Channel<'_, C::Out, S>, state: &mut S, error: &io::Error) {
        _ = self.tell(ch, state, News::Failing(duplicate(error)));
    }

    fn on_close(&mut self, ch: &mut Channel<'_, C::Out, S>, state: &mut S, reason: CloseReason) {
        log::debug!("channel with {} closed: {reason}", ch.peer_address());
        _ = self.tell(ch, state, News::Closed(outcome_of(reason)));
    }
}

pub(super) fn outcome_of(reason: CloseReason) -> io::Result<()> {
    match reason {
        CloseReason::Finished | CloseReason::Detached { .. } => Ok(()),
        CloseReason::Aborted => {
            Err(io::Error::new(io::ErrorKind::ConnectionAborted, "aborted at this end"))
        }
        CloseReason::ShutDown => Err(Error::ShutDown.into()),
        CloseReason::Failed(error) => Err(error),
    }
}

impl<C> Drop for Session<C> {
    fn drop(&mut self) {
        if let Some(shared) = &self.shared {
            shared.record(News::HandlerGone);
            shared.wake_all();
        }
    }
}
