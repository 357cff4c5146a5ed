//! netloop's own causes of failure, and context for the operating system's.

use std::any::Any;
use std::sync::Arc;
use std::{error, fmt, io};

/// A cause of failure that is netloop's own.
///
/// Every failure is an [`io::Error`], alone or in a [`Rejected`](crate::Rejected); [`Error::of`] finds
/// this inside one. A timeout has only its [`kind`](io::Error::kind). A failed system call is
/// described by operation and address; it keeps its kind, and [`Error::os_code`] gives the OS's code.
///
/// ```
/// use netloop::{Error, EventLoopGroup};
///
/// let group = EventLoopGroup::new()?;
/// group.shutdown_now().wait()?;
/// let error = group.submit(|_, _| ()).wait().unwrap_err();
/// assert_eq!(Error::of(&error), Some(&Error::ShutDown));
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A task queue, or the offload pool's, has no room.
    QueueFull,
    /// The loop admits no more work.
    ShutDown,
    /// The work was cancelled, or its loop ended first.
    Cancelled,
    /// User code panicked, with this message.
    Panicked(String),
    /// A loop's thread tried to wait for a promise.
    WouldDeadlock,
    /// The channel, socket or descriptor is closed, or takes no more output.
    Closed,
    /// The id belongs to another loop.
    ForeignId,
    /// The write would take queued output past a limit. Nothing of it was queued.
    OutputFull {
        /// The limit that applied, in bytes.
        limit: usize,
    },
    /// A frame is longer than the codec or the channel allows.
    FrameTooLong {
        /// The limit that applied, in bytes.
        limit: usize,
    },
    /// The input ended inside a frame.
    PartialFrame {
        /// The bytes of it that had arrived.
        len: usize,
    },
    /// The [memory budget](crate::LoopOptions::memory_budget) ran out, and this socket was among those
    /// that had held the most for the longest.
    OverBudget {
        /// The bytes that it held.
        held: usize,
        /// The budget, in bytes.
        limit: usize,
    },
    /// The process ran out of descriptors, and this silent channel was closed to free one for a new
    /// connection.
    Displaced,
    /// A graceful shutdown has begun. A future that waits for input is told so once, and may go on.
    Draining,
}

impl Error {
    /// Returns the netloop cause of `error`, if it has one.
    pub fn of(error: &io::Error) -> Option<&Error> {
        root_cause(error).get_ref()?.downcast_ref()
    }

    /// Returns the OS's code for `error`, such as `ECONNREFUSED`. Unlike
    /// [`raw_os_error`](io::Error::raw_os_error), it sees through netloop's descriptions.
    pub fn os_code(error: &io::Error) -> Option<i32> {
        root_cause(error).raw_os_error()
    }
}

fn description(error: &io::Error) -> Option<&Described> {
    error.get_ref()?.downcast_ref()
}

fn root_cause(error: &io::Error) -> &io::Error {
    description(error).map_or(error, |described| root_cause(&described.source))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::QueueFull => f.write_str("the queue is full"),
            Error::ShutDown => f.write_str("the loop has shut down"),
            Error::Cancelled => f.write_str("cancelled"),
            Error::Panicked(message) => write!(f, "panicked: {message:?}"),
            Error::WouldDeadlock => f.write_str("a loop's thread must not wait: it would deadlock"),
            Error::Closed => f.write_str("already closed"),
            Error::ForeignId => f.write_str("the id belongs to another loop"),
            Error::OutputFull { limit } => write!(f, "queued output would pass {limit} bytes"),
            Error::FrameTooLong { limit } => write!(f, "a frame is longer than {limit} bytes"),
            Error::PartialFrame { len } => write!(f, "the input ended {len} bytes into a frame"),
            Error::OverBudget { held, limit } => {
                write!(f, "the memory budget of {limit} bytes ran out, and this socket held {held}")
            }
            Error::Draining => f.write_str("the loop is shutting down"),
            Error::Displaced => {
                f.write_str("descriptors ran out, and this channel had been silent for 10 s")
            }
        }
    }
}

impl error::Error for Error {}

impl From<Error> for io::Error {
    #[cold]
    fn from(error: Error) -> io::Error {
        let kind = match error {
            Error::QueueFull
            | Error::OutputFull { .. }
            | Error::OverBudget { .. }
            | Error::Displaced => io::ErrorKind::QuotaExceeded,
            Error::ShutDown | Error::Draining | Error::Cancelled | Error::Panicked(_) => {
                io::ErrorKind::Other
            }
            Error::WouldDeadlock => io::ErrorKind::Deadlock,
            Error::Closed => io::ErrorKind::NotConnected,
            Error::ForeignId => io::ErrorKind::InvalidInput,
            Error::FrameTooLong { .. } => io::ErrorKind::InvalidData,
            Error::PartialFrame { .. } => io::ErrorKind::UnexpectedEof,
        };
        io::Error::new(kind, error)
    }
}

/// Something that a loop refused, handed back with the reason. `?` keeps just the reason.
pub struct Rejected<T> {
    /// Why it was refused.
    pub error: io::Error,
    /// What was refused.
    pub item: T,
}

impl<T> Rejected<T> {
    #[cold]
    pub(crate) fn new(error: impl Into<io::Error>, item: T) -> Rejected<T> {
        Rejected { error: error.into(), item }
    }
}

impl<T> From<Rejected<T>> for io::Error {
    fn from(rejected: Rejected<T>) -> io::Error {
        rejected.error
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejected").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> error::Error for Rejected<T> {}

#[derive(Debug)]
struct Described {
    operation: String,
    /// What the operation was about, as a value.
    subject: Option<Arc<dyn Any + Send + Sync>>,
    source: io::Error,
}

impl fmt::Display for Described {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.operation, self.source)
    }
}

impl error::Error for Described {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        Some(&self.source)
    }
}

/// Puts the name of the operation before `source`, keeping its kind.
#[cold]
pub(crate) fn describe(operation: impl fmt::Display, source: io::Error) -> io::Error {
    let operation = operation.to_string();
    io::Error::new(source.kind(), Described { operation, subject: None, source })
}

/// Like [`describe`], with a value that [`subject_of`] finds again.
#[cold]
pub(crate) fn describe_about(
    subject: impl Any + Send + Sync,
    operation: impl fmt::Display,
    source: io::Error,
) -> io::Error {
    let (operation, subject) = (operation.to_string(), Some(Arc::new(subject) as _));
    io::Error::new(source.kind(), Described { operation, subject, source })
}

pub(crate) fn subject_of<T: Any>(error: &io::Error) -> Option<&T> {
    description(error)?.subject.as_ref()?.downcast_ref()
}

pub(crate) trait Describe<T> {
    fn describe(self, operation: impl fmt::Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Describe<T> for Result<T, E> {
    #[inline]
    fn describe(self, operation: impl fmt::Display) -> io::Result<T> {
        self.map_err(|error| describe(operation, error.into()))
    }
}

/// An error for a bad setting or argument.
#[cold]
pub(crate) fn invalid(cause: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause.to_string())
}

/// A second error that says the same, for a failure that must be reported in two places.
pub(crate) fn duplicate(error: &io::Error) -> io::Error {
    if let Some(Described { operation, subject, source }) = description(error) {
        let (operation, subject, source) = (operation.clone(), subject.clone(), duplicate(source));
        return io::Error::new(error.kind(), Described { operation, subject, source });
    }
    match (Error::of(error), error.raw_os_error()) {
        (Some(cause), _) => cause.clone().into(),
        (None, Some(code)) => io::Error::from_raw_os_error(code),
        (None, None) => io::Error::new(error.kind(), error.to_string()),
    }
}
