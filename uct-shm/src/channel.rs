//! The messages of one connection, as records in its rings.
//!
//! A receiver may be waiting for the first message that is sent after a progress call, so that message
//! is laid out for latency: it shares no cache line with the next record. The messages after it form
//! a burst, and are packed for message rate.

use std::hint::select_unpredictable;
use std::sync::Arc;

use uct_core::OpError;
use uct_core::provider::{EndpointId, Events, PeerProcess};

use crate::pool::{self, ChunkLeases, Pool};
use crate::prefetch::{CACHE_LINE, iterate_lines, prefetch_for_read, prefetch_for_write};
use crate::ring::{Consumer, Producer, RingMemory};
use crate::segment::{ConnectionSegment, InterfaceSegment, MAX_INLINE_LEN, Ring};

/// A record's header has the length in bits 0 to 15, the handler id in bits 16 to 23, and either
/// `INLINE` or `POOLED`. With `INLINE`, the payload follows the header in the ring.
const INLINE: u64 = 1 << 24;
/// The payload is in the sender's pool, at the offset in bits 32 to 63.
const POOLED: u64 = 1 << 25;
/// The message is the first since a progress call. If it is inline, the next record starts a new cache line.
const FIRST: u64 = 1 << 26;
/// The header bits that hold `INLINE`, `POOLED` and `FIRST`.
const KIND_MASK: u64 = 0xff << 24;
const HANDLER_MASK: u64 = 0xff << 16;
const _: () = assert!(pool::CHUNK_LEN <= u16::MAX as usize && pool::POOL_LEN <= u32::MAX as usize);

const WORDS_PER_LINE: u64 = Ring::WORDS_PER_LINE;
/// How far ahead of the head a burst prefetches the ring for writing.
const PREFETCH_DISTANCE_WORDS: u64 = 5 * WORDS_PER_LINE;
/// How much of a pooled message is prefetched. The hardware prefetcher covers a longer copy.
const MAX_PREFETCH_LEN: usize = 2048;
/// The poll budget: how much of the ring and of the pool one progress call consumes. The sender can
/// reuse only released memory, so a small budget keeps both sides busy.
const BUDGET_WORDS: u64 = Ring::WORD_COUNT / 4;
const BUDGET_POOLED_BYTES: usize = 16 << 10;

/// The number of progress calls on an interface, modulo 2^32.
pub type ProgressCount = u32;

/// The reason why [`Channel::receive`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveStatus {
    /// The ring is empty.
    Empty,
    /// The ring is empty, and the sender may still be in a burst.
    EmptyMidBurst,
    /// The poll budget is used up, and more records may be waiting.
    BudgetExhausted,
}

pub struct Channel {
    pub outbound: Producer<Ring>,
    pub inbound: Consumer<Ring>,
    /// The progress count at the last send.
    pub last_send_progress_count: ProgressCount,
    /// Whether the last poll found the inbound ring empty.
    was_idle: bool,
    pub leases: ChunkLeases,
    /// The peer's doorbell and pool.
    pub peer_segment: Arc<InterfaceSegment>,
    segment: ConnectionSegment,
    is_server: bool,
}

impl Channel {
    pub fn new(
        segment: ConnectionSegment,
        peer_segment: Arc<InterfaceSegment>,
        is_server: bool,
        has_membarrier: bool,
    ) -> Self {
        // SAFETY: the channel owns the segment, and no ring outlives it.
        let (outbound, inbound) = unsafe { (segment.ring(is_server), segment.ring(!is_server)) };
        Self {
            outbound: Producer::new(outbound, has_membarrier),
            inbound: Consumer::new(inbound, has_membarrier),
            last_send_progress_count: 0,
            was_idle: false,
            leases: ChunkLeases::default(),
            peer_segment,
            segment,
            is_server,
        }
    }

    /// Describes the peer, whose process id is `pid`, with the connection's control blocks.
    pub fn describe_peer(&self, pid: Option<i32>) -> PeerProcess {
        PeerProcess {
            pid,
            local_block: self.segment.control_block(self.is_server),
            remote_block: self.segment.control_block(!self.is_server),
            owner: Box::new(self.segment.clone()),
        }
    }

    /// Returns whether a message of `len` bytes can be sent now.
    #[inline]
    pub fn has_capacity(&mut self, pool: &mut Pool, len: usize) -> bool {
        if len <= MAX_INLINE_LEN {
            self.outbound.has_capacity(count_words(len) + WORDS_PER_LINE)
        } else {
            self.reserve(pool, len).is_some()
        }
    }

