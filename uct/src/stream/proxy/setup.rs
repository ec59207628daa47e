//! The proxy's setup calls: unpacking keys, registering signals and mapping arenas. The proxy is a host thread that
//! performs transfers on behalf of GPU streams. It must never call the GPU driver, so these calls run on application
//! threads.
//!
//! A *signal* is a counter that a peer increments after its puts. It is *terminated*, which fails its waits, when that
//! peer *ends*: its connection closes or fails. An *arena* is a sender's GPU buffer for messages, which its receivers
//! map by CUDA IPC. The sender *offers* it by sending its key, and it is *stale* once the sender has ended. An
//! *exchange* is a persistent set of sends and receives, such as a halo exchange.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ucs::{Error, ErrorKind, Result};
use uct_core::{Access, MemoryType};

use super::arena::{ArenaAllocator, LocalArena, RemoteArenas};
use super::engine::{Engine, ProxyState};
use super::wire::{ArenaOffer, ControlMessage, ProxyTag};
use super::{Proxy, StreamResources};
use crate::deferred_free::NonBlockingScope;
use crate::memory::BouncePool;
use crate::settings::STREAM_ARENA;
use crate::stream::proxy_queue::ProxyQueue;
use crate::stream::{RemoteSignal, SignalCounter, StreamOrder};
use crate::{Driver, Peer, RemoteKey, Request, Worker};

/// The number of ended peers at the last [`Proxy::check_peer`], which can skip the lock until that number changes.
#[derive(Default)]
pub struct PeerCheckCache(AtomicU64);

impl Proxy {
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(in crate::stream) fn is_in_creating_process(&self) -> bool {
        self.0.generation.is_current()
    }

    pub(crate) fn get_bounce_pool(&self) -> &BouncePool {
        &self.0.bounce_pool
    }

