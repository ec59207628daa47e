//! A registered memory region, and the accessors through which the local side reads and writes it.
//!
//! An *incarnation* is the random id of one opened memory domain. A packed key carries it, so that a key of another
//! peer, or of a process that has since restarted, is rejected.

use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use ucs::{Error, ProcessBound, Result};

use super::range::{reject_access, reject_alignment, reject_gpu_memory, resolve_range};
use super::{Access, Domain, KeepAlive, PackedKey, ResolvedLocal, Slice, check_bounds};
use crate::abi::RawRegistered;
use crate::{MemoryType, OpError};

/// The value that owns a region's memory, and frees the memory when dropped.
pub(super) type Backing = Box<dyn Send + Sync>;

/// The address range, memory type and access rights of a region.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub address: usize,
    pub len: usize,
    pub memory: MemoryType,
    pub access: Access,
    /// Whether dropping the region frees the memory. In that case, no caller guarantees that peers have stopped using it.
    pub is_owned: bool,
}

impl Extent {
    pub fn from_vec(bytes: &mut Vec<u8>, access: Access) -> Self {
        let (address, len) = (bytes.as_mut_ptr() as usize, bytes.len());
        Self { address, len, memory: MemoryType::Host, access, is_owned: true }
    }

    #[cold]
    #[inline(never)]
    fn reject(&self, offset: usize, len: usize, access: Access) -> OpError {
        reject_access("local", (offset as u64, len as u64, access), (self.len as u64, self.access))
    }
}

/// Registered memory. Peers can write a region at any time, so it has copying and atomic accessors instead of a slice.
/// A copy that races with a write returns a mix of old and new bytes, so order the two with a signal or a message.
///
/// Clones share the region, which is deregistered after its last clone is dropped and its last operation has completed.
#[derive(Clone)]
#[doc(alias = "memh", alias = "mr")]
pub struct Region(Arc<ProcessBound<RegionState>>);

struct RegionState {
    extent: Extent,
    /// The id in the domain's table of exposed regions, or 0 if peers have no access rights.
    region_id: u64,
    local_key: u32,
    /// The provider's packed key, or `None` if peers must use emulation.
    provider_key: Option<Vec<u8>>,
    // The declaration order makes the drop deregister the memory, then free it, and then release the domain.
    _registration: Option<RawRegistered>,
    _backing: Backing,
    domain: Domain,
}

impl Drop for RegionState {
    fn drop(&mut self) {
        if self.region_id != 0 {
            self.domain.exposed_regions().remove(self.region_id);
        }
    }
}

impl Region {
    pub(super) fn new(
        domain: &Domain,
        extent: Extent,
        registration: Option<RawRegistered>,
        provider_key: Option<Vec<u8>>,
        backing: Backing,
    ) -> Self {
        let is_exposed = extent.access.is_remote();
        Self(Arc::new(ProcessBound::new(RegionState {
            extent,
            region_id: if is_exposed { domain.exposed_regions().insert(extent) } else { 0 },
            local_key: registration.as_ref().map_or(0, |registration| registration.local_key),
            provider_key,
            _registration: registration,
            _backing: backing,
            domain: domain.clone(),
        })))
    }

    /// Returns the packed remote key, which a peer [unpacks](crate::Poster::unpack) to access the region.
    #[doc(alias = "mkey_pack")]
    pub fn key(&self) -> Vec<u8> {
        let Extent { address, len, memory, access, .. } = self.0.extent;
        let key = PackedKey {
            incarnation: self.0.domain.incarnation(),
            region_id: self.0.region_id,
            len: len as u64,
            misalignment: (address % 8) as u8,
            memory,
            access,
            provider_key: self.0.provider_key.as_deref(),
        };
        key.encode()
    }

    /// Returns the region's length in bytes.
    pub fn len(&self) -> usize {
        self.0.extent.len
    }

    /// Returns whether the region's length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the region's memory type.
    pub fn memory(&self) -> MemoryType {
        self.0.extent.memory
    }

    /// Returns the region's local and remote access rights.
    pub fn access(&self) -> Access {
        self.0.extent.access
    }

