//! Operation options
//!
//! The `options` argument of a call is optional. A field that is zero has its default.

use std::ffi::c_void;

use uct::{Context, Filter, MemoryType, Peer, Segment, SendOptions, Source, Target};

use crate::argument::{CallerStruct, Extensible, read_array, reject_argument};
use crate::buffer::{make_source, make_target};
use crate::region::uctrs_region;
use crate::status::{CallError, CallResult};
use crate::types::{UCTRS_ANY_PEER, uctrs_peer};

/// Makes a send complete only after a receive has matched it, like MPI_Ssend().
pub const UCTRS_SYNCHRONOUS: u32 = 1;
/// Makes a receive keep the start of a message that is too long and discard the rest, instead of failing. For a claimed
/// message, pass it to uctrs_claim().
pub const UCTRS_TRUNCATE: u32 = 2;
/// Makes a receive allocate a buffer of the message's length, which `uctrs_done.data` returns. The call's own buffer
/// must be null.
pub const UCTRS_ANY_SIZE: u32 = 4;
/// Makes a receive or a probe match the active messages whose id is its `tag`, if that id has no handler. Its mask is
/// ignored, and `context` must be 0.
pub const UCTRS_ACTIVE: u32 = 8;

/// Lets the library ask the GPU driver for a pointer's memory type.
pub const UCTRS_MEMORY_UNKNOWN: u32 = 0;
/// States that the memory is host memory, which saves that driver call.
pub const UCTRS_MEMORY_HOST: u32 = 1;
/// States that the memory is GPU memory.
pub const UCTRS_MEMORY_GPU: u32 = 2;

/// One element of a vector or strided message: `count` blocks of `len` bytes each.
#[repr(C)]
pub struct uctrs_segment {
    /// The address of the first block, in host or GPU memory.
    pub address: *mut c_void,
    /// The length of each block, in bytes.
    pub len: usize,
    /// The number of blocks. It has no default: 1 is a contiguous segment, and 0 an empty one.
    pub count: usize,
    /// The distance from the start of one block to the start of the next, in bytes.
    pub stride: isize,
}

/// The optional parameters of an operation.
#[derive(Default)]
#[repr(C)]
pub struct uctrs_options {
    /// The caller sets this field to `sizeof(uctrs_options)`.
    pub size: usize,
    /// The flags of the operation: UCTRS_SYNCHRONOUS, UCTRS_TRUNCATE, UCTRS_ANY_SIZE or UCTRS_ACTIVE.
    pub flags: u32,
    /// The `UCTRS_MEMORY_*` type of the buffer or the segments. It is ignored if `region` is set.
    pub memory_type: u32,
    /// The tag context of a message, like an MPI communicator. A receive matches only messages of its own context.
    pub context: u16,
    /// The 64 bits of immediate data that a send carries beside its tag, which `uctrs_done.immediate` returns.
    pub immediate: u64,
    /// The region that holds the buffer, which lets a device move the data. It cannot be combined with `segments`.
    pub region: *const uctrs_region,
    /// The segments whose concatenation is the message, in place of the call's own buffer, which must be null. The array
    /// is read during the call. Puts and gets take no segments.
    pub segments: *const uctrs_segment,
    /// The number of elements in `segments`.
    pub segment_count: usize,
}

unsafe impl Extensible for uctrs_options {}

/// Returns the filter for messages from `peer` whose tag equals `tag` in the bits of `mask`.
#[inline(always)]
pub fn make_filter(peer: uctrs_peer, tag: u64, mask: u64) -> Filter {
    restrict_to_peer(Filter::tag(tag).mask(mask), peer)
}

#[inline(always)]
fn restrict_to_peer(filter: Filter, peer: uctrs_peer) -> Filter {
    if peer == UCTRS_ANY_PEER { filter } else { filter.peer(Peer::from_bits(peer)) }
}

/// Returns the error for `flags` that are not all in `allowed_flags`.
#[cold]
fn reject_flags(flags: u32, allowed_flags: u32) -> CallError {
    reject_argument(
        "flags",
        format_args!("{flags:#x}, but this call allows only {allowed_flags:#x}"),
    )
}

#[cold]
fn reject_context(context: u16) -> CallError {
    reject_argument("context", format_args!("{context}, but an active message has no tag context"))
}

#[cold]
fn reject_memory_type(memory_type: u32) -> CallError {
    reject_argument("memory_type", format_args!("{memory_type}, expected UCTRS_MEMORY_*"))
}

impl uctrs_options {
    /// Reads the caller's options, and rejects any flag that is not in `allowed_flags`.
    #[inline(always)]
    pub unsafe fn read(options: *const Self, allowed_flags: u32) -> CallResult<Self> {
        let options = unsafe { CallerStruct::new("options", options) }?;
        let options = options.map_or_else(Self::default, |options| options.read());
        if options.flags & !allowed_flags != 0 {
            return Err(reject_flags(options.flags, allowed_flags));
        }
        Ok(options)
    }

