//! The protocol of stream messages. A header carries the tag and the length. The data follows as a payload in host
//! memory, or waits in the sender's arena until the receiver acknowledges it.
//!
//! The worker matches the header and transfers the payload. The header is a message of its own because the worker cannot
//! check the length of data in an arena, and because it fails only the first receive that a message is too long for.
//!
//! The proxy, a host thread, runs this protocol as tasks on behalf of GPU streams. An *arena* is a sender's GPU buffer
//! for messages, which its receivers map by CUDA IPC. The proxy never accesses GPU memory. Instead, the stream has
//! queued an *indirect copy*, which reads its addresses and length from a descriptor that the proxy writes. A *scratch
//! buffer* is the stream's pinned bounce buffer, and a *receipt* reports the received length to the program.

use std::sync::OnceLock;

use uct_core::OpError;
use uct_core::provider::CopyDescriptor;

use super::engine::Engine;
use super::task::{OwnedSlice, TaskResult, make_protocol_failure};
use super::wire::{ControlMessage, DataLocation, MessageHeader, ProxyTag};
use crate::stream::Receipt;
use crate::stream::proxy_queue::ProxyQueue;
use crate::{Done, Failure, Peer, RemoteKey};

/// The state that the tasks of one send share.
pub struct SendState {
    pub(super) peer: Peer,
    tag: u32,
    pub source: OwnedSlice,
    /// The data in host memory: `source` itself, or a scratch buffer that the stream copies it to.
    pub payload: OwnedSlice,
    /// The descriptor of the stream's copy, if that may go to the arena instead of to `payload`.
    pub descriptor_index: Option<usize>,
    arena_location: OnceLock<DataLocation>,
}

impl SendState {
    pub fn new(
        peer: Peer,
        tag: u32,
        source: OwnedSlice,
        payload: OwnedSlice,
        descriptor_index: Option<usize>,
    ) -> Self {
        Self { peer, tag, source, payload, descriptor_index, arena_location: OnceLock::new() }
    }

    /// Directs the stream's copy to the arena if the peer has mapped it and the message fits, and else to `payload`.
    pub(super) fn select_buffer(&self, engine: &mut Engine<'_>, queue: &ProxyQueue) {
        let Self { peer, ref source, .. } = *self;
        let arena = engine.state.local_arena.as_mut().filter(|arena| {
            arena.region.gpu() == source.region.gpu()
                && arena.is_mapped_by.get(&peer) == Some(&true)
        });
        let arena_address = arena.and_then(|arena| {
            let offset = arena.allocator.allocate(peer, source.len, arena.region.len())?;
            let location =
                DataLocation::Arena { arena_id: arena.id, offset, reader: peer.to_bits() };
            _ = self.arena_location.set(location);
            Some(arena.region.as_ptr() as usize + offset)
        });
        let to = arena_address.unwrap_or_else(|| {
            queue.add_staged_bytes(source.len);
            self.payload.address()
        });
        set_copy(queue, self.descriptor_index, to, source.address(), source.len);
    }

    /// Sends the header, and the payload unless the data is in the arena.
    pub(super) fn start(&self, engine: &mut Engine<'_>) -> TaskResult {
        engine.state.payload_count += 1;
        let sequence = engine.state.payload_count;
        let location =
            self.arena_location.get().copied().unwrap_or(DataLocation::Payload(sequence));
        let (worker, header) =
            (&mut *engine.worker, MessageHeader { len: self.payload.len, location });
        let header_request = ProxyTag::Header(self.tag).send_value(worker, self.peer, &header)?;
        if let DataLocation::Arena { .. } = location {
            return Ok(Some(header_request));
        }
        // The payload cannot complete successfully unless the header has been sent.
        worker.release(header_request);
        ProxyTag::Payload(sequence).send_bytes(worker, self.peer, self.payload.as_slice()).map(Some)
    }
}

/// The state that the tasks of one receive share.
pub struct ReceiveState {
    pub(super) peer: Peer,
    tag: u32,
    target: OwnedSlice,
    /// The scratch buffer that receives a payload, if `target` is GPU memory.
    pub payload_buffer: Option<OwnedSlice>,
    /// The scratch buffer that the stream copies an arena's data to, if `target` is pageable host memory.
    pub arena_bounce_buffer: Option<OwnedSlice>,
    /// The descriptor of the stream's copy, if the receive can need one.
    pub descriptor_index: Option<usize>,
    receipt: Option<Receipt>,
    header: OnceLock<MessageHeader>,
    /// Keeps the sender's arena mapped, if the stream copies from there.
    arena_key: OnceLock<RemoteKey>,
}

impl ReceiveState {
    pub fn new(peer: Peer, tag: u32, target: OwnedSlice, receipt: Option<Receipt>) -> Self {
        Self {
            peer,
            tag,
            target,
            payload_buffer: None,
            arena_bounce_buffer: None,
            descriptor_index: None,
            receipt,
            header: OnceLock::new(),
            arena_key: OnceLock::new(),
        }
    }

