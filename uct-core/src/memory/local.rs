//! The local side of a zero-copy operation: owned buffers, and slices of regions.

use std::ops::{Deref, DerefMut, RangeBounds};

use super::range::{reject_gpu_memory, resolve_range};
use super::{KeepAlive, Region, check_bounds};
use crate::{MemoryType, OpError};

/// Bytes that one operation at a time owns. Convert a `Vec<u8>` to a buffer, or use
/// [`Domain::register_buffer`](super::Domain::register_buffer) if the transport needs registered memory.
#[derive(Debug, Default)]
pub struct Buffer {
    /// This field is declared first, so that the memory is deregistered before `bytes` frees it.
    registration: Option<Region>,
    bytes: Vec<u8>,
    /// The offset of the selected range in `bytes`.
    start: usize,
    /// The length of the selected range.
    len: usize,
}

impl Buffer {
    pub(super) fn new(bytes: Vec<u8>, registration: Option<Region>) -> Self {
        Self { registration, start: 0, len: bytes.len(), bytes }
    }

    /// Selects the range that operations transfer and that the buffer dereferences to. `range` is relative to the whole
    /// buffer, not to the previous selection.
    pub fn select(&mut self, range: impl RangeBounds<usize>) -> Result<(), OpError> {
        let (start, len) = resolve_range(range, self.bytes.len());
        let buffer_len = self.bytes.len();
        check_bounds(start as u64, len as u64, buffer_len as u64).map_err(|error| {
            error.record_arguments(format_args!(
                "offset={start}, length={len}, buffer_length={buffer_len}"
            ))
        })?;
        (self.start, self.len) = (start, len);
        Ok(())
    }

    /// Deregisters the buffer, and returns all of its bytes.
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(bytes, None)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..][..self.len]
    }
}

/// A byte range of a [`Region`], or of unregistered host memory. An operation on a slice keeps the region alive.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a> {
    pub(crate) region: Option<&'a Region>,
    /// The offset in `region`, or the address if there is no region.
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl<'a> Slice<'a> {
    #[inline]
    pub(crate) fn new(region: &'a Region, start: usize, len: usize) -> Self {
        Self { region: Some(region), start, len }
    }

    /// Creates a slice of `len` bytes of unregistered host memory at `start`.
    ///
    /// # Safety
    /// The memory must stay valid, writable if an operation writes it, and free of conflicting Rust references, until
    /// every operation on the slice has completed or its interface has been dropped. If a completion reports
    /// [`quarantined`](crate::Completion::quarantined), these conditions must hold forever.
    #[inline]
    pub unsafe fn raw(start: *mut u8, len: usize) -> Self {
        Self { region: None, start: start as usize, len }
    }

    /// Returns the slice's offset in its region, and its length.
    #[inline]
    pub fn extent(&self) -> (usize, usize) {
        (self.start, self.len)
    }

    /// Checks the bounds, and resolves the address and the local key.
    #[inline]
    pub(crate) fn resolve(&self) -> Result<ResolvedLocal, OpError> {
        self.region.map_or(Ok(ResolvedLocal::unregistered(self.start, self.len)), |region| {
            region.resolve(self.start, self.len)
        })
    }

    pub(crate) fn keep_alive(&self) -> Option<KeepAlive> {
        self.region.map(Region::keep_alive)
    }
}

/// The local memory of a zero-copy operation: a [`Buffer`], a `Vec<u8>` or a [`Slice`].
#[derive(Debug)]
pub enum Memory<'a> {
    /// The operation owns the buffer, and returns it in the completion.
    Owned(Buffer),
    /// The operation shares the memory with the caller.
    Shared(Slice<'a>),
}

impl From<Buffer> for Memory<'_> {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self::Owned(buffer)
    }
}

impl From<Vec<u8>> for Memory<'_> {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self::Owned(bytes.into())
    }
}

impl<'a> From<Slice<'a>> for Memory<'a> {
    #[inline]
    fn from(slice: Slice<'a>) -> Self {
        Self::Shared(slice)
    }
}

impl Memory<'_> {
    /// Checks the bounds, and resolves the address and the local key.
    #[inline]
    pub(crate) fn resolve(&mut self) -> Result<ResolvedLocal, OpError> {
        match self {
            Self::Shared(slice) => slice.resolve(),
            Self::Owned(Buffer { registration: Some(region), start, len, .. }) => {
                region.resolve(*start, *len)
            }
            Self::Owned(Buffer { bytes, start, len, .. }) => {
                Ok(ResolvedLocal::unregistered(bytes.as_mut_ptr() as usize + *start, *len))
            }
        }
    }

    #[inline]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Owned(buffer) => Some(buffer),
            Self::Shared(_) => None,
        }
    }
}

/// A range of local memory whose bounds have been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ResolvedLocal {
    pub address: u64,
    pub len: u64,
    /// The random id of the domain that `local_key` belongs to, or 0 for unregistered memory.
    pub incarnation: u64,
    pub local_key: u32,
    pub memory: MemoryType,
    pub writable: bool,
}

impl ResolvedLocal {
    #[inline]
    fn unregistered(address: usize, len: usize) -> Self {
        Self {
            address: address as u64,
            len: len as u64,
            incarnation: 0,
            local_key: 0,
            memory: MemoryType::Host,
            writable: true,
        }
    }

    /// Checks that the CPU can read the memory.
    #[inline]
    pub fn check_host_readable(self) -> Result<Self, OpError> {
        match self.memory {
            MemoryType::Host => Ok(self),
            MemoryType::Gpu => Err(reject_gpu_memory()),
        }
    }

    /// Checks that the CPU can write the memory.
    #[inline]
    pub fn check_host_writable(self) -> Result<Self, OpError> {
        self.check_writable()?.check_host_readable()
    }

    /// Checks that the memory's region has [`LOCAL_WRITE`](crate::Access::LOCAL_WRITE).
    #[inline]
    pub fn check_writable(self) -> Result<Self, OpError> {
        if self.writable {
            return Ok(self);
        }
        let arguments = format_args!("local memory: read-only, required_access=LOCAL_WRITE");
        Err(OpError::AccessDenied.record_arguments(arguments))
    }
}
