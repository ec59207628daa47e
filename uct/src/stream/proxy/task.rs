//! The tasks that the proxy, a host thread, runs on behalf of a GPU stream. The stream starts a batch of tasks by
//! writing a doorbell, and waits on a *completion counter*, which the proxy advances when the batch has finished.
//!
//! Tasks access host memory only. GPU data moves by *indirect copies*: the stream has queued a copy that reads its
//! addresses and length from a descriptor when it runs, and a task writes that descriptor beforehand.
//!
//! A *signal* is a counter that a peer increments after a put. An *inbox* is a signal and the put's target region. It
//! is *staged* if the peer cannot map that GPU region, and puts into a host buffer instead. The *arena* is the sender's
//! GPU buffer for messages, which receivers map by CUDA IPC.

use std::sync::Arc;

use uct_core::OpError;
use uct_core::provider::CopyDescriptor;

use super::engine::Engine;
use super::message::{ReceiveState, SendState};
use super::wire::ProxyTag;
use crate::stream::mailbox::{InboxStaging, InboxState};
use crate::stream::proxy_queue::ProxyQueue;
use crate::stream::signal::WAIT_WORD_OFFSET;
use crate::{Done, Failure, Peer, Region, RemoteKey, Request, Slice};

/// A bounds-checked [`Slice`] that holds a reference to its region.
#[derive(Clone)]
pub struct OwnedSlice {
    pub region: Region,
    pub start: usize,
    pub len: usize,
}

impl OwnedSlice {
    pub fn address(&self) -> usize {
        self.region.as_ptr() as usize + self.start
    }

    pub(super) fn as_slice(&self) -> Slice<'_> {
        self.region.slice(self.start..self.start + self.len)
    }
}

impl From<Slice<'_>> for OwnedSlice {
    fn from(Slice { region, start, len }: Slice<'_>) -> Self {
        Self { region: region.clone(), start, len }
    }
}

/// One step that the proxy runs for a stream operation.
pub enum Task {
    /// Puts host memory at `offset` of `key`.
    Put { source: OwnedSlice, key: RemoteKey, offset: u64 },
    /// Copies host memory to the host address `to`, whose region the stream retains until the task completes. The copy
    /// cannot fail, so the stream may write the signal itself afterwards.
    HostCopy { peer: Peer, source: OwnedSlice, to: usize },
    /// Increments the signal at `offset` of `key`.
    Signal { key: RemoteKey, offset: u64 },
    /// Tells `peer` which range of its staging buffer the preceding put has written.
    NotifyStagedPut { peer: Peer, staging_id: u64, offset: u64, len: usize },
    /// Waits for a peer's `NotifyStagedPut`, and describes the copy of that range to the GPU.
    AwaitStagedPut { inbox: Arc<InboxState>, descriptor_index: usize },
    /// Raises a staged inbox's signal to `count`, after the stream has copied the data.
    AdvanceSignal { inbox: Arc<InboxState>, count: u64 },
    /// Directs the stream's copy of a message to the arena or to host memory.
    SelectSendBuffer(Arc<SendState>),
    /// Sends a tagged message's header, and its payload unless the data is in the arena.
    Send(Arc<SendState>),
    /// Receives a tagged message's header and any payload, and writes the descriptor of the copy to the target.
    Receive(Arc<ReceiveState>),
    /// Runs after the stream's copy, and lets the sender reuse the message's range of the arena, if it has one.
    FinishReceive(Arc<ReceiveState>),
}

/// The request that a task waits for next, or `None` if the task is complete.
pub type TaskResult = Result<Option<Request>, Failure>;

pub(super) fn make_protocol_failure(subject: impl std::fmt::Display) -> Failure {
    Failure::from_code(subject, OpError::Protocol)
}

impl Task {
    pub fn peer(&self) -> Peer {
        match self {
            Self::Put { key, .. } | Self::Signal { key, .. } => key.peer(),
            Self::HostCopy { peer, .. } | Self::NotifyStagedPut { peer, .. } => *peer,
            Self::AwaitStagedPut { inbox, .. } | Self::AdvanceSignal { inbox, .. } => {
                inbox.counter.peer
            }
            Self::SelectSendBuffer(send) | Self::Send(send) => send.peer,
            Self::Receive(receive) | Self::FinishReceive(receive) => receive.peer,
        }
    }

