//! The main loop of the proxy, the host thread that performs transfers on behalf of GPU streams. Nothing here calls the
//! GPU driver, or drops a value whose destructor would: the driver could block on a stream that waits for this thread.
//!
//! Each stream submits batches of tasks. It starts a batch by writing the batch's sequence number to its *doorbell*,
//! and waits until the proxy stores that number in its *completion counter*. Both words are in pinned host memory.
//!
//! An *arena* is a sender's GPU buffer for messages, which its receivers map by CUDA IPC. A *signal* is a counter that
//! a peer increments after its puts. When a peer *ends*, that is its connection closes or fails, its arena becomes
//! *stale*, and its signals are *terminated*, which unblocks their waits with an error.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use uct_core::OpError;

use super::arena::{LocalArena, RemoteArenas};
use super::task::{Task, TaskResult};
use super::wire::{ControlMessage, MessageHeader, ProxyTag};
use crate::context::IS_DRIVER_FREE_THREAD;
use crate::progress::handle::ProgressService;
use crate::stream::proxy_queue::{ProxyQueue, TaskBatch};
use crate::stream::{RemoteSignal, SignalCounter, polling};
use crate::{Failure, Peer, Request, Target, Worker};

/// How often a terminated signal is unblocked again, in case a late write by the peer's GPU has overwritten it.
const RETERMINATE_INTERVAL: Duration = Duration::from_millis(100);
/// How long the thread keeps polling after its last work, when no stream has tasks queued.
const IDLE_SPIN_TIME: Duration = Duration::from_micros(50);

/// The proxy's worker and state, borrowed while their handle is locked.
pub struct Engine<'a> {
    pub worker: &'a mut Worker,
    pub state: &'a mut ProxyState,
}

/// What the progress thread publishes after each iteration. Each value is only a hint to lock the handle.
#[derive(Default)]
pub struct ProxyHints {
    pub ended_peer_count: AtomicU64,
    pub has_arena_offers: AtomicBool,
    pub has_stale_arenas: AtomicBool,
}

/// The state of a proxy, which is the service of its handle.
#[derive(Default)]
pub struct ProxyState {
    pub hints: Arc<ProxyHints>,
    /// When the progress thread last found work, or `None` before its first iteration.
    last_work: Option<Instant>,
    pub executors: Vec<QueueExecutor>,
    /// The local signals, which are terminated when their peer ends.
    pub counters: Vec<Arc<SignalCounter>>,
    /// The remote signals, which are invalidated when their peer ends.
    pub remote_signals: Vec<Arc<RemoteSignal>>,
    /// When `counters` were last terminated, if any that is in use has been.
    last_termination: Option<Instant>,
    pub local_arena: Option<LocalArena>,
    pub remote_arenas: RemoteArenas,
    /// Whether a peer has ended or a receive has finished, either of which can make a remote arena stale.
    pub should_find_stale_arenas: bool,
    /// The peer, tag and header of each message that was too long for its receive.
    pub unclaimed_headers: Vec<(Peer, u32, MessageHeader)>,
    /// The sequence number of the last message sent.
    pub payload_count: u64,
    /// How many times each exchange id has been built with each peer.
    pub exchange_build_counts: HashMap<(Peer, u32), u32>,
    ended_peer_count: u64,
    control_receive: Option<Request>,
}

/// Runs the task batches of one stream.
pub struct QueueExecutor {
    queue: Arc<ProxyQueue>,
    /// The batches whose doorbell has not been written yet.
    waiting: VecDeque<TaskBatch>,
    /// The sequence number and the unfinished tasks of each started batch.
    running: VecDeque<(u64, Vec<(Task, Request)>)>,
}

impl QueueExecutor {
    pub fn new(queue: Arc<ProxyQueue>) -> Self {
        Self { queue, waiting: VecDeque::new(), running: VecDeque::new() }
    }

