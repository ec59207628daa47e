//! Connections between processes that share only a host name, a port and a password, which is what
//! a bootstrap needs before any interface is open.
//!
//! They use the same handshake as interfaces do, with the tokens and the secret derived from the
//! password. A [`Server`] listens, a [`Connector`] connects, and both yield a [`Connection`].

mod connector;
mod descriptor_budget;
mod server;

use std::hash::Hasher;

pub use connector::{ConnectStatus, Connector};
pub use descriptor_budget::DescriptorBudget;
pub use server::Server;
use siphasher::sip128::{Hasher128, SipHasher};
use ucs::Secret;
use ucs::net::FramedStream;

use crate::handshake::Tokens;
pub use crate::socket::TcpSocket;

/// An authenticated connection, which carries whole messages.
pub type Connection = FramedStream<TcpSocket>;

fn create_connection(socket: TcpSocket) -> Connection {
    let peer = socket.peer;
    FramedStream::new(socket, peer, usize::MAX)
}

/// Derives the handshake's credentials from `password`. The tokens cross the network first, and
/// reveal nothing about the secret.
fn derive_credentials(password: &str) -> (Tokens, Secret) {
    let mut hasher = SipHasher::new_with_keys(0, 0);
    hasher.write(password.as_bytes());
    let key = hasher.finish128().as_bytes();
    let derive_value = |label: &[u8]| SipHasher::new_with_key(&key).hash(label).as_bytes();
    (Tokens::from_bytes(derive_value(b"tokens")), Secret(derive_value(b"secret")))
}
