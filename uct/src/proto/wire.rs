//! The messages that workers exchange. The version of a worker's address covers all of them.
//!
//! An eager message is one active message with the tag and the payload. Everything else is a [`Control`] message, or
//! rendezvous data. Each side names its end of a transfer by an index of its own.

use serde::{Deserialize, Serialize};

use super::rndv::cooperative::SourceLocation;
use super::selection::EngineAccess;
use crate::tag::{MessageHeader, TagContext};

/// An eager message in tag context 0 with no immediate data: the tag, then the payload.
pub const AM_EAGER: u8 = 0;
/// Any other eager message: the tag, the immediate data and the context, then the payload.
pub const AM_EAGER_EXTENDED: u8 = 1;
/// A [`Control`] message.
pub const AM_CONTROL: u8 = 16;
/// Rendezvous data. Its header is the receiver's [`DataTarget`].
pub const AM_DATA: u8 = 17;
/// A [`Setup`] message, which can be long.
pub const AM_SETUP: u8 = 18;
/// The next bytes of the message that the last [`Control::StreamStart`] has named.
pub const AM_STREAM: u8 = 19;

/// The length of the longest header of an eager message.
pub const EXTENDED_HEADER_LEN: usize = 24;

#[inline(always)]
pub fn encode_header(header: MessageHeader) -> [u8; EXTENDED_HEADER_LEN] {
    let mut bytes = [0; EXTENDED_HEADER_LEN];
    bytes[..8].copy_from_slice(&header.tag.to_le_bytes());
    bytes[8..16].copy_from_slice(&header.immediate.to_le_bytes());
    bytes[16..20].copy_from_slice(&header.context.0.to_le_bytes());
    bytes
}

#[derive(Clone, Copy)]
pub struct EagerMessage<'a> {
    pub header: MessageHeader,
    pub payload: &'a [u8],
}

impl<'a> EagerMessage<'a> {
    /// Parses an active message, if it is an eager one.
    #[inline(always)]
    pub fn parse(am_id: u8, bytes: &'a [u8]) -> Option<Self> {
        let (tag, mut payload) = bytes.split_first_chunk()?;
        let mut header = MessageHeader::new(TagContext::DEFAULT, u64::from_le_bytes(*tag));
        if am_id != AM_EAGER {
            let (immediate, rest) =
                payload.split_first_chunk().filter(|_| am_id == AM_EAGER_EXTENDED)?;
            let (context, rest) = rest.split_first_chunk()?;
            (header.immediate, header.context) =
                (u64::from_le_bytes(*immediate), TagContext(u64::from_le_bytes(*context) as u32));
            payload = rest;
        }
        Some(Self { header, payload })
    }
}

