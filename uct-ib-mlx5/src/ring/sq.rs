//! The WQE ring of a send queue: reserves WQEBBs, tracks the producer index, and rings the
//! doorbell.

use super::wqe::{
    CQ_UPDATE, ControlSegment, MAX_WQE_SIZE, SEGMENT_SIZE, WQEBB_SIZE, WqeSegment, WqeWriter,
};
use super::{Doorbell, RingLayout, barrier};

/// The offset of the `fm_ce_se` flags in a control segment.
const FM_CE_SE_OFFSET: usize = 11;
const SEGMENTS_PER_WQEBB: usize = WQEBB_SIZE / SEGMENT_SIZE;
/// The send counter of the doorbell record.
const DBREC_SEND: usize = 1;

/// The producer of a send queue. Indices count WQEBBs, and wrap at 2^32. The caller tracks which
/// WQEBBs are free.
pub struct SqRing {
    layout: RingLayout,
    index_mask: u32,
    /// The QPN in the format of a control segment: shifted left by 8 bits, and big-endian.
    encoded_qpn: u32,
    producer_index: u32,
    /// The producer index at the last doorbell.
    doorbell_index: u32,
    /// The index of the latest WQE.
    last_wqe_index: u32,
    /// A WQE that would wrap around the end of the ring is built here, and then copied.
    wrap_buffer: Box<[WqeSegment; MAX_WQE_SIZE / SEGMENT_SIZE]>,
}

impl SqRing {
    /// # Safety
    /// `layout` belongs to a new QP, which outlives every use of the result.
    pub unsafe fn new(layout: RingLayout) -> Self {
        Self {
            layout,
            index_mask: layout.entry_count - 1,
            encoded_qpn: (layout.queue_number << 8).to_be(),
            producer_index: 0,
            doorbell_index: 0,
            last_wqe_index: 0,
            wrap_buffer: Box::default(),
        }
    }

    /// Resets the indices to 0, as the HCA does when the QP moves to RESET.
    pub fn reset_indices(&mut self) {
        self.layout.write_doorbell_record(DBREC_SEND, 0);
        (self.producer_index, self.doorbell_index, self.last_wqe_index) = (0, 0, 0);
    }

    /// Returns the index after the latest WQE.
    #[inline(always)]
    pub fn producer_index(&self) -> u32 {
        self.producer_index
    }

    /// Whether a CQE's `wqe_counter` refers to the latest WQE.
    #[inline(always)]
    pub fn is_last_wqe(&self, wqe_counter: u16) -> bool {
        self.last_wqe_index as u16 == wqe_counter
    }

    #[inline(always)]
    fn get_wqebb(&self, index: u32) -> *mut u8 {
        self.layout.buffer.as_ptr().wrapping_add((index & self.index_mask) as usize * WQEBB_SIZE)
    }

    #[inline(always)]
    fn wraps_around(&self, index: u32, wqebb_count: u32) -> bool {
        wqebb_count > 1 && (index & self.index_mask) + wqebb_count > self.layout.entry_count
    }

    /// Appends a WQE of `segment_count` segments. `write_segments` writes those after `control`.
    ///
    /// # Safety
    /// The WQE is well-formed and has at most [`MAX_WQE_SIZE`] bytes, that much of the ring is free,
    /// and the HCA may access the memory that the WQE refers to.
    #[inline(always)]
    pub unsafe fn append_wqe(
        &mut self,
        control: ControlSegment,
        segment_count: usize,
        write_segments: impl FnOnce(WqeWriter),
    ) {
        debug_assert!(segment_count * SEGMENT_SIZE <= MAX_WQE_SIZE);
        let index = self.producer_index;
        let wqebb_count = if segment_count <= SEGMENTS_PER_WQEBB {
            1
        } else {
            segment_count.div_ceil(SEGMENTS_PER_WQEBB) as u32
        };
        let wraps = self.wraps_around(index, wqebb_count);
        let wqe = if wraps { self.wrap_buffer.as_mut_ptr() } else { self.get_wqebb(index).cast() };
        (self.last_wqe_index, self.producer_index) = (index, index.wrapping_add(wqebb_count));
        // SAFETY: `wqe` has space for the whole WQE, either in the ring or in `wrap_buffer`.
        write_segments(unsafe {
            WqeWriter::new(wqe, control, index as u16, self.encoded_qpn, segment_count as u8)
        });
        if wraps {
            self.copy_wrapped_wqe();
        }
    }

    /// Appends a WQE of one WQEBB. If there is a `doorbell`, rings it; no other WQE is pending then.
    ///
    /// # Safety
    /// The conditions of [`append_wqe`](Self::append_wqe) hold, and the WQE fits one WQEBB.
    #[inline(always)]
    pub unsafe fn append_short_wqe(
        &mut self,
        control: ControlSegment,
        segment_count: usize,
        write_segments: impl FnOnce(WqeWriter),
        doorbell: Option<&mut Doorbell>,
    ) {
        let (index, next_index) = (self.producer_index, self.producer_index.wrapping_add(1));
        let wqe = self.get_wqebb(index);
        (self.last_wqe_index, self.producer_index) = (index, next_index);
        // SAFETY: the WQEBB is free, and the doorbell record is updated before the register is written.
        unsafe {
            let (qpn, segment_count) = (self.encoded_qpn, segment_count as u8);
            write_segments(WqeWriter::new(wqe.cast(), control, index as u16, qpn, segment_count));
            if let Some(doorbell) = doorbell {
                self.doorbell_index = next_index;
                barrier::order_stores_to_device();
                self.layout.write_doorbell_record(DBREC_SEND, next_index & 0xffff);
                doorbell.write_register(wqe, 1);
            }
        }
    }

