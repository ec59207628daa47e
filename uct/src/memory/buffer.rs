//! The local buffer of an operation.

use std::borrow::Cow;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use uct_core::{Access, MemoryType, OpError};

use super::{ImportedKey, Region, ScatterTarget, WeakRegion};
use crate::{Context, Failure};

/// A byte range of a [`Region`]. An operation on a slice keeps the region alive.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a> {
    pub(crate) region: &'a Region,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Slice<'_> {
    /// Checks that the range lies inside the region, and that the region is writable if `is_written`.
    #[inline]
    pub(crate) fn check(&self, is_written: bool) -> Result<(), OpError> {
        match self.start.checked_add(self.len) {
            _ if is_written && !self.region.access().contains(Access::LOCAL_WRITE) => {
                Err(self.reject(OpError::AccessDenied))
            }
            Some(end) if end <= self.region.len() => Ok(()),
            _ => Err(self.reject(OpError::OutOfBounds)),
        }
    }

    #[cold]
    #[inline(never)]
    fn reject(self, code: OpError) -> OpError {
        code.record_arguments(format_args!("local memory: {}", self.format_arguments(code)))
    }

    #[cold]
    pub(super) fn describe_error(&self, code: OpError) -> Failure {
        Failure::new(code, format_args!("local memory: {code}: {}", self.format_arguments(code)))
    }

    fn format_arguments(&self, code: OpError) -> String {
        let (offset, region_length) = (self.start as u64, self.region.len() as u64);
        format_range(code, offset, self.len as u64, region_length, self.region.access())
    }
}

/// Formats a range of a region that a check has rejected with `code`. It includes `access` only if that is the cause.
pub(super) fn format_range(
    code: OpError,
    offset: u64,
    length: u64,
    region_length: u64,
    access: Access,
) -> String {
    let range = format!("offset={offset}, length={length}, region_length={region_length}");
    if code == OpError::AccessDenied { format!("{range}, access={access}") } else { range }
}

/// The buffer that a send or a put reads.
///
/// | Converted from | Behaviour |
/// |---|---|
/// | `&[u8]` | The bytes are copied before the call returns. |
/// | `Vec<u8>` | The operation owns the vector, and returns it in its [`Done`](crate::Done) or [`Failure`]. |
/// | [`Slice`] | The host or GPU memory is used in place. |
pub struct Source<'a>(pub(crate) LocalBuffer<'a>);

/// The buffer that a receive or a get writes: the whole length of a `Vec<u8>`, or a [`Slice`].
pub struct Target<'a>(pub(crate) LocalBuffer<'a>);

/// Where a buffer is located.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Location {
    /// Host memory that is not known to be pinned.
    #[default]
    Host,
    /// Host memory that the program has pinned for the GPU with this ordinal.
    Pinned(u32),
    /// Memory of the GPU with this ordinal.
    Gpu(u32),
}

/// An address range, with the object that keeps it valid.
#[derive(Default)]
pub(crate) struct LocalBuffer<'a> {
    pub address: usize,
    pub len: usize,
    pub location: Location,
    pub backing: Backing<'a>,
}

/// What keeps a [`LocalBuffer`] valid. The discriminant is a whole word, because a wide load of a moved value would
/// stall on a narrow store.
#[derive(Default)]
#[repr(usize)]
pub(crate) enum Backing<'a> {
    /// The caller keeps the memory valid until the operation completes.
    #[default]
    Caller,
    /// The memory is valid only during the posting call.
    Borrowed,
    /// The caller's vector, which is returned on completion.
    Vec(Vec<u8>),
    /// A vector that the library has allocated. An incoming message is written to its spare capacity.
    Copy(Vec<u8>),
    /// No memory is allocated until the message length is known.
    Unsized,
    Region(Cow<'a, Region>),
    /// A region that a peer's put or get targets. The program can deregister it at any time.
    Exposed(WeakRegion),
    /// A keep-alive reference that the caller has provided.
    Foreign(Arc<dyn Send + Sync>),
    /// The message is received into a temporary vector, and then unpacked.
    Scatter(Box<ScatterTarget>),
    /// The buffer is invalid, so the operation is refused with this failure.
    Invalid(Failure),
}

