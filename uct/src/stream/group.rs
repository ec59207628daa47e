//! Translates a validated group of operations into stream commands and proxy tasks.
//!
//! A group runs in four phases, so that every operation has started before any of them waits:
//!
//! 1. **Prepare.** The proxy selects a buffer for each message in GPU memory, and does the host-to-host copies of puts.
//! 2. **Start.** The stream copies data out and writes signals. The proxy starts the sends, puts and receives.
//! 3. **Copy in.** The stream waits for those tasks, and copies the received data to its targets.
//! 4. **Finish.** The proxy acknowledges what has been copied, and the stream waits for the signals.
//!
//! The *proxy* is a host thread that runs transfer tasks on behalf of the GPU stream. An *inbox* is the target of a
//! put-with-signal: a counter (the signal) and an optional region. An *outbox* is the initiator's handle to an inbox.
//! An *arena* is a sender's GPU buffer for messages, which its receivers map by CUDA IPC. The *scratch buffer* is the
//! stream's pinned bounce buffer. An *indirect copy* is a queued copy that reads its addresses and length from a
//! descriptor, which the proxy writes just before the copy runs.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use uct_core::provider::StreamCommand;

use super::mailbox::SignalRoute;
use super::proxy::{ReceiveState, SendState};
use super::{Inbox, Outbox, OwnedSlice, Receipt, Recorder, Task};
use crate::{Peer, Region, RemoteKey, Slice};

const SCRATCH_ALIGNMENT: usize = 256;

/// A validated group, with the resources that it needs.
#[derive(Default)]
pub struct GroupPlan<'a> {
    pub ops: Vec<PlannedOp<'a>>,
    pub scratch_len: usize,
    pub descriptor_count: usize,
    /// Outbox leases and pins, which are retained until the stream has passed the group.
    pub resources: Vec<Arc<dyn Send + Sync>>,
}

/// A validated [`StreamOp`](super::StreamOp), with its route.
#[derive(Clone, Copy)]
pub enum PlannedOp<'a> {
    /// Puts `source` at `offset` of `key`, and then increments the signal of `outbox`.
    PutSignal {
        source: Slice<'a>,
        outbox: &'a Outbox,
        key: &'a RemoteKey,
        offset: u64,
        route: PutRoute,
    },
    /// Increments the peer's signal.
    Signal(&'a Outbox),
    /// Blocks the stream until the signal reaches this count.
    WaitSignal(&'a Inbox, u64),
    /// Sends a tagged message. `may_use_arena` is set if `source` is GPU memory and `peer` can map GPU memory.
    Send { peer: Peer, tag: u32, source: Slice<'a>, may_use_arena: bool },
    /// Receives a tagged message, and reports its length in `receipt`.
    Receive {
        peer: Peer,
        tag: u32,
        target: Slice<'a>,
        receipt: Option<&'a Receipt>,
        route: ReceiveRoute,
    },
}

/// Who moves the data of a put.
#[derive(Clone, Copy)]
pub enum PutRoute {
    /// The put has no data.
    Empty,
    /// The stream copies into the peer's region, which is mapped at `remote_base`.
    StreamCopy { remote_base: usize },
    /// The proxy copies pageable host memory to the scratch buffer, and the stream copies from there to the mapping.
    BouncedStreamCopy { remote_base: usize },
    /// The proxy copies from host memory to mapped host memory. Queuing such a copy on a GPU stream would block the
    /// caller until the stream reached it.
    ProxyCopy,
    /// The stream copies GPU memory to the scratch buffer, and the proxy puts from there.
    StagedProxyPut,
    /// The proxy puts from host memory.
    ProxyPut,
}

/// How a message reaches its target. It arrives either as a payload, which the proxy receives into host memory, or in
/// the sender's arena, which only the stream can read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReceiveRoute {
    /// The target is host memory, and the sender has no arena.
    Host,
    /// The target is host memory that the stream can write.
    AccessibleHost,
    /// The target is pageable host memory, so a message in the arena passes through the scratch buffer.
    PageableHost,
    /// The target is GPU memory, so a payload passes through the scratch buffer.
    Gpu,
}

impl GroupPlan<'_> {
    pub fn reserve_scratch(&mut self, len: usize) {
        self.scratch_len += len.next_multiple_of(SCRATCH_ALIGNMENT);
    }
}

/// Returns the GPU of `slice`, or `None` if it is host memory or empty.
pub fn get_gpu(slice: Slice<'_>) -> Option<u32> {
    slice.region.gpu().filter(|_| slice.len > 0)
}

