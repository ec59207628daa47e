//! The regions that RMA cases use, with a copy of their expected contents.

use uct_core::provider::ResourceRequest;
use uct_core::{Access, Direction, MemoryType, Region, Remote, RemoteKey, Slice};
use uct_test_support::{assert_bytes, pattern, read_region};

use crate::layout::Block;
use crate::side::Side;

/// All access rights: `REMOTE_ATOMIC` includes the others.
pub const FULL_ACCESS: Access = Access::REMOTE_ATOMIC;

/// Who allocates a region's memory. A transport may reach the two kinds by different routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// The memory domain allocates the memory.
    Allocated,
    /// The test allocates the memory, and registers it.
    Registered,
}

pub const MEMORY_KINDS: [MemoryKind; 2] = [MemoryKind::Allocated, MemoryKind::Registered];

impl Side {
    /// Creates a region of the case's memory type that contains `bytes`.
    pub fn create_region(&self, memory_kind: MemoryKind, access: Access, bytes: &[u8]) -> Region {
        self.create_region_in(self.memory_type, memory_kind, access, bytes)
    }

    fn create_region_in(
        &self,
        memory_type: MemoryType,
        memory_kind: MemoryKind,
        access: Access,
        bytes: &[u8],
    ) -> Region {
        /// Makes a registered region start in the middle of a page and of a cache line.
        const OFFSET: usize = 24;
        let access = access | Access::LOCAL_WRITE;
        let region = match memory_kind {
            MemoryKind::Allocated => self.domain.allocate(bytes.len(), memory_type, access),
            MemoryKind::Registered => {
                let base = self.leak_memory(memory_type, OFFSET + bytes.len());
                // SAFETY: the range is inside an allocation that is never freed and that no reference covers.
                unsafe { self.domain.register(base.add(OFFSET), bytes.len(), access) }
            }
        };
        let region = region.unwrap();
        assert_eq!((region.len(), region.memory()), (bytes.len(), memory_type));
        region.write(0, bytes).unwrap();
        region
    }

    /// Allocates `len` zeroed bytes that are aligned to 8 bytes and never freed.
    fn leak_memory(&self, memory_type: MemoryType, len: usize) -> *mut u8 {
        if memory_type == MemoryType::Host {
            return vec![0_u64; len.div_ceil(8)].leak().as_mut_ptr().cast();
        }
        let accelerator = self.registry.accelerator().unwrap();
        // SAFETY: a `Memory` request contains no pointer.
        let resource = unsafe { accelerator.create_resource(0, ResourceRequest::Memory(len)) };
        Box::leak(Box::new(resource.unwrap())).handle as *mut u8
    }
}

/// One side's two regions for puts and gets.
///
/// Both sides post the same operations, so this side's own posts determine what its target region must contain.
pub struct RmaBuffers {
    /// The source of this side's puts, and the destination of its gets.
    pub local: Region,
    /// The region that the peer's puts and gets access.
    pub target: Region,
    /// The key of the peer's target region.
    pub key: RemoteKey,
    /// The initial contents of `local`.
    pub local_data: Vec<u8>,
    /// The initial contents of the peer's local region.
    pub peer_local_data: Vec<u8>,
    /// The initial contents of the peer's target region.
    pub peer_target_data: Vec<u8>,
    expected_local: Vec<u8>,
    expected_target: Vec<u8>,
    memory_kind: MemoryKind,
}

impl RmaBuffers {
    /// Creates both regions with `len` bytes of the case's memory type, and exchanges keys with the peer.
    pub fn new(side: &mut Side, memory_kind: MemoryKind, len: usize) -> Self {
        Self::with_local_type(side, side.memory_type, memory_kind, len)
    }

    /// Like [`Self::new`], with the local region in memory of `local_type`.
    pub fn with_local_type(
        side: &mut Side,
        local_type: MemoryType,
        memory_kind: MemoryKind,
        len: usize,
    ) -> Self {
        let make_patterns = |(seed, peer_seed)| (pattern(seed, len), pattern(peer_seed, len));
        let (local_data, peer_local_data) = make_patterns(side.get_seeds(100));
        let (expected_target, peer_target_data) = make_patterns(side.get_seeds(200));
        let local =
            side.create_region_in(local_type, memory_kind, Access::LOCAL_WRITE, &local_data);
        let target = side.create_region(memory_kind, FULL_ACCESS, &expected_target);
        let key = side.exchange_keys(&target);
        assert_eq!(
            (key.len(), key.memory(), key.access()),
            (len as u64, side.memory_type, FULL_ACCESS)
        );
        Self {
            local,
            target,
            key,
            expected_local: local_data.clone(),
            local_data,
            peer_local_data,
            peer_target_data,
            expected_target,
            memory_kind,
        }
    }

    pub fn local_slice(&self, block: Block) -> Slice<'_> {
        self.local.slice(block.local_range())
    }

    pub fn remote_address(&self, block: Block) -> Remote<'_> {
        self.key.at(block.remote as u64)
    }

    /// Updates the expected contents for a transfer of `block` that both sides post.
    pub fn expect_transfer(&mut self, direction: Direction, block: Block) {
        let (local, remote) = (block.local_range(), block.remote_range());
        match direction {
            Direction::Put => {
                self.expected_target[remote].copy_from_slice(&self.peer_local_data[local])
            }
            Direction::Get => {
                self.expected_local[local].copy_from_slice(&self.peer_target_data[remote])
            }
        }
    }

    /// Updates the expected contents for a write of `bytes` at `offset` of the target region.
    pub fn expect_target_bytes(&mut self, offset: usize, bytes: &[u8]) {
        self.expected_target[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Posts a zero-copy transfer of `block`, updates the expected contents, and returns the operation's token.
    #[track_caller]
    pub fn post_transfer(&mut self, side: &mut Side, direction: Direction, block: Block) -> u64 {
        self.expect_transfer(direction, block);
        let (local, remote) = (self.local_slice(block), self.remote_address(block));
        side.post(self.key.endpoint(), |poster, token| match direction {
            Direction::Put => poster.put_from(local, remote, token),
            Direction::Get => poster.get_into(local, remote, token),
        })
    }

    /// Compares the current contents of the target region with the expected contents.
    #[track_caller]
    pub fn check_target(&self) {
        let subject = format!("the target region ({:?}, {:?})", self.memory_kind, self.key.route());
        assert_bytes(&read_region(&self.target), &self.expected_target, subject);
    }

    /// Waits for the operations of both sides, and compares both regions with the expected contents.
    #[track_caller]
    pub fn verify(&self, side: &mut Side) {
        side.wait_all();
        let subject = format!("the local region ({:?}, {:?})", self.memory_kind, self.key.route());
        assert_bytes(&read_region(&self.local), &self.expected_local, subject);
        side.flush(self.key.endpoint());
        side.barrier();
        self.check_target();
        side.barrier();
    }
}
