//! Polls the CQE ring of a completion queue, and decodes the fields of a CQE.

use std::ptr::NonNull;

use uct_core::OpError;

use super::{RingLayout, barrier};

/// The offset of the CQ doorbell register in a UAR page.
const CQ_DOORBELL_OFFSET: usize = 0x20;
/// The counters of a CQ's doorbell record.
const DBREC_CONSUMER_INDEX: usize = 0;
const DBREC_ARM: usize = 1;
const CONSUMER_INDEX_MASK: u32 = 0xff_ffff;

const SYNDROME_RETRY_EXCEEDED: u8 = 0x15;

/// A 128-byte CQE. Multi-byte fields are big-endian.
#[repr(C)]
pub struct Cqe {
    /// The scatter-to-CQE areas, for a message of up to 64 bytes and for one of up to 32 bytes.
    inline_data: [u8; 64 + 32],
    user_index: u32,
    imm_data: u32,
    reserved: u32,
    byte_count: u32,
    timestamp: [u8; 6],
    /// In an error CQE, this field and `syndrome` replace the end of the timestamp.
    vendor_syndrome: u8,
    syndrome: u8,
    wqe_opcode_and_qpn: u32,
    wqe_counter: u16,
    signature: u8,
    /// The CQE opcode in bits 7 to 4, the scatter format in bits 3 and 2, and the owner in bit 0.
    op_own: u8,
}

impl Cqe {
    /// The initial `op_own`: the invalid opcode, with the owner bit of the second pass over the ring.
    const INITIAL_OP_OWN: u8 = 0xf1;

    const OPCODE_REQUESTER: u8 = 0;
    const OPCODE_RESPONDER_SEND_IMM: u8 = 3;
    const OPCODE_REQUESTER_ERROR: u8 = 13;

    #[inline(always)]
    fn opcode(&self) -> u8 {
        self.op_own >> 4
    }

    #[inline(always)]
    pub fn is_send_success(&self) -> bool {
        self.opcode() == Self::OPCODE_REQUESTER
    }

    #[inline(always)]
    pub fn is_receive(&self) -> bool {
        !matches!(self.opcode(), Self::OPCODE_REQUESTER | Self::OPCODE_REQUESTER_ERROR)
    }

    /// Returns the immediate data, if the CQE reports a received send with immediate.
    #[inline(always)]
    pub fn imm_data(&self) -> Option<u32> {
        (self.opcode() == Self::OPCODE_RESPONDER_SEND_IMM).then(|| u32::from_be(self.imm_data))
    }

    /// Returns the index of a send WQE's first WQEBB, or the index of a receive WQE.
    #[inline(always)]
    pub fn wqe_counter(&self) -> u16 {
        u16::from_be(self.wqe_counter)
    }

    #[inline(always)]
    pub fn qpn(&self) -> u32 {
        u32::from_be(self.wqe_opcode_and_qpn) & 0xff_ffff
    }

    /// Returns the length of a received message.
    #[inline(always)]
    pub fn byte_count(&self) -> u32 {
        u32::from_be(self.byte_count)
    }

    /// Returns 0 on success, and otherwise a non-zero value for [`decode_status`].
    #[inline(always)]
    pub fn status(&self) -> u32 {
        match self.opcode() {
            ..Self::OPCODE_REQUESTER_ERROR => 0,
            _ => u32::from_le_bytes([self.syndrome, self.vendor_syndrome, 1, 0]),
        }
    }

    /// If the HCA has scattered the message into this CQE, copies it to its receive `buffer`.
    ///
    /// # Safety
    /// `buffer` is valid for writes of 64 bytes.
    #[inline(always)]
    pub unsafe fn copy_inline_data(&self, buffer: *mut u8) {
        let (data_64, data_32) = self.inline_data.split_at(64);
        // SAFETY: each copy has at most 64 bytes, and a receive buffer does not overlap the CQ.
        unsafe {
            match self.op_own & 0xc {
                0 => {}
                4 => buffer.copy_from_nonoverlapping(data_32.as_ptr(), data_32.len()),
                _ => buffer.copy_from_nonoverlapping(data_64.as_ptr(), data_64.len()),
            }
        }
    }
}

/// Whether `status` means that the peer never acknowledged the request.
pub fn is_retry_exceeded(status: u32) -> bool {
    status as u8 == SYNDROME_RETRY_EXCEEDED
}

