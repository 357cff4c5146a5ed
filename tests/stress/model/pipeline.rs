//! A codec and a layer that change no byte, but make the channel keep some back.

use std::io;

use netloop::{Codec, Input, Layer, Output};

/// Messages of at most this many bytes, so that a pause or a move can come in the midst of a read.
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