impl Backing<'_> {
    #[inline]
    pub fn from_owner(owner: Option<Arc<dyn Send + Sync>>) -> Self {
        owner.map_or(Self::Caller, Self::Foreign)
    }
}

impl<'a> LocalBuffer<'a> {
    #[inline]
    pub fn on_host(address: usize, len: usize, backing: Backing<'a>) -> Self {
        Self { address, len, location: Location::Host, backing }
    }

    #[inline]
    pub fn from_vec(mut bytes: Vec<u8>) -> Self {
        Self::on_host(bytes.as_mut_ptr() as usize, bytes.len(), Backing::Vec(bytes))
    }

    #[inline]
    pub fn from_copy(mut bytes: Vec<u8>) -> Self {
        Self::on_host(bytes.as_mut_ptr() as usize, bytes.len(), Backing::Copy(bytes))
    }

    #[inline]
    pub fn from_slice(slice: Slice<'a>, is_written: bool) -> Self {
        let Slice { region, start, len } = slice;
        match slice.check(is_written) {
            Ok(()) => Self {
                address: region.as_ptr() as usize + start,
                len,
                location: region.gpu().filter(|_| len > 0).map_or(Location::Host, Location::Gpu),
                backing: Backing::Region(Cow::Borrowed(region)),
            },
            Err(code) => Self::invalid(slice.describe_error(code)),
        }
    }

    /// Describes the caller's memory. Without a `context` to classify the pointer, it is host memory.
    #[inline]
    pub(super) fn from_raw(
        context: Option<&Context>,
        address: usize,
        len: usize,
        backing: Backing<'a>,
    ) -> Self {
        if len as isize > 0 && address != 0 {
            let location =
                context.map_or(Location::Host, |context| context.locate_pointer(address));
            return Self { address, len, location, backing };
        }
        std::hint::cold_path();
        if len == 0 {
            Self::on_host(address.max(1), 0, backing)
        } else {
            Self::invalid(describe_invalid_range(address, len))
        }
    }

    #[inline]
    pub(super) fn invalid(failure: Failure) -> Self {
        Self::on_host(0, 0, Backing::Invalid(failure))
    }

    /// Returns the ordinal of the buffer's GPU, or `None` for host memory.
    #[inline(always)]
    pub fn gpu(&self) -> Option<u32> {
        if let Location::Gpu(gpu) = self.location { Some(gpu) } else { None }
    }

    pub fn memory_type(&self) -> MemoryType {
        self.gpu().map_or(MemoryType::Host, |_| MemoryType::Gpu)
    }

