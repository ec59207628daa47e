//! The wire format of the emulation.
//!
//! Each request or reply starts with a [`Header`], and is sent to the handler [`HEADER_AM_ID`]. A payload follows in the
//! same message if it fits. Otherwise it follows as a bulk stream if the transport has those, or else as messages to the
//! handler [`FRAGMENT_AM_ID`]. Replies arrive in request order, so they carry no request id. The version of the interface
//! address covers this format.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::provider::{RmaDescriptor, Target};
use crate::{Atomic, AtomicKind, Width};

pub const HEADER_AM_ID: u8 = 255;
pub const FRAGMENT_AM_ID: u8 = 254;

/// The maximum number of requests on one endpoint that await a reply, which also bounds the target's reply queue.
pub const MAX_PENDING_REPLIES: usize = 256;

/// The maximum total length of the [`BlockRun`] descriptors and the data of one gathered request. Both also fit in one
/// message together, even for a get.
pub const MAX_GATHER_LEN: usize = 16 << 10;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(u8)]
pub enum Opcode {
    /// Writes the `len` bytes that follow to `offset` in the region `region_id`.
    Put,
    /// Requests `len` bytes from `offset` in the region `region_id`.
    Get,
    /// Applies the atomic kind `code` to `len` bytes at `offset` in the region `region_id`. [`AtomicOperands`] follow.
    Atomic,
    /// An `Atomic` that also requests the previous value.
    FetchAtomic,
    /// Requests a `Value` reply, which confirms that all earlier requests have taken effect.
    Ping,
    /// A large message for the handler `code`. The caller's header follows in this message, and then `len` payload bytes.
    LargeMessage,
    /// The reply to a get. `len` bytes follow.
    Data,
    /// The reply to a fetching atomic or a ping. The value is in `offset`.
    Value,
    /// A request failed with the error `code`, and no later request takes effect.
    Rejected,
    /// A put and a signal. A second header with the counter's region and offset follows, and then all `len` bytes.
    PutSignal,
    /// Writes blocks of the region `region_id`. [`BlockRun`] descriptors follow, and then the `len` bytes of all blocks.
    PutBlocks,
    /// Requests blocks of the region `region_id`, `len` bytes in all, in one `Data` message. [`BlockRun`] descriptors follow.
    GetBlocks,
}

/// Describes `count` blocks of `len` bytes in a region, of which block `i` starts at `offset + i * stride`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct BlockRun {
    pub offset: U64,
    pub stride: U32,
    pub len: U16,
    pub count: U16,
}

impl BlockRun {
    /// Encodes the remote blocks of `descriptor`, whose stride, length and count must fit their fields.
    #[inline]
    pub fn encode(descriptor: &RmaDescriptor) -> [u8; size_of::<Self>()] {
        zerocopy::transmute!(Self {
            offset: descriptor.remote.into(),
            stride: (descriptor.remote_stride as u32).into(),
            len: (descriptor.len as u16).into(),
            count: (descriptor.count as u16).into(),
        })
    }

    #[inline]
    pub fn packed_len(&self) -> u64 {
        u64::from(self.len) * u64::from(self.count)
    }

    /// Returns the offset at which the last block ends, or `u64::MAX` if that overflows.
    #[inline]
    pub fn end_offset(&self) -> u64 {
        let last_start = u64::from(self.count).saturating_sub(1) * u64::from(self.stride);
        self.offset.get().saturating_add(last_start + u64::from(self.len))
    }
}

/// The start of every request and reply. [`Opcode`] documents the fields that each message uses.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    pub opcode: Opcode,
    pub code: u8,
    reserved: [u8; 6],
    pub region_id: U64,
    pub offset: U64,
    pub len: U64,
}

/// The operand and the compare value of an atomic.
pub type AtomicOperands = [U64; 2];

impl Header {
    pub fn new(opcode: Opcode, code: u8, len: u64) -> Self {
        Self {
            opcode,
            code,
            reserved: [0; 6],
            region_id: 0.into(),
            offset: 0.into(),
            len: len.into(),
        }
    }

    pub fn new_value_reply(value: u64) -> Self {
        Self { offset: value.into(), ..Self::new(Opcode::Value, 0, 0) }
    }

    pub fn with_target(self, target: Target) -> Self {
        Self { region_id: target.key.into(), offset: target.address.into(), ..self }
    }

    pub fn target(&self) -> Target {
        Target { address: self.offset.get(), key: self.region_id.get() }
    }

    /// Splits `message` into its header and its body. Returns `None` if it is too short, or has an unknown opcode.
    pub fn parse(message: &[u8]) -> Option<(Self, &[u8])> {
        Self::try_read_from_prefix(message).ok()
    }

    /// Decodes the atomic that this header and `body` describe. Returns `None` if the kind, width or body is invalid.
    pub fn parse_atomic(&self, body: &[u8]) -> Option<Atomic> {
        let [operand, compare] = AtomicOperands::read_from_bytes(body).ok()?.map(U64::get);
        let kind = *AtomicKind::ALL.get(usize::from(self.code))?;
        let width =
            [Width::U32, Width::U64].into_iter().find(|width| *width as u64 == self.len.get())?;
        Some(Atomic { operand, compare, kind, width })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_header_has_the_released_little_endian_layout() {
        let header = Header::new(Opcode::PutSignal, 7, 0x0506)
            .with_target(Target { address: 0x0304, key: 0x0102 });
        let expected = [0x0709, 0x0102, 0x0304, 0x0506].map(u64::to_le_bytes);
        assert_eq!(header.as_bytes(), expected.as_flattened());
    }

    proptest! {
        #![proptest_config(crate::test_provider::get_proptest_config())]

        #[test]
        fn a_header_parses_exactly_if_it_is_complete_and_has_a_known_opcode(
            opcode in 0..16_u8,
            rest in prop::collection::vec(any::<u8>(), 28..36),
        ) {
            let message = [&[opcode], &rest[..]].concat();
            let reencoded = Header::parse(&message).map(|(header, body)| [header.as_bytes(), body].concat());
            let is_valid = message.len() >= 32 && opcode <= Opcode::GetBlocks as u8;
            prop_assert_eq!(reencoded, is_valid.then_some(message));
        }

        #[test]
        fn an_atomic_parses_exactly_if_its_kind_width_and_operands_are_valid(
            code in 0..8_u8,
            len in prop::sample::select(&[0, 2, 4, 8, 16_u64]),
            body_len in 15..18_usize,
        ) {
            let body = [1, 2, 0].map(u64::to_le_bytes);
            let atomic = Header::new(Opcode::Atomic, code, len).parse_atomic(&body.as_flattened()[..body_len]);
            let fields = atomic.map(|atomic| (atomic.kind as u8, atomic.width as u64, atomic.operand, atomic.compare));
            let is_valid = code < 6 && matches!(len, 4 | 8) && body_len == 16;
            prop_assert_eq!(fields, is_valid.then_some((code, len, 1, 2)));
        }
    }
}
