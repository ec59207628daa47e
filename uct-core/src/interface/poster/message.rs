//! Posting active messages: copied, packed, gathered (zero-copy) and large.
//!
//! An *incarnation* is the random id of one opened memory domain. Comparing it shows whether local memory is registered
//! with the interface's domain.

use crate::interface::operations::CompletionMode;
use crate::interface::step::Step;
use crate::memory::ResolvedLocal;
use crate::provider::Segment;
use crate::{
    Capabilities, Endpoint, Features, MAX_GATHER, MAX_HANDLER_ID, MAX_HEADER, Memory, OpError,
    PostError, Poster, Slice,
};

impl Poster {
    /// Sends up to `max_message` bytes to the peer's handler `id`. The bytes are copied before this call returns.
    #[inline]
    #[doc(alias = "am_short")]
    pub fn send(&mut self, endpoint: Endpoint, id: u8, bytes: &[u8]) -> Result<(), OpError> {
        check_message(self.capabilities(), id, bytes.len())?;
        self.engine.post_immediately(endpoint, |engine| {
            engine.provider.send_short(endpoint.id(), id, bytes)
        })
    }

    /// Sends `header` followed by `payload` as one message. Both are copied before this call returns.
    #[inline(always)]
    pub fn send_parts(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), OpError> {
        check_message(self.capabilities(), id, header.len() + payload.len())?;
        self.engine.post_immediately(endpoint, |engine| {
            engine.provider.send(endpoint.id(), id, header, payload)
        })
    }

    /// Sends the message that `pack` writes into a transport buffer of `capacity` bytes, whose initial contents are
    /// arbitrary. `pack` returns the message length, and is called only if the message can be sent.
    #[inline]
    #[doc(alias = "am_bcopy")]
    pub fn send_packed(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), OpError> {
        check_message(self.capabilities(), id, capacity)?;
        self.engine.post_immediately(endpoint, |engine| {
            engine.provider.send_packed(endpoint.id(), id, capacity, pack)
        })
    }

    /// Sends `header` and up to [`MAX_GATHER`] `slices` as one message, with zero copy if the transport supports that.
    /// The operation completes when the slices can be reused.
    #[doc(alias = "am_zcopy")]
    pub fn send_gather(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        slices: &[Slice<'_>],
        token: u64,
    ) -> Result<(), OpError> {
        if header.len() > MAX_HEADER || slices.len() > MAX_GATHER {
            return Err(reject_parts(header.len(), slices.len()));
        }
        let mut segments = [Segment::default(); MAX_GATHER];
        let (mut segment_count, mut total_len) = (0, header.len());
        let mut is_native = self.capabilities().has(Features::GATHER);
        for slice in slices {
            let ResolvedLocal { address, len, incarnation, local_key, .. } =
                slice.resolve()?.check_host_readable()?;
            total_len = total_len.saturating_add(len as usize);
            is_native &= incarnation == self.domain().incarnation();
            segments[segment_count] = Segment { address, len: len as u32, local_key };
            segment_count += usize::from(len > 0);
        }
        check_message(self.capabilities(), id, total_len)?;
        let segments = &segments[..segment_count];
        let op = self.engine.start_operation(endpoint, CompletionMode::Report(token))?;
        let result = self.engine.post_immediately(endpoint, |engine| {
            if is_native && !segments.is_empty() {
                // SAFETY: the operation keeps the regions of `slices` alive until its completion.
                unsafe { engine.provider.send_gather(endpoint.id(), id, header, segments, op) }?;
                engine.operations.add_pending(op);
                engine.operations[op].started = true;
                return Ok(());
            }
            // SAFETY: each segment is a bounds-checked slice of host memory, and not part of the transport's buffer.
            let pack = |buffer: &mut [u8]| unsafe { pack_segments(buffer, header, segments) };
            engine.provider.send_packed(endpoint.id(), id, total_len, pack)
        });
        match result {
            Ok(()) => self.engine.commit_operation(op, None, |keep_alives| {
                keep_alives.extend(slices.iter().filter_map(Slice::keep_alive))
            }),
            Err(_) => self.engine.discard_operation(op),
        }
        result
    }

    /// Sends a message of any length, which arrives as [`Event::Incoming`](crate::Event::Incoming), in order with the
    /// endpoint's other messages. The operation completes when `payload` can be reused.
    pub fn send_large<'a>(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: impl Into<Memory<'a>>,
        token: u64,
    ) -> Result<(), PostError> {
        self.post_with_memory(payload.into(), None, |poster, local| {
            check_message(poster.capabilities(), id, 0)?;
            if header.len() > MAX_HEADER {
                return Err(reject_parts(header.len(), 1));
            }
            let ResolvedLocal { address, len, .. } = local.check_host_readable()?;
            let op = poster.engine.start_operation(endpoint, CompletionMode::Report(token))?;
            let step = Step::LargeMessage { id, header: header.into(), address, len };
            poster.engine.submit_step(endpoint, op, step);
            Ok(op)
        })
    }

