//! [`Stream`]: submits recorded commands to a GPU stream or to the calling thread, and reports their failures.
//!
//! The `Recorder` collects each call's stream commands, and its tasks for the *proxy*, a host thread that performs
//! transfers on behalf of streams. A stream reports how far it has run by writing a sequence number to its *doorbell*,
//! a word in pinned host memory. A stream's *in-flight list* retains the memory of queued operations until the stream
//! has *passed*, that is executed, them. An *arena* is a sender's GPU buffer for messages, which its receivers map by
//! CUDA IPC. A `NonBlockingScope` postpones the destructors that would synchronize the GPU.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ucs::{Error, ErrorKind, Result};
use uct_core::MemoryType;
use uct_core::provider::{self, GpuResource};

use super::host::{self, WaitLimits};
use super::ordering::make_capture_error;
use super::proxy::StreamResources;
use super::{Proxy, Recorder, lock, polling};
use crate::deferred_free::{self, NonBlockingScope};
use crate::{Context, Peer, Region, RemoteKey};

/// `synchronize` asks the driver for the stream's status once in this many polls of the doorbell.
const POLLS_PER_STATUS_QUERY: u32 = 64;

/// An ordered queue of operations: a GPU stream, or the calling thread.
///
/// On a GPU stream each call only queues work, and [`check`](Self::check) or [`synchronize`](Self::synchronize) reports
/// a failure later. On the host stream each call returns when its work is done, with its failure. After a failure the
/// stream continues, and the data that was to arrive from that peer is unspecified. Dropping a stream does not wait.
pub struct Stream {
    pub(super) proxy: Proxy,
    gpu_stream: Option<provider::Stream>,
    /// `None` only during `drop`.
    resources: Option<StreamResources>,
    peers: HashMap<Peer, PeerInfo>,
    limits: WaitLimits,
    /// The error with which the driver refused a command. Nothing is queued afterwards.
    fatal_error: Option<Error>,
    /// The GPU stream, if the library created it. The driver lets its work finish when it is destroyed.
    pub(super) owned_gpu_stream: Option<GpuResource>,
}

/// What a stream caches about a peer, to avoid the proxy's lock.
#[derive(Clone, Copy)]
struct PeerInfo {
    can_map_gpu_memory: bool,
    is_arena_offered: bool,
}

impl Stream {
    pub(super) fn new(proxy: &Proxy, gpu_stream: Option<provider::Stream>) -> Result<Self> {
        let resources = proxy.acquire_stream_resources()?;
        let queue = resources.recorder.queue.clone();
        *lock(&queue.gpu_stream) = gpu_stream;
        let stream = Self {
            proxy: proxy.clone(),
            gpu_stream,
            resources: Some(resources),
            peers: HashMap::new(),
            limits: WaitLimits::default(),
            fatal_error: None,
            owned_gpu_stream: None,
        };
        stream.enable_region_access(queue.control_region())?;
        Ok(stream)
    }

    /// Returns the ordinal of the stream's GPU, or `None` for the host stream.
    pub fn gpu(&self) -> Option<u32> {
        self.gpu_stream.map(|stream| stream.device)
    }

    /// Returns the `cudaStream_t`, for the program's own kernels, or `None` for the host stream.
    pub fn handle(&self) -> Option<usize> {
        self.gpu_stream.map(|stream| stream.handle)
    }

