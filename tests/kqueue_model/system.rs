//! Which system the model is, and where each departs from Linux and from the others.
//!
//! The rules are from each kernel's source; NetBSD's were also seen on its kernel. Where a system's
//! own answer is unknown, it has the one that is hardest on the caller.

#![cfg_attr(not(kqueue_model), allow(dead_code, reason = "only the queue is built"))]

use nix::errno::Errno;

pub(super) struct System {
    pub(super) has_user_filter: bool,
    /// The answer to a write filter on a pipe that has no reader.
    pub(super) readerless_pipe: Errno,
    /// Whether the writer of a full pipe hears that its reader has left.
    pub(super) tells_full_pipes_writer: bool,
    /// Whether a failed change is written to an event list that has no room, if it is not null.
    pub(super) overruns_event_list: bool,

    /// What `getpeername` says once a Unix peer has closed.
    pub(super) departed_peer: Errno,
    pub(super) refuses_shutdown_after_peer: bool,
    pub(super) second_shutdown_ends_input: bool,
    /// What `setsockopt` says of a connection that is over, for any option or only for TCP's.
    pub(super) option_when_over: (Errno, Options),
    pub(super) can_tell_a_listener: bool,
    /// A larger buffer is refused, and not capped.
    pub(super) largest_buffer: i32,
    pub(super) unix_stream_buffer: i32,
    pub(super) dual_stack: DualStack,
    /// What a descriptor for a full Unix socket is refused with.
    pub(super) no_room_for_descriptor: Errno,
    pub(super) drops_client_without_descriptor: bool,
    /// Whether a send that runs out of memory may have queued some bytes, and not say so.
    pub(super) loses_count: bool,
    /// Whether an IPv4 datagram's source can be given by `IPV6_PKTINFO`.
    pub(super) takes_mapped_source: bool,
}

#[derive(PartialEq)]
pub(super) enum Options {
    OfTcp,
    All,
}

#[derive(PartialEq)]
pub(super) enum DualStack {
    ByDefault,
    OnRequest,
    Never,
}

/// The default send buffers, which also bound a datagram.
pub(super) const UDP_BUFFER: i32 = 9216;
pub(super) const UNIX_DATAGRAM_BUFFER: i32 = 2048;

const FREEBSD: System = System {
    has_user_filter: true,
    readerless_pipe: Errno::EPIPE,
    tells_full_pipes_writer: true,
    overruns_event_list: false,
    departed_peer: Errno::ENOTCONN,
    refuses_shutdown_after_peer: true,
    second_shutdown_ends_input: true,
    option_when_over: (Errno::ECONNRESET, Options::OfTcp),
    can_tell_a_listener: true,
    largest_buffer: 1_864_135,
    unix_stream_buffer: 8192,
    dual_stack: DualStack::OnRequest,
    no_room_for_descriptor: Errno::EAGAIN,
    drops_client_without_descriptor: false,
    loses_count: false,
    takes_mapped_source: true,
};

const MACOS: System = System {
    departed_peer: Errno::EINVAL,
    second_shutdown_ends_input: false,
    option_when_over: (Errno::EINVAL, Options::All),
    can_tell_a_listener: false,
    dual_stack: DualStack::ByDefault,
    no_room_for_descriptor: Errno::EMSGSIZE,
    drops_client_without_descriptor: true,
    loses_count: true,
    takes_mapped_source: false,
    ..FREEBSD
};

/// Before version 10.
const NETBSD: System = System {
    has_user_filter: false,
    readerless_pipe: Errno::EBADF,
    tells_full_pipes_writer: false,
    refuses_shutdown_after_peer: false,
    largest_buffer: 233_016,
    unix_stream_buffer: 4096,
    ..FREEBSD
};

/// Before version 7.8.
const OPENBSD: System = System {
    has_user_filter: false,
    readerless_pipe: Errno::EPERM,
    dual_stack: DualStack::Never,
    ..FREEBSD
};

const DRAGONFLY: System = System {
    overruns_event_list: true,
    largest_buffer: 466_033,
    dual_stack: DualStack::Never,
    ..FREEBSD
};

pub(super) const SYSTEM: System = match () {
    _ if cfg!(system = "macos") => MACOS,
    _ if cfg!(system = "netbsd") => NETBSD,
    _ if cfg!(system = "openbsd") => OPENBSD,
    _ if cfg!(system = "dragonfly") => DRAGONFLY,
    _ => FREEBSD,
};