/// Records `plan`. `scratch` is pinned host memory of at least `plan.scratch_len` bytes.
pub fn record_group(recorder: &mut Recorder, plan: GroupPlan<'_>, scratch: Option<Region>) {
    for resource in plan.resources {
        recorder.retain(resource);
    }
    let mut group = GroupRecorder {
        recorder,
        scratch,
        scratch_offset: 0,
        descriptor_count: 0,
        inbound_copies: Vec::new(),
        finish_tasks: Vec::new(),
        must_wait_for_start: false,
        must_wait_for_finish: false,
    };

    let prepared: Vec<_> = plan.ops.iter().filter_map(|&op| group.prepare_op(op)).collect();
    group.recorder.end_batch(true);

    let mut prepared = prepared.into_iter();
    for &op in &plan.ops {
        group.start_op(op, &mut prepared);
    }
    let GroupRecorder {
        inbound_copies,
        finish_tasks,
        must_wait_for_start,
        must_wait_for_finish,
        ..
    } = group;
    recorder.end_batch(must_wait_for_start);

    for (descriptor_index, max_len) in inbound_copies {
        recorder.add_indirect_copy(descriptor_index, max_len);
    }

    for task in finish_tasks {
        recorder.add_task(task);
    }
    recorder.end_batch(must_wait_for_finish);
    for op in plan.ops {
        if let PlannedOp::WaitSignal(inbox, count) = op {
            recorder.wait_signal(&inbox.state.counter, count);
        }
    }
}

/// What the prepare phase of an operation passes to its start phase.
enum Prepared {
    /// The scratch range to which the proxy copies a put's pageable source.
    BounceBuffer(OwnedSlice),
    /// The state that the tasks of a send share.
    Send(Arc<SendState>),
}

/// The state of [`record_group`] during the prepare and start phases.
struct GroupRecorder<'a> {
    recorder: &'a mut Recorder,
    scratch: Option<Region>,
    scratch_offset: usize,
    descriptor_count: usize,
    /// The descriptor index and maximum length of each copy of the copy-in phase.
    inbound_copies: Vec<(usize, usize)>,
    finish_tasks: Vec<Task>,
    /// Whether the stream must wait for the tasks of the start phase.
    must_wait_for_start: bool,
    /// Whether the stream must wait for `finish_tasks`.
    must_wait_for_finish: bool,
}

