//! The proxy: a service on a [`Handle`](crate::Handle)'s progress thread, which does the transfers that streams cannot
//! do by themselves.
//!
//! The streams are CUDA streams, or the calling thread. An *inbox* is the target of a put-with-signal: a counter (the
//! signal) and an optional region. An *outbox* is the initiator's handle to an inbox. An *exchange* is a persistent set
//! of sends and receives, such as a halo exchange. An *arena* is a sender's GPU buffer for messages, which its
//! receivers map by CUDA IPC.
//!
//! | Module | Job |
//! |---|---|
//! | `engine` | the proxy's state, and its work in one iteration of the progress thread |
//! | `task`, `message` | the tasks that streams submit; the send and receive protocol |
//! | `wire`, `arena` | the messages between proxies; the GPU buffers that stream messages pass through |
//! | `setup` | the calls that application threads make on behalf of streams, mailboxes and exchanges |
//! | `lifetime` | the handle, the cache of stream resources, and shutdown |

mod arena;
mod engine;
mod lifetime;
mod message;
mod setup;
mod task;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use lifetime::ProxyOwner;
pub use lifetime::StreamResources;
pub use message::{ReceiveState, SendState};
pub use setup::PeerCheckCache;
pub use task::{OwnedSlice, Task};
use ucs::Result;
use uct_core::MemoryType;
use uct_core::provider::{self, ResourceRequest, StreamCommand};
pub use wire::ProxyTag;

use super::ordering::make_capture_error;
use super::{Inbox, Outbox, Stream, StreamOrder};
use crate::deferred_free::{self, NonBlockingScope};
use crate::{Context, ExchangePlan, Peer, Region, Worker};

/// A worker and a thread that perform transfers on behalf of [streams](Stream). Clones share it.
///
/// The thread never calls the GPU driver, so a stream that waits for the thread cannot block it. It polls while a
/// stream has tasks queued, and sleeps otherwise. Its peers are the workers of other proxies, or its own worker.
///
/// When the last clone and everything created from it have been dropped, queued work gets `UCT_CLOSE_TIMEOUT` to finish.
#[derive(Clone)]
pub struct Proxy(Arc<ProxyOwner>);

impl Proxy {
    /// Takes over `worker`, whose [`Peer`]s stay valid, and starts the proxy thread.
    pub fn start(worker: Worker) -> Result<Self> {
        Ok(Self(Arc::new(ProxyOwner::start(worker)?)))
    }

    /// Returns the context of the proxy's worker.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Calls `call` with the worker, for example to add a peer or to read counters. The proxy thread is blocked, so
    /// `call` should not wait. It should post nothing on GPU memory, which the proxy thread would then have to copy.
    pub fn with_worker<R>(&self, call: impl FnOnce(&mut Worker) -> R) -> R {
        let scope = NonBlockingScope::enter();
        let result = self.0.with_engine(|engine| {
            let result = call(engine.worker);
            // If `call` has aborted a peer, streams must see that reason rather than the peer's reaction to the abort.
            engine.terminate_signals();
            result
        });
        if scope.exit() {
            self.release_gpu_memory();
        }
        result
    }

    /// [Aborts](Worker::abort) `peer`, which unblocks the streams that wait for it, with an error.
    pub fn abort(&self, peer: Peer) {
        self.with_worker(|worker| worker.abort(peer));
    }

    /// [Removes](Worker::remove_peer) `peer`, discards its unreceived stream messages, and unmaps its GPU memory.
    ///
    /// Unmapping waits for all GPU work of the process. It is deferred to a later call that frees or allocates GPU
    /// memory if a stream has a wait queued and has not been synchronized.
    pub fn remove_peer(&self, peer: Peer) {
        self.0.with_engine(|engine| {
            engine.worker.remove_peer(peer);
            engine.terminate_signals();
            engine.forget_peer(peer);
        });
        self.release_gpu_memory();
    }