    /// Returns the region's start address, which is a device pointer for GPU memory.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.extent.address as *mut u8
    }

    /// Returns `range` of the region as the local side of an operation. The operation checks the bounds.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_> {
        let (start, len) = resolve_range(range, self.len());
        Slice::new(self, start, len)
    }

    /// Copies the bytes at `offset` into `destination`.
    pub fn read(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        let len = destination.len();
        let source = self.get_checked_ptr(offset, len, Access::empty())?;
        // SAFETY: `source` is `len` bytes inside this region, and `destination` is `len` writable host bytes.
        unsafe { self.copy_bytes(destination.as_mut_ptr(), source, len) }
    }

    /// Copies `source` into the region at `offset`.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        let len = source.len();
        let destination = self.get_checked_ptr(offset, len, Access::LOCAL_WRITE)?;
        // SAFETY: `destination` is `len` writable bytes inside this region, and `source` is `len` host bytes.
        unsafe { self.copy_bytes(destination, source.as_ptr(), len) }
    }

    /// Returns the 64-bit word at `offset`, which must be aligned and in writable host memory.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64, OpError> {
        // SAFETY: the word is aligned, writable host memory that stays valid while `self` is borrowed.
        self.get_word_ptr(offset).map(|word| unsafe { AtomicU64::from_ptr(word) })
    }

    /// Returns the 32-bit word at `offset`, which must be aligned and in writable host memory.
    #[inline]
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicU32, OpError> {
        // SAFETY: the word is aligned, writable host memory that stays valid while `self` is borrowed.
        self.get_word_ptr(offset).map(|word| unsafe { AtomicU32::from_ptr(word) })
    }

    /// Reads the signal counter at `offset`. Once the counter is *n*, the data of the first *n* puts with a signal is
    /// visible.
    #[inline]
    pub fn signal(&self, offset: usize) -> Result<u64> {
        if self.memory() == MemoryType::Host {
            // Acquire pairs with the release operation that incremented the counter.
            return Ok(self.atomic_u64(offset)?.load(Ordering::Acquire));
        }
        let mut counter = [0; 8];
        self.read(offset, &mut counter).map(|()| u64::from_ne_bytes(counter))
    }

    /// Borrows the whole region without copying.
    ///
    /// # Safety
    /// The region must be host memory, and no peer, operation or thread may write it while the slice lives.
    pub unsafe fn as_slice(&self) -> &[u8] {
        if self.is_empty() {
            &[]
        } else {
            // SAFETY: the region is valid host memory, and nothing writes it while the slice lives.
            unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) }
        }
    }

    pub(super) fn extent(&self) -> &Extent {
        &self.0.extent
    }

    /// Checks that `len` bytes at `offset` are in bounds, and resolves their address and local key.
    #[inline]
    pub(crate) fn resolve(&self, offset: usize, len: usize) -> Result<ResolvedLocal, OpError> {
        let state = &**self.0;
        Ok(ResolvedLocal {
            address: self.get_checked_ptr(offset, len, Access::empty())? as u64,
            len: len as u64,
            incarnation: state.domain.incarnation(),
            local_key: state.local_key,
            memory: state.extent.memory,
            writable: state.extent.access.contains(Access::LOCAL_WRITE),
        })
    }

    pub(crate) fn keep_alive(&self) -> KeepAlive {
        self.0.clone()
    }

    /// Returns a value that all clones of this region share, and that no other live region has.
    #[inline]
    pub(crate) fn instance_id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Returns the address of `len` bytes at `offset`, if they are in bounds and the region has the rights `access`.
    #[inline]
    fn get_checked_ptr(
        &self,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<*mut u8, OpError> {
        if check_bounds(offset as u64, len as u64, self.len() as u64).is_ok()
            && self.access().contains(access)
        {
            Ok(self.as_ptr().wrapping_add(offset))
        } else {
            Err(self.0.extent.reject(offset, len, access))
        }
    }

    /// Returns the address of the `T` at `offset`, if that is aligned, writable host memory.
    #[inline]
    fn get_word_ptr<T>(&self, offset: usize) -> Result<*mut T, OpError> {
        let word = self.get_checked_ptr(offset, size_of::<T>(), Access::LOCAL_WRITE)?;
        if self.memory() != MemoryType::Host {
            Err(reject_gpu_memory())
        } else if word.addr().is_multiple_of(size_of::<T>()) {
            Ok(word.cast())
        } else {
            Err(reject_alignment("local", offset as u64, size_of::<T>() as u64, word as u64))
        }
    }

    /// # Safety
    /// One of the two ranges must lie in this region and the other in host memory, and `destination` must be writable.
    unsafe fn copy_bytes(&self, destination: *mut u8, source: *const u8, len: usize) -> Result<()> {
        match (self.memory(), self.0.domain.accelerator()) {
            _ if len == 0 => Ok(()),
            (MemoryType::Host, _) => {
                // SAFETY: both ranges are `len` valid bytes of host memory, and `destination` is writable.
                unsafe { ucs::copy(source, destination, len) };
                Ok(())
            }
            // SAFETY: both ranges are `len` valid bytes, and `destination` is writable.
            (MemoryType::Gpu, Some(gpu)) => unsafe {
                gpu.copy(destination as usize, source as usize, len)
            },
            (MemoryType::Gpu, None) => Err(Error::unavailable(
                format_args!("copying {len} bytes of GPU memory"),
                "no provider has an accelerator",
            )),
        }
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.extent.fmt(f)
    }
}