    /// Receives the payload of a large message into the start of `memory`. Call this method while handling the message's
    /// [`Event::Incoming`](crate::Event::Incoming). The operation completes when the whole payload has arrived.
    pub fn receive<'a>(
        &mut self,
        endpoint: Endpoint,
        memory: impl Into<Memory<'a>>,
        token: u64,
    ) -> Result<(), PostError> {
        self.post_with_memory(memory.into(), None, |poster, local| {
            let (engine, local) = (&mut *poster.engine, local.check_host_writable()?);
            engine.get_endpoint(endpoint).ok_or(OpError::Disconnected)?;
            let payload_len = engine.get_context(endpoint).emulation.claimable_len();
            if payload_len.is_none_or(|len| len > local.len) {
                return Err(reject_receive(endpoint, payload_len, local.len));
            }
            let op = engine.force_start_operation(endpoint, CompletionMode::Report(token));
            engine.get_context(endpoint).claim_payload(local.address, op);
            Ok(op)
        })
    }

    /// Moves the unfinished [`send_large`](Self::send_large) and [`receive`](Self::receive) operations with `token` to
    /// other memory. Each one whose remaining payload lies in the `len` bytes at `from` continues at the same offset from
    /// `to`, and never accesses its old memory again. The caller must copy the contents of the range.
    ///
    /// # Safety
    /// The `len` bytes at `to` must meet the conditions of [`Slice::raw`] for every operation that is moved.
    pub unsafe fn relocate(
        &mut self,
        endpoint: Endpoint,
        token: u64,
        from: *const u8,
        len: usize,
        to: *mut u8,
    ) {
        self.engine.relocate_payloads(endpoint, token, |address, remaining_len| {
            if let Some(offset) = address.checked_sub(from as u64)
                && crate::memory::check_bounds(offset, remaining_len, len as u64).is_ok()
            {
                *address = to as u64 + offset;
            }
        });
    }
}

/// Checks that the handler `id` is not reserved, and that the transport can send a message of `len` bytes.
#[inline]
pub(in crate::interface) fn check_message(
    capabilities: &Capabilities,
    id: u8,
    len: usize,
) -> Result<(), OpError> {
    match capabilities.max_message {
        _ if id > MAX_HANDLER_ID => Err(reject_message(capabilities, id, len)),
        max_message if len < max_message => Ok(()),
        max_message @ 1.. if len == max_message => Ok(()),
        _ => Err(reject_message(capabilities, id, len)),
    }
}

#[cold]
#[inline(never)]
fn reject_message(capabilities: &Capabilities, id: u8, len: usize) -> OpError {
    match capabilities.max_message {
        _ if id > MAX_HANDLER_ID => OpError::Invalid
            .record_arguments(format_args!("id={id}, MAX_HANDLER_ID={MAX_HANDLER_ID}")),
        0 => OpError::Unsupported.record_arguments(format_args!("max_message=0")),
        max_message => OpError::TooLarge
            .record_arguments(format_args!("length={len}, max_message={max_message}")),
    }
}

#[cold]
#[inline(never)]
fn reject_parts(header_len: usize, slice_count: usize) -> OpError {
    OpError::TooLarge.record_arguments(format_args!("header_length={header_len}, MAX_HEADER={MAX_HEADER}, slice_count={slice_count}, MAX_GATHER={MAX_GATHER}"))
}

#[cold]
#[inline(never)]
fn reject_receive(endpoint: Endpoint, payload_len: Option<u64>, capacity: u64) -> OpError {
    match payload_len {
        Some(len) => OpError::TooLarge
            .record_arguments(format_args!("payload_length={len}, capacity={capacity}")),
        None => OpError::Invalid.record_arguments(format_args!(
            "no large message is incoming: endpoint={}",
            endpoint.index()
        )),
    }
}

/// Copies `header` and then each of `segments` into `buffer`, and returns the total length.
///
/// # Safety
/// Each segment must be readable host memory that does not overlap `buffer`.
#[inline]
unsafe fn pack_segments(buffer: &mut [u8], header: &[u8], segments: &[Segment]) -> usize {
    buffer[..header.len()].copy_from_slice(header);
    let mut offset = header.len();
    for segment in segments {
        let destination = &mut buffer[offset..][..segment.len as usize];
        // SAFETY: the segment is readable, and `destination` has the segment's length.
        unsafe {
            ucs::copy(segment.address as *const u8, destination.as_mut_ptr(), destination.len())
        };
        offset += destination.len();
    }
    offset
}
