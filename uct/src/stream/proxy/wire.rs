//! The wire format between proxies: tagged messages in a tag context of their own.
//!
//! A *proxy* is a host thread that performs transfers on behalf of GPU streams. An *arena* is a sender's GPU buffer for
//! messages, which its receivers map by CUDA IPC. An *exchange* is a persistent set of sends and receives, such as a
//! halo exchange.

use serde::{Deserialize, Serialize};
use ucs::Result;
use ucs::blob::Format;

use crate::tag::TagContext;
use crate::{Failure, Filter, Peer, Request, Source, Target, Worker};

const FORMAT: Format = Format { name: "proxy message", tag: *b"pxy", version: 1 };

/// The kind and id of a proxy message, which together form its 64-bit tag.
#[derive(Clone, Copy)]
pub enum ProxyTag {
    /// The [`MessageHeader`] of a stream message with this user tag.
    Header(u32),
    /// The payload with this sequence number, which follows its header.
    Payload(u64),
    /// The offset and length of a put into the staging buffer with this id.
    StagedPut(u64),
    /// A [`ControlMessage`].
    Control,
    /// The setup message of the exchange `id`, after `build_count` earlier builds with that id.
    ExchangeSetup { id: u32, build_count: u32 },
}

/// The first message of each send between streams. `len` is the length of the data in bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MessageHeader {
    pub len: usize,
    pub location: DataLocation,
}

/// Where the data of a stream message is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum DataLocation {
    /// In the [`ProxyTag::Payload`] message with this sequence number.
    Payload(u64),
    /// At `offset` of the sender's arena. `reader` is the sender's [`Peer`] handle of the receiver.
    Arena { arena_id: u64, offset: usize, reader: u64 },
}

/// A message about the sender's or the receiver's arena. `reader` is the arena owner's [`Peer`] handle of the side that
/// maps the arena, which that side echoes.
#[derive(Serialize, Deserialize)]
pub enum ControlMessage {
    /// The sender of this message has an arena for the receiver to map.
    Offer(ArenaOffer),
    /// The offered arena has been mapped.
    Mapped { reader: u64 },
    /// The message at `offset` of the arena has been copied out.
    Ack { offset: usize, reader: u64 },
}

/// Asks a peer to map an arena.
#[derive(Serialize, Deserialize)]
pub struct ArenaOffer {
    pub arena_id: u64,
    pub key: Vec<u8>,
    pub reader: u64,
}

impl ProxyTag {
    const KIND_MASK: u64 = 0xff << 56;

    fn to_bits(self) -> u64 {
        let (kind, id) = match self {
            Self::Header(tag) => (0, tag.into()),
            Self::Payload(sequence) => (1, sequence),
            Self::StagedPut(staging_id) => (2, staging_id),
            Self::Control => (3, 0),
            Self::ExchangeSetup { id, build_count } => {
                (4, u64::from(build_count) << 32 | u64::from(id))
            }
        };
        kind << 56 | id & !Self::KIND_MASK
    }

    /// Returns the filter that matches this tag from any peer.
    pub fn to_filter(self) -> Filter {
        Filter::tag(self.to_bits()).with_context(TagContext::STREAM)
    }

    /// Returns the filter that matches every message header from `peer`.
    pub fn match_any_header(peer: Peer) -> Filter {
        Self::Header(0).to_filter().mask(Self::KIND_MASK).peer(peer)
    }

    pub fn send_bytes<'a>(
        self,
        worker: &mut Worker,
        peer: Peer,
        source: impl Into<Source<'a>>,
    ) -> Result<Request, Failure> {
        worker.send_in_context(TagContext::STREAM, peer, self.to_bits(), source)
    }

    pub fn send_value(
        self,
        worker: &mut Worker,
        peer: Peer,
        value: &impl Serialize,
    ) -> Result<Request, Failure> {
        self.send_bytes(worker, peer, FORMAT.encode(value))
    }

    /// As [`send_value`](Self::send_value), for a send whose completion nobody waits for.
    pub fn send_detached(
        self,
        worker: &mut Worker,
        peer: Peer,
        value: &impl Serialize,
    ) -> Result<(), Failure> {
        self.send_value(worker, peer, value).map(|request| worker.release(request))
    }

    /// Posts the receive of a value from `peer`. Pass the received bytes to [`decode_value`](Self::decode_value).
    pub fn receive_value(self, worker: &mut Worker, peer: Peer) -> Result<Request, Failure> {
        worker.receive(self.to_filter().peer(peer), Target::any_size())
    }

    pub fn decode_value<T: for<'a> Deserialize<'a>>(bytes: &[u8]) -> Result<T> {
        FORMAT.decode(bytes)
    }
}
