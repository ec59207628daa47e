//! The two ends of a put-with-signal: the target's [`Inbox`] and the initiator's [`Outbox`].
//!
//! The *signal* is a counter in the target's host memory, which the initiator increments after each put. A GPU stream
//! writes both itself if it can map them. Otherwise the *proxy*, a host thread, does so on its behalf.
//!
//! If the initiator cannot map the target's GPU region, it puts into a staging buffer in host memory instead, and sends
//! the range that it has written. The target's stream copies that range to the GPU when it waits for the signal, and
//! only then is the signal incremented.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucs::blob::Format;
use ucs::{Error, Result};
use uct_core::{Access, MemoryType};

use super::proxy_queue::ProxyQueue;
use super::{PeerCheckCache, Proxy, RemoteSignal, SignalCounter, StreamOrder, lock};
use crate::{Path, Peer, Region, RemoteKey};

const KEY_FORMAT: Format = Format { name: "inbox key", tag: *b"inb", version: 1 };

/// The wire format of [`Inbox::key`].
#[derive(Serialize, Deserialize)]
struct InboxKey {
    /// The key of the region, or of its staging buffer.
    data_key: Option<Vec<u8>>,
    signal: SignalRoute<Vec<u8>>,
}

/// How the initiator increments the signal.
#[derive(Serialize, Deserialize)]
pub(super) enum SignalRoute<Counter> {
    /// By writing the counter, which is a packed key on the wire and a [`RemoteSignal`] once opened.
    Counter(Counter),
    /// By sending the range that it has written in the staging buffer with this id.
    Staged(u64),
}

/// The target of a put-with-signal: a signal that one peer increments, and optionally a region that it puts into. The
/// peer opens it with its [`key`](Self::key).
#[doc(alias = "semaphore", alias = "receive buffer")]
pub struct Inbox {
    pub(super) state: Arc<InboxState>,
    key: Vec<u8>,
    pub(super) proxy: Proxy,
}

/// The part of an [`Inbox`] that queued operations keep alive.
pub struct InboxState {
    pub counter: Arc<SignalCounter>,
    pub staging: Option<InboxStaging>,
    _region: Option<Region>,
}

/// The host buffer through which a peer's puts reach a GPU region.
pub struct InboxStaging {
    pub id: u64,
    pub buffer: Region,
    pub target: Region,
    /// How many puts have had their copy to `target` queued.
    pub queued_count: AtomicU64,
}

/// The initiator's end of a peer's [`Inbox`]. Open at most one for each inbox.
///
/// One stream uses it at a time. Another can use it after the first has been [synchronized](crate::Stream::synchronize).
#[doc(alias = "channel")]
pub struct Outbox {
    pub(super) state: Arc<OutboxState>,
    pub(super) proxy: Proxy,
}

/// The part of an [`Outbox`] that queued operations keep alive.
pub struct OutboxState {
    pub peer: Peer,
    pub data_key: Option<RemoteKey>,
    pub(super) signal: SignalRoute<Arc<RemoteSignal>>,
    /// The GPU on which `data_key` is mapped, if it is GPU memory.
    pub gpu: Option<u32>,
    pub peer_check: PeerCheckCache,
    /// The lease of the stream that may have signals in flight.
    lease: Mutex<Weak<OutboxLease>>,
}

/// A stream's exclusive use of an outbox. It holds the address of that stream's [`ProxyQueue`].
pub struct OutboxLease(usize);

impl OutboxState {
    /// Reserves the outbox for the stream of `queue` while the result lives. Another stream's signal could overtake this
    /// one's put, and report data that has not arrived.
    pub(super) fn acquire_lease(&self, queue: &Arc<ProxyQueue>) -> Result<Arc<OutboxLease>> {
        let queue_address = Arc::as_ptr(queue).addr();
        let mut current = lock(&self.lease);
        let lease = current.upgrade().unwrap_or_else(|| Arc::new(OutboxLease(queue_address)));
        if lease.0 != queue_address {
            return Err(Error::invalid("outbox", "another stream is using it")
                .with_hint("synchronize that stream first"));
        }
        *current = Arc::downgrade(&lease);
        Ok(lease)
    }
}