    /// Matches a header that an earlier receive was too small for, or else posts the receive of the next header.
    pub(super) fn start(&self, engine: &mut Engine<'_>, queue: &ProxyQueue) -> TaskResult {
        // If the receive fails, the stream copies nothing.
        set_copy(queue, self.descriptor_index, self.target.address(), 0, 0);
        let matches =
            |&mut (peer, tag, _): &mut (Peer, u32, _)| (peer, tag) == (self.peer, self.tag);
        let unclaimed = engine.state.unclaimed_headers.extract_if(.., matches).next();
        match unclaimed {
            Some((.., header)) => self.handle_header(header, engine, queue),
            None => ProxyTag::Header(self.tag).receive_value(engine.worker, self.peer).map(Some),
        }
    }

    /// Handles the completed receive of the header or of the payload.
    pub(super) fn resume(
        &self,
        done: &Done,
        engine: &mut Engine<'_>,
        queue: &ProxyQueue,
    ) -> TaskResult {
        let Some(header) = self.header.get() else {
            let header = ProxyTag::decode_value(done.bytes()).map_err(make_protocol_failure)?;
            return self.handle_header(header, engine, queue);
        };
        if done.len != header.len {
            let (actual, expected) = (done.len, header.len);
            return Err(make_protocol_failure(format_args!(
                "stream message with tag {}: the payload has {actual} bytes, expected {expected}",
                self.tag
            )));
        }
        if let Some(buffer) = &self.payload_buffer {
            set_copy(
                queue,
                self.descriptor_index,
                self.target.address(),
                buffer.address(),
                done.len,
            );
            queue.add_staged_bytes(done.len);
        }
        self.fill_receipt(header.len);
        Ok(None)
    }

    fn handle_header(
        &self,
        header: MessageHeader,
        engine: &mut Engine<'_>,
        queue: &ProxyQueue,
    ) -> TaskResult {
        let Self { peer, tag, ref target, .. } = *self;
        let MessageHeader { len, location } = header;
        if len > target.len {
            engine.state.unclaimed_headers.push((peer, tag, header));
            let subject = format_args!(
                "a message of {len} bytes with tag {tag}, for a buffer of {} bytes",
                target.len
            );
            return Err(Failure::from_code(subject, OpError::TooLarge));
        }
        _ = self.header.set(header);
        match location {
            DataLocation::Payload(sequence) => {
                let buffer = self.payload_buffer.as_ref().unwrap_or(target);
                let filter = ProxyTag::Payload(sequence).to_filter().peer(peer);
                engine.worker.receive(filter, buffer.as_slice()).map(Some)
            }
            DataLocation::Arena { arena_id, offset, .. } => {
                let key = engine.state.remote_arenas.mapped.get(&arena_id).filter(|key| {
                    self.descriptor_index.is_some()
                        && offset.checked_add(len).is_some_and(|end| end as u64 <= key.len())
                });
                let Some((key, base)) = key.and_then(|key| Some((key, key.direct()?))) else {
                    return Err(make_protocol_failure(format_args!(
                        "stream message outside a mapped arena: arena_id={arena_id:#x}, offset={offset}, length={len}"
                    )));
                };
                let to = self.arena_bounce_buffer.as_ref().unwrap_or(target).address();
                set_copy(queue, self.descriptor_index, to, base.as_ptr() as usize + offset, len);
                _ = self.arena_key.set(key.clone());
                self.fill_receipt(len);
                Ok(None)
            }
        }
    }

    fn fill_receipt(&self, len: usize) {
        if let Some(receipt) = &self.receipt {
            _ = receipt.0.set(len);
        }
    }

    /// Completes a receive from an arena after the stream's copy, and lets the sender reuse the range.
    pub(super) fn finish(&self, engine: &mut Engine<'_>) {
        engine.state.should_find_stale_arenas = true;
        let (
            Some(&MessageHeader { len, location: DataLocation::Arena { offset, reader, .. } }),
            Some(_),
        ) = (self.header.get(), self.arena_key.get())
        else {
            return;
        };
        if let Some(buffer) = &self.arena_bounce_buffer {
            // SAFETY: both slices are host memory that their regions keep valid, and `len` is at most their length.
            unsafe { ucs::copy(buffer.address() as _, self.target.address() as _, len) };
        }
        // This fails only if the sender has ended, and then needs no acknowledgement.
        let ack = ControlMessage::Ack { offset, reader };
        _ = ProxyTag::Control.send_detached(engine.worker, self.peer, &ack);
    }
}

/// Writes the descriptor of an indirect copy, if the operation has one.
fn set_copy(
    queue: &ProxyQueue,
    descriptor_index: Option<usize>,
    to: usize,
    from: usize,
    len: usize,
) {
    if let Some(index) = descriptor_index {
        let [to, from, len] = [to, from, len].map(|value| value as u64);
        queue.set_descriptor(index, CopyDescriptor { to, from, len });
    }
}