    /// Starts and advances batches, and publishes the completed ones. Returns whether it did any work.
    fn progress(&mut self, engine: &mut Engine<'_>) -> bool {
        let (queue, previous_count) = (&*self.queue, self.waiting.len());
        self.waiting.append(&mut queue.lock_submitted_batches());
        // A new batch counts as work, because its doorbell is likely to follow soon.
        let mut did_work = self.waiting.len() > previous_count;
        // Pairs with the stream's write, so the data that the tasks send is visible.
        let doorbell = queue.doorbell().load(Ordering::Acquire);
        while let Some(TaskBatch { sequence, tasks }) =
            self.waiting.pop_front_if(|batch| batch.sequence <= doorbell)
        {
            engine.worker.start_group();
            let started = tasks.into_iter().filter_map(|task| {
                let result = task.start(engine, queue);
                engine.handle_task_result(task, result, queue)
            });
            self.running.push_back((sequence, started.collect()));
            engine.worker.end_group();
            did_work = true;
        }
        for (_, tasks) in &mut self.running {
            let ready: Vec<_> =
                tasks.extract_if(.., |(_, request)| engine.worker.is_done(request)).collect();
            did_work |= !ready.is_empty();
            for (task, request) in ready {
                let result =
                    engine.worker.wait(request).and_then(|done| task.resume(&done, engine, queue));
                tasks.extend(engine.handle_task_result(task, result, queue));
            }
        }
        while let Some((sequence, _)) = self.running.pop_front_if(|(_, tasks)| tasks.is_empty()) {
            // Pairs with the stream's wait, after which the descriptors and the received data are visible.
            queue.completion_counter().store(sequence, Ordering::Release);
        }
        did_work
    }
}

impl ProgressService for ProxyState {
    fn get_thread_name(&self) -> &'static str {
        "uct-proxy"
    }

    fn initialize_thread(&self) {
        IS_DRIVER_FREE_THREAD.set(true);
    }

    fn poll(&mut self, worker: &mut Worker, has_worker_progressed: bool) -> Option<Duration> {
        let did_work = Engine { worker, state: self }.progress() || has_worker_progressed;
        let Self { hints, remote_arenas, .. } = &*self;
        hints.ended_peer_count.store(self.ended_peer_count, Ordering::Relaxed);
        hints.has_arena_offers.store(!remote_arenas.offers.is_empty(), Ordering::Relaxed);
        hints.has_stale_arenas.store(!remote_arenas.stale.is_empty(), Ordering::Relaxed);

        let now = Instant::now();
        let last_work = self.last_work.filter(|_| !did_work).unwrap_or(now);
        self.last_work = Some(last_work);
        let idle_time = now - last_work;
        if self.executors.iter().any(|executor| !executor.waiting.is_empty()) {
            // A stream may write its doorbell at any moment, which generates no wake-up event.
            Some(polling::get_sleep_time(idle_time).unwrap_or_default())
        } else if idle_time <= IDLE_SPIN_TIME {
            Some(Duration::ZERO)
        } else {
            self.last_termination.map(|_| RETERMINATE_INTERVAL)
        }
    }
}

