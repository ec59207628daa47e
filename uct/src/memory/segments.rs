//! Vector and strided buffers. A send packs them into one contiguous message, and a receive unpacks it.

use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use smallvec::SmallVec;
use uct_core::provider::{ResourceRequest, RmaDescriptor, Stream, StreamCommand};
use uct_core::{MemoryType, OpError};

use super::{Backing, LocalBuffer, Location, Slice, Source, Target, buffer_cache};
use crate::{Context, Failure};

/// A GPU segment with more blocks than this is moved by one kernel instead of one copy per block.
const COPY_KERNEL_THRESHOLD: usize = 8;
/// A layout of at most this many segments needs no allocation.
const INLINE_SEGMENT_COUNT: usize = 3;
/// A [`ScatterTarget`] holds a message of at most this many bytes without a further allocation.
const INLINE_MESSAGE_LEN: usize = 128;

/// `count` blocks of `len` bytes each. Block `i` starts at `address + i * stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "iovec")]
pub struct Segment {
    /// The start of the first block.
    pub address: *mut u8,
    /// The length of each block, in bytes.
    pub len: usize,
    /// The number of blocks.
    pub count: usize,
    /// The distance from the start of one block to the start of the next, in bytes.
    pub stride: isize,
}

/// A non-empty [`Segment`] whose addresses do not overflow, with its location.
#[derive(Clone, Copy)]
struct LocatedSegment {
    address: usize,
    len: usize,
    count: usize,
    stride: isize,
    location: Location,
}

