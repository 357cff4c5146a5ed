//! What a codec does with a frame that is over its limit.

use std::io;

use crate::error::Error;
use crate::pipeline::Input;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TooLong {
    Fails,
    IsSkipped,
}

impl TooLong {
    /// For a frame that has just turned out longer than `limit`. `Ok` means that it is to be skipped.
    #[cold]
    pub(super) fn meet(self, limit: usize, input: &mut Input<'_>) -> io::Result<()> {
        match self {
            TooLong::Fails => return Err(Error::FrameTooLong { limit }.into()),
            TooLong::IsSkipped => input.report_skipped(),
        }
        Ok(())
    }
}
