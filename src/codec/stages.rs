//! Stages that any pipeline may want.

use std::fmt::{self, Debug, Write};
use std::io;

use crate::pipeline::{CloseReason, Event, Pipeline, Scratch, Sink, Stage};

/// How much of a message is logged.
const LOGGED_CHARS: usize = 256;

/// Turns frames into text. A frame that is not UTF-8 is an error.
///
/// It belongs after a codec that frames: raw reads can split a character.
#[derive(Clone, Copy, Debug, Default)]
pub struct Utf8;

impl<P> Stage<P> for Utf8
where
    P: for<'a> Pipeline<In<'a> = &'a [u8], Out = [u8]>,
{
    type In<'a> = &'a str;
    type Out = str;
    const FAILS_ONLY_BEFORE_PUT: bool = true;

    #[inline]
    fn inbound<'a>(
        &mut self,
        frame: &'a [u8],
        _: &mut Scratch<'a>,
        _: &mut Sink<'_, '_, P>,
    ) -> io::Result<Option<&'a str>> {
        let text = str::from_utf8(frame);
        text.map(Some).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }

    #[inline]
    fn outbound(&mut self, text: &str, sink: &mut Sink<'_, '_, P>) -> io::Result<()> {
        sink.write(text.as_bytes())
    }
}

/// Logs each message and event that passes, at the debug level, under a label. Messages are shown
/// by their [`Debug`] form, cut to 256 characters.
#[derive(Clone, Debug)]
pub struct Logged {
    label: String,
}

impl Logged {
    /// Logs under `label`, such as the peer's address.
    pub fn new(label: impl fmt::Display) -> Logged {
        Logged { label: label.to_string() }
    }
}

impl<P: Pipeline> Stage<P> for Logged
where
    for<'a> P::In<'a>: Debug,
    P::Out: Debug,
{
    type In<'a> = P::In<'a>;
    type Out = P::Out;
    const FAILS_ONLY_BEFORE_PUT: bool = true;

    fn inbound<'a>(
        &mut self,
        message: P::In<'a>,
        _: &mut Scratch<'a>,
        _: &mut Sink<'_, '_, P>,
    ) -> io::Result<Option<P::In<'a>>> {
        log::debug!("{}: read {}", self.label, excerpt(&message));
        Ok(Some(message))
    }

    fn outbound(&mut self, message: &P::Out, sink: &mut Sink<'_, '_, P>) -> io::Result<()> {
        log::debug!("{}: write {}", self.label, excerpt(&message));
        sink.write(message)
    }

    fn on_event(&mut self, event: Event, _: &mut Sink<'_, '_, P>) -> io::Result<Option<Event>> {
        log::debug!("{}: {event:?}", self.label);
        Ok(Some(event))
    }

    fn on_close(&mut self, reason: &CloseReason) {
        log::debug!("{}: closed: {reason}", self.label);
    }
}

/// Stops formatting at the limit, so a huge message costs no more than a short one.
fn excerpt(message: &dyn Debug) -> String {
    struct Bounded(String, usize);

    impl Write for Bounded {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.chars().try_for_each(|char| {
                self.1 = self.1.checked_sub(1).ok_or(fmt::Error)?;
                self.0.write_char(char)
            })
        }
    }

    let mut bounded = Bounded(String::new(), LOGGED_CHARS);
    let was_cut = write!(bounded, "{message:?}").is_err();
    bounded.0 + if was_cut { "…" } else { "" }
}