/// Converts a non-zero [`Cqe::status`] to an error and a description.
pub fn decode_status(status: u32) -> (OpError, String) {
    use OpError::{AccessDenied, Device, PeerLost};
    let [syndrome, vendor_syndrome, ..] = status.to_le_bytes();
    let (error, description) = match syndrome {
        0x01 => (Device, "local length error: a message exceeds its buffer or the port's limit"),
        0x02 => (Device, "local QP operation error: a WQE is invalid"),
        0x04 | 0x11 => {
            (Device, "local protection error: a buffer is not registered for this access")
        }
        0x05 => (PeerLost, "work request flushed: the QP is in the error state"),
        0x10 => (Device, "bad response from the peer's HCA"),
        0x12 => (Device, "remote invalid request error"),
        0x13 => (AccessDenied, "remote access error: invalid rkey, address range or access rights"),
        0x14 => (Device, "remote operation error"),
        SYNDROME_RETRY_EXCEEDED => (
            PeerLost,
            "transport retry count exceeded: the peer does not answer, because it has exited or the \
             path is broken",
        ),
        0x16 => (PeerLost, "RNR retry count exceeded: the peer has no receive buffer"),
        0x22 => (PeerLost, "the peer's HCA aborted the operation"),
        _ => (Device, "the HCA reported an error"),
    };
    let codes = format_args!("syndrome {syndrome:#04x}, vendor syndrome {vendor_syndrome:#04x}");
    (error, format!("{description} ({codes})"))
}

/// The consumer of a CQ.
pub struct CqRing {
    layout: RingLayout,
    uar_page: NonNull<u8>,
    consumer_index: u32,
    /// The number of completion events so far, whose low two bits an arm request must contain.
    arm_sequence: u32,
}

impl CqRing {
    pub const CQE_SIZE: usize = size_of::<Cqe>();

    /// # Safety
    /// `layout` and `uar_page` belong to a new CQ, which outlives every use of the result.
    pub unsafe fn new(layout: RingLayout, uar_page: NonNull<u8>) -> Self {
        let ring = Self { layout, uar_page, consumer_index: 0, arm_sequence: 0 };
        for index in 0..layout.entry_count {
            // SAFETY: the CQE is inside the ring, which no QP uses yet.
            unsafe { (*ring.get_cqe(index)).op_own = Cqe::INITIAL_OP_OWN };
        }
        ring
    }

    #[inline(always)]
    fn get_cqe(&self, index: u32) -> *mut Cqe {
        let cqes = self.layout.buffer.as_ptr().cast::<Cqe>();
        cqes.wrapping_add((index & (self.layout.entry_count - 1)) as usize)
    }

    /// Whether the HCA has written the next CQE.
    #[inline(always)]
    pub fn has_cqe(&self) -> bool {
        let cqe = self.get_cqe(self.consumer_index);
        // SAFETY: the CQE is inside the ring.
        let op_own = unsafe { (&raw const (*cqe).op_own).read_volatile() };
        (op_own & 1 != 0) == (self.consumer_index & self.layout.entry_count != 0)
    }

    /// Returns the next CQE, if the HCA has written it.
    #[inline(always)]
    pub fn peek_cqe(&self) -> Option<&Cqe> {
        self.has_cqe().then(|| {
            barrier::order_loads_from_device();
            // SAFETY: the HCA does not overwrite the CQE before `release_cqe`, which ends the borrow.
            unsafe { &*self.get_cqe(self.consumer_index) }
        })
    }

    /// Returns the CQE that [`peek_cqe`](Self::peek_cqe) found to the HCA.
    #[inline(always)]
    pub fn release_cqe(&mut self) {
        self.consumer_index = self.consumer_index.wrapping_add(1);
        let consumer_index = self.consumer_index & CONSUMER_INDEX_MASK;
        self.layout.write_doorbell_record(DBREC_CONSUMER_INDEX, consumer_index);
    }

    /// Arms the CQ, so that an unreleased CQE generates a completion event.
    pub fn request_notification(&mut self) {
        let request = (self.arm_sequence & 3) << 28 | self.consumer_index & CONSUMER_INDEX_MASK;
        self.layout.write_doorbell_record(DBREC_ARM, request);
        barrier::flush_mmio_writes();
        let doorbell = u64::from(request) << 32 | u64::from(self.layout.queue_number);
        // SAFETY: the UAR page is mapped, and any thread may write this register with a single store.
        unsafe {
            self.uar_page.add(CQ_DOORBELL_OFFSET).cast::<u64>().write_volatile(doorbell.to_be());
        }
        barrier::flush_mmio_writes();
    }

    /// Records that `event_count` completion events have been consumed.
    pub fn acknowledge_events(&mut self, event_count: u32) {
        self.arm_sequence = self.arm_sequence.wrapping_add(event_count);
    }
}
