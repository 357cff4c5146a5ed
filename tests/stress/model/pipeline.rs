//! A codec and two layers that change no byte of a tape, but make the channel keep some back.

use std::io::{self, ErrorKind};

use netloop::{Codec, Input, Layer, Output};

use crate::tape::{GOODBYE, HELLO};

/// Messages of at most this many bytes, so that a pause or a move can come in the midst of a read.
#[derive(Clone, Copy, Debug)]
pub struct Pieces(pub usize);

impl Codec for Pieces {
    type In<'a> = &'a [u8];
    type Out = [u8];

    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        Ok(input.take(input.bytes().len().clamp(1, self.0)))
    }

    fn encode(&mut self, bytes: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        output.put(bytes);
        Ok(())
    }
}

pub struct Transparent;

impl Layer for Transparent {
    fn decode(&mut self, wire: &[u8], plain: &mut Vec<u8>, _: &mut Output<'_>) -> io::Result<()> {
        plain.extend_from_slice(wire);
        Ok(())
    }

    fn encode(&mut self, plain: &[u8], wire: &mut Output<'_>) -> io::Result<()> {
        wire.put(plain);
        Ok(())
    }
}

/// Behaves as TLS does: it is ready once the peer has answered its `HELLO`, it passes early data on,
/// and each end must say `GOODBYE`.
#[derive(Default)]
pub struct Greeting {
    is_ready: bool,
    has_ended: bool,
}

impl Layer for Greeting {
    fn start(&mut self, wire: &mut Output<'_>) -> io::Result<()> {
        wire.put(&[HELLO]);
        Ok(())
    }

    fn decode(&mut self, wire: &[u8], plain: &mut Vec<u8>, _: &mut Output<'_>) -> io::Result<()> {
        let has = |mark| memchr::memchr(mark, wire).is_some();
        self.is_ready |= has(HELLO);
        self.has_ended |= has(GOODBYE);
        tape_parts(wire).for_each(|part| plain.extend_from_slice(part));
        Ok(())
    }

    fn encode(&mut self, plain: &[u8], wire: &mut Output<'_>) -> io::Result<()> {
        assert!(self.is_ready, "output has passed a layer that is not ready");
        wire.put(plain);
        Ok(())
    }

    fn finish(&mut self, wire: &mut Output<'_>) -> io::Result<()> {
        assert!(self.is_ready, "a goodbye in the midst of the handshake");
        wire.put(&[GOODBYE]);
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.is_ready
    }

    fn has_input_ended(&self) -> bool {
        self.has_ended
    }

    fn check_end(&self) -> io::Result<()> {
        Err(ErrorKind::UnexpectedEof.into())
    }
}

/// What lies between the marks of a [`Greeting`].
pub fn tape_parts(wire: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr2_iter(HELLO, GOODBYE, wire).chain([wire.len()]);
    ends.map(move |end| &wire[std::mem::replace(&mut start, end + 1)..end])
}
