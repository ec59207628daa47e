//! Arenas: GPU buffers in which a sender's messages wait for a receiver that has mapped them.
//!
//! The proxy, the host thread that performs transfers for GPU streams, matches a message only when the streams reach
//! it, and cannot map memory at that time. So GPU messages pass through an arena, which the sender *offers* by sending
//! its key, and the receiver (the *reader*) maps in advance by CUDA IPC. A message that does not fit is staged through
//! host memory, so that no send waits for another message's receive.

use std::collections::{BTreeMap, HashMap};

use super::wire::ArenaOffer;
use crate::{Peer, Region, RemoteKey};

/// The limit that keeps the first-fit search short.
const MAX_ALLOCATIONS: usize = 1024;
const ALIGNMENT: usize = 256;

/// This proxy's arena.
pub struct LocalArena {
    pub id: u64,
    pub region: Region,
    pub allocator: ArenaAllocator,
    /// The peers that were offered the arena, and whether each has mapped it.
    pub is_mapped_by: HashMap<Peer, bool>,
}

/// The arenas of this proxy's peers. Only application threads unpack and drop their keys, since both call the driver.
#[derive(Default)]
pub struct RemoteArenas {
    /// The offers that have not been mapped yet.
    pub offers: HashMap<Peer, ArenaOffer>,
    /// The keys of the mapped arenas, by arena id.
    pub mapped: HashMap<u64, RemoteKey>,
    /// The keys that are no longer needed.
    pub stale: Vec<RemoteKey>,
}

/// A first-fit allocator of arena ranges. It maps the offset of each range to its end and its reader.
#[derive(Default)]
pub struct ArenaAllocator(BTreeMap<usize, (usize, Peer)>);

impl ArenaAllocator {
    /// Allocates `len` bytes, at least 1, for `reader` in an arena of `capacity` bytes. Returns their offset.
    pub fn allocate(&mut self, reader: Peer, len: usize, capacity: usize) -> Option<usize> {
        let mut start = 0;
        for (&next_start, &(end, _)) in &self.0 {
            if next_start - start >= len {
                break;
            }
            start = end.next_multiple_of(ALIGNMENT);
        }
        let end = start.checked_add(len)?;
        if end > capacity || self.0.len() >= MAX_ALLOCATIONS {
            return None;
        }
        self.0.insert(start, (end, reader));
        Some(start)
    }

    /// Frees the range at `offset` if it is `reader`'s. The acknowledgement of a peer that has ended can arrive after
    /// its range was allocated again.
    pub fn free(&mut self, reader: Peer, offset: usize) {
        if self.0.get(&offset).is_some_and(|&(_, current)| current == reader) {
            self.0.remove(&offset);
        }
    }

    pub fn free_all(&mut self, reader: Peer) {
        self.0.retain(|_, (_, current)| *current != reader);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_ranges_are_reused_in_any_order_and_never_overlap() {
        let (mut allocator, [a, b]) = (ArenaAllocator::default(), [1, 2].map(Peer::from_bits));
        let offsets = [(a, 1), (b, 300), (a, 256), (a, 1)]
            .map(|(reader, len)| allocator.allocate(reader, len, 1024));
        assert_eq!(offsets, [Some(0), Some(256), Some(768), None]);
        allocator.free(a, 256);
        assert_eq!(allocator.allocate(a, 1, 1024), None);
        allocator.free(b, 256);
        assert_eq!([513, 512].map(|len| allocator.allocate(b, len, 1024)), [None, Some(256)]);
        allocator.free_all(a);
        let offsets = [256, 257, 256].map(|len| allocator.allocate(a, len, 1024));
        assert_eq!(offsets, [Some(0), None, Some(768)]);
    }
}
