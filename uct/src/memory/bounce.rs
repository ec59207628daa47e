//! The allocator of bounce buffers: the intermediate memory of the worker's GPU protocols, streams and exchanges.
//!
//! Freeing pinned or GPU memory waits for all queued GPU work, so released buffers are cached for reuse:
//!
//! - Pipeline fragments ([`acquire`](BouncePool::acquire)) are cached until the pool is dropped. The pipeline depth
//!   bounds their number, and allocating one never waits for the GPU.
//! - Host buffers of any length ([`acquire_host`](BouncePool::acquire_host)) are cached up to
//!   [`MAX_CACHED_HOST_BYTES`]. A surplus buffer that is pinned goes to [`deferred_free`], which unpins it only in an
//!   explicit call of the program.
//! - Buffers whose key a peer keeps ([`allocate_exported`](BouncePool::allocate_exported)) are never reused.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use ucs::Result;
use uct_core::Access;
use uct_core::provider::ResourceRequest;

use super::{Location, Region};
use crate::sync::lock;
use crate::{Context, deferred_free};

/// The smallest size class, in bytes.
const MIN_BUFFER_LEN: usize = 4096;
/// The largest power-of-two size class, in bytes. A longer buffer is only rounded up to [`MIN_BUFFER_LEN`].
const MAX_POWER_OF_TWO_LEN: usize = 16 << 20;
/// The limit on the total length of the cached buffers at [`Location::Host`].
const MAX_CACHED_HOST_BYTES: usize = 64 << 20;

/// The properties that interchangeable buffers share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SizeClass {
    location: Location,
    /// Whether peers may read the buffer, if it is at [`Location::Host`], or else write it.
    has_remote_access: bool,
    len: usize,
}

/// A worker's bounce buffers. Clones share the pool.
#[derive(Clone)]
pub(crate) struct BouncePool(Arc<PoolState>);

struct PoolState {
    context: Context,
    cache: Mutex<BufferCache>,
}

#[derive(Default)]
struct BufferCache {
    free_lists: HashMap<SizeClass, Vec<Region>>,
    /// The total length of the listed buffers at [`Location::Host`].
    host_bytes: usize,
}

/// A registered buffer that returns to its pool when it is dropped.
pub(crate) struct BounceBuffer {
    /// `None` only while the buffer is being dropped or discarded.
    region: Option<Region>,
    class: SizeClass,
    pool: BouncePool,
}

impl BouncePool {
    pub fn new(context: &Context) -> Self {
        Self(Arc::new(PoolState { context: context.clone(), cache: Mutex::default() }))
    }

    /// Returns a buffer of at least `len` bytes at `location`, with unspecified contents.
    pub fn acquire(&self, location: Location, len: usize) -> Result<BounceBuffer> {
        self.acquire_class(SizeClass::new(location, false, len))
    }

    /// As [`acquire`](Self::acquire), for a buffer in GPU or pinned memory that a peer maps and writes.
    pub fn acquire_put_target(&self, location: Location, len: usize) -> Result<BounceBuffer> {
        self.acquire_class(SizeClass::new(location, true, len))
    }

    /// Returns a host buffer of at least `len` bytes, with unspecified contents, which [`Region::pin`] can pin.
    /// `is_rendezvous_source` says whether a peer may read it during a send. No peer can write it.
    pub fn acquire_host(&self, len: usize, is_rendezvous_source: bool) -> Result<BounceBuffer> {
        self.acquire_class(SizeClass::new(Location::Host, is_rendezvous_source, len))
    }

    /// Allocates exactly `len` zeroed bytes on `gpu`, or in host memory, for peers that keep the key. A peer's mapping
    /// cannot be revoked, so the memory is never cached: a stale key must not reach another user's data.
    ///
    /// Allocating GPU memory here can wait for running kernels, so progress must not call this.
    pub fn allocate_exported(
        &self,
        gpu: Option<u32>,
        len: usize,
        access: Access,
    ) -> Result<Region> {
        match gpu {
            Some(gpu) => self.0.context.allocate_on_gpu(gpu, len, access),
            None => self.0.context.allocate(len, access),
        }
    }

    /// Returns whether [`acquire_put_target`](Self::acquire_put_target) would reuse a buffer instead of allocating one.
    pub fn has_free_put_target(&self, location: Location, len: usize) -> bool {
        let class = SizeClass::new(location, true, len);
        lock(&self.0.cache).free_lists.get(&class).is_some_and(|list| !list.is_empty())
    }

    fn acquire_class(&self, class: SizeClass) -> Result<BounceBuffer> {
        let reused = lock(&self.0.cache).remove_buffer(class);
        let region = reused.map_or_else(|| self.allocate(class), Ok)?;
        Ok(BounceBuffer { region: Some(region), class, pool: self.clone() })
    }

