//! What the clones of a [`Proxy`](super::Proxy) own together: its handle, its release thread, the cache of stream
//! resources, and their shutdown.
//!
//! The *proxy* is a host thread that performs transfers on behalf of GPU streams. A stream reports how far it has run
//! by writing a sequence number to its *doorbell*, a word in pinned host memory. A stream's *in-flight list* retains
//! the memory of queued operations until the stream has *passed*, that is executed, them. The *release thread* then
//! drops that memory in the background. An *arena* is a sender's GPU buffer for messages, which its receivers map by
//! CUDA IPC.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use ucs::{Error, ErrorKind, ForkGeneration, Result};
use uct_core::OpError;

use super::engine::{Engine, ProxyHints, ProxyState, QueueExecutor};
use crate::deferred_free::{self, NonBlockingScope};
use crate::memory::{BounceBuffer, BouncePool};
use crate::stream::polling::poll_until;
use crate::stream::proxy_queue::{ProxyQueue, StreamPosition};
use crate::stream::release_thread::ReleaseThread;
use crate::stream::{Recorder, StreamEvent, lock};
use crate::{Context, Driver, Failure, Handle, Worker};

/// How long a proxy that is dropped with unfinished work keeps unblocking its streams.
const UNBLOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// The pinned memory of a stream. It is cached when the stream is dropped, because its work may be unfinished and
/// because unpinning would wait for the other streams.
pub struct StreamResources {
    /// Collects the stream's commands, and owns the queue that the stream shares with the proxy thread.
    pub recorder: Recorder,
    /// The host buffer for staged data. It is replaced when a call needs a longer one.
    pub scratch_buffer: Option<BounceBuffer>,
}

impl StreamResources {
    /// Returns whether a dropped stream's work is done. This stays `false` if its last doorbell could not be queued.
    fn is_idle(&self) -> bool {
        !self.recorder.needs_doorbell() && self.recorder.has_passed_last_doorbell()
    }
}

/// The shared state of a proxy. Dropping it waits for the streams' queued work, and stops both threads.
pub struct ProxyOwner {
    /// The worker, whose progress thread polls the [`ProxyState`] and so is the proxy thread.
    handle: Handle,
    pub waker: uct_core::Waker,
    pub hints: Arc<ProxyHints>,
    pub context: Context,
    /// The worker's pool, which application threads use without locking the handle.
    pub bounce_pool: BouncePool,
    pub release_thread: ReleaseThread,
    pub generation: ForkGeneration,
    /// The resources of dropped streams.
    cached_resources: Mutex<Vec<StreamResources>>,
    /// The GPU on which peers' arenas are mapped.
    pub receiving_gpu: OnceLock<u32>,
}

impl ProxyOwner {
    pub fn start(worker: Worker) -> Result<Self> {
        let state = ProxyState::default();
        Ok(Self {
            waker: worker.engine.interfaces.waker(),
            hints: state.hints.clone(),
            context: worker.context().clone(),
            bounce_pool: worker.engine.state.bounce_pool.clone(),
            handle: Handle::start_service(worker, state)?,
            release_thread: ReleaseThread::default(),
            generation: ForkGeneration::current(),
            cached_resources: Mutex::default(),
            receiving_gpu: OnceLock::new(),
        })
    }

