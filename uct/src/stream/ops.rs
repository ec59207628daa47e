//! The public operations of a GPU stream: put-with-signal, signal waits and tagged messages. This file validates them,
//! and selects who copies their data: the stream itself, or the *proxy*, a host thread that acts on its behalf.
//!
//! An *inbox* is the target of a put-with-signal: a counter (the signal) and an optional region. An *outbox* is the
//! initiator's handle to an inbox. An inbox is *staged* if its puts pass through host memory. An *arena* is a sender's
//! GPU buffer for messages, which its receivers map by CUDA IPC. The *scratch buffer* is the stream's pinned bounce
//! buffer. A *descriptor* holds the addresses of a queued copy that are only known when the stream reaches it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use ucs::{Error, Result};
use uct_core::{Direction, OpError};

use super::group::{self, GroupPlan, PlannedOp, PutRoute, ReceiveRoute};
use super::mailbox::SignalRoute;
use super::proxy_queue::ProxyQueue;
use super::signal::UNBLOCKED;
use super::{Inbox, Outbox, Stream};
use crate::{Failure, Path, Peer, RemoteKey, Slice};

/// One operation of a [group](Stream::queue). [`Stream`] also has a method for each, which queues it alone.
#[derive(Clone, Copy, Debug)]
pub enum StreamOp<'a> {
    /// Puts `source` at `offset` of the peer's region, and then increments the peer's signal. Later work on the stream
    /// can reuse `source`.
    PutSignal {
        /// The local data.
        source: Slice<'a>,
        /// The opened inbox of the peer.
        outbox: &'a Outbox,
        /// The byte offset in the inbox's region.
        offset: u64,
    },
    /// Increments the peer's signal.
    Signal(&'a Outbox),
    /// Blocks the stream until the signal reaches this count. Later work sees the data of that many puts.
    WaitSignal(&'a Inbox, u64),
    /// Sends a message to one of the peer's streams. Like a blocking send, it may block the stream until the peer
    /// receives the message.
    Send {
        /// The receiver.
        peer: Peer,
        /// The tag. Messages with the same tag match in the order in which the streams reach them.
        tag: u32,
        /// The message.
        source: Slice<'a>,
    },
    /// Blocks the stream until a message from one of the peer's streams is at the start of `target`. If `target` is too
    /// small, the receive fails and the message stays available for another receive.
    Receive {
        /// The sender.
        peer: Peer,
        /// The tag to match.
        tag: u32,
        /// The receive buffer.
        target: Slice<'a>,
        /// An unused receipt, which gets the message's length.
        receipt: Option<&'a Receipt>,
    },
}

/// Reports the length of a message that a stream has received. Clones share the result.
#[derive(Clone, Debug, Default)]
#[doc(alias = "status", alias = "receive info")]
pub struct Receipt(pub(super) Arc<OnceLock<usize>>);

impl Receipt {
    /// Returns the message's length in bytes once it has arrived. After [`Stream::synchronize`], `None` means that the
    /// receive failed.
    pub fn length(&self) -> Option<usize> {
        self.0.get().copied()
    }
}

impl Stream {
    /// Queues a [`StreamOp::PutSignal`].
    pub fn put_signal(&mut self, source: Slice<'_>, outbox: &Outbox, offset: u64) -> Result<()> {
        self.queue(&[StreamOp::PutSignal { source, outbox, offset }])
    }

    /// Queues a [`StreamOp::Signal`].
    pub fn signal(&mut self, outbox: &Outbox) -> Result<()> {
        self.queue(&[StreamOp::Signal(outbox)])
    }

    /// Queues a [`StreamOp::WaitSignal`].
    pub fn wait_signal(&mut self, inbox: &Inbox, count: u64) -> Result<()> {
        self.queue(&[StreamOp::WaitSignal(inbox, count)])
    }

    /// Queues a [`StreamOp::Send`].
    pub fn send(&mut self, peer: Peer, tag: u32, source: Slice<'_>) -> Result<()> {
        self.queue(&[StreamOp::Send { peer, tag, source }])
    }

    /// Queues a [`StreamOp::Receive`].
    pub fn receive(&mut self, peer: Peer, tag: u32, target: Slice<'_>) -> Result<Receipt> {
        let receipt = Receipt::default();
        self.queue(&[StreamOp::Receive { peer, tag, target, receipt: Some(&receipt) }])?;
        Ok(receipt)
    }

    /// Queues a group of operations. All of them start before any of them waits, so their order cannot deadlock. If one
    /// is invalid, none is queued.
    pub fn queue(&mut self, group: &[StreamOp<'_>]) -> Result<()> {
        let _scope = self.begin_call()?;
        let mut plan = GroupPlan::default();
        for &op in group {
            let planned = self.plan_op(op, &mut plan)?;
            plan.ops.push(planned);
        }
        if plan.descriptor_count > ProxyQueue::MAX_DESCRIPTORS {
            let reason = format_args!(
                "it has {} messages and staged puts to copy, and the maximum is {}",
                plan.descriptor_count,
                ProxyQueue::MAX_DESCRIPTORS
            );
            return Err(Error::invalid("operation group", reason).with_hint("split the group"));
        }
        let scratch = (plan.scratch_len > 0).then(|| self.reserve_scratch(plan.scratch_len));
        let scratch = scratch.transpose()?;
        group::record_group(self.recorder(), plan, scratch);
        self.submit_call()
    }

    /// Validates `op`, selects its route and adds its resource needs to `plan`. This does everything that can fail.
    fn plan_op<'a>(&mut self, op: StreamOp<'a>, plan: &mut GroupPlan<'a>) -> Result<PlannedOp<'a>> {
        match op {
            StreamOp::PutSignal { source, outbox, offset } => {
                check_local_slice(source, false)?;
                self.plan_signal(outbox, plan)?;
                let key = check_put_target(outbox, offset, source.len, self.gpu())?;
                let route = self.select_put_route(source, key, plan)?;
                Ok(PlannedOp::PutSignal { source, outbox, key, offset, route })
            }
            StreamOp::Signal(outbox) => {
                self.plan_signal(outbox, plan).map(|()| PlannedOp::Signal(outbox))
            }
            StreamOp::WaitSignal(inbox, count) => {
                self.plan_wait(inbox, count, plan).map(|()| PlannedOp::WaitSignal(inbox, count))
            }
            StreamOp::Send { peer, tag, source } => {
                check_local_slice(source, false)?;
                let can_map = self.plan_message(peer, source, plan)?;
                let arena_gpu = group::get_gpu(source).filter(|_| can_map);
                if let Some(gpu) = arena_gpu {
                    self.offer_arena(peer, gpu)?;
                }
                Ok(PlannedOp::Send { peer, tag, source, may_use_arena: arena_gpu.is_some() })
            }
            StreamOp::Receive { peer, tag, target, receipt } => {
                check_local_slice(target, true)?;
                let can_map = self.plan_message(peer, target, plan)?;
                if can_map {
                    self.proxy.check_receiving_gpu(self.gpu())?;
                }
                let route = if group::get_gpu(target).is_some() {
                    ReceiveRoute::Gpu
                } else if !can_map {
                    ReceiveRoute::Host
                } else if self.try_access_host_slice(target, plan)? {
                    ReceiveRoute::AccessibleHost
                } else {
                    plan.reserve_scratch(target.len);
                    ReceiveRoute::PageableHost
                };
                Ok(PlannedOp::Receive { peer, tag, target, receipt, route })
            }
        }
    }

    fn plan_signal(&mut self, outbox: &Outbox, plan: &mut GroupPlan<'_>) -> Result<()> {
        self.check_same_proxy(&outbox.proxy)?;
        self.proxy.check_peer(outbox.state.peer, &outbox.state.peer_check)?;
        plan.resources.push(outbox.state.acquire_lease(&self.recorder().queue)?);
        match &outbox.state.signal {
            SignalRoute::Counter(signal) if signal.is_direct => self.enable_key_access(&signal.key),
            _ => Ok(()),
        }
    }

    fn plan_wait(&self, inbox: &Inbox, count: u64, plan: &mut GroupPlan<'_>) -> Result<()> {
        self.check_same_proxy(&inbox.proxy)?;
        if count >= UNBLOCKED {
            return Err(Error::invalid(format_args!("signal count {count}"), "must be below 2^62"));
        }
        if let Some(staging) = &inbox.state.staging {
            self.enable_region_access(&staging.target)?;
            self.enable_region_access(&staging.buffer)?;
            let put_count = count.saturating_sub(staging.queued_count.load(Ordering::Relaxed));
            plan.descriptor_count = plan.descriptor_count.saturating_add(put_count as usize);
        }
        self.enable_region_access(inbox.state.counter.region())
    }

    /// Plans what a send and a receive have in common. Returns whether `peer` and this process map each other's GPU
    /// memory.
    fn plan_message(
        &mut self,
        peer: Peer,
        buffer: Slice<'_>,
        plan: &mut GroupPlan<'_>,
    ) -> Result<bool> {
        let can_map = self.can_map_gpu_memory(peer)?;
        let is_on_gpu = group::get_gpu(buffer).is_some();
        if is_on_gpu {
            self.context().require_staging()?;
            self.enable_region_access(buffer.region)?;
            plan.reserve_scratch(buffer.len);
        }
        plan.descriptor_count += usize::from(can_map || is_on_gpu);
        Ok(can_map)
    }

    fn select_put_route(
        &self,
        source: Slice<'_>,
        key: &RemoteKey,
        plan: &mut GroupPlan<'_>,
    ) -> Result<PutRoute> {
        if source.len == 0 {
            return Ok(PutRoute::Empty);
        }
        let is_on_gpu = source.region.gpu().is_some();
        if is_on_gpu {
            self.enable_region_access(source.region)?;
        }
        let Some(remote_base) = key.direct().map(|base| base.as_ptr() as usize) else {
            if !is_on_gpu {
                return Ok(PutRoute::ProxyPut);
            }
            self.context().require_staging()?;
            plan.reserve_scratch(source.len);
            return Ok(PutRoute::StagedProxyPut);
        };
        if self.gpu().is_some() && !is_on_gpu && key.path() == Path::Mapped {
            return Ok(PutRoute::ProxyCopy);
        }
        self.enable_key_access(key)?;
        if is_on_gpu || self.try_access_host_slice(source, plan)? {
            return Ok(PutRoute::StreamCopy { remote_base });
        }
        plan.reserve_scratch(source.len);
        Ok(PutRoute::BouncedStreamCopy { remote_base })
    }

    /// Makes a slice of host memory accessible to the stream's copies, and returns whether that was possible.
    ///
    /// The program's own pageable memory is never pinned: it could not be released until it was unpinned, and unpinning
    /// waits for all GPU work. The proxy copies it to or from the stream's scratch buffer instead.
    fn try_access_host_slice(&self, slice: Slice<'_>, plan: &mut GroupPlan<'_>) -> Result<bool> {
        let Some(gpu) = self.gpu().filter(|_| slice.len > 0) else { return Ok(true) };
        if !slice.region.is_user_memory() {
            return slice.region.pin(gpu).map(|()| true);
        }
        let accelerator = self.context().require_accelerator()?;
        let address = slice.region.as_ptr() as usize + slice.start;
        if !accelerator.query_pointer(address).pinned {
            return Ok(false);
        }
        // For memory that is pinned already, this only verifies that one pin covers the whole range.
        let request = uct_core::provider::ResourceRequest::Pin { address, len: slice.len };
        // SAFETY: the group retains the region after `plan.resources`, so the pin is dropped first.
        let Ok(pin) = (unsafe { accelerator.create_resource(gpu, request) }) else {
            return Ok(false);
        };
        plan.resources.push(Arc::new(pin.owner));
        Ok(true)
    }
}

fn check_local_slice(slice: Slice<'_>, is_written: bool) -> Result<()> {
    slice.check(is_written).map_err(|error| {
        let (start, len, region_len) = (slice.start, slice.len, slice.region.len());
        let values = format_args!("offset={start}, length={len}, region_length={region_len}");
        Error::from(Failure::from_code("local memory", error)).with_hint(values)
    })
}

/// Returns the key of the region of `outbox`, if a stream on `stream_gpu` may put `len` bytes at `offset` of it.
fn check_put_target(
    outbox: &Outbox,
    offset: u64,
    len: usize,
    stream_gpu: Option<u32>,
) -> Result<&RemoteKey> {
    let key = outbox.state.data_key.as_ref();
    let checked = key
        .ok_or(OpError::OutOfBounds)
        .and_then(|key| key.at(offset).check(Direction::Put, len as u64).map(|()| key));
    let key = checked.map_err(|error| {
        let region_len = key.map_or(0, RemoteKey::len);
        let values = format_args!("offset={offset}, length={len}, region_length={region_len}");
        Error::from(Failure::from_code("the peer's memory", error)).with_hint(values)
    })?;
    match (stream_gpu, outbox.state.gpu) {
        (Some(stream_gpu), Some(outbox_gpu)) if stream_gpu != outbox_gpu => Err(Error::invalid(
            "outbox",
            format_args!(
                "it was opened on GPU {outbox_gpu}, but the stream is on GPU {stream_gpu}"
            ),
        )),
        _ => Ok(key),
    }
}