    fn allocate(&self, class: SizeClass) -> Result<Region> {
        let (context, access, len) = (&self.0.context, class.get_access(), class.len);
        let (gpu, request) = match class.location {
            Location::Host => return context.allocate(len, access),
            // A peer cannot map the driver's pinned memory.
            Location::Pinned(gpu) if class.has_remote_access => {
                let region = context.allocate(len, access)?;
                return region.pin(gpu).map(|()| region);
            }
            Location::Pinned(gpu) => (gpu, ResourceRequest::PinnedMemory(len)),
            Location::Gpu(gpu) => (gpu, ResourceRequest::Memory(len)),
        };
        // SAFETY: the request refers to no existing memory.
        let memory = unsafe { context.require_accelerator()?.create_resource(gpu, request) }?;
        let (address, owner) = (memory.handle as *mut u8, Arc::new(memory.owner));
        // SAFETY: `owner` keeps the `len` bytes at `address` valid.
        unsafe { context.register(address, len, access, Some(owner)) }
    }
}

impl SizeClass {
    fn new(location: Location, has_remote_access: bool, len: usize) -> Self {
        let len = match len {
            ..=MAX_POWER_OF_TWO_LEN => len.max(MIN_BUFFER_LEN).next_power_of_two(),
            _ => len.next_multiple_of(MIN_BUFFER_LEN),
        };
        Self { location, has_remote_access, len }
    }

    fn get_access(self) -> Access {
        match self.location {
            _ if !self.has_remote_access => Access::LOCAL_WRITE,
            Location::Host => Access::LOCAL_WRITE | Access::REMOTE_READ,
            _ => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        }
    }
}

impl BufferCache {
    fn remove_buffer(&mut self, class: SizeClass) -> Option<Region> {
        let region = self.free_lists.get_mut(&class)?.pop()?;
        if class.location == Location::Host {
            self.host_bytes -= class.len;
        }
        Some(region)
    }

    /// Caches `region`, or returns it if it must be freed instead.
    fn insert_buffer(&mut self, class: SizeClass, region: Region) -> Option<Region> {
        if class.location == Location::Host {
            // A failed operation leaks its reference if a device or a peer may still access the memory.
            if !region.is_unique() || self.host_bytes + class.len > MAX_CACHED_HOST_BYTES {
                return Some(region);
            }
            self.host_bytes += class.len;
        }
        self.free_lists.entry(class).or_default().push(region);
        None
    }
}

impl BounceBuffer {
    /// Takes the buffer out of circulation, because a peer may still write it.
    pub fn discard(mut self) {
        deferred_free::defer(self.class.len, self.region.take());
    }
}

impl std::ops::Deref for BounceBuffer {
    type Target = Region;

    fn deref(&self) -> &Region {
        self.region.as_ref().expect("the region is present until the buffer is dropped")
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        if let Some(region) = self.region.take() {
            // The lock is released first, because the region's destructor can run the program's deferred ones.
            let surplus = lock(&self.pool.0.cache).insert_buffer(self.class, region);
            drop(surplus);
        }
    }
}

#[cfg(all(test, feature = "tcp"))]
mod tests {
    use super::*;

    fn create_pool() -> BouncePool {
        BouncePool::new(&Context::from_env().unwrap())
    }

    #[test]
    fn host_buffers_are_reused_only_with_the_same_access() {
        let pool = create_pool();
        let key = pool.acquire_host(5000, true).unwrap().key().to_vec();
        let private = pool.acquire_host(5000, false).unwrap();
        assert_ne!(private.key(), key);
        assert!(!private.access().contains(Access::REMOTE_READ));
        assert_eq!(pool.acquire_host(8192, true).unwrap().key(), key);
    }

    #[test]
    fn referenced_host_buffers_are_not_reused() {
        let pool = create_pool();
        let reference = Region::clone(&pool.acquire_host(1, true).unwrap());
        assert_ne!(pool.acquire_host(1, true).unwrap().key(), reference.key());
    }

    #[test]
    fn large_host_buffers_have_their_own_length_and_are_cached_up_to_the_limit() {
        let (pool, len) = (create_pool(), MAX_POWER_OF_TWO_LEN + MIN_BUFFER_LEN);
        let buffers = [(); 5].map(|()| pool.acquire_host(len - 1, false).unwrap());
        assert_eq!(buffers[0].len(), len);
        drop(buffers);
        assert_eq!(lock(&pool.0.cache).host_bytes, MAX_CACHED_HOST_BYTES / len * len);
    }
}
