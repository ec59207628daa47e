//! The control packets on a connection's Unix socket.

use serde::{Deserialize, Serialize};
use ucs::Secret;
use ucs::blob::Format;
use ucs::net::unix::Socket;

/// The version also covers the layout of the shared segments.
pub const FORMAT: Format = Format { name: "shm control packet", tag: *b"shp", version: 3 };

/// The maximum length of an encoded packet.
pub const MAX_PACKET_LEN: usize = 512;

/// The maximum number of unanswered `FdRequest` packets on one connection.
pub const MAX_FD_REQUESTS: usize = 64;

#[derive(Serialize, Deserialize)]
pub enum Packet {
    /// Starts the handshake with the secret from the server's address.
    ConnectRequest(Secret),
    /// The server's reply, with its token. The descriptors are the connection segment, the server's
    /// interface segment, and optionally its pidfd.
    ConnectAccept(Secret, EndpointInfo),
    /// Completes the handshake. The descriptors are the client's interface segment, and optionally
    /// its pidfd.
    ConnectConfirm(EndpointInfo),
    /// The sender is ending the connection because of this error.
    Reject(String),
    /// Wakes the receiver from a sleep.
    Wakeup,
    /// Requests the memfd of the allocation with this token.
    FdRequest(u64),
    /// Answers the oldest `FdRequest`. It has the memfd, unless the allocation has been freed.
    FdResponse,
    /// The sender has closed its endpoint.
    Disconnect,
}

impl Packet {
    pub fn name(&self) -> &'static str {
        match self {
            Self::ConnectRequest(_) => "ConnectRequest",
            Self::ConnectAccept(..) => "ConnectAccept",
            Self::ConnectConfirm(_) => "ConnectConfirm",
            Self::Reject(_) => "Reject",
            Self::Wakeup => "Wakeup",
            Self::FdRequest(_) => "FdRequest",
            Self::FdResponse => "FdResponse",
            Self::Disconnect => "Disconnect",
        }
    }
}

/// The parameters of one end of a connection.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct EndpointInfo {
    /// The id in the sender's interface address.
    pub interface_id: u64,
    /// The incarnation of the sender's memory domain.
    pub identity: u64,
    /// The endpoint's bit in the sender's doorbell.
    pub doorbell_index: u16,
    /// Whether the sender's process can issue `membarrier`, and is registered to receive it.
    pub has_membarrier: bool,
}

/// Sends a `Reject` packet with `reason`, if `socket` takes it without blocking.
pub fn send_reject(socket: &Socket, reason: impl ToString) {
    let mut reason = reason.to_string();
    reason.truncate(reason.floor_char_boundary(MAX_PACKET_LEN - 32));
    let _ = socket.send(&FORMAT.encode(&Packet::Reject(reason)), &[]);
}