impl GroupRecorder<'_> {
    fn allocate_scratch(&mut self, len: usize) -> OwnedSlice {
        let region = self.scratch.clone().expect("the plan has reserved scratch memory");
        let start = self.scratch_offset;
        self.scratch_offset += len.next_multiple_of(SCRATCH_ALIGNMENT);
        OwnedSlice { region, start, len }
    }

    fn allocate_descriptor(&mut self) -> usize {
        self.descriptor_count += 1;
        self.descriptor_count - 1
    }

    fn prepare_op(&mut self, op: PlannedOp<'_>) -> Option<Prepared> {
        match op {
            PlannedOp::PutSignal { source, key, offset, route: PutRoute::ProxyCopy, .. } => {
                let base = key.direct().expect("this route is for mapped keys").as_ptr() as usize;
                let to = base + offset as usize;
                self.recorder.add_task(Task::HostCopy {
                    peer: key.peer(),
                    source: source.into(),
                    to,
                });
                None
            }
            PlannedOp::PutSignal {
                source, key, route: PutRoute::BouncedStreamCopy { .. }, ..
            } => {
                let buffer = self.allocate_scratch(source.len);
                let to = buffer.address();
                self.recorder.add_task(Task::HostCopy {
                    peer: key.peer(),
                    source: source.into(),
                    to,
                });
                Some(Prepared::BounceBuffer(buffer))
            }
            PlannedOp::Send { peer, tag, source, may_use_arena } => {
                let descriptor_index = may_use_arena.then(|| self.allocate_descriptor());
                let payload = match get_gpu(source) {
                    Some(_) => self.allocate_scratch(source.len),
                    None => source.into(),
                };
                let send =
                    Arc::new(SendState::new(peer, tag, source.into(), payload, descriptor_index));
                if may_use_arena {
                    self.recorder.add_task(Task::SelectSendBuffer(send.clone()));
                }
                Some(Prepared::Send(send))
            }
            _ => None,
        }
    }

    fn start_op(&mut self, op: PlannedOp<'_>, prepared: &mut impl Iterator<Item = Prepared>) {
        match op {
            PlannedOp::PutSignal { source, outbox, key, offset, route } => {
                let mut from = OwnedSlice::from(source);
                if let PutRoute::BouncedStreamCopy { .. } = route
                    && let Some(Prepared::BounceBuffer(buffer)) = prepared.next()
                {
                    from = buffer;
                }
                self.start_put(from, key, offset, route);
                self.recorder.retain_region(source.region);
                self.start_signal(outbox, offset, source.len);
            }
            PlannedOp::Signal(outbox) => self.start_signal(outbox, 0, 0),
            PlannedOp::WaitSignal(inbox, count) => self.start_staged_puts(inbox, count),
            PlannedOp::Send { .. } => {
                let Some(Prepared::Send(send)) = prepared.next() else {
                    unreachable!("the prepare phase has one result for each send")
                };
                self.start_send(send);
            }
            PlannedOp::Receive { peer, tag, target, receipt, route } => {
                self.start_receive(peer, tag, target, receipt, route);
            }
        }
    }

    fn start_put(&mut self, mut source: OwnedSlice, key: &RemoteKey, offset: u64, route: PutRoute) {
        match route {
            PutRoute::Empty | PutRoute::ProxyCopy => return,
            PutRoute::StreamCopy { remote_base } | PutRoute::BouncedStreamCopy { remote_base } => {
                let (to, from) = (remote_base + offset as usize, source.address());
                return self.recorder.add_command(StreamCommand::Copy {
                    to,
                    from,
                    len: source.len,
                });
            }
            PutRoute::StagedProxyPut => {
                let buffer = self.allocate_scratch(source.len);
                self.copy_to_host(&source, &buffer);
                source = buffer;
            }
            PutRoute::ProxyPut => {}
        }
        self.recorder.add_task(Task::Put { source, key: key.clone(), offset });
        self.must_wait_for_start = true;
    }

    /// Increments the signal of `outbox` for a put of `len` bytes at `offset`.
    fn start_signal(&mut self, outbox: &Outbox, offset: u64, len: usize) {
        let peer = outbox.state.peer;
        match outbox.state.signal {
            SignalRoute::Counter(ref signal) => self.recorder.increment_signal(signal),
            SignalRoute::Staged(staging_id) => {
                self.recorder.add_task(Task::NotifyStagedPut { peer, staging_id, offset, len });
            }
        }
        self.recorder.retain(outbox.state.clone());
    }

    /// Copies the puts up to `count` out of the staging buffer of `inbox`, if it has one.
    fn start_staged_puts(&mut self, inbox: &Inbox, count: u64) {
        let Some(staging) = &inbox.state.staging else { return };
        for put_index in staging.queued_count.fetch_max(count, Ordering::Relaxed)..count {
            let (inbox, descriptor_index) = (inbox.state.clone(), self.allocate_descriptor());
            self.recorder.add_task(Task::AwaitStagedPut { inbox: inbox.clone(), descriptor_index });
            self.inbound_copies.push((descriptor_index, staging.buffer.len()));
            self.finish_tasks.push(Task::AdvanceSignal { inbox, count: put_index + 1 });
            self.must_wait_for_start = true;
        }
        self.recorder.retain(inbox.state.clone());
    }

    fn start_send(&mut self, send: Arc<SendState>) {
        if let Some(descriptor_index) = send.descriptor_index {
            self.recorder.add_indirect_copy(descriptor_index, send.source.len);
        } else if send.source.address() != send.payload.address() {
            self.copy_to_host(&send.source, &send.payload);
        }
        self.recorder.retain_region(&send.source.region);
        self.recorder.add_task(Task::Send(send));
        self.must_wait_for_start = true;
    }

    fn start_receive(
        &mut self,
        peer: Peer,
        tag: u32,
        target: Slice<'_>,
        receipt: Option<&Receipt>,
        route: ReceiveRoute,
    ) {
        let mut receive = ReceiveState::new(peer, tag, target.into(), receipt.cloned());
        match route {
            ReceiveRoute::Gpu => receive.payload_buffer = Some(self.allocate_scratch(target.len)),
            ReceiveRoute::PageableHost => {
                receive.arena_bounce_buffer = Some(self.allocate_scratch(target.len));
                self.must_wait_for_finish = true;
            }
            ReceiveRoute::Host | ReceiveRoute::AccessibleHost => {}
        }
        if route != ReceiveRoute::Host {
            let descriptor_index = self.allocate_descriptor();
            receive.descriptor_index = Some(descriptor_index);
            self.inbound_copies.push((descriptor_index, target.len));
        }
        let receive = Arc::new(receive);
        self.finish_tasks.push(Task::FinishReceive(receive.clone()));
        self.recorder.retain(receive.clone());
        self.recorder.retain_region(target.region);
        self.recorder.add_task(Task::Receive(receive));
        self.must_wait_for_start = true;
    }

    fn copy_to_host(&mut self, source: &OwnedSlice, buffer: &OwnedSlice) {
        let (to, from, len) = (buffer.address(), source.address(), source.len);
        self.recorder.add_command(StreamCommand::Copy { to, from, len });
        self.recorder.add_staged_bytes(len);
    }
}