impl Inbox {
    pub(super) fn create(proxy: &Proxy, peer: Peer, region: Option<&Region>) -> Result<Self> {
        if let Some(access) = region.map(Region::access)
            && !access.contains(Access::REMOTE_WRITE)
        {
            let reason = format_args!("its access is {access:?}, which lacks REMOTE_WRITE");
            return Err(Error::invalid("inbox region", reason));
        }
        let context = proxy.context();
        let signal_region = context.allocate(SignalCounter::LEN, Access::REMOTE_ATOMIC)?;
        let peer_name = proxy.get_peer_name(peer);
        let counter = Arc::new(SignalCounter::new(&signal_region, 0, peer, peer_name));
        let staging = match region.filter(|region| region.gpu().is_some()) {
            Some(target) if !(target.is_shareable() && proxy.can_map_gpu_memory(peer)?) => {
                context.require_staging()?;
                Some(InboxStaging {
                    id: u64::from_ne_bytes(ucs::random()),
                    buffer: proxy.get_bounce_pool().allocate_exported(
                        None,
                        target.len(),
                        Access::REMOTE_WRITE,
                    )?,
                    target: target.clone(),
                    queued_count: AtomicU64::new(0),
                })
            }
            _ => None,
        };
        let key = if let Some(InboxStaging { id, buffer, .. }) = &staging {
            InboxKey { data_key: Some(buffer.key().into()), signal: SignalRoute::Staged(*id) }
        } else {
            proxy.register_counter(&counter);
            InboxKey {
                data_key: region.map(|region| region.key().into()),
                signal: SignalRoute::Counter(signal_region.key().into()),
            }
        };
        let state = Arc::new(InboxState { counter, staging, _region: region.cloned() });
        Ok(Self { state, key: KEY_FORMAT.encode(&key), proxy: proxy.clone() })
    }

    /// Returns the packed key that the peer passes to [`Proxy::outbox`].
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Returns the signal's value. When it is *n*, the data of the first *n* puts can be read.
    pub fn count(&self) -> u64 {
        self.state.counter.count()
    }

    /// Returns whether puts are staged through host memory. Their data and the signal then arrive only when a stream
    /// waits for them.
    pub fn is_staged(&self) -> bool {
        self.state.staging.is_some()
    }

    /// Returns the address of the signal, for a kernel on GPU `gpu` to poll. The following 64-bit word has the same
    /// value, but jumps to 2^62 if the connection ends: a kernel that waits on that word, and then reads the signal,
    /// never hangs. Fails for a [staged](Self::is_staged) inbox.
    pub fn address(&self, gpu: u32) -> Result<*const u64> {
        if self.is_staged() {
            let reason = "it is staged, so its signal advances only when a stream waits for it";
            return Err(Error::unsupported("inbox", reason).with_hint("use `wait_signal`"));
        }
        self.state.counter.region().pin(gpu)?;
        Ok(self.state.counter.address() as *const u64)
    }
}

impl Outbox {
    pub(super) fn open(
        proxy: &Proxy,
        peer: Peer,
        key: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let InboxKey { data_key, signal } = KEY_FORMAT.decode(key)?;
        let data_key = data_key.map(|key| proxy.unpack_key(peer, &key, timeout)).transpose()?;
        let signal = match signal {
            SignalRoute::Staged(id) => SignalRoute::Staged(id),
            SignalRoute::Counter(packed_key) => {
                let is_data_proxied = data_key.as_ref().is_some_and(|key| key.direct().is_none());
                let signal_key = proxy.unpack_key(peer, &packed_key, timeout)?;
                SignalRoute::Counter(proxy.open_remote_signal(&signal_key, 0, is_data_proxied)?)
            }
        };
        let is_on_gpu = data_key.as_ref().is_some_and(|key| key.memory() == MemoryType::Gpu);
        let state = OutboxState {
            peer,
            data_key,
            signal,
            gpu: is_on_gpu.then(|| proxy.context().current_gpu()),
            peer_check: PeerCheckCache::default(),
            lease: Mutex::default(),
        };
        Ok(Self { state: Arc::new(state), proxy: proxy.clone() })
    }

    /// Returns [`StreamOrder::Native`] if the stream itself writes both the data and the signal.
    pub fn order(&self) -> StreamOrder {
        match &self.state.signal {
            SignalRoute::Counter(signal) if signal.is_direct => StreamOrder::Native,
            _ => StreamOrder::Proxy,
        }
    }

    /// Returns how puts reach the peer's region, or `None` if the inbox has only a signal.
    pub fn path(&self) -> Option<Path> {
        let is_staged = matches!(self.state.signal, SignalRoute::Staged(_));
        self.state.data_key.as_ref().map(|key| if is_staged { Path::Staged } else { key.path() })
    }
}

impl std::fmt::Debug for Inbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Inbox({} from {:?})", self.count(), self.state.counter.peer)
    }
}

impl std::fmt::Debug for Outbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Outbox({:?} to {:?})", self.order(), self.state.peer)
    }
}