    /// Returns whether an inline message of any length fits, without loading the receiver's tail.
    #[inline(always)]
    pub fn fits_any_inline(&self) -> bool {
        self.outbound.cached_free_words() >= PREFETCH_DISTANCE_WORDS + 3 * WORDS_PER_LINE
    }

    /// Returns the ring memory for a message of up to `capacity` bytes. The caller has checked that
    /// the message fits.
    #[inline(always)]
    pub fn inline_buffer(&mut self, capacity: usize) -> &mut [u8] {
        assert!(capacity <= MAX_INLINE_LEN);
        let start = self.outbound.memory.payload(self.outbound.head());
        // SAFETY: the ring's padding provides `MAX_INLINE_LEN` bytes after any header, and the peer does
        // not access them until the record is published.
        unsafe { std::slice::from_raw_parts_mut(start, capacity) }
    }

    /// Prefetches for writing the ring lines that a burst of messages of `len` bytes will soon need.
    #[inline(always)]
    fn prefetch_outbound_lines(&self, len: usize) {
        if self.fits_any_inline() {
            let ahead =
                self.outbound.memory.payload(self.outbound.head() + PREFETCH_DISTANCE_WORDS);
            prefetch_for_write(ahead);
            if len >= CACHE_LINE {
                prefetch_for_write(ahead.wrapping_add(CACHE_LINE));
            }
        }
    }

    /// Publishes the first `len` bytes of the [inline buffer](Self::inline_buffer).
    /// Returns whether to ring the peer's doorbell.
    #[inline(always)]
    pub fn publish_inline(&mut self, progress_count: ProgressCount, id: u8, len: usize) -> bool {
        if self.last_send_progress_count == progress_count {
            self.prefetch_outbound_lines(len);
            return self.outbound.publish(INLINE | encode_header(id, len), count_words(len));
        }
        self.last_send_progress_count = progress_count;
        let head = self.outbound.head();
        let padded_words = end_of_aligned_record(head, len) - head - 1;
        self.outbound.publish_aligned(INLINE | FIRST | encode_header(id, len), padded_words)
    }

