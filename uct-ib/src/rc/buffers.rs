//! The registered memory of an interface, in one mapping and in this order: receive buffers, send
//! (bounce) buffers, a scratch word that receives unused read and atomic results, and the flush
//! word, which peers read to flush their RDMA writes.

use ucs::{Error, Mapping, Result};
use uct_core::provider::Segment;

use super::{InterfaceConfig, RemoteAddress};
use crate::registration::Registrar;
use crate::verbs::{AccessFlags, MemoryRegion, diagnose_memlock_error};

/// The distance between the scratch word and the flush word, so that each has its own cache line.
const WORD_STRIDE: usize = 64;

pub struct Buffers {
    /// Covers everything except the flush word, and has no remote access.
    _local_mr: MemoryRegion,
    /// Covers the flush word, which is the target of peers' flushes, barriers and keepalive probes.
    flush_mr: MemoryRegion,
    mapping: Mapping,
    lkey: u32,
    stride: usize,
    seg_size: u32,
    header_len: u32,
    receive_buffer_count: u32,
}

impl Buffers {
    pub fn new(registrar: &Registrar, config: &InterfaceConfig) -> Result<Self> {
        let mapping = Mapping::anonymous(config.total_buffer_bytes() + 2 * WORD_STRIDE)?;
        let subject = format!("{}: registering the send and receive buffers", config.port);
        let make_error = |cause| match diagnose_memlock_error(&subject, mapping.len(), &cause) {
            Some(error) => error.with_hint("or lower UCT_IB_RX_QUEUE_LEN and UCT_IB_SEG_SIZE"),
            None => Error::failed(&subject, cause),
        };
        let (pd, start) = (registrar.pd(), mapping.as_ptr());
        let flush_offset = mapping.len() - WORD_STRIDE;
        let flush_access = if config.has_atomics {
            AccessFlags::REMOTE_READ | AccessFlags::REMOTE_ATOMIC
        } else {
            AccessFlags::REMOTE_READ
        };
        // SAFETY: `mapping` outlives both MRs, and is accessed only through raw pointers.
        let (local_mr, flush_mr) = unsafe {
            (
                pd.register_mr(start, flush_offset, AccessFlags::LOCAL_WRITE)
                    .map_err(make_error)?,
                pd.register_mr(start.add(flush_offset), 8, flush_access).map_err(make_error)?,
            )
        };
        Ok(Self {
            lkey: local_mr.lkey(),
            _local_mr: local_mr,
            flush_mr,
            mapping,
            stride: config.buffer_stride(),
            seg_size: config.seg_size,
            header_len: config.send_header_len,
            receive_buffer_count: config.rx_queue_len,
        })
    }

    /// Returns the whole receive buffer `index`.
    #[inline]
    pub fn receive_buffer(&self, index: u32) -> Segment {
        self.make_segment(index as usize * self.stride, self.header_len + self.seg_size)
    }

    /// Returns the first `len` bytes of send buffer `index`.
    #[inline]
    pub fn send_buffer(&self, index: u32, len: usize) -> Segment {
        assert!(len <= self.seg_size as usize);
        self.make_segment((self.receive_buffer_count + index) as usize * self.stride, len as u32)
    }

    /// Returns the first `len` bytes, at most 8, of the word that receives discarded results.
    #[inline]
    pub fn scratch_word(&self, len: u32) -> Segment {
        self.make_segment(self.mapping.len() - 2 * WORD_STRIDE, len)
    }

    /// Returns the address and rkey of the flush word, for peers.
    pub fn flush_address(&self) -> RemoteAddress {
        let address = self.make_segment(self.mapping.len() - WORD_STRIDE, 8).address;
        RemoteAddress { address, rkey: self.flush_mr.rkey() }
    }

    #[inline]
    fn make_segment(&self, offset: usize, len: u32) -> Segment {
        Segment { address: self.mapping.as_ptr() as u64 + offset as u64, len, local_key: self.lkey }
    }
}

/// Returns the memory of `segment` as a slice.
///
/// # Safety
/// `segment` comes from a live [`Buffers`], and nothing else, including the device, accesses that
/// memory during `'a`.
#[inline]
pub unsafe fn as_mut_slice<'a>(segment: Segment) -> &'a mut [u8] {
    // SAFETY: the caller has exclusive access, and an anonymous mapping is initialized with zeros.
    unsafe { std::slice::from_raw_parts_mut(segment.address as *mut u8, segment.len as usize) }
}