impl LocatedSegment {
    /// Describes the first block as a buffer.
    fn into_buffer(self, backing: Backing<'static>) -> LocalBuffer<'static> {
        LocalBuffer { address: self.address, len: self.len, location: self.location, backing }
    }

    /// Returns the address and length of each block that lies within the first `byte_count` packed bytes.
    fn blocks(self, byte_count: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count).map_while(move |index| {
            let address = self.address.wrapping_add_signed(index as isize * self.stride);
            let len = self.len.min(byte_count.saturating_sub(index * self.len));
            (len > 0).then_some((address, len))
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CopyDirection {
    Pack,
    Unpack,
}

/// A validated list of segments. It is filled in place, because moving it costs more than copying a short message.
#[derive(Default)]
struct Layout {
    segments: SmallVec<[LocatedSegment; INLINE_SEGMENT_COUNT]>,
    packed_len: usize,
    /// The context that copies the GPU segments, if there are any.
    context: Option<Context>,
}

impl Layout {
    /// Appends `segment`. A `context` classifies its address; without one, it is host memory.
    #[inline(always)]
    fn push(&mut self, context: Option<&Context>, segment: Segment) -> Result<(), Failure> {
        let Segment { address, mut len, mut count, stride } = segment;
        let address = address as usize;
        if len == 0 || count == 0 {
            return Ok(());
        }
        let span = isize::try_from(count - 1).ok().and_then(|last| last.checked_mul(stride));
        let last_address = span.and_then(|span| address.checked_add_signed(span));
        let end = last_address.and_then(|last| last.max(address).checked_add(len));
        self.packed_len = (len.checked_mul(count).and_then(|len| len.checked_add(self.packed_len)))
            .filter(|&total| isize::try_from(total).is_ok() && address != 0 && end.is_some())
            .ok_or_else(|| reject_segment(segment))?;
        if stride == len as isize {
            (len, count) = (len * count, 1);
        }
        let location = context.map_or(Location::Host, |context| context.locate_pointer(address));
        if let Location::Gpu(_) = location {
            self.context = context.cloned();
        }
        self.segments.push(LocatedSegment { address, len, count, stride, location });
        Ok(())
    }

    #[inline(always)]
    fn push_segments(
        &mut self,
        context: &Context,
        segments: &[Segment],
        memory_type: Option<MemoryType>,
    ) -> Result<(), Failure> {
        let context = (memory_type != Some(MemoryType::Host)).then_some(context);
        for &segment in segments {
            self.push(context, segment)?;
        }
        Ok(())
    }

    /// Appends `count` repetitions of each slice, `stride` bytes apart.
    fn push_slices(
        &mut self,
        slices: &[Slice<'_>],
        count: usize,
        stride: usize,
        direction: CopyDirection,
    ) -> Result<(), Failure> {
        for &slice in slices {
            let span = count.saturating_sub(1).saturating_mul(stride).saturating_add(slice.len);
            let extent = Slice { len: span, ..slice };
            let checked = extent.check(direction == CopyDirection::Unpack);
            checked.map_err(|code| extent.describe_error(code))?;
            let address = slice.region.as_ptr().wrapping_add(slice.start);
            let context = slice.region.gpu().map(|_| slice.region.context());
            self.push(context, Segment { address, len: slice.len, count, stride: stride as _ })?;
        }
        Ok(())
    }

    /// Returns the only block, if the layout is contiguous.
    fn as_contiguous(&self) -> Option<LocatedSegment> {
        if let [segment @ LocatedSegment { count: 1, .. }] = self.segments[..] {
            Some(segment)
        } else {
            None
        }
    }

    /// Copies between the `packed_len` bytes at `packed` and as many bytes of the segments.
    ///
    /// # Safety
    /// The segments and the packed bytes are valid, and whichever `direction` copies to is writable.
    #[inline(always)]
    unsafe fn copy(
        &self,
        direction: CopyDirection,
        packed: *mut u8,
        packed_len: usize,
    ) -> Result<(), Failure> {
        let mut offset = 0;
        for &segment in &self.segments {
            let chunk_len = (packed_len - offset).min(segment.len * segment.count);
            let mut cursor = packed as usize + offset;
            offset += chunk_len;
            let context = match (segment.location, &self.context) {
                (Location::Gpu(gpu), Some(context)) if segment.count > COPY_KERNEL_THRESHOLD => {
                    let chunk = (cursor as *mut u8, chunk_len);
                    // SAFETY: the caller keeps `segment` and `chunk` valid for `direction`.
                    unsafe { copy_with_kernel(context, gpu, segment, direction, chunk) }
                        .map_err(Failure::from_gpu_error)?;
                    continue;
                }
                (Location::Gpu(_), context) => context.as_ref(),
                _ => None,
            };
            for (address, len) in segment.blocks(chunk_len) {
                let (to, from) = match direction {
                    CopyDirection::Pack => (cursor, address),
                    CopyDirection::Unpack => (address, cursor),
                };
                // SAFETY: the caller keeps the block valid, and `blocks` yields at most `chunk_len` bytes in all.
                unsafe {
                    match context {
                        Some(context) => context.copy_gpu_memory(to, from, len)?,
                        None => ucs::copy(from as *const u8, to as *mut u8, len),
                    }
                }
                cursor += len;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The segments are readable during the call.
    unsafe fn pack(&self) -> Result<LocalBuffer<'static>, Failure> {
        let mut packed = buffer_cache::allocate(self.packed_len)?;
        // SAFETY: the caller keeps the segments readable, and the copy writes the first `packed_len` bytes of the capacity.
        unsafe {
            self.copy(CopyDirection::Pack, packed.as_mut_ptr(), self.packed_len)?;
            packed.set_len(self.packed_len);
        }
        Ok(LocalBuffer::from_copy(packed))
    }

    /// Loads the copy kernel if a segment needs it. That waits for running GPU work, so it must not happen later, inside a
    /// progress call.
    fn load_copy_kernel(&self) -> Result<(), Failure> {
        let needs_kernel = |segment: &LocatedSegment| segment.count > COPY_KERNEL_THRESHOLD;
        for &segment in self.segments.iter().filter(|segment| needs_kernel(segment)) {
            if let (Location::Gpu(gpu), Some(context)) = (segment.location, &self.context) {
                let mut byte = 0;
                // SAFETY: the first byte of the segment is only read.
                unsafe {
                    copy_with_kernel(context, gpu, segment, CopyDirection::Pack, (&raw mut byte, 1))
                }
                .map_err(Failure::from_gpu_error)?;
            }
        }
        Ok(())
    }
}

#[cold]
fn reject_segment(Segment { address, len, count, stride }: Segment) -> Failure {
    let problem =
        if address.is_null() { "has a null address" } else { "overflows the address space" };
    let arguments =
        format_args!("address={address:p}, length={len}, count={count}, stride={stride}");
    Failure::new(OpError::Invalid, format_args!("local memory: a segment {problem}: {arguments}"))
}

/// Copies between the `packed_len` bytes at `packed` and the blocks of a GPU segment with one kernel, through pinned memory.
///
/// # Safety
/// `segment` is valid memory of `gpu`, the packed bytes are valid host memory, and whichever `direction` copies to is
/// writable.
unsafe fn copy_with_kernel(
    context: &Context,
    gpu: u32,
    segment: LocatedSegment,
    direction: CopyDirection,
    (packed, packed_len): (*mut u8, usize),
) -> ucs::Result<()> {
    if packed_len == 0 {
        return Ok(());
    }
    let accelerator = context.require_accelerator()?;
    // SAFETY: none of the requests pins existing memory, and a copy plan reads its descriptors during the call.
    let create =
        |request: ResourceRequest<'_>| unsafe { accelerator.create_resource(gpu, request) };
    let pinned = create(ResourceRequest::PinnedMemory(packed_len))?;
    let blocks = segment.blocks(packed_len).enumerate().map(|(index, (address, len))| {
        let (mut from, mut to) = (address as u64, (pinned.handle + index * segment.len) as u64);
        if direction == CopyDirection::Unpack {
            (from, to) = (to, from);
        }
        RmaDescriptor { local: from, remote: to, len: len as u64, count: 1, ..Default::default() }
    });
    let descriptors: Vec<_> = blocks.collect();
    let plan = create(ResourceRequest::CopyPlan(uct_core::abi::Span::new(&descriptors)))?;
    let stream = create(ResourceRequest::Stream)?;
    let pinned_bytes = pinned.handle as *mut u8;
    // SAFETY: `pinned` has `packed_len` bytes. `pinned` and `plan` are dropped only after the stream has become idle
    // or the GPU has failed.
    unsafe {
        if direction == CopyDirection::Unpack {
            ucs::copy(packed, pinned_bytes, packed_len);
        }
        let command = StreamCommand::CopyPlan(plan.handle);
        accelerator.enqueue(Stream { device: gpu, handle: stream.handle }, &[command])?;
        context.wait_for_stream(gpu, stream.handle, None)?;
        if direction == CopyDirection::Pack {
            ucs::copy(pinned_bytes, packed, packed_len);
        }
    }
    Ok(())
}

/// The target of a receive that is non-contiguous, or that truncates its message.
pub(crate) struct ScatterTarget {
    layout: Layout,
    /// Keeps the segments valid.
    backing: Backing<'static>,
    /// The whole message is in `inline_bytes`, or else in the spare capacity of `vector`. It is kept after unpacking, so
    /// that a withdrawn receive can return it.
    inline_bytes: MaybeUninit<[u8; INLINE_MESSAGE_LEN]>,
    vector: Vec<u8>,
}

impl ScatterTarget {
    #[inline(always)]
    fn new(backing: Backing<'static>) -> Box<Self> {
        let target = Box::new_uninit();
        let (inline_bytes, vector) = (MaybeUninit::uninit(), Vec::new());
        Box::write(target, Self { layout: Layout::default(), backing, inline_bytes, vector })
    }

    /// Returns the buffer of a posted receive. A single contiguous block is used in place.
    #[inline(always)]
    fn into_buffer(self: Box<Self>) -> Result<LocalBuffer<'static>, Failure> {
        if let Some(segment) = self.layout.as_contiguous() {
            return Ok(segment.into_buffer(self.into_backing()));
        }
        if self.layout.context.is_some() {
            self.layout.load_copy_kernel()?;
        }
        Ok(LocalBuffer::on_host(1, 0, Backing::Scatter(self)))
    }

    pub fn capacity(&self) -> usize {
        self.layout.packed_len
    }

    /// Makes `buffer` receive a message of `message_len` bytes into temporary memory. On completion, as much of the
    /// message as fits is [unpacked](Self::unpack) into the original memory. A failure leaves `buffer` unchanged.
    #[inline]
    pub fn install(
        buffer: &mut LocalBuffer<'static>,
        context: &Context,
        message_len: usize,
    ) -> Result<(), Failure> {
        let vector = Self::allocate_vector(message_len)?;
        let LocalBuffer { address, len, location, backing } = mem::take(buffer);
        let mut target = match backing {
            Backing::Scatter(target) => target,
            backing => {
                let mut target = Self::new(backing);
                target.layout.packed_len = len;
                if len > 0 {
                    let segment = LocatedSegment { address, len, count: 1, stride: 0, location };
                    target.layout.segments.push(segment);
                }
                if let Location::Gpu(_) = location {
                    target.layout.context = Some(context.clone());
                }
                target
            }
        };
        target.vector = vector;
        let packed_address = target.get_packed_pointer() as usize;
        *buffer = LocalBuffer::on_host(packed_address, message_len, Backing::Scatter(target));
        Ok(())
    }

    /// Returns a `buffer` from [`install`](Self::install) to the state of a posted receive. Any other stays unchanged.
    pub fn uninstall(buffer: &mut LocalBuffer<'static>) {
        if let Backing::Scatter(target) = &mut buffer.backing {
            buffer_cache::recycle(target.take_vector());
            (buffer.address, buffer.len) = (1, 0);
        }
    }

    #[inline]
    fn allocate_vector(message_len: usize) -> Result<Vec<u8>, Failure> {
        if message_len <= INLINE_MESSAGE_LEN {
            return Ok(Vec::new());
        }
        buffer_cache::allocate(message_len)
    }

    fn get_packed_pointer(&mut self) -> *mut u8 {
        if self.vector.capacity() > 0 {
            self.vector.as_mut_ptr()
        } else {
            self.inline_bytes.as_mut_ptr().cast()
        }
    }

    /// Allocates the memory for a message of `message_len` bytes, and returns its address.
    pub(super) fn allocate_packed(&mut self, message_len: usize) -> Result<usize, Failure> {
        self.vector = Self::allocate_vector(message_len)?;
        Ok(self.get_packed_pointer() as usize)
    }

    /// Takes the memory of the message. The result has no capacity if the message is inline.
    pub(super) fn take_vector(&mut self) -> Vec<u8> {
        mem::take(&mut self.vector)
    }

    /// # Safety
    /// All `message_len` bytes of the message have been written to the installed buffer.
    pub unsafe fn unpack(&mut self, message_len: usize) -> Result<(), Failure> {
        let packed = self.get_packed_pointer();
        // SAFETY: `backing` keeps the segments valid and writable until the receive completes.
        unsafe { self.layout.copy(CopyDirection::Unpack, packed, message_len) }
    }

    /// Releases the segments of a withdrawn receive. The message keeps its address, because data may still be arriving.
    pub fn detach_segments(&mut self) {
        (self.layout, self.backing) = Default::default();
    }

    #[inline]
    pub fn into_backing(mut self: Box<Self>) -> Backing<'static> {
        buffer_cache::recycle(self.take_vector());
        mem::take(&mut self.backing)
    }
}

impl Source<'static> {
    /// Describes the concatenation of `slices`. They are packed before this function returns.
    pub fn gather(slices: &[Slice<'_>]) -> Self {
        Self::pack_slices(slices, 1, 0)
    }

    /// Describes `count` blocks, `stride` bytes apart, of which `first` is the first. They are packed before this
    /// function returns.
    pub fn strided(first: Slice<'_>, count: usize, stride: usize) -> Self {
        Self::pack_slices(&[first], count, stride)
    }

    /// Describes the concatenation of unregistered `segments`. Stating [`MemoryType::Host`] saves one driver call per
    /// segment. A single contiguous block is used in place; anything else is packed before this function returns.
    ///
    /// # Safety
    /// As for [`raw`](Self::raw), for every block. A stated memory type is the true one.
    pub unsafe fn segments(
        context: &Context,
        segments: &[Segment],
        memory_type: Option<MemoryType>,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        let mut layout = Layout::default();
        let buffer = layout.push_segments(context, segments, memory_type).and_then(|()| {
            if let Some(segment) = layout.as_contiguous() {
                return Ok(segment.into_buffer(Backing::from_owner(owner)));
            }
            // SAFETY: the caller keeps the segments readable.
            unsafe { layout.pack() }
        });
        Self(buffer.unwrap_or_else(LocalBuffer::invalid))
    }

    fn pack_slices(slices: &[Slice<'_>], count: usize, stride: usize) -> Self {
        let mut layout = Layout::default();
        let pushed = layout.push_slices(slices, count, stride, CopyDirection::Pack);
        // SAFETY: every block has been checked to lie inside a region that `slices` borrows.
        Self(pushed.and_then(|()| unsafe { layout.pack() }).unwrap_or_else(LocalBuffer::invalid))
    }
}

impl Target<'static> {
    /// Makes a receive fill `slices` in order. A shorter message leaves the remaining bytes unchanged.
    pub fn scatter(slices: &[Slice<'_>]) -> Self {
        Self::from_slices(slices, 1, 0)
    }

    /// Makes a receive fill `count` blocks, `stride` bytes apart, of which `first` is the first.
    pub fn strided(first: Slice<'_>, count: usize, stride: usize) -> Self {
        Self::from_slices(&[first], count, stride)
    }

    /// Makes a receive fill unregistered `segments` in order. Stating [`MemoryType::Host`] saves one driver call per
    /// segment.
    ///
    /// # Safety
    /// As for [`raw`](Self::raw), for every block. A stated memory type is the true one.
    pub unsafe fn segments(
        context: &Context,
        segments: &[Segment],
        memory_type: Option<MemoryType>,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        let mut target = ScatterTarget::new(Backing::from_owner(owner));
        let pushed = target.layout.push_segments(context, segments, memory_type);
        Self(pushed.and_then(|()| target.into_buffer()).unwrap_or_else(LocalBuffer::invalid))
    }

    fn from_slices(slices: &[Slice<'_>], count: usize, stride: usize) -> Self {
        let mut target = ScatterTarget::new(Backing::Caller);
        let pushed = target.layout.push_slices(slices, count, stride, CopyDirection::Unpack);
        let buffer = pushed.and_then(|()| match (target.layout.as_contiguous(), slices) {
            (Some(segment), &[slice]) => {
                let buffer = LocalBuffer::from_slice(Slice { len: segment.len, ..slice }, true);
                Ok(buffer.into_owned(<[u8]>::to_vec))
            }
            _ => {
                let regions: SmallVec<[_; INLINE_SEGMENT_COUNT]> =
                    slices.iter().map(|slice| slice.region.clone()).collect();
                target.backing = Backing::Foreign(Arc::new(regions));
                target.into_buffer()
            }
        });
        Self(buffer.unwrap_or_else(LocalBuffer::invalid))
    }
}