    /// Packs and sends an inline message, which the caller has checked to fit. Returns whether to ring
    /// the peer's doorbell.
    #[inline(always)]
    pub fn send_packed_inline(
        &mut self,
        progress_count: ProgressCount,
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> bool {
        let len = pack(self.inline_buffer(capacity));
        if len != Some(capacity) {
            self.outbound.invalidate_cleared_lines();
        }
        len.is_some_and(|len| self.publish_inline(progress_count, id, len))
    }

    /// Packs and sends a message through the local pool. Returns whether to ring the peer's doorbell,
    /// or `None` if the ring or the pool is full.
    pub fn send_pooled(
        &mut self,
        progress_count: ProgressCount,
        (local_segment, pool): (&InterfaceSegment, &mut Pool),
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Option<bool> {
        assert!(capacity <= pool::CHUNK_LEN);
        let offset = self.reserve(pool, capacity)?;
        let in_burst =
            std::mem::replace(&mut self.last_send_progress_count, progress_count) == progress_count;
        if in_burst && capacity <= MAX_PREFETCH_LEN {
            let ahead = offset + capacity.max(MAX_PREFETCH_LEN / 2);
            let chunk_end = (offset + 1).next_multiple_of(pool::CHUNK_LEN);
            iterate_lines(local_segment.pool(), ahead..chunk_end.min(ahead + capacity))
                .for_each(prefetch_for_write);
        }
        // SAFETY: the reserved bytes are in the pool, and no peer reads them until they are published.
        let buffer =
            unsafe { std::slice::from_raw_parts_mut(local_segment.pool().add(offset), capacity) };
        Some(pack(buffer).is_some_and(|len| {
            self.leases.commit(len, self.outbound.head() + 1);
            let kind = if in_burst { POOLED } else { POOLED | FIRST };
            self.outbound.publish(kind | encode_header(id, len) | (offset as u64) << 32, 0)
        }))
    }

    #[inline]
    fn reserve(&mut self, pool: &mut Pool, len: usize) -> Option<usize> {
        self.outbound
            .has_capacity(0)
            .then(|| self.leases.reserve(pool, len, || self.outbound.load_tail()))?
    }

    /// Polls the inbound ring, and returns whether there is nothing to read or release.
    #[inline(always)]
    pub fn poll_idle(&mut self) -> bool {
        let header = self.inbound.peek_header();
        self.prefetch_reply_line(header);
        let idle = header == 0 && self.inbound.is_released();
        self.was_idle |= idle;
        idle
    }

    /// If `header` starts a one-line message that found this side idle, prefetches the outbound line
    /// for the likely reply, so that the transfer overlaps the message's handler. After a longer
    /// message, the peer's polling would take the line back before the reply is written.
    #[inline(always)]
    fn prefetch_reply_line(&self, header: u64) {
        let expected = self.was_idle & is_first_inline(header, CACHE_LINE - 8);
        let reply = self.outbound.memory.word(self.outbound.head()).as_ptr().cast_const().cast();
        // A branch would be mispredicted exactly when a message arrives.
        let line = select_unpredictable(expected, reply, std::ptr::from_ref(self).cast());
        prefetch_for_write(line);
    }

    /// Reports the next message, if it is an inline one that this side has been waiting for: it is the first since the
    /// sender's progress call, and the previous poll found the ring empty. Returns whether it has.
    #[inline(always)]
    pub fn receive_awaited(&mut self, endpoint: EndpointId, events: &mut Events<'_>) -> bool {
        let header = self.inbound.peek_header();
        let is_awaited = self.was_idle && is_first_inline(header, MAX_INLINE_LEN);
        if is_awaited {
            self.was_idle = false;
            self.receive_first_inline(header, endpoint, events);
        }
        is_awaited
    }

    /// Reports the next record, whose `header` satisfies [`is_first_inline`] for `MAX_INLINE_LEN`.
    #[inline(always)]
    fn receive_first_inline(&mut self, header: u64, endpoint: EndpointId, events: &mut Events<'_>) {
        let (position, len) = (self.inbound.position(), header as u16 as usize);
        let start = self.inbound.memory.payload(position);
        iterate_lines(start, CACHE_LINE - 8..len).for_each(prefetch_for_read);
        // SAFETY: the ring's padding provides `len <= MAX_INLINE_LEN` bytes after any header. The peer does not write
        // them until the next `progress` or `arm` releases them.
        unsafe {
            events.message(endpoint, (header >> 16) as u8, std::slice::from_raw_parts(start, len))
        };
        self.inbound.advance_to(end_of_aligned_record(position, len));
    }

    /// Reports up to `max_messages` messages, within the poll budget.
    #[inline(always)]
    pub fn receive(
        &mut self,
        endpoint: EndpointId,
        events: &mut Events<'_>,
        mut max_messages: usize,
    ) -> Result<ReceiveStatus, OpError> {
        let (ring, was_idle) = (self.inbound.memory, std::mem::take(&mut self.was_idle));
        let (budget_end, mut pooled_len, mut status) =
            (self.inbound.position() + BUDGET_WORDS, 0, ReceiveStatus::Empty);
        while max_messages > 0
            && self.inbound.position() < budget_end
            && pooled_len < BUDGET_POOLED_BYTES
        {
            let (mut position, header) = (self.inbound.position(), self.inbound.peek_header());
            let (id, len, offset) =
                ((header >> 16) as u8, header as u16 as usize, (header >> 32) as usize);
            // SAFETY: each use below checks that the `len` bytes are within a mapping that the channel
            // owns. The peer does not write them until the next `progress` or `arm` releases them.
            let bytes = |start: *mut u8| unsafe { std::slice::from_raw_parts(start, len) };
            match header & KIND_MASK {
                _ if header == 0 => return Ok(status),
                INLINE if len <= MAX_INLINE_LEN && offset == 0 => {
                    // While the headers are identical, the next position does not depend on a load, so the
                    // processor can speculate ahead.
                    let next = || {
                        (position < budget_end && ring.load_header(position) == header).then(|| {
                            let start = ring.payload(position);
                            position += 1 + count_words(len);
                            (id, bytes(start))
                        })
                    };
                    // SAFETY: the message stays valid until the next `progress` or `arm` releases it.
                    let message_count = unsafe { events.messages(endpoint, max_messages, next) };
                    // The count is zero only if the peer has overwritten a published header.
                    max_messages -= message_count.max(1);
                }
                _ if is_first_inline(header, MAX_INLINE_LEN) => {
                    self.receive_first_inline(header, endpoint, events);
                    (position, max_messages) = (self.inbound.position(), max_messages - 1);
                }
                kind if kind & !FIRST == POOLED
                    && len <= pool::CHUNK_LEN
                    && offset + len <= pool::POOL_LEN =>
                {
                    let start = self.peer_segment.pool().wrapping_add(offset);
                    if was_idle {
                        iterate_lines(start, 0..len.min(MAX_PREFETCH_LEN))
                            .for_each(prefetch_for_read);
                    }
                    // SAFETY: the message stays valid until the next `progress` or `arm` releases it.
                    unsafe { events.message(endpoint, id, bytes(start)) };
                    (position, max_messages, pooled_len) =
                        (position + 1, max_messages - 1, pooled_len + len);
                }
                _ => return Err(OpError::Protocol),
            }
            self.inbound.advance_to(position);
            status = if header & FIRST == 0 {
                ReceiveStatus::EmptyMidBurst
            } else {
                ReceiveStatus::Empty
            };
        }
        Ok(ReceiveStatus::BudgetExhausted)
    }
}

#[inline]
fn encode_header(id: u8, len: usize) -> u64 {
    u64::from(id) << 16 | len as u64
}

/// Returns whether `header` is that of an inline message of at most `max_len` bytes, which starts a burst.
#[inline(always)]
fn is_first_inline(header: u64, max_len: usize) -> bool {
    (header & !HANDLER_MASK).wrapping_sub(INLINE | FIRST) <= max_len as u64
}

#[inline]
fn count_words(len: usize) -> u64 {
    (len as u64 + 7) >> 3
}

#[inline]
fn end_of_aligned_record(position: u64, len: usize) -> u64 {
    (position + 1 + count_words(len)).next_multiple_of(WORDS_PER_LINE)
}

#[cfg(test)]
mod tests {
    use std::mem::MaybeUninit;

    use super::*;
    use crate::ring::WakePolicy;

    fn create_pair() -> [Channel; 2] {
        let (rings, file) = ConnectionSegment::create().unwrap();
        let peer_segment = Arc::new(InterfaceSegment::create().unwrap().0);
        [(rings, true), (ConnectionSegment::map(file).unwrap(), false)]
            .map(|(rings, is_server)| Channel::new(rings, peer_segment.clone(), is_server, false))
    }

    #[test]
    fn stale_payload_is_never_read_as_a_header() {
        let ([mut sender, mut receiver], mut pool, mut progress_count) =
            (create_pair(), Pool::default(), 0);
        for n in 0..20_000_usize {
            // Runs of aligned records and of bursts. Some write more than they send, and some send nothing.
            let (capacity, mode) = (n * 37 % (MAX_INLINE_LEN + 1), n / 300 % 4);
            let len = if mode == 3 { (n % 7 > 0).then_some(capacity / 5) } else { Some(capacity) };
            progress_count += ProgressCount::from(mode != 1 || n % 5 == 0);
            assert!(sender.has_capacity(&mut pool, capacity));
            sender.send_packed_inline(progress_count, 7, capacity, |buffer| {
                buffer.fill(0xff);
                len
            });
            let mut slots = [MaybeUninit::uninit(); 4];
            let mut events = Events::new(&mut slots);
            receiver.receive(EndpointId(0), &mut events, 4).unwrap();
            assert!(events.as_slice().iter().map(|event| event.len as usize).eq(len));
            let _ = receiver.inbound.release(WakePolicy::Immediate);
            assert!(receiver.poll_idle());
        }
    }

    #[test]
    fn deferred_wake_up_comes_with_the_last_record() {
        let [mut sender, mut receiver] = create_pair();
        for progress_count in 1..=3 {
            sender.send_packed_inline(progress_count, 7, 0, |_| Some(0));
        }
        let _ = sender.outbound.park();
        let doorbells = [(); 3].map(|()| {
            let mut slots = [MaybeUninit::uninit()];
            receiver.receive(EndpointId(0), &mut Events::new(&mut slots), 1).unwrap();
            receiver.inbound.release(WakePolicy::WhenEmpty)
        });
        assert_eq!(doorbells, [false, false, true]);
    }

    #[test]
    fn a_record_that_points_outside_its_memory_is_rejected() {
        let past_the_pool = POOLED | 64 | (pool::POOL_LEN as u64 - 63) << 32;
        for header in [
            INLINE | (MAX_INLINE_LEN as u64 + 1),
            INLINE | FIRST | (MAX_INLINE_LEN as u64 + 1),
            INLINE | FIRST | 1 << 32,
            POOLED | (pool::CHUNK_LEN as u64 + 1),
            past_the_pool,
            8,
        ] {
            let [mut sender, mut receiver] = create_pair();
            assert!(receiver.poll_idle());
            let _ = sender.outbound.publish(header, 0);
            let mut slots = [MaybeUninit::uninit(); 4];
            let mut events = Events::new(&mut slots);
            assert!(!receiver.receive_awaited(EndpointId(0), &mut events));
            assert_eq!(receiver.receive(EndpointId(0), &mut events, 4), Err(OpError::Protocol));
            assert!(events.as_slice().is_empty());
        }
    }
}