    /// Returns the contents, if the buffer is valid host memory.
    #[inline]
    pub fn host_bytes(&self) -> Option<&[u8]> {
        let is_readable = self.gpu().is_none() && self.address != 0;
        // SAFETY: `backing` keeps the range valid. Callers only copy the bytes, so a racing peer can at worst mix them.
        is_readable
            .then(|| unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) })
    }

    /// Returns the length of the longest message that the buffer can receive.
    pub fn capacity(&self) -> usize {
        match &self.backing {
            Backing::Unsized => usize::MAX,
            Backing::Scatter(target) => target.capacity(),
            _ => self.len,
        }
    }

    /// Returns the region that contains the buffer, and the buffer's offset in it.
    #[inline]
    pub fn region(&self) -> Option<(&Region, usize)> {
        let Backing::Region(region) = &self.backing else { return None };
        Some((region, self.address - region.as_ptr() as usize))
    }

    /// Returns a second descriptor of the same memory. `self` must outlive it.
    pub fn alias(&self) -> LocalBuffer<'static> {
        let region = self.region().map(|(region, _)| Backing::Region(Cow::Owned(region.clone())));
        let (address, len, location) = (self.address, self.len, self.location);
        LocalBuffer { address, len, location, backing: region.unwrap_or_default() }
    }

    /// Returns the buffer as a slice for the transport of `key`, or `None` if that transport cannot access it.
    ///
    /// # Safety
    /// `self` outlives every operation that uses the result.
    #[inline]
    pub unsafe fn to_transport_slice(&self, key: &ImportedKey) -> Option<uct_core::Slice<'_>> {
        if let Some((region, start)) = self.region()
            && let Some(registration) = key.get_registration(region)
        {
            return Some(registration.slice(start..start + self.len));
        }
        // SAFETY: `backing` keeps the host memory valid, and the caller keeps `self` until the operation completes.
        self.gpu().is_none().then(|| unsafe { uct_core::Slice::raw(self.address as _, self.len) })
    }

    /// Returns the buffer, or the reason why it is invalid.
    #[inline(always)]
    pub fn validate(self) -> Result<Self, Failure> {
        if let Backing::Invalid(failure) = self.backing { Err(failure) } else { Ok(self) }
    }

    /// Returns `failure` with the caller's vector attached.
    #[cold]
    pub fn into_failure(mut self, failure: impl Into<Failure>) -> Failure {
        if let Backing::Scatter(target) = self.backing {
            self.backing = target.into_backing();
        }
        failure.into().with_buffer(self.into_vec().unwrap_or_default())
    }

    /// Releases the memory, and returns the caller's vector if there is one.
    #[inline(always)]
    pub fn into_vec(self) -> Option<Vec<u8>> {
        match self.backing {
            Backing::Vec(bytes) => return Some(bytes),
            // These variants own nothing. Forgetting them keeps the drop glue out of the fast path.
            backing @ (Backing::Caller | Backing::Borrowed | Backing::Region(Cow::Borrowed(_))) => {
                std::mem::forget(backing)
            }
            backing => drop(backing),
        }
        None
    }

    /// Returns the same buffer. A slow path that takes the result, rather than `self`, lets the compiler keep `self` in
    /// registers on the fast path.
    #[inline(always)]
    pub fn reassemble(self) -> Self {
        let Self { address, len, location, backing } = self;
        Self { address, len, location, backing }
    }

    /// Returns a buffer that outlives the posting call. Borrowed bytes are duplicated by `copy`.
    #[inline(always)]
    pub fn into_owned(self, copy: impl FnOnce(&[u8]) -> Vec<u8>) -> LocalBuffer<'static> {
        let backing = match self.backing {
            Backing::Borrowed => {
                let borrowed = ManuallyDrop::new(self);
                return LocalBuffer::from_copy(copy(borrowed.host_bytes().unwrap_or_default()));
            }
            Backing::Region(region) => Backing::Region(Cow::Owned(region.into_owned())),
            Backing::Caller => Backing::Caller,
            Backing::Vec(bytes) => Backing::Vec(bytes),
            Backing::Copy(bytes) => Backing::Copy(bytes),
            Backing::Unsized => Backing::Unsized,
            Backing::Exposed(region) => Backing::Exposed(region),
            Backing::Foreign(owner) => Backing::Foreign(owner),
            Backing::Scatter(target) => Backing::Scatter(target),
            Backing::Invalid(failure) => Backing::Invalid(failure),
        };
        LocalBuffer { address: self.address, len: self.len, location: self.location, backing }
    }

    /// Copies the first `len` bytes of the buffer, in host or GPU memory, into a new vector.
    pub fn read_prefix(&self, context: &Context, len: usize) -> Result<Vec<u8>, Failure> {
        assert!(len <= self.len, "prefix too long: len={len}, buffer_length={}", self.len);
        let mut bytes = super::buffer_cache::allocate(len)?;
        if let Some(source) = self.host_bytes() {
            bytes.extend_from_slice(&source[..len]);
        } else if len > 0 {
            bytes.resize(len, 0);
            // SAFETY: `backing` keeps `self.len` bytes valid, and `bytes` has `len <= self.len` bytes.
            unsafe { context.copy_gpu_memory(bytes.as_mut_ptr() as usize, self.address, len) }?;
        }
        Ok(bytes)
    }
}

