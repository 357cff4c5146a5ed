//! Counting a stream's bytes, and its failure, for its handler and for the loop's snapshot.

use std::io::{self, ErrorKind};

use super::Entry;
use super::calls::Channel;
use super::io::means_connection_is_lost;
use super::state::Setup;
use crate::error::subject_of;
use crate::event_loop::FailureKind;

/// Marks an error that came from the other side of a channel's relay.
pub(super) struct RelayPartner;

impl<M: ?Sized, S> Channel<'_, M, S> {
    /// Returns how many bytes have been read from the socket, relayed ones too. Under TLS, those are the
    /// records' bytes. In [`on_close`](crate::Handler::on_close) it is the total.
    pub fn bytes_received(&self) -> u64 {
        self.conn().stream.traffic.received
    }

    /// Like [`bytes_received`](Self::bytes_received), for the bytes that the kernel has taken to send.
    pub fn bytes_sent(&self) -> u64 {
        self.conn().stream.traffic.sent
    }
}

impl<S> Entry<'_, S> {
    #[inline(always)]
    pub(super) fn count_received(&mut self, bytes: usize) {
        self.conn.stream.traffic.received += bytes as u64;
        self.common.traffic.received += bytes as u64;
    }

    #[inline(always)]
    pub(super) fn count_sent(&mut self, bytes: usize) {
        self.conn.stream.traffic.sent += bytes as u64;
        self.common.traffic.sent += bytes as u64;
    }

    pub(super) fn kind_of_failure(&self, error: &io::Error) -> FailureKind {
        match error.kind() {
            _ if subject_of::<RelayPartner>(error).is_some() => FailureKind::Relay,
            _ if self.state().life.setup() == Setup::Connecting => FailureKind::Connect,
            ErrorKind::TimedOut => FailureKind::Timeout,
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof => FailureKind::BadInput,
            ErrorKind::QuotaExceeded => FailureKind::Limit,
            _ if means_connection_is_lost(error) => FailureKind::Reset,
            _ => FailureKind::Other,
        }
    }
}
