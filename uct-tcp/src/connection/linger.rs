//! Sockets whose endpoint is closed, and whose last bytes have yet to reach the peer.
//!
//! If such a socket were closed, any segment from the peer would make the kernel reset the
//! connection and discard the send queue. It therefore stays open, and its input is discarded,
//! until its data is delivered, the peer closes, or nothing is acknowledged for longer than an outage may last.

use std::net::Shutdown;
use std::time::Instant;

use slab::Slab;
use ucs::{Interest, Poller};

use crate::socket::TcpSocket;

#[derive(Debug)]
struct LingeringSocket {
    socket: TcpSocket,
    /// The bytes that the kernel has not taken yet.
    unsent: Vec<u8>,
    /// The number of undelivered bytes at `last_progress_time`.
    remaining_len: u64,
    last_progress_time: Instant,
}

impl LingeringSocket {
    /// Discards input, and writes the unsent bytes. Returns whether the socket must stay open.
    fn advance(&mut self, token: u64, poller: &Poller) -> bool {
        if self.socket.discard_input().is_err() {
            return false;
        }
        if !self.unsent.is_empty() {
            let Ok(len) = self.socket.send(&self.unsent, &[]) else { return false };
            self.unsent.drain(..len);
            if !self.unsent.is_empty() {
                return true;
            }
            self.socket.shutdown(Shutdown::Write);
            if poller.modify(&self.socket, token, Interest::Read).is_err() {
                return false;
            }
        }
        self.socket.has_undelivered_data()
    }

    fn has_stalled(&mut self) -> bool {
        let remaining_len =
            self.unsent.len() as u64 + self.socket.query_unacknowledged_len().unwrap_or(0);
        if remaining_len < self.remaining_len {
            (self.remaining_len, self.last_progress_time) = (remaining_len, Instant::now());
        }
        self.last_progress_time.elapsed() >= self.socket.max_silence
    }
}

/// The lingering sockets of an interface.
#[derive(Debug, Default)]
pub struct LingeringSockets(Slab<LingeringSocket>);

impl LingeringSockets {
    /// A socket's reactor token is this value plus its index. Endpoint ids are below it.
    pub const FIRST_TOKEN: u64 = 1 << 32;

    /// Keeps `socket` open until `unsent` and its send queue are delivered.
    pub fn insert(&mut self, socket: TcpSocket, unsent: Vec<u8>, poller: &Poller) {
        let interest = if unsent.is_empty() {
            socket.shutdown(Shutdown::Write);
            Interest::Read
        } else {
            Interest::ReadWrite
        };
        if poller.add(&socket, Self::FIRST_TOKEN + self.0.vacant_key() as u64, interest).is_ok() {
            let last_progress_time = Instant::now();
            self.0.insert(LingeringSocket {
                socket,
                unsent,
                remaining_len: u64::MAX,
                last_progress_time,
            });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Handles a readiness event of the socket with `token`.
    pub fn handle_event(&mut self, token: u64, poller: &Poller) {
        let index = (token - Self::FIRST_TOKEN) as usize;
        if self.0.get_mut(index).is_some_and(|lingering| !lingering.advance(token, poller)) {
            poller.remove(self.0.remove(index).socket);
        }
    }

    /// Closes the sockets that have delivered their data, or whose peer has timed out.
    pub fn close_finished(&mut self, poller: &Poller) {
        self.0.retain(|index, lingering| {
            let stays_open = lingering.advance(Self::FIRST_TOKEN + index as u64, poller)
                && !lingering.has_stalled();
            if !stays_open {
                poller.remove(&lingering.socket);
            }
            stays_open
        });
    }
}