impl Engine<'_> {
    /// Handles the worker's completions and ended peers, and starts the batches whose doorbell has been written.
    /// Returns whether it did any work.
    pub fn progress(&mut self) -> bool {
        let mut did_work = self.poll_control_message();
        let mut executors = std::mem::take(&mut self.state.executors);
        for executor in &mut executors {
            did_work |= executor.progress(self);
        }
        self.state.executors = executors;
        // This comes after the executors, which may have matched an ended peer's last message.
        while let Some((peer, failure)) = self.worker.next_ended() {
            self.handle_peer_end(peer, &failure);
            did_work = true;
        }
        if std::mem::take(&mut self.state.should_find_stale_arenas)
            && self.state.ended_peer_count > 0
        {
            self.find_stale_arenas();
        }
        if self.state.last_termination.is_some_and(|time| time.elapsed() > RETERMINATE_INTERVAL) {
            self.terminate_signals();
        }
        did_work
    }

    /// Returns the task with its next request if it is still running.
    fn handle_task_result(
        &mut self,
        task: Task,
        result: TaskResult,
        queue: &ProxyQueue,
    ) -> Option<(Task, Request)> {
        match result {
            Ok(request) => Some((task, request?)),
            Err(failure) => {
                task.handle_failure(failure, self, queue);
                None
            }
        }
    }

    /// Keeps a receive of control messages posted, and handles a completed one. Returns whether it did any work.
    fn poll_control_message(&mut self) -> bool {
        if self.state.control_receive.is_none() {
            let filter = ProxyTag::Control.to_filter();
            self.state.control_receive = self.worker.receive(filter, Target::any_size()).ok();
            return true;
        }
        let Some(request) =
            self.state.control_receive.take_if(|request| self.worker.is_done(request))
        else {
            return false;
        };
        let Ok(done) = self.worker.wait(request) else { return true };
        match (ProxyTag::decode_value(done.bytes()), &mut self.state.local_arena) {
            (Ok(ControlMessage::Offer(offer)), _) => {
                self.state.remote_arenas.offers.insert(done.peer, offer);
            }
            (Ok(ControlMessage::Mapped { reader }), Some(arena)) => {
                arena.is_mapped_by.entry(Peer::from_bits(reader)).and_modify(|flag| *flag = true);
            }
            (Ok(ControlMessage::Ack { offset, reader }), Some(arena)) => {
                arena.allocator.free(Peer::from_bits(reader), offset);
            }
            _ => self.worker.abort(done.peer),
        }
        true
    }

    fn handle_peer_end(&mut self, peer: Peer, failure: &Failure) {
        self.state.ended_peer_count += 1;
        self.state.remote_arenas.offers.remove(&peer);
        self.state.exchange_build_counts.retain(|&(neighbor, _), _| neighbor != peer);
        if let Some(arena) = &mut self.state.local_arena {
            arena.is_mapped_by.remove(&peer);
            // A peer that this side has aborted may still be reading its ranges.
            if matches!(failure.code(), OpError::PeerClosed | OpError::PeerLost) {
                arena.allocator.free_all(peer);
            }
        }
        self.state.should_find_stale_arenas = true;
        self.terminate_signals();
    }

    /// Marks the arenas of ended peers as stale, once their last messages have been received.
    fn find_stale_arenas(&mut self) {
        let Self { worker, state: ProxyState { remote_arenas, unclaimed_headers, .. } } = self;
        let stale = remote_arenas.mapped.extract_if(|_, key| {
            worker.check(key.peer()).is_err()
                && !unclaimed_headers.iter().any(|(peer, ..)| *peer == key.peer())
                && !matches!(worker.probe(ProxyTag::match_any_header(key.peer())), Ok(Some(_)))
        });
        remote_arenas.stale.extend(stale.map(|(_, key)| key));
    }

    /// Discards the unreceived messages and the arena of a peer that the worker has removed.
    pub fn forget_peer(&mut self, peer: Peer) {
        self.state.unclaimed_headers.retain(|(sender, ..)| *sender != peer);
        self.state.should_find_stale_arenas = true;
    }

    /// Invalidates the remote signals of ended peers, and then unblocks the waits on their local signals.
    pub fn terminate_signals(&mut self) {
        for signal in &self.state.remote_signals {
            if self.worker.check(signal.key.peer()).is_err() {
                signal.invalidate();
            }
        }
        self.state.last_termination = None;
        for counter in self.state.counters.iter().filter(|counter| Arc::strong_count(counter) > 1) {
            if let Err(failure) = self.worker.check(counter.peer) {
                counter.terminate(&failure);
                self.state.last_termination = Some(Instant::now());
            }
        }
    }
}
