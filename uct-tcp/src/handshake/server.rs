//! The server side of the handshake, which a [`ucs::net::Acceptor`] drives.

use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use ucs::net::{Acceptor, Handshake, HandshakeStatus, Rejection};
use ucs::{Reactor, Result, Secret};

use super::{HandshakeError, HandshakeReader, Packet, PacketKind, Tokens};
use crate::bootstrap::DescriptorBudget;
use crate::socket::{TcpSocket, to_errno};

/// The credentials that a server expects of its clients.
pub struct ServerHandshake {
    pub tokens: Tokens,
    pub secret: Secret,
    /// The value of `UCT_TCP_TIMEOUT`.
    pub timeout: Duration,
    /// A client whose socket is outside this budget is told that the server is out of descriptors.
    pub budget: DescriptorBudget,
}

impl ServerHandshake {
    /// Creates an acceptor that runs this handshake on the connections of `listeners`.
    pub fn into_acceptor(
        self,
        listeners: Vec<TcpListener>,
        reactor: &Reactor,
    ) -> Result<Acceptor<Self>> {
        let timeout = self.timeout;
        let mut acceptor = Acceptor::new(self, timeout);
        for listener in listeners {
            acceptor.add_listener(listener, reactor)?;
        }
        Ok(acceptor)
    }
}

/// An accepted socket, with the state of its handshake.
pub struct PendingConnection {
    pub socket: TcpSocket,
    reader: HandshakeReader,
    has_sent_hello: bool,
}

impl AsFd for PendingConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Handshake for ServerHandshake {
    type Listener = TcpListener;
    type Connection = PendingConnection;
    /// The client's identity.
    type Output = u64;

    fn accept(&self, listener: &TcpListener) -> Result<PendingConnection, Errno> {
        let socket = listener
            .accept()
            .and_then(|(socket, peer)| TcpSocket::configure(socket.into(), peer, self.timeout))
            .map_err(|error| to_errno(&error))?;
        Ok(PendingConnection { socket, reader: HandshakeReader::default(), has_sent_hello: false })
    }

    fn advance(&self, connection: &mut PendingConnection) -> HandshakeStatus<u64> {
        let PendingConnection { socket, reader, has_sent_hello } = connection;
        let send_reply = |kind, value| Packet::new(kind, value).try_send(socket) == Ok(true);
        let rejection = match reader.read_packet(socket) {
            Ok(None) => return HandshakeStatus::Pending,
            Ok(Some(_)) if !self.budget.contains(&*socket) => {
                Some(PacketKind::RejectDescriptorLimit)
            }
            Ok(Some(hello)) if !*has_sent_hello && hello.has_kind(PacketKind::ClientHello) => {
                if hello.value == self.tokens.client_token
                    && send_reply(PacketKind::ServerHello, self.tokens.server_token)
                {
                    *has_sent_hello = true;
                    return HandshakeStatus::Identified;
                }
                Some(PacketKind::RejectToken)
            }
            Ok(Some(request))
                if *has_sent_hello && request.has_kind(PacketKind::ConnectRequest) =>
            {
                if Secret(request.secret) != self.secret {
                    Some(PacketKind::RejectSecret)
                } else if send_reply(PacketKind::ConnectAccept, 0) {
                    return HandshakeStatus::Complete(request.value.get());
                } else {
                    None
                }
            }
            Err(HandshakeError::WrongVersion(_)) => Some(PacketKind::RejectVersion),
            _ => None,
        };
        send_rejection(socket, rejection);
        HandshakeStatus::Failed
    }

    fn reject(&self, connection: &PendingConnection, reason: Rejection) {
        let kind = match reason {
            Rejection::Evicted => PacketKind::RejectEvicted,
            Rejection::DescriptorLimit => PacketKind::RejectDescriptorLimit,
        };
        send_rejection(&connection.socket, Some(kind));
    }
}

/// Logs a failed handshake, and sends the `rejection` packet if there is one.
fn send_rejection(socket: &TcpSocket, rejection: Option<PacketKind>) {
    tracing::debug!(peer = %socket.peer, ?rejection, "closing a TCP connection during its handshake");
    if let Some(kind) = rejection {
        let _ = Packet::new(kind, 0).try_send(socket);
    }
}