    /// Starts the task. A task that posts two operations releases the first request and waits only for the second,
    /// which cannot succeed unless the first has.
    pub(super) fn start(&self, engine: &mut Engine<'_>, queue: &ProxyQueue) -> TaskResult {
        let (worker, peer) = (&mut *engine.worker, self.peer());
        match self {
            Self::Put { source, key, offset } => {
                return worker.put(source.as_slice(), key.at(*offset)).map(Some);
            }
            Self::Signal { key, offset } => {
                // A signal has two words, and both are incremented: first the count, and then the wait word, on which
                // streams block. They are separate so that a failure can force the wait word without changing the
                // count.
                let count_signal = worker.signal(key.at(*offset))?;
                worker.release(count_signal);
                return worker.signal(key.at(offset + WAIT_WORD_OFFSET as u64)).map(Some);
            }
            Self::NotifyStagedPut { staging_id, offset, len, .. } => {
                let fence = worker.fence(peer)?;
                worker.release(fence);
                let tag = ProxyTag::StagedPut(*staging_id);
                return tag.send_value(worker, peer, &(offset, len)).map(Some);
            }
            Self::AwaitStagedPut { inbox, descriptor_index } => {
                // If the task fails, the stream copies nothing.
                queue.set_descriptor(*descriptor_index, CopyDescriptor::default());
                return ProxyTag::StagedPut(get_staging(inbox).id)
                    .receive_value(worker, peer)
                    .map(Some);
            }
            Self::Send(send) => return send.start(engine),
            Self::Receive(receive) => return receive.start(engine, queue),
            // SAFETY: both ranges are valid for `source.len` bytes until the task completes. They can overlap within one
            // process, which `ucs::copy` allows.
            Self::HostCopy { source, to, .. } => unsafe {
                ucs::copy(source.address() as _, *to as _, source.len);
            },
            Self::AdvanceSignal { inbox, count } => inbox.counter.advance_to(*count),
            Self::SelectSendBuffer(send) => send.select_buffer(engine, queue),
            Self::FinishReceive(receive) => receive.finish(engine),
        }
        Ok(None)
    }

    /// Continues the task after the request that it waited for has completed with `done`.
    pub(super) fn resume(
        &self,
        done: &Done,
        engine: &mut Engine<'_>,
        queue: &ProxyQueue,
    ) -> TaskResult {
        match self {
            Self::Receive(receive) => receive.resume(done, engine, queue),
            Self::AwaitStagedPut { inbox, descriptor_index } => {
                let InboxStaging { buffer, target, .. } = get_staging(inbox);
                let (offset, len): (usize, usize) =
                    ProxyTag::decode_value(done.bytes()).map_err(make_protocol_failure)?;
                if offset.checked_add(len).is_none_or(|end| end > target.len()) {
                    return Err(make_protocol_failure(format_args!(
                        "staged put out of bounds: offset={offset}, length={len}, region_length={}",
                        target.len()
                    )));
                }
                let [to, from] =
                    [target, buffer].map(|region| (region.as_ptr() as usize + offset) as u64);
                queue.set_descriptor(
                    *descriptor_index,
                    CopyDescriptor { to, from, len: len as u64 },
                );
                queue.add_staged_bytes(len);
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    /// Reports the task's failure to its stream, and aborts the peer unless the stream can recover.
    pub(super) fn handle_failure(
        &self,
        failure: Failure,
        engine: &mut Engine<'_>,
        queue: &ProxyQueue,
    ) {
        // A receive buffer that is too short loses no data: the message stays available for another receive.
        if matches!(self, Self::Receive(_)) && failure.code() == OpError::TooLarge {
            return queue.record_failure(failure.into());
        }
        // Any other failure may have lost data. Aborting the connection keeps a later signal from reporting that data
        // as delivered, and fails the peer's waits for it.
        engine.worker.abort(self.peer());
        // The abort does not stop a stream that writes the peer's signal through a mapping. So mark the peer's signals
        // as invalid now, before the completion counter unblocks the stream and it increments them.
        engine.terminate_signals();
        match self {
            // A lost signal is not reported: it may only acknowledge a buffer to a peer that has finished and exited. A
            // stream that writes the signal through a mapping gets no error in that case either.
            Self::Signal { .. } => return,
            // The put will never arrive, so unblock the streams that wait for the inbox's signal.
            Self::AwaitStagedPut { inbox, .. } => inbox.counter.terminate(&failure),
            _ => {}
        }
        queue.record_peer_failure(failure.into());
    }
}

fn get_staging(inbox: &InboxState) -> &InboxStaging {
    inbox.staging.as_ref().expect("only a staged inbox has staged-put tasks")
}