    /// Sets the timeout of each host-side wait in the stream's calls. By default they wait for as long as the peer
    /// lives. A call on the host stream that times out aborts the peers that it was waiting for.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.limits.timeout = timeout;
    }

    /// Returns the timeout that [`set_timeout`](Self::set_timeout) has set.
    pub fn timeout(&self) -> Option<Duration> {
        self.limits.timeout
    }

    /// Makes each call on the host stream call `interrupt` every 50 ms while it waits. If that returns `true`, the
    /// call ends as if it had timed out.
    pub fn set_interrupt(&mut self, interrupt: fn() -> bool) {
        self.limits.is_interrupted = Some(interrupt);
    }

    /// Returns how many bytes of GPU memory the stream has staged through host memory, including queued copies.
    pub fn staged_bytes(&self) -> u64 {
        self.resources.as_ref().map_or(0, |resources| resources.recorder.queue.staged_bytes())
    }

    /// Returns the first failure since the last report, and clears it. It does not wait.
    pub fn check(&mut self) -> Result<()> {
        let is_host_stream = self.gpu_stream.is_none();
        let queue = &self.recorder().queue;
        queue.in_flight.release_passed(queue);
        queue.in_flight.check_waits(queue, is_host_stream);
        queue.take_failure()
    }

    /// Waits until all queued work is done, releases the memory that it used, and then [checks](Self::check) for a
    /// failure. After a timeout the work continues; [`Proxy::abort`] unblocks work that waits for a peer.
    pub fn synchronize(&mut self, timeout: Option<Duration>) -> Result<()> {
        let scope = self.submit_doorbell()?;
        let mut poll_count = 0_u32;
        let outcome = polling::poll_until(timeout, || {
            if self.recorder().has_passed_last_doorbell() {
                return Some(Ok(()));
            }
            poll_count = poll_count.wrapping_add(1);
            poll_count
                .is_multiple_of(POLLS_PER_STATUS_QUERY)
                .then(|| self.poll_gpu().err())?
                .map(Err)
        });
        outcome.unwrap_or_else(|| {
            let reason =
                format_args!("queued work did not finish within {:?}", timeout.unwrap_or_default());
            Err(Error::new(ErrorKind::TimedOut, "stream", reason))
        })?;
        let result = self.check();
        self.recorder().queue.in_flight.wait_for_background_release();
        self.proxy.update_arena_mappings(self.gpu());
        drop(scope);
        // The program may free a destroyed region's memory once this call returns, so that must be unpinned by then.
        deferred_free::release_borrowed();
        result
    }

    /// Queues a doorbell after all work so far, which makes the completion of that work observable.
    fn submit_doorbell(&mut self) -> Result<NonBlockingScope> {
        let scope = self.begin_call()?;
        self.recorder().ring_doorbell();
        self.submit_call().map(|()| scope)
    }

    /// Maps newly offered arenas, and fails if the GPU has failed, in which case no doorbell will be written.
    fn poll_gpu(&self) -> Result<()> {
        let Some(stream) = self.gpu_stream else { return Ok(()) };
        self.proxy.update_arena_mappings(Some(stream.device));
        // SAFETY: the GPU stream outlives `self`.
        unsafe { self.context().require_accelerator()?.query_stream(stream) }.map(drop)
    }

    pub(crate) fn context(&self) -> &Context {
        self.proxy.context()
    }

    fn resources(&mut self) -> &mut StreamResources {
        self.resources.as_mut().expect("only `drop` takes the resources")
    }

    pub(crate) fn recorder(&mut self) -> &mut Recorder {
        &mut self.resources().recorder
    }

    /// Starts a call that queues work, which holds the returned scope until it ends. All validation must come before
    /// the call records anything.
    pub(crate) fn begin_call(&mut self) -> Result<NonBlockingScope> {
        if let Some(error) = &self.fatal_error {
            return Err(error.clone());
        }
        if let Some(stream) = self.gpu_stream
            // SAFETY: the GPU stream outlives `self`.
            && unsafe { self.context().require_accelerator()?.is_capturing(stream) }?
        {
            return Err(make_capture_error(stream));
        }
        let scope = NonBlockingScope::enter();
        let queue = &self.recorder().queue;
        queue.in_flight.release_passed(queue);
        self.proxy.update_arena_mappings(self.gpu());
        Ok(scope)
    }

    /// Submits the recorded tasks to the proxy, and the recorded commands to the stream.
    pub(crate) fn submit_call(&mut self) -> Result<()> {
        let Self {
            proxy,
            gpu_stream,
            resources: Some(StreamResources { recorder, .. }),
            limits,
            ..
        } = self
        else {
            unreachable!("only `drop` takes the resources")
        };
        let has_owned_region = recorder.end_call(gpu_stream.is_some());
        if !recorder.batches.is_empty() {
            recorder.queue.lock_submitted_batches().extend(recorder.batches.drain(..));
            proxy.wake_thread();
        }
        let result = match *gpu_stream {
            // SAFETY: the GPU stream outlives `self`, and the in-flight list keeps the memory of the commands valid
            // until the stream has passed them.
            Some(stream) => unsafe {
                proxy.context().require_accelerator()?.enqueue(stream, &recorder.commands)
            },
            None => execute_on_host(recorder, proxy, *limits),
        };
        recorder.commands.clear();
        recorder.awaited_peers.clear();
        if has_owned_region && gpu_stream.is_some() && result.is_ok() {
            proxy.release_in_background(&recorder.queue);
        }
        // A later doorbell would start the tasks of commands that never ran, so the stream must not be used again.
        result.inspect_err(|error| self.fatal_error = Some(error.clone()))?;
        if self.gpu_stream.is_none() { self.check() } else { Ok(()) }
    }

    pub(crate) fn check_same_proxy(&self, proxy: &Proxy) -> Result<()> {
        if self.proxy.is_same(proxy) {
            return Ok(());
        }
        Err(Error::invalid(
            "stream",
            "it belongs to another proxy than the inbox, outbox or exchange",
        ))
    }

    /// Makes `region` accessible to the stream's commands, by pinning it if it is host memory.
    pub(super) fn enable_region_access(&self, region: &Region) -> Result<()> {
        match (self.gpu(), region.gpu()) {
            (Some(stream_gpu), None) => region.pin(stream_gpu),
            (Some(stream_gpu), Some(region_gpu)) if stream_gpu != region_gpu => {
                Err(Error::invalid(
                    format_args!("memory on GPU {region_gpu}"),
                    format_args!("the stream is on GPU {stream_gpu}"),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Makes the mapped region of `key` accessible to the stream's commands, by pinning it if it is host memory.
    pub(super) fn enable_key_access(&self, key: &RemoteKey) -> Result<()> {
        match self.gpu() {
            Some(gpu) if key.memory() == MemoryType::Host => key.pin(self.context(), gpu),
            _ => Ok(()),
        }
    }

    /// Returns at least `len` bytes of host memory that the stream can access. Each call may reuse them, because the
    /// stream finishes with them before it reaches the next call.
    pub(super) fn reserve_scratch(&mut self, len: usize) -> Result<Region> {
        let current = self.resources().scratch_buffer.as_deref();
        let current_len = current.map_or(0, |buffer| buffer.len());
        if current_len < len {
            let buffer =
                self.proxy.get_bounce_pool().acquire_host(len.max(2 * current_len), true)?;
            self.enable_region_access(&buffer)?;
            if let Some(previous) = self.resources().scratch_buffer.replace(buffer) {
                // Queued work may still use it, so it returns to the pool when the stream has passed this call.
                self.recorder().retain(Arc::new(previous));
            }
        }
        let buffer = self.resources().scratch_buffer.as_deref().expect("`len` is not 0").clone();
        self.enable_region_access(&buffer).map(|()| buffer)
    }

    /// Returns whether `peer` and this process map each other's GPU memory.
    pub(super) fn can_map_gpu_memory(&mut self, peer: Peer) -> Result<bool> {
        if let Some(info) = self.peers.get(&peer) {
            return Ok(info.can_map_gpu_memory);
        }
        let can_map_gpu_memory = self.proxy.can_map_gpu_memory(peer)?;
        self.peers.insert(peer, PeerInfo { can_map_gpu_memory, is_arena_offered: false });
        Ok(can_map_gpu_memory)
    }

    /// Asks `peer` to map the proxy's arena on `gpu`, unless this stream has asked already.
    pub(super) fn offer_arena(&mut self, peer: Peer, gpu: u32) -> Result<()> {
        if let Some(info) = self.peers.get_mut(&peer).filter(|info| !info.is_arena_offered) {
            self.proxy.offer_arena(peer, gpu)?;
            info.is_arena_offered = true;
        }
        Ok(())
    }
}

/// Executes the recorded commands on the calling thread. A wait that times out aborts the awaited peers, which
/// unblocks it.
fn execute_on_host(recorder: &Recorder, proxy: &Proxy, limits: WaitLimits) -> Result<()> {
    let accelerator = proxy.context().accelerator().map(|accelerator| &**accelerator);
    for &command in &recorder.commands {
        // SAFETY: the in-flight list keeps the memory of the commands valid.
        let execute = |limits| unsafe { host::execute_command(command, accelerator, limits) };
        if !execute(limits)? {
            let mut peers = recorder.awaited_peers.clone();
            peers.sort_unstable();
            peers.dedup();
            let names: Vec<_> = peers.iter().map(|&peer| proxy.get_peer_name(peer)).collect();
            let reason = format_args!("timed out waiting for {}, now aborted", names.join(", "));
            recorder.queue.record_failure(Error::new(ErrorKind::TimedOut, "host stream", reason));
            for peer in peers {
                proxy.abort(peer);
            }
            execute(WaitLimits::default())?;
        }
    }
    Ok(())
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.proxy.is_in_creating_process() {
            // A forked child must not touch its parent's GPU, nor a lock that was held during the fork.
            return std::mem::forget((self.resources.take(), self.owned_gpu_stream.take()));
        }
        if self.recorder().needs_doorbell()
            && let Err(error) = self.submit_doorbell()
        {
            tracing::warn!("cannot track the remaining work of a dropped stream: {error}");
        }
        let resources = self.resources.take().expect("only `drop` takes the resources");
        let queue = &resources.recorder.queue;
        *lock(&queue.gpu_stream) = None;
        queue.in_flight.release_passed(queue);
        self.proxy.release_stream_resources(resources);
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("gpu_stream", &self.gpu_stream).finish_non_exhaustive()
    }
}
