//! Byte layers, and a channel's stack of them.

use std::any::Any;
use std::io;

use crate::wire::{Outbound, Output, Piece, Progress, Spares};

/// How much a layer encodes ahead of the socket.
const CHUNK_BYTES: usize = 128 * 1024;

/// Transforms a channel's bytes beneath its codec, as TLS does.
///
/// Add one with [`ChannelOptions::layer`](crate::ChannelOptions::layer), or in mid-stream with
/// [`Channel::add_layer`](crate::Channel::add_layer). Any error closes the channel, after what the
/// layer has put is sent.
pub trait Layer: Any + Send {
    /// Puts whatever opens the conversation.
    fn start(&mut self, _wire: &mut Output<'_>) -> io::Result<()> {
        Ok(())
    }

    /// Takes all of `wire`, keeping any part that it cannot use yet, and appends the decoded bytes to
    /// `plain`. What it puts in `reply` goes back to the peer.
    fn decode(
        &mut self,
        wire: &[u8],
        plain: &mut Vec<u8>,
        reply: &mut Output<'_>,
    ) -> io::Result<()>;

    /// Encodes all of `plain` into `wire`. It is called only once the layer is ready.
    fn encode(&mut self, plain: &[u8], wire: &mut Output<'_>) -> io::Result<()>;

    /// Puts whatever marks the end of our output. It is called only once the layer is ready, and never
    /// if the output is incomplete.
    fn finish(&mut self, _wire: &mut Output<'_>) -> io::Result<()> {
        Ok(())
    }

    /// Returns whether its handshake is over. Until then the channel's writes wait.
    fn is_ready(&self) -> bool {
        true
    }

    /// Returns whether the peer has marked the end of its output.
    fn has_input_ended(&self) -> bool {
        false
    }

    /// Is called when the input has ended. An error says that it must not end here.
    fn check_end(&self) -> io::Result<()> {
        Ok(())
    }

    /// Returns about how many bytes it holds for input that it cannot decode yet. They count against
    /// the [memory budget](crate::LoopOptions::memory_budget). It is asked after each `decode`.
    fn input_memory(&self) -> usize {
        0
    }
}

struct Level {
    layer: Box<dyn Layer>,
    /// What the layer has put, for the level below or for the socket.
    encoded: Option<Box<Outbound>>,
    /// How much was in `encoded` before the layer was added.
    inherited: usize,
    /// It has marked the end of our output.
    is_finished: bool,
}

/// The first level is next to the socket.
#[derive(Default)]
pub(crate) struct Layers {
    levels: Vec<Level>,
    /// How many levels the channel's undecoded input has been through. Fewer than all, just after one
    /// was added.
    input_depth: usize,
    /// How many bytes mark the end of our output on the wire, once they have been put.
    goodbye_len: usize,
    /// The sum of [`Layer::input_memory`], as of the last decoding.
    input_memory: usize,
}

impl Drop for Layers {
    fn drop(&mut self) {
        crate::unwind::drop_each(self.levels.drain(..));
    }
}

fn is_empty(queue: &Option<Box<Outbound>>) -> bool {
    queue.as_ref().is_none_or(|queue| queue.is_empty())
}

impl Layers {
    /// `queued` is what the channel has written so far. It goes ahead of the layer, not through it.
    pub(crate) fn push(
        &mut self,
        mut layer: Box<dyn Layer>,
        queued: &mut Option<Box<Outbound>>,
        spares: &mut Spares<Outbound>,
    ) -> io::Result<()> {
        let mut encoded = queued.take();
        let inherited = encoded.as_ref().map_or(0, |queue| queue.memory());
        let started = layer.start(&mut Output::new(&mut encoded, spares, None));
        self.levels.push(Level { layer, encoded, inherited, is_finished: false });
        started
    }

    pub(crate) fn find<L: Layer>(&self) -> Option<&L> {
        self.levels.iter().rev().find_map(|level| (&*level.layer as &dyn Any).downcast_ref())
    }

    pub(crate) fn are_ready(&self) -> bool {
        self.levels.iter().all(|level| level.layer.is_ready())
    }

    pub(crate) fn has_input_ended(&self) -> bool {
        self.levels.iter().any(|level| level.layer.has_input_ended())
    }

    pub(crate) fn check_end(&self) -> io::Result<()> {
        // Beneath a layer that has marked its end, it does not matter how the others end.
        let mut unended =
            self.levels.iter().rev().take_while(|level| !level.layer.has_input_ended());
        unended.try_for_each(|level| level.layer.check_end())
    }

    pub(crate) fn queues(&self) -> impl Iterator<Item = &Outbound> {
        self.levels.iter().filter_map(|level| level.encoded.as_deref())
    }

    /// At least what the layers have put of their own accord, which nothing else bounds.
    pub(crate) fn replies_queued(&self) -> usize {
        let queues = self.levels.iter().filter_map(|level| Some((level, level.encoded.as_ref()?)));
        queues.map(|(level, queue)| queue.memory().saturating_sub(level.inherited)).sum()
    }

