//! A place in a channel's output, which any thread can fill.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::{fmt, io};

use crate::channel::stream::calls::Channel;
use crate::channel::stream::handler::AnyPipeline;
use crate::channel::stream::window::Place;
use crate::error::{Error, describe};
use crate::event_loop::LoopHandle;
use crate::table::Key;
use crate::wire::Output;

impl<M: ?Sized, S> Channel<'_, M, S> {
    /// Holds a place in the output for a reply that comes later, from another loop, a job or an upstream.
    /// The channel goes on reading, so many requests can be in flight, and whatever order they are answered
    /// in, replies and ordinary writes leave in the order of these calls.
    ///
    /// While the [window](crate::ChannelOptions::reply_window) is full, no message is delivered. A
    /// close, a half-close, an upgrade and [`on_drain`](crate::Handler::on_drain) wait for the
    /// replies. A failure does not, unless `on_error` writes something. A drain reads no more meanwhile, so reserve a
    /// place only once its whole request has come.
    ///
    /// Replies are encoded in order, but an ordinary write is encoded at once. If your codec's output depends
    /// on what it encoded before, reserve every reply.
    ///
    /// # Errors
    ///
    /// The channel takes no writes or is moving; or its window is full and its output is over a limit.
    ///
    /// ```
    /// use std::io;
    /// use netloop::{Channel, Handler, TestLoop, codec::Lines};
    ///
    /// struct Shout;
    ///
    /// impl Handler for Shout {
    ///     type Codec = Lines;
    ///
    ///     fn on_read(&mut self, ch: &mut Channel, _: &mut (), line: &[u8]) -> io::Result<()> {
    ///         let (reply, line) = (ch.reserve_reply()?, line.to_vec());
    ///         ch.offload(move || reply.write(line.to_ascii_uppercase()), |_, _, _| ())
    ///     }
    /// }
    ///
    /// let mut test = TestLoop::new(());
    /// let id = test.open(Lines::default(), Shout);
    /// test.feed(id, b"one\ntwo\nthree\n");
    /// assert_eq!(test.output(id), b"ONE\nTWO\nTHREE\n");
    /// ```
    #[inline]
    pub fn reserve_reply(&mut self) -> io::Result<Reply<M, S>> {
        let place = self.own().reserve_place()?;
        Ok(Reply {
            home: Some(self.cx.loop_handle().clone()),
            key: self.key,
            place,
            message: PhantomData,
        })
    }
}

/// A place in the output of a channel whose outbound message is `M`, from [`Channel::reserve_reply`].
///
/// Any thread can fill it. That never waits, and no full queue can refuse it; if the channel has closed, the
/// reply is dropped. Dropping this unfilled fails the channel after the replies before it, with
/// [`Error::Cancelled`], so the peer neither waits for ever nor sees a gap.
#[must_use = "dropping it fails the channel"]
pub struct Reply<M: ?Sized = [u8], S: 'static = ()> {
    /// Taken when the place is filled.
    home: Option<LoopHandle<S>>,
    key: Key,
    place: Place,
    message: PhantomData<fn(&M)>,
}

impl<M: ?Sized + 'static, S> Reply<M, S> {
    /// Fills the place with a message. If the codec refuses it, the channel fails. While it waits for its
    /// turn, it counts against the water marks and the memory budget by its `size_of_val`.
    #[inline]
    pub fn write<T: Borrow<M> + Send + 'static>(mut self, message: T) {
        let Some(home) = self.home.take() else { return };
        let (key, place) = (self.key, self.place);
        // A loop that refuses has closed the channel.
        home.post_back(move |cx, _| {
            cx.fill_place(key, place, size_of_val(message.borrow()), move |pipeline, output| {
                pipeline.encode::<M>()?(&mut pipeline.value, message.borrow(), output)
            });
        });
    }
}

impl<M: ?Sized, S> Reply<M, S> {
    /// Like [`write`](Self::write), but `put` supplies the bytes, as for [`Channel::write_with`]. It runs on the
    /// channel's loop. It may put nothing, or fail the channel with an error.
    pub fn write_with(
        mut self,
        put: impl FnOnce(&mut Output<'_>) -> io::Result<()> + Send + 'static,
    ) {
        self.fill(put);
    }

    fn fill(&mut self, put: impl FnOnce(&mut Output<'_>) -> io::Result<()> + Send + 'static) {
        let (Some(home), key, place) = (self.home.take(), self.key, self.place) else { return };
        home.post_back(move |cx, _| {
            cx.fill_place(key, place, size_of_val(&put), |_: &mut AnyPipeline, output| put(output));
        });
    }
}

impl<M: ?Sized, S> Drop for Reply<M, S> {
    #[inline]
    fn drop(&mut self) {
        if self.home.is_some() {
            self.fill(|_| Err(describe("it was dropped", Error::Cancelled.into())));
        }
    }
}

impl<M: ?Sized, S> fmt::Debug for Reply<M, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("loop", &self.home).finish_non_exhaustive()
    }
}