    #[cold]
    fn copy_wrapped_wqe(&mut self) {
        let wqebb_count = self.producer_index.wrapping_sub(self.last_wqe_index);
        let wqebbs = self.wrap_buffer.as_chunks::<SEGMENTS_PER_WQEBB>().0;
        for (offset, wqebb) in (0..wqebb_count).zip(wqebbs) {
            let destination = self.get_wqebb(self.last_wqe_index.wrapping_add(offset));
            // SAFETY: `destination` is an aligned WQEBB, which the caller of `append_wqe` knows is free.
            unsafe { destination.cast::<[WqeSegment; _]>().write(*wqebb) };
        }
    }

    /// Submits the WQEs since the last doorbell, of which there is at least one. With `signal_last`,
    /// the latest WQE requests a CQE.
    #[inline(always)]
    pub fn ring_doorbell(&mut self, signal_last: bool, doorbell: &mut Doorbell) {
        let last_wqe = self.get_wqebb(self.last_wqe_index);
        if signal_last {
            // SAFETY: the HCA does not read the WQE before the doorbell record includes it.
            unsafe { *last_wqe.add(FM_CE_SE_OFFSET) |= CQ_UPDATE };
        }
        barrier::order_stores_to_device();
        self.layout.write_doorbell_record(DBREC_SEND, self.producer_index & 0xffff);
        let wqebb_count = self.producer_index.wrapping_sub(self.last_wqe_index);
        let fits_blueflame = self.doorbell_index == self.last_wqe_index
            && !self.wraps_around(self.last_wqe_index, wqebb_count);
        self.doorbell_index = self.producer_index;
        let blueflame_wqebbs = if fits_blueflame { wqebb_count as usize } else { 0 };
        // SAFETY: `last_wqe` is a complete WQE, and the doorbell record now includes it.
        unsafe { doorbell.write_register(last_wqe, blueflame_wqebbs) };
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::NonNull;

    use super::super::wqe::{FenceMode, WqeOpcode, count_inline_segments};
    use super::*;

    /// Ordinary memory for a register's two buffers, a ring of four WQEBBs and its doorbell record.
    #[repr(C, align(512))]
    struct MockMemory {
        register: [[u8; 256]; 2],
        ring: [u8; 256],
        doorbell_record: [u32; 2],
    }

    /// Posts each batch of inline sends, given by their lengths, with one doorbell. Every byte of a
    /// send equals its length.
    fn post_batches(has_blueflame: bool, batches: &[&[u8]]) -> MockMemory {
        let mut memory =
            MockMemory { register: [[0; 256]; 2], ring: [0; 256], doorbell_record: [0; 2] };
        let layout = RingLayout {
            buffer: NonNull::from(&mut memory.ring).cast(),
            entry_count: 4,
            doorbell_record: NonNull::from(&mut memory.doorbell_record).cast(),
            queue_number: 7,
        };
        let control = ControlSegment {
            opcode: WqeOpcode::SendImm,
            fence_mode: FenceMode::None,
            signaled: false,
            imm_data: 0,
        };
        // SAFETY: `memory` outlives the ring and the doorbell, no HCA reads it, and each WQE has
        // `segment_count` segments.
        unsafe {
            let mut ring = SqRing::new(layout);
            let register = NonNull::from(&mut memory.register).cast();
            let mut doorbell = Doorbell::new_dedicated(register, has_blueflame);
            for batch in batches {
                for &len in *batch {
                    let data = vec![len; len.into()];
                    let segment_count = 1 + count_inline_segments(data.len());
                    ring.append_wqe(control, segment_count, |mut writer| {
                        writer.write_inline([&data, &[], &[]])
                    });
                }
                ring.ring_doorbell(false, &mut doorbell);
            }
        }
        memory
    }

    /// Whether `buffer` consists of `prefix` followed by zeros.
    fn contains_only(buffer: &[u8; 256], prefix: &[u8]) -> bool {
        buffer.strip_prefix(prefix).is_some_and(|rest| rest.iter().all(|&byte| byte == 0))
    }

    #[test]
    fn blueflame_copies_a_single_wqe_to_alternating_buffers() {
        let MockMemory { register, ring, .. } = post_batches(true, &[&[8], &[100]]);
        assert!(contains_only(&register[0], &ring[..64]));
        assert!(contains_only(&register[1], &ring[64..192]));
        let MockMemory { register, ring, .. } = post_batches(false, &[&[100]]);
        assert!(contains_only(&register[0], &ring[..8]));
    }

    #[test]
    fn batch_rings_one_doorbell_for_its_last_wqe() {
        let MockMemory { register, ring, doorbell_record } = post_batches(true, &[&[8, 9, 10]]);
        assert!(contains_only(&register[0], &ring[128..136]) && contains_only(&register[1], &[]));
        assert_eq!(u32::from_be(doorbell_record[1]), 3);
    }

    #[test]
    fn wqe_wraps_around_the_end_of_the_ring() {
        let MockMemory { register, ring, .. } = post_batches(true, &[&[8, 8, 8], &[108]]);
        assert_eq!((&ring[212..], &ring[..64]), (&[108; 44][..], &[108; 64][..]));
        assert!(contains_only(&register[1], &ring[192..200]));
    }
}