    pub(crate) fn goodbye_len(&self) -> usize {
        self.goodbye_len
    }

    /// For when nothing more can be sent.
    pub(crate) fn drop_queues(&mut self) {
        self.levels.iter_mut().for_each(|level| (level.encoded, level.inherited) = (None, 0));
    }

    /// After a failure, lets only what the layers have put already go out.
    pub(crate) fn stop(&mut self) {
        let broken = self.levels.iter().position(|level| !level.layer.is_ready());
        self.levels.truncate(broken.map_or(usize::MAX, |broken| broken + 1));
        self.input_depth = self.levels.len();
    }

    /// Passes input that was read before the newest layers were added through them.
    pub(crate) fn catch_up(
        &mut self,
        input: &mut Vec<u8>,
        spares: &mut Spares<Outbound>,
    ) -> io::Result<()> {
        let depth = std::mem::replace(&mut self.input_depth, self.levels.len());
        if depth == self.levels.len() || input.is_empty() {
            return Ok(());
        }
        let wire = input.split_off(0);
        decode(&mut self.levels[depth..], &wire, input, spares)
    }

    pub(crate) fn decode(
        &mut self,
        wire: &[u8],
        plain: &mut Vec<u8>,
        spares: &mut Spares<Outbound>,
    ) -> io::Result<()> {
        let result = decode(&mut self.levels, wire, plain, spares);
        // Capped, so that no layer's answer can overflow a total.
        let memory = self.levels.iter().map(|it| it.layer.input_memory().min(1 << 30));
        self.input_memory = memory.sum();
        result
    }

    #[inline]
    pub(crate) fn input_memory(&self) -> usize {
        self.input_memory
    }

    pub(crate) fn queues_mut(&mut self) -> impl Iterator<Item = &mut Outbound> {
        self.levels.iter_mut().filter_map(|level| level.encoded.as_deref_mut())
    }

    /// Like [`Outbound::flush`], for `plain` and all that the layers hold. If `finishing`, which is
    /// only once all else has been sent, the layers mark the end of the output. `Done` means that
    /// nothing more can be sent yet: during a handshake, output may still be queued.
    pub(crate) fn flush(
        &mut self,
        plain: &mut Option<Box<Outbound>>,
        finishing: bool,
        spares: &mut Spares<Outbound>,
        mut send: impl FnMut(&mut Outbound) -> io::Result<Progress>,
    ) -> io::Result<Progress> {
        loop {
            self.encode_ahead(plain, finishing, spares)?;
            let Some(wire) = self.levels[0].encoded.as_deref_mut().filter(|wire| !wire.is_empty())
            else {
                for level in &mut self.levels {
                    spares.recycle_if_empty(&mut level.encoded);
                }
                return Ok(Progress::Done);
            };
            if finishing {
                self.goodbye_len = self.goodbye_len.max(wire.memory());
            }
            match send(wire)? {
                Progress::Done => {}
                unfinished => return Ok(unfinished),
            }
        }
    }

    fn encode_ahead(
        &mut self,
        plain: &mut Option<Box<Outbound>>,
        mut finishing: bool,
        spares: &mut Spares<Outbound>,
    ) -> io::Result<()> {
        let mut source = plain;
        for Level { layer, encoded, is_finished, .. } in self.levels.iter_mut().rev() {
            let mut room = CHUNK_BYTES.saturating_sub(encoded.as_ref().map_or(0, |e| e.backlog()));
            let mut output = Output::new(encoded, spares, None);
            while let Some(queue) = source.as_deref_mut().filter(|queue| !queue.is_empty())
                && room > 0
                && layer.is_ready()
            {
                room -= queue.take_front(room, |piece| match piece {
                    Piece::Bytes(bytes) => layer.encode(bytes, &mut output),
                    Piece::Mark(tag) => {
                        output.queue().put_mark(tag);
                        Ok(())
                    }
                })?;
            }
            finishing &= is_empty(source);
            if finishing && !std::mem::replace(is_finished, true) {
                layer.finish(&mut output)?;
            }
            source = encoded;
        }
        Ok(())
    }
}

fn decode(
    levels: &mut [Level],
    wire: &[u8],
    plain: &mut Vec<u8>,
    spares: &mut Spares<Outbound>,
) -> io::Result<()> {
    let Some((Level { layer, encoded, .. }, above)) =
        levels.split_first_mut().filter(|_| !wire.is_empty())
    else {
        return Ok(());
    };
    if above.is_empty() {
        return layer.decode(wire, plain, &mut Output::new(encoded, spares, None));
    }
    let mut between = Vec::new();
    let result = layer.decode(wire, &mut between, &mut Output::new(encoded, spares, None));
    decode(above, &between, plain, spares).and(result)
}
