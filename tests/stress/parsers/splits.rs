//! What must hold for a codec on any bytes: it does not panic, and how they are split changes
//! nothing. The fuzz targets use this too.

use std::io;

use netloop::codec::{Delimited, FixedLength, LengthField, Lines, VarintLength};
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

    fn on_frame_skipped(
        &mut self,
        _: &mut Channel<C::Out, Transcript>,
        seen: &mut Transcript,
    ) -> io::Result<()> {
        seen.push("skipped".into());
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
    // Each setting, or not.
    macro_rules! maybe {
        ($codec:expr, $($setting:ident),*) => {{
            let codec = $codec;
            $(let codec = if rng.bool() { codec.$setting() } else { codec };)*
            codec
        }};
    }
    match rng.u8(..5) {
        0 => {
            let codec = maybe!(Lines::max(max), keep_delimiter, allow_unterminated, skip_too_long);
            compare::<Lines>(|| codec.clone(), text, bytes, seed)
        }
        1 => {
            let codec = Delimited::new(&b"\r\r\n"[max % 3..], max);
            let codec = maybe!(codec, keep_delimiter, allow_unterminated, skip_too_long);
            compare::<Delimited>(|| codec.clone(), text, bytes, seed)
        }
        2 => compare::<FixedLength>(|| FixedLength::new(max), text, bytes, seed),
        3 => {
            let codec = maybe!(VarintLength::max(max), skip_too_long);
            compare::<VarintLength>(|| codec, text, bytes, seed)
        }
        _ => {
            let codec = LengthField::max(max).width([1, 2, 4, 8][rng.usize(..4)]);
            let codec = maybe!(codec, little_endian, counts_itself, skip_too_long);
            compare::<LengthField>(|| codec, text, bytes, seed)
        }
    }
}