    fn with_engine<R>(&self, call: impl FnOnce(&mut Engine<'_>) -> R) -> R {
        self.0.with_engine(call)
    }

    pub(in crate::stream) fn wake_thread(&self) {
        self.0.waker.wake();
    }

    pub(in crate::stream) fn acquire_stream_resources(&self) -> Result<StreamResources> {
        self.0.acquire_stream_resources()
    }

    pub(in crate::stream) fn release_stream_resources(&self, resources: StreamResources) {
        self.0.release_stream_resources(resources);
    }

    /// Has the release thread release what is in flight on `queue`, once the stream has passed it.
    pub(in crate::stream) fn release_in_background(&self, queue: &ProxyQueue) {
        self.0.release_thread.request_release(queue);
    }

    pub(crate) fn get_peer_name(&self, peer: Peer) -> String {
        self.with_engine(|engine| engine.worker.get_peer_name(peer))
    }

    /// Fails if `peer` has ended.
    pub(crate) fn check_peer(&self, peer: Peer, cache: &PeerCheckCache) -> Result<()> {
        let ended_peer_count = self.0.hints.ended_peer_count.load(Ordering::Relaxed);
        if cache.0.load(Ordering::Relaxed) != ended_peer_count {
            self.with_engine(|engine| engine.worker.check(peer))?;
            cache.0.store(ended_peer_count, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Returns whether `peer` and this process map each other's GPU memory.
    pub(crate) fn can_map_gpu_memory(&self, peer: Peer) -> Result<bool> {
        Ok(self.context().accelerator().is_some()
            && self.order(peer, MemoryType::Gpu)? == StreamOrder::Native)
    }

    /// Calls `poll` until it returns a value, each time that the worker has done something. A timeout error names `peer`
    /// and the `awaited` event.
    pub(crate) fn wait_for_peer<T>(
        &self,
        peer: Peer,
        awaited: &str,
        timeout: Option<Duration>,
        mut poll: impl FnMut(&mut Worker) -> Result<Option<T>>,
    ) -> Result<T> {
        let outcome = self.0.with_handle(|handle| {
            Driver::wait_until(handle, timeout, |worker| poll(worker).transpose())
        });
        outcome.unwrap_or_else(|| {
            let reason = format_args!(
                "timed out after {:?} waiting for {awaited}",
                timeout.unwrap_or_default()
            );
            Err(Error::new(ErrorKind::TimedOut, self.get_peer_name(peer), reason))
        })
    }

    /// Unpacks a key that streams can put through: one of host memory, or of GPU memory that can be mapped here.
    pub(crate) fn unpack_key(
        &self,
        peer: Peer,
        packed_key: &[u8],
        timeout: Option<Duration>,
    ) -> Result<RemoteKey> {
        let awaited = "the connection that its key needs";
        let key = self
            .wait_for_peer(peer, awaited, timeout, |worker| worker.try_unpack(peer, packed_key))?;
        if key.memory() == MemoryType::Gpu && key.direct().is_none() {
            let subject = format_args!("GPU memory of {}", self.get_peer_name(peer));
            return Err(Error::unavailable(
                subject,
                key.why_staged().unwrap_or("it cannot be mapped"),
            )
            .with_hint("with UCT_TLS=^cuda_ipc it is staged through host memory"));
        }
        Ok(key)
    }

    /// Sends `setup` to a neighbor in the exchange `id`, and posts the receive of the neighbor's setup message for the
    /// same build.
    pub(crate) fn send_exchange_setup(
        &self,
        peer: Peer,
        id: u32,
        setup: &impl serde::Serialize,
    ) -> Result<Request> {
        self.with_engine(|Engine { worker, state: ProxyState { exchange_build_counts, .. } }| {
            let build_count = exchange_build_counts.entry((peer, id)).or_default();
            let tag = ProxyTag::ExchangeSetup { id, build_count: *build_count };
            tag.send_detached(worker, peer, setup)?;
            *build_count = build_count.wrapping_add(1);
            Ok(tag.receive_value(worker, peer)?)
        })
    }

    /// Has `counter` terminated when its peer ends, and frees the counters that are no longer used.
    pub(crate) fn register_counter(&self, counter: &Arc<SignalCounter>) {
        let _scope = NonBlockingScope::enter();
        let _unused: Vec<_> = self.with_engine(|engine| {
            engine.state.counters.push(counter.clone());
            // The worker notices a peer's end only while it is connected.
            if engine.worker.connect(counter.peer).is_err() {
                engine.terminate_signals();
            }
            let Engine { worker, state: ProxyState { counters, .. } } = engine;
            let is_unused = |counter: &mut Arc<SignalCounter>| {
                Arc::strong_count(counter) == 1
                    && (!counter.is_expecting_signals() || worker.check(counter.peer).is_err())
            };
            counters.extract_if(.., is_unused).collect()
        });
    }

    /// Creates a [`RemoteSignal`] that is invalidated when its peer ends, and frees those that are no longer used.
    pub(crate) fn open_remote_signal(
        &self,
        key: &RemoteKey,
        offset: u64,
        is_data_proxied: bool,
    ) -> Result<Arc<RemoteSignal>> {
        let signal = Arc::new(RemoteSignal::new(key, offset, is_data_proxied)?);
        let _scope = NonBlockingScope::enter();
        let _unused: Vec<_> =
            self.with_engine(|Engine { state: ProxyState { remote_signals, .. }, .. }| {
                remote_signals.push(signal.clone());
                remote_signals.extract_if(.., |signal| Arc::strong_count(signal) == 1).collect()
            });
        Ok(signal)
    }

    /// Asks `peer` to map this proxy's arena. The first call allocates the arena on `gpu`.
    pub(in crate::stream) fn offer_arena(&self, peer: Peer, gpu: u32) -> Result<()> {
        let mut new_arena = None;
        if self.with_engine(|engine| engine.state.local_arena.is_none()) {
            let len = self.context().registry().settings().number(&STREAM_ARENA)?.unwrap_or(0);
            new_arena = Some(LocalArena {
                id: u64::from_ne_bytes(ucs::random()),
                region: self.0.bounce_pool.allocate_exported(
                    Some(gpu),
                    len,
                    Access::REMOTE_READ,
                )?,
                allocator: ArenaAllocator::default(),
                is_mapped_by: HashMap::new(),
            });
        }
        self.with_engine(|Engine { worker, state: ProxyState { local_arena, .. } }| {
            // Another thread may have installed an arena while this one was allocating.
            let arena =
                local_arena.get_or_insert_with(|| new_arena.take().expect("allocated above"));
            if !arena.is_mapped_by.contains_key(&peer) {
                let key = arena.region.key().into();
                let offer = ArenaOffer { arena_id: arena.id, key, reader: peer.to_bits() };
                ProxyTag::Control.send_detached(worker, peer, &ControlMessage::Offer(offer))?;
                arena.is_mapped_by.insert(peer, false);
            }
            Ok(())
        })
    }

    /// Fails unless a stream on `gpu` can read the peers' arenas, which are mapped on the first GPU that receives.
    pub(in crate::stream) fn check_receiving_gpu(&self, gpu: Option<u32>) -> Result<()> {
        let Some(gpu) = gpu else { return Ok(()) };
        let receiving_gpu = *self.0.receiving_gpu.get_or_init(|| gpu);
        if gpu == receiving_gpu {
            return Ok(());
        }
        let reason = format_args!("its proxy already receives on GPU {receiving_gpu}");
        Err(Error::invalid(format_args!("stream on GPU {gpu}"), reason)
            .with_hint("start a proxy for each GPU"))
    }

    /// Maps the arenas that peers have offered, if `stream_gpu` is the receiving GPU and is current on this thread. It
    /// also drops the keys of stale arenas, which leaves their mappings idle but open.
    pub(in crate::stream) fn update_arena_mappings(&self, stream_gpu: Option<u32>) {
        let should_map = self.0.hints.has_arena_offers.load(Ordering::Relaxed)
            && self.0.receiving_gpu.get().copied() == stream_gpu
            && stream_gpu == Some(self.context().current_gpu());
        if !should_map && !self.0.hints.has_stale_arenas.load(Ordering::Relaxed) {
            return;
        }
        let _stale_keys =
            self.with_engine(|Engine { worker, state: ProxyState { remote_arenas, .. } }| {
                if should_map {
                    map_offered_arenas(worker, remote_arenas);
                }
                std::mem::take(&mut remote_arenas.stale)
            });
    }
}

fn map_offered_arenas(
    worker: &mut Worker,
    RemoteArenas { offers, mapped, stale }: &mut RemoteArenas,
) {
    offers.retain(|&peer, offer| {
        let reason = match worker.try_unpack(peer, &offer.key) {
            Ok(None) => return true,
            Ok(Some(key)) if key.direct().is_some() => {
                stale.extend(mapped.insert(offer.arena_id, key));
                let reply = ControlMessage::Mapped { reader: offer.reader };
                _ = ProxyTag::Control.send_detached(worker, peer, &reply);
                return false;
            }
            Ok(Some(key)) => key.why_staged().unwrap_or("no transport maps it").to_owned(),
            Err(error) => error.to_string(),
        };
        let name = worker.get_peer_name(peer);
        tracing::warn!(
            "GPU stream messages from {name} are staged through host memory, because its arena cannot be mapped: {reason}"
        );
        false
    });
}