/// The messages of the connection handshake.
#[derive(Serialize, Deserialize)]
pub enum Setup {
    /// The first message of the connecting side.
    ConnectRequest {
        address: Vec<u8>,
        /// The sender's index of the memory domain of this endpoint.
        domain: usize,
        /// Whether the connection is a secondary one, on which the accepting side never posts operations.
        is_secondary: bool,
        /// Whether the accepting side starts with flow-control credits.
        grants_credits: bool,
    },
    /// On an auxiliary transport: a connection offer for one of the receiver's interfaces.
    Offer { interface: usize, offer: Vec<u8> },
    /// On an auxiliary transport: the answer to an offer, or the reason why there is none.
    Answer(Result<Vec<u8>, String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    /// Accepts a [`Setup::ConnectRequest`].
    ConnectAccept { grants_credits: bool },
    /// Returns flow-control credits.
    Credit(usize),
    /// Whether unexpected messages hold many of the credits, which then may never return.
    Backlog(bool),
    /// Ready to send: a tagged message waits at its sender.
    Rts(MessageHeader, Rts),
    /// Ready to receive: asks for a range of a transfer as active messages.
    Rtr(DataRequest),
    /// Ready to receive: asks the sender to copy a range to the start of the GPU buffer with this key.
    PutRtr(DataRequest, Vec<u8>),
    /// Ready to receive: asks for a whole transfer as `AM_STREAM` messages, for the receiver's job `job_id`.
    StreamRtr { transfer: u32, job_id: u64 },
    /// The `AM_STREAM` messages that follow belong to the job with this id.
    StreamStart(u64),
    /// The receiver is copying a transfer by cross-memory attach, and the sender may claim fragments of it.
    CopyInvitation,
    /// Acknowledgement to the put. If the sender could not write the buffer, the range must be requested again.
    Atp { fragment: u32, is_written: bool },
    /// Acknowledgement to the send: the transfer needs nothing more from its sender.
    Ats { transfer: u32 },
    /// The message of an RTS will not be received.
    Reject { transfer: u32, reason: RejectReason },
    /// The sender is flushing: asks the receiver to take the earlier rendezvous messages as unexpected ones.
    Drain,
    /// The sender is ending the connection, and may now reuse the memory whose keys its RTS messages have carried.
    OffersWithdrawn,
    /// Asks the owner of a region to fetch the data of a staged put into it.
    PutRequest { source: RemoteTransfer, range: RegionRange },
    /// Asks the owner of a region to make a range of it available for a staged get.
    GetRequest { transfer: u32, range: RegionRange },
    /// Answers a `GetRequest`.
    GetReady { transfer: u32, source: RemoteTransfer },
    /// Asks the owner of a GPU region to increment a signal in it.
    SignalRequest { transfer: u32, range: RegionRange },
    /// A staged put, get or signal has named memory that it may not access. The initiator ends the connection.
    AccessRefused,
    /// The sender is ending the connection, after this many messages have arrived on it.
    Disconnect { received_count: u64 },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum RejectReason {
    /// The message could only have been staged, which one side forbids.
    StagingForbidden,
    /// The receiver is closing, or has removed the sender.
    Closing,
    /// The receiver cannot allocate a buffer of the message's length.
    OutOfMemory,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rts {
    pub source: RemoteTransfer,
    pub len: usize,
    /// The region from which the receiver's NIC or GPU can get the data.
    pub key: Option<Box<SourceRegion>>,
    /// Where a receiver on the same host can read the data.
    pub location: Option<SourceLocation>,
    /// Whether the send must not complete before a receive has matched it.
    pub is_synchronous: bool,
}

/// The region that holds a message.
#[derive(Debug, Serialize, Deserialize)]
pub struct SourceRegion {
    #[serde(with = "serde_bytes")]
    pub packed_key: Vec<u8>,
    /// The offset of the message in the region.
    pub offset: u64,
}

/// The sending end of a transfer, as its receiver knows it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RemoteTransfer {
    /// The sender's index of the transfer.
    pub transfer: u32,
    pub engine_access: EngineAccess,
    /// Whether the source is GPU memory that the sender may not stage, so that only a get can move it.
    pub forbids_staging: bool,
    /// The GPU of the source, if its copy engine takes part.
    pub gpu: Option<SourceGpu>,
}

/// Lets a receiver find out whether it shares its GPU with the sender's process. A collision only costs speed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SourceGpu {
    pub uuid_hash: u32,
    pub pid: u32,
}

/// A range of the sender's transfer, and where it goes. A receiver requests each byte once.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DataRequest {
    pub transfer: u32,
    pub target: DataTarget,
    pub offset: usize,
    pub len: usize,
}

/// What rendezvous data is for, at its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DataTarget {
    /// The transfer with this index, whose buffer is host memory.
    Transfer(u32),
    /// The pipeline fragment with this index.
    Fragment(u32),
}

impl DataTarget {
    pub fn to_bytes(self) -> [u8; 8] {
        match self {
            Self::Transfer(index) => u64::from(index),
            Self::Fragment(index) => 1 << 32 | u64::from(index),
        }
        .to_le_bytes()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let bits = u64::from_le_bytes(bytes.try_into().ok()?);
        match bits >> 32 {
            0 => Some(Self::Transfer(bits as u32)),
            1 => Some(Self::Fragment(bits as u32)),
            _ => None,
        }
    }
}

/// A range of one of the receiver's regions.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RegionRange {
    pub region_id: u64,
    pub offset: u64,
    pub len: usize,
}

impl Control {
    /// An upper bound of the encoded length of any control message, without the key that it may carry.
    pub const MAX_FIXED_LEN: usize = 112;

    pub fn max_encoded_len(&self) -> usize {
        match self {
            Self::Rts(_, Rts { key, location, .. }) => {
                let regions = [key.as_ref(), location.as_ref().and_then(|it| it.region.as_ref())];
                let key_lens = regions.into_iter().flatten().map(|region| region.packed_key.len());
                Self::MAX_FIXED_LEN + key_lens.sum::<usize>()
            }
            Self::PutRtr(_, key) => Self::MAX_FIXED_LEN + key.len(),
            _ => Self::MAX_FIXED_LEN,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::ConnectAccept { .. } => "ConnectAccept",
            Self::Credit(_) => "Credit",
            Self::Backlog(_) => "Backlog",
            Self::Rts(..) => "RTS",
            Self::Rtr(_) | Self::PutRtr(..) | Self::StreamRtr { .. } => "RTR",
            Self::StreamStart(_) => "StreamStart",
            Self::CopyInvitation => "CopyInvitation",
            Self::Atp { .. } => "ATP",
            Self::Ats { .. } => "ATS",
            Self::Reject { .. } => "Reject",
            Self::Drain => "Drain",
            Self::Disconnect { .. } => "Disconnect",
            Self::OffersWithdrawn => "OffersWithdrawn",
            Self::PutRequest { .. } => "PutRequest",
            Self::GetRequest { .. } => "GetRequest",
            Self::GetReady { .. } => "GetReady",
            Self::SignalRequest { .. } => "SignalRequest",
            Self::AccessRefused => "AccessRefused",
        }
    }
}