    /// Drops the keys of stale arenas, and runs the deferred destructors.
    fn release_gpu_memory(&self) {
        drop(self.0.with_engine(|engine| {
            engine.worker.progress();
            engine.progress();
            std::mem::take(&mut engine.state.remote_arenas.stale)
        }));
        deferred_free::release(self.context());
    }

    /// Waits until the work queued on all of the proxy's streams is done, and then [closes](Worker::close) its
    /// connections. Streams and clones may still be alive, and their later operations fail. If `timeout` expires, the
    /// connections end anyway, which unblocks the streams, and the error says what was unfinished.
    pub fn close(&self, timeout: Duration) -> Result<()> {
        self.0.close(timeout)
    }

    /// Returns who moves the data when a stream puts into `memory` that `peer` has allocated.
    pub fn order(&self, peer: Peer, memory: MemoryType) -> Result<StreamOrder> {
        let choice = self.0.with_engine(|engine| engine.worker.choice(peer, memory))?;
        let resources = self.context().resources();
        let resource = choice.chosen.and_then(|chosen| {
            resources.iter().find(|resource| resource.transport == chosen.transport)
        });
        Ok(match resource {
            Some(resource) if !choice.staged => StreamOrder::of(&resource.capabilities),
            Some(_) if self.context().require_staging().is_ok() => StreamOrder::Proxy,
            _ => StreamOrder::Unsupported,
        })
    }

    /// Creates a stream that executes its operations on the calling thread. It needs no GPU.
    pub fn host_stream(&self) -> Result<Stream> {
        Stream::new(self, None)
    }

    /// Creates a GPU stream on GPU `gpu`, which does not synchronize with the default stream.
    pub fn new_stream(&self, gpu: u32) -> Result<Stream> {
        let accelerator = self.context().require_accelerator()?;
        // SAFETY: a stream request refers to no memory.
        let gpu_stream = unsafe { accelerator.create_resource(gpu, ResourceRequest::Stream) }?;
        // SAFETY: the result owns `gpu_stream`, so the handle stays valid for as long as the result.
        let mut stream = unsafe { self.stream(gpu, gpu_stream.handle) }?;
        stream.owned_gpu_stream = Some(gpu_stream);
        Ok(stream)
    }

    /// Wraps the program's own `cudaStream_t` on GPU `gpu`; 0 is the default stream. This loads the library's kernels,
    /// which can wait for running kernels, so keep the result. Fails if the stream is capturing a graph.
    ///
    /// # Safety
    /// `handle` is a stream of that GPU until the result is dropped, and denotes the same stream on every thread.
    pub unsafe fn stream(&self, gpu: u32, handle: usize) -> Result<Stream> {
        let accelerator = self.context().require_accelerator()?;
        let gpu_stream = provider::Stream { device: gpu, handle };
        // SAFETY: `handle` is a live stream of `gpu`, and an indirect copy of at most 0 bytes reads no descriptor.
        unsafe {
            if accelerator.is_capturing(gpu_stream)? {
                return Err(make_capture_error(gpu_stream));
            }
            let load_kernels = StreamCommand::IndirectCopy { descriptor: 0, max_len: 0 };
            accelerator.enqueue(gpu_stream, &[load_kernels])?;
        }
        Stream::new(self, Some(gpu_stream))
    }

    /// Creates a signal for `peer` to increment, optionally after a put into `region`.
    pub fn inbox(&self, peer: Peer, region: Option<&Region>) -> Result<Inbox> {
        Inbox::create(self, peer, region)
    }

    /// Opens the [key](Inbox::key) of an inbox that `peer` has created for this proxy, on this thread's current GPU.
    pub fn outbox(&self, peer: Peer, key: &[u8], timeout: Option<Duration>) -> Result<Outbox> {
        Outbox::open(self, peer, key, timeout)
    }

    /// Starts the description of an exchange. The neighbors describe theirs under the same `id`, in any order.
    pub fn exchange(&self, id: u32) -> ExchangePlan {
        ExchangePlan::new(self, id)
    }
}

impl std::fmt::Debug for Proxy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Proxy").finish_non_exhaustive()
    }
}
