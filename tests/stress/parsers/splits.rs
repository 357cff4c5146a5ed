//! What must hold for a codec on any bytes: it does not panic, and how they are split changes
//! nothing. The fuzz targets use this too.

use std::io;

use netloop::codec::{Delimited, FixedLength, LengthField, Lines};
use netloop::{Channel, CloseReason, Codec, Error, Handler, TestLoop};

#[allow(dead_code, reason = "only requests are decoded")]
#[path = "../../../examples/http/protocol.rs"]
mod http;
#[allow(dead_code, reason = "only requests are decoded")]
#[path = "../../../examples/kv/resp.rs"]
mod resp;

/// The messages, and last the way in which the channel ended.
pub type Transcript = Vec<String>;

struct Scribe<C: Codec>(fn(C::In<'_>) -> String);

impl<C: Codec> Handler<Transcript> for Scribe<C> {
    type Codec = C;

    fn on_read(
        &mut self,
        _: &mut Channel<C::Out, Transcript>,
        seen: &mut Transcript,
        message: C::In<'_>,
    ) -> io::Result<()> {
        seen.push(self.0(message));
        Ok(())
    }

    fn on_close(
        &mut self,
        _: &mut Channel<C::Out, Transcript>,
        seen: &mut Transcript,
        reason: CloseReason,
    ) {
        seen.push(match reason.error().and_then(Error::of) {
            Some(Error::Panicked(_)) => "panicked".into(),
            // A codec may put off looking at an unfinished frame, so the causes can differ.
            _ if reason.error().is_some() => "failed".into(),
            _ => reason.to_string(),
        });
    }
}

/// Feeds `bytes` whole, and in pieces whose sizes come from `seed`.
fn compare<C: Codec>(
    make: impl Fn() -> C,
    show: fn(C::In<'_>) -> String,
    bytes: &[u8],
    seed: u8,
) -> Transcript {
    let transcribe = |next_len: &mut dyn FnMut() -> usize| {
        let (mut test, mut rest) = (TestLoop::new(Transcript::new()), bytes);
        let id = test.open(make(), Scribe(show));
        while !rest.is_empty() {
            test.feed(id, rest.split_off(..next_len().min(rest.len())).unwrap());
        }
        test.end_input(id);
        test.state().clone()
    };
    let mut rng = fastrand::Rng::with_seed(seed.into());
    let whole = transcribe(&mut || usize::MAX);
    let split = transcribe(&mut || rng.usize(1..=1 << (seed % 8)));
    assert!(whole.last().is_some_and(|end| end != "panicked"), "on {}", bytes.escape_ascii());
    assert_eq!(whole, split, "whole, and split by seed {seed}: {}", bytes.escape_ascii());
    whole
}

fn text(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}

pub fn check_resp(bytes: &[u8], seed: u8) -> Transcript {
    compare(resp::Resp::default, |words| words.map(text).collect::<Vec<_>>().join("|"), bytes, seed)
}

pub fn check_http(bytes: &[u8], seed: u8) -> Transcript {
    compare(http::Http::default, |request| format!("{request:?}"), bytes, seed)
}

/// The library's own codecs, with settings drawn from `seed`.
pub fn check_codecs(bytes: &[u8], seed: u8) -> Transcript {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    let max = rng.usize(1..40);
    match rng.u8(..4) {
        0 => compare::<Lines>(|| Lines::max(max), text, bytes, seed),
        1 => compare::<Delimited>(|| Delimited::new(&b"\r\r\n"[max % 3..], max), text, bytes, seed),
        2 => compare::<FixedLength>(|| FixedLength::new(max), text, bytes, seed),
        _ => {
            let mut codec = LengthField::max(max).width([1, 2, 4, 8][rng.usize(..4)]);
            codec = if rng.bool() { codec.little_endian() } else { codec };
            codec = if rng.bool() { codec.counts_itself() } else { codec };
            compare::<LengthField>(|| codec, text, bytes, seed)
        }
    }
}