    /// Calls `call` with the handle locked. Streams may be waiting for the proxy meanwhile, so destructors that wait
    /// for the GPU are deferred.
    pub fn with_engine<R>(&self, call: impl FnOnce(&mut Engine<'_>) -> R) -> R {
        let _scope = NonBlockingScope::enter();
        let mut locked = self.handle.lock();
        let (worker, state) = locked.split_service().expect("the service is a `ProxyState`");
        call(&mut Engine { worker, state })
    }

    /// Calls `wait` with the handle, for a blocking call. Destructors that wait for the GPU are deferred until it has
    /// returned, because it locks the handle.
    pub fn with_handle<R>(&self, wait: impl FnOnce(&mut Handle) -> R) -> R {
        let scope = NonBlockingScope::enter();
        let result = wait(&mut self.handle.clone());
        if scope.exit() {
            deferred_free::release(&self.context);
        }
        result
    }

    /// Returns the resources for a new stream, reusing those of a dropped stream whose work is done.
    pub fn acquire_stream_resources(&self) -> Result<StreamResources> {
        let cached = lock(&self.cached_resources).extract_if(.., |cached| cached.is_idle()).next();
        if let Some(resources) = cached {
            let queue = &resources.recorder.queue;
            queue.in_flight.release_passed(queue);
            queue.reset();
            return Ok(resources);
        }
        let queue = Arc::new(ProxyQueue::new(&self.context)?);
        self.release_thread.add_queue(&queue);
        self.with_engine(|engine| engine.state.executors.push(QueueExecutor::new(queue.clone())));
        Ok(StreamResources { recorder: Recorder::new(queue), scratch_buffer: None })
    }

    pub fn release_stream_resources(&self, resources: StreamResources) {
        if !resources.recorder.needs_doorbell() {
            self.release_thread.request_release(&resources.recorder.queue);
        }
        lock(&self.cached_resources).push(resources);
    }

    /// Waits for the work of all streams, and then closes the worker's connections. Both share `timeout`.
    pub fn close(&self, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        let queues = self.release_thread.get_queues();
        let mut pending: Vec<_> =
            queues.iter().filter_map(|queue| self.snapshot_work(queue)).collect();
        poll_until(Some(timeout), || {
            pending.retain(|work| !work.is_done());
            pending.is_empty().then_some(())
        });
        let closed =
            self.with_handle(|handle| handle.close_peers(timeout.saturating_sub(start.elapsed())));
        if pending.is_empty() {
            return closed;
        }
        let reason =
            format_args!("{} stream(s) had unfinished work after {timeout:?}", pending.len());
        let error = Error::new(ErrorKind::TimedOut, "closing the proxy", reason);
        Err(if let Err(close_error) = closed { error.with_hint(close_error) } else { error })
    }

    /// Captures the work that is queued on the stream of `queue`, if there is any.
    fn snapshot_work<'a>(&self, queue: &'a ProxyQueue) -> Option<PendingWork<'a>> {
        let end = queue.in_flight.get_end_position()?;
        let gpu_stream = lock(&queue.gpu_stream);
        // SAFETY: the stream is live while `gpu_stream` holds it, and the lock is held during the call.
        let event = gpu_stream.map(|stream| unsafe {
            self.context.record_stream_event(stream.device, stream.handle)
        });
        // A live stream need not have a doorbell after its last call, so an event replaces the doorbell. A host stream
        // has executed its commands already. A dropped stream has queued a last doorbell.
        let batch_only = StreamPosition { doorbell: 0, ..end };
        let is_dropped = || {
            let cached = lock(&self.cached_resources);
            cached.iter().any(|cached| std::ptr::eq(&*cached.recorder.queue, queue))
        };
        Some(match event {
            Some(Ok(event)) => PendingWork { queue, end: batch_only, event },
            None if !is_dropped() => PendingWork { queue, end: batch_only, event: None },
            _ => PendingWork { queue, end, event: None },
        })
    }

    /// Lets the streams of `unfinished` run to their end without the proxy thread.
    fn abandon_streams(&self, unfinished: Vec<StreamResources>) {
        let failure = Failure::from_code(
            "the proxy was dropped with unfinished stream work",
            OpError::Aborted,
        );
        tracing::warn!("{failure}");
        self.with_engine(|engine| {
            for peer in engine.worker.peers().collect::<Vec<_>>() {
                engine.worker.abort(peer);
            }
            // This repeats, because a signal that a peer has queued can overwrite an unblocked wait word.
            poll_until(Some(UNBLOCK_TIMEOUT), || {
                engine.terminate_signals();
                for StreamResources { recorder, .. } in &unfinished {
                    recorder.queue.unblock_stream();
                    recorder.queue.in_flight.terminate_waits(&failure);
                }
                unfinished
                    .iter()
                    .all(|stream| stream.recorder.has_passed_last_doorbell())
                    .then_some(())
            });
            // The streams may still run their queued commands, so the memory of those is leaked.
            let arenas = (
                engine.state.local_arena.take(),
                std::mem::take(&mut engine.state.remote_arenas.mapped),
            );
            std::mem::forget((unfinished, arenas));
        });
    }
}

/// The work that was queued on one stream when the proxy began to close.
struct PendingWork<'a> {
    queue: &'a ProxyQueue,
    end: StreamPosition,
    event: Option<StreamEvent>,
}

impl PendingWork<'_> {
    fn is_done(&self) -> bool {
        // A failed GPU runs nothing more, so there is nothing to wait for.
        match self.event.as_ref().map_or(Ok(true), StreamEvent::is_done) {
            Ok(is_done) => is_done && self.queue.has_passed(self.end),
            Err(_) => true,
        }
    }
}

impl Drop for ProxyOwner {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            // A forked child has neither thread, and must not touch its parent's GPU.
            let release_thread = std::mem::take(&mut self.release_thread);
            let cached = std::mem::take(&mut self.cached_resources);
            return std::mem::forget((cached, self.handle.clone(), release_thread));
        }
        let streams = std::mem::take(&mut *lock(&self.cached_resources));
        let are_idle = || streams.iter().all(StreamResources::is_idle).then_some(());
        let is_finished = poll_until(Some(self.context.0.policy.close_timeout), are_idle).is_some();
        self.handle.stop_progress_thread();
        self.release_thread.stop();
        if !is_finished {
            return self.abandon_streams(streams);
        }
        for StreamResources { recorder, .. } in streams {
            recorder.queue.in_flight.release_passed(&recorder.queue);
        }
        let remote_arenas =
            self.with_engine(|engine| std::mem::take(&mut engine.state.remote_arenas));
        drop(remote_arenas);
        deferred_free::release(&self.context);
    }
}