    /// Reads the options of a put or a get.
    pub unsafe fn read_for_rma(options: *const Self) -> CallResult<Self> {
        let options = unsafe { Self::read(options, 0) }?;
        if !options.segments.is_null() {
            return Err(reject_argument("segments", "set for a put or a get; use a batch"));
        }
        Ok(options)
    }

    #[inline(always)]
    pub fn to_send_options(&self) -> SendOptions {
        let synchronous = self.flags & UCTRS_SYNCHRONOUS != 0;
        SendOptions { context: self.context, immediate: self.immediate, synchronous }
    }

    /// Rejects a tag context, for a call on active messages.
    #[inline(always)]
    pub fn check_no_context(&self) -> CallResult {
        if self.context == 0 { Ok(()) } else { Err(reject_context(self.context)) }
    }

    #[inline(always)]
    pub fn to_filter(&self, peer: uctrs_peer, tag: u64, mask: u64) -> CallResult<Filter> {
        let filter = if self.flags & UCTRS_ACTIVE == 0 {
            make_filter(peer, tag, mask).context(self.context)
        } else {
            self.check_no_context()?;
            let id = tag.try_into().map_err(|_| {
                reject_argument(
                    "tag",
                    format_args!("{tag}, but an active message id is below 65536"),
                )
            })?;
            restrict_to_peer(Filter::active(id), peer)
        };
        Ok(if self.flags & UCTRS_TRUNCATE != 0 { filter.truncate() } else { filter })
    }

    #[inline(always)]
    fn read_memory_type(&self) -> CallResult<Option<MemoryType>> {
        match self.memory_type {
            UCTRS_MEMORY_UNKNOWN => Ok(None),
            UCTRS_MEMORY_HOST => Ok(Some(MemoryType::Host)),
            UCTRS_MEMORY_GPU => Ok(Some(MemoryType::Gpu)),
            other => Err(reject_memory_type(other)),
        }
    }

    #[inline(always)]
    fn has_segments(&self) -> bool {
        !self.segments.is_null() || self.segment_count != 0
    }

    /// Converts the segments, which exclude a region and the call's own `buffer`.
    #[inline(always)]
    unsafe fn read_segments(&self, buffer: *const c_void) -> CallResult<Vec<Segment>> {
        if !self.region.is_null() || !buffer.is_null() {
            let (count, region) = (self.segment_count, self.region);
            let problem = format_args!(
                "set together with a buffer or a region: segment_count={count}, buffer={buffer:p}, region={region:p}"
            );
            return Err(reject_argument("segments", problem));
        }
        let segments = unsafe { read_array("segments", self.segments, self.segment_count) }?.iter();
        let convert = |&uctrs_segment { address, len, count, stride }| Segment {
            address: address.cast(),
            len,
            count,
            stride,
        };
        Ok(segments.map(convert).collect())
    }

    #[inline(always)]
    pub unsafe fn to_source(
        &self,
        context: &Context,
        buffer: *const c_void,
        len: usize,
    ) -> CallResult<Source<'_>> {
        let (memory_type, region) = (self.read_memory_type()?, unsafe { self.region.as_ref() });
        Ok(if self.has_segments() {
            unsafe { Source::segments(context, &self.read_segments(buffer)?, memory_type, None) }
        } else if region.is_none() && memory_type == Some(MemoryType::Host) {
            unsafe { Source::host(buffer.cast(), len, None) }
        } else {
            unsafe { make_source(context, buffer, len, region) }
        })
    }

    #[inline(always)]
    pub unsafe fn to_target(
        &self,
        context: &Context,
        buffer: *mut c_void,
        len: usize,
    ) -> CallResult<Target<'_>> {
        if self.flags & UCTRS_ANY_SIZE != 0 {
            if !buffer.is_null() || !self.segments.is_null() {
                let segments = self.segments;
                let problem = format_args!(
                    "set together with UCTRS_ANY_SIZE: buffer={buffer:p}, segments={segments:p}"
                );
                return Err(reject_argument("buffer", problem));
            }
            return Ok(Target::any_size());
        }
        let (memory_type, region) = (self.read_memory_type()?, unsafe { self.region.as_ref() });
        Ok(if self.has_segments() {
            unsafe { Target::segments(context, &self.read_segments(buffer)?, memory_type, None) }
        } else if region.is_none() && memory_type == Some(MemoryType::Host) {
            unsafe { Target::host(buffer.cast(), len, None) }
        } else {
            unsafe { make_target(context, buffer, len, region) }
        })
    }
}