/// Allocates an empty vector with the capacity `len`. Returns `None` instead of aborting the process if a peer announces
/// an impossible length.
#[inline]
pub(super) fn allocate_uninitialized(len: usize) -> Option<Vec<u8>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).ok().map(|()| vector)
}

#[cold]
pub(super) fn create_allocation_failure(len: usize) -> Failure {
    Failure::new(OpError::TooLarge, format_args!("out of memory: length={len}"))
}

#[cold]
pub(super) fn describe_invalid_range(address: usize, len: usize) -> Failure {
    let problem = if address == 0 { "is null" } else { "overflows the address space" };
    Failure::new(
        OpError::Invalid,
        format_args!("local memory: `buffer` {problem}: address={address:#x}, length={len}"),
    )
}

impl Source<'static> {
    /// Describes unregistered host or GPU memory. `owner` is dropped after the last access, on any thread that uses
    /// the worker.
    ///
    /// # Safety
    /// The memory stays valid and unchanged while `owner` lives. With no owner, it does so until the operation is
    /// done or its worker is dropped, and for ever if it is [quarantined](Failure::is_quarantined).
    #[inline]
    pub unsafe fn raw(
        context: &Context,
        address: *const u8,
        len: usize,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        Self(LocalBuffer::from_raw(Some(context), address as _, len, Backing::from_owner(owner)))
    }

    /// Describes memory that the caller states to be host memory. Unlike [`raw`](Self::raw), it makes no driver call.
    ///
    /// # Safety
    /// As for [`raw`](Self::raw), and the processor can read the memory.
    #[inline]
    pub unsafe fn host(
        address: *const u8,
        len: usize,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        Self(LocalBuffer::from_raw(None, address as _, len, Backing::from_owner(owner)))
    }
}

impl Target<'static> {
    /// Describes unregistered host or GPU memory.
    ///
    /// # Safety
    /// As for [`Source::raw`]; the memory is writable, and nothing else accesses it during that time.
    #[inline]
    pub unsafe fn raw(
        context: &Context,
        address: *mut u8,
        len: usize,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        Self(LocalBuffer::from_raw(Some(context), address as _, len, Backing::from_owner(owner)))
    }

    /// Describes memory that the caller states to be host memory. Unlike [`raw`](Self::raw), it makes no driver call.
    ///
    /// # Safety
    /// As for [`raw`](Self::raw), and the processor can write the memory.
    #[inline]
    pub unsafe fn host(address: *mut u8, len: usize, owner: Option<Arc<dyn Send + Sync>>) -> Self {
        Self(LocalBuffer::from_raw(None, address as _, len, Backing::from_owner(owner)))
    }

    /// Makes a receive allocate a `Vec` of the message's length, which is returned in its [`Done`](crate::Done).
    #[inline]
    pub fn any_size() -> Self {
        Self(LocalBuffer::on_host(1, 0, Backing::Unsized))
    }
}

impl<'a, Bytes: AsRef<[u8]> + ?Sized> From<&'a Bytes> for Source<'a> {
    #[inline]
    fn from(bytes: &'a Bytes) -> Self {
        let bytes = bytes.as_ref();
        Self(LocalBuffer::on_host(bytes.as_ptr() as usize, bytes.len(), Backing::Borrowed))
    }
}

impl From<Vec<u8>> for Source<'_> {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self(LocalBuffer::from_vec(bytes))
    }
}

impl<'a> From<Slice<'a>> for Source<'a> {
    #[inline]
    fn from(slice: Slice<'a>) -> Self {
        Self(LocalBuffer::from_slice(slice, false))
    }
}

impl From<Vec<u8>> for Target<'_> {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self(LocalBuffer::from_vec(bytes))
    }
}

impl<'a> From<Slice<'a>> for Target<'a> {
    #[inline]
    fn from(slice: Slice<'a>) -> Self {
        Self(LocalBuffer::from_slice(slice, true))
    }
}
