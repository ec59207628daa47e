//! Wire formats: the connection parameters, and the immediate data that every send carries.

use serde::{Deserialize, Serialize};
use ucs::blob::Format;

use super::{RemoteAddress, SignalMode};
use crate::fabric::PortAddress;
use crate::verbs::QpAddress;

/// The address of an RC interface: a [`PortAddress`].
pub const RC_ADDRESS: Format = Format { name: "RDMA address", tag: *b"rca", version: 1 };
/// An RC offer or answer: [`ConnectParams`]. The version also covers [`ImmData`] and the flush word.
pub const RC_HANDSHAKE: Format = Format { name: "RDMA offer or answer", tag: *b"rch", version: 2 };

/// The address of a DC interface: the [`ConnectParams`] of its DCT.
pub const DC_ADDRESS: Format = Format { name: "RDMA address", tag: *b"dca", version: 1 };
/// A DC connect request: the sender's [`ConnectParams`] and [`DctAddress`](super::DctAddress).
pub const DC_CONNECT_REQUEST: Format =
    Format { name: "DC connect request", tag: *b"dcc", version: 1 };

/// The immediate data of the zero-length send that closes a connection.
pub const DISCONNECT_IMM_DATA: u32 = MessageType::Disconnect as u32;
/// A value that no valid message has as its immediate data.
pub const INVALID_IMM_DATA: u32 = u32::MAX;

/// The parameters that each end of a connection sends to the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectParams {
    pub port: PortAddress,
    /// The sender's QP, or its DCT.
    pub qp: QpAddress,
    /// In an answer, the `qp` of the offer that is being answered.
    pub offer_qp: Option<QpAddress>,
    pub required_signal_mode: Option<SignalMode>,
    pub seg_size: u32,
    pub has_masked_atomics: bool,
    pub attributes: PeerAttributes,
}

/// The part of a peer's [`ConnectParams`] that an endpoint retains.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PeerAttributes {
    /// The initial and maximum number of credits for sending to the peer.
    pub credit_window: u16,
    /// Whether the peer's device executes atomics.
    pub has_atomics: bool,
    /// The address of the peer's flush word, which accepts reads and, with `has_atomics`, atomics.
    /// A [`RemoteAddress`] would add padding to every endpoint.
    pub flush_address: u64,
    pub flush_rkey: u32,
}

impl PeerAttributes {
    pub fn flush_word(&self) -> RemoteAddress {
        RemoteAddress { address: self.flush_address, rkey: self.flush_rkey }
    }
}

/// The type of a message, in the low three bits of its immediate data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageType {
    /// Only returns credits. The first one also tells the accepting end that it may send.
    CreditGrant,
    /// An active message. The argument is the handler id.
    ActiveMessage,
    /// A signal. The argument is the slot of the counter.
    Signal,
    /// A signal that first binds the slot in the argument to the counter address in the payload.
    BindAndSignal,
    /// The sender has closed its endpoint.
    Disconnect,
    /// The first message of a DC connection.
    ConnectRequest,
}

/// The 32 bits of immediate data, which take the role of a message header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImmData {
    pub message_type: MessageType,
    /// The number of credits that this message returns to its receiver.
    pub credits: u16,
    pub argument: u16,
}

impl ImmData {
    pub const MAX_CREDITS: u16 = (1 << 13) - 1;

    #[inline]
    pub fn pack(self) -> u32 {
        u32::from(self.argument) << 16 | u32::from(self.credits) << 3 | self.message_type as u32
    }

    /// Returns `None` if the message type is invalid.
    #[inline]
    pub fn unpack(bits: u32) -> Option<Self> {
        use MessageType::*;
        let types = [CreditGrant, ActiveMessage, Signal, BindAndSignal, Disconnect, ConnectRequest];
        Some(Self {
            message_type: *types.get(bits as usize & 7)?,
            credits: bits as u16 >> 3 & Self::MAX_CREDITS,
            argument: (bits >> 16) as u16,
        })
    }
}

/// Encodes the payload of a [`MessageType::BindAndSignal`].
pub fn pack_counter_address(counter: RemoteAddress) -> [u8; 16] {
    (u128::from(counter.rkey) << 64 | u128::from(counter.address)).to_le_bytes()
}

/// Decodes the payload of a [`MessageType::BindAndSignal`]. Returns `None` if its length is wrong.
pub fn unpack_counter_address(payload: &[u8]) -> Option<RemoteAddress> {
    let bits = u128::from_le_bytes(payload.try_into().ok()?);
    Some(RemoteAddress { address: bits as u64, rkey: (bits >> 64) as u32 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_immediate_data_round_trips() {
        for bits in (0..=u32::MAX).step_by(65_521).chain([u32::MAX - 3, INVALID_IMM_DATA]) {
            assert_eq!(ImmData::unpack(bits).map(ImmData::pack), (bits & 7 < 6).then_some(bits));
        }
    }
}
