//! The Python classes `Proxy` and `ProxyPeer`, for communication that is enqueued on CUDA streams. A proxy is a host
//! thread with its own worker, which performs the transfers that a CUDA stream cannot perform by itself. A `ProxyPeer`
//! is its endpoint to another proxy, and a `Stream` wraps a CUDA stream for use with one proxy.
//!
//! The library cannot release Python buffers or log without the GIL, so it queues that work. `run_deferred` runs the
//! queue after a call, and a `RunDeferredOnDrop` field runs it after the other fields have been dropped.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use ucs::ForkGeneration;
use uct::{MemoryType, StreamOrder};

use super::{ExternalStream, Stream};
use crate::buffer::{Bytes, Origin, find_current_stream};
use crate::context::Context;
use crate::deferred::{RunDeferredOnDrop, run_deferred};
use crate::error::{OrRaise, to_peer_exception};
use crate::exit::{self, CloseAtExit};
use crate::integer;
use crate::record::{Record, create_counters};
use crate::shared::{check_not_forked, get_close_timeout, lock};
use crate::wait::{Seconds, parse_timeout};
use crate::world::World;

/// The most external streams that a proxy caches, and keeps alive.
const MAX_CACHED_STREAMS: usize = 256;

/// The state that a `Proxy` shares with its peers and streams.
pub struct SharedProxy {
    proxy: uct::Proxy,
    generation: ForkGeneration,
    _deferred: RunDeferredOnDrop,
}

impl SharedProxy {
    /// Runs `call` without the GIL, since the GPU driver can block.
    pub fn with_proxy<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&uct::Proxy) -> T + Send,
    ) -> PyResult<T> {
        let proxy = self.get_proxy()?;
        let result = py.detach(|| call(proxy));
        run_deferred(py);
        Ok(result)
    }

    /// Fails in a forked child.
    pub fn get_proxy(&self) -> PyResult<&uct::Proxy> {
        check_not_forked(self.generation).map(|()| &self.proxy)
    }

    pub fn context(&self) -> &uct::Context {
        self.proxy.context()
    }
}

impl CloseAtExit for SharedProxy {
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if !self.generation.is_current() {
            return Ok(());
        }
        let timeout = get_close_timeout(self.context())?;
        self.with_proxy(py, |proxy| proxy.close(timeout))?.map_err(to_peer_exception)
    }
}

/// A host thread and a worker that perform transfers on behalf of CUDA streams. Its peers are other proxies. `within`
/// is the `Context` to use, or a `World`: all of its ranks must then make this call, which adds each rank's proxy.
#[pyclass(frozen, module = "uctrs")]
pub struct Proxy {
    pub shared: Arc<SharedProxy>,
    /// What another proxy passes to `add_peer`.
    #[pyo3(get)]
    address: Py<PyBytes>,
    /// The proxy of each rank; empty if the proxy was not created from a world.
    #[pyo3(get)]
    peers: Py<PyTuple>,
    /// The oldest entry is first.
    cached_streams: Mutex<VecDeque<CachedStream>>,
}

/// The wrapper of the `cudaStream_t` `handle` on the GPU with the ordinal `gpu`.
struct CachedStream {
    gpu: u32,
    handle: usize,
    stream: Py<Stream>,
}

/// The argument of `Proxy()`, which supplies the context of the proxy's worker.
#[derive(FromPyObject)]
enum WorldOrContext<'py> {
    /// A bootstrapped job. Its ranks all-gather their proxies' addresses, and add them as peers.
    World(Bound<'py, World>),
    /// A context alone. The proxy starts with no peers.
    Context(Bound<'py, Context>),
}

impl Proxy {
    /// Returns the cached or new `Stream` for a `stream` argument. `None` selects the current CUDA stream of PyTorch or
    /// CuPy. `origins` say which of those libraries each buffer of the operation comes from.
    pub fn resolve_stream<'o>(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        gpu: Option<u32>,
        origins: impl IntoIterator<Item = &'o Origin>,
    ) -> PyResult<Py<Stream>> {
        let context = self.shared.get_proxy()?.context();
        let external = match stream {
            Some(stream) if let Ok(stream) = stream.cast::<Stream>() => {
                return Ok(stream.clone().unbind());
            }
            Some(stream) => ExternalStream::parse(stream)?,
            None => {
                let gpu = ExternalStream::new(0, gpu, None).select_gpu(context, None);
                find_current_stream(py, gpu, origins)?
            }
        };
        external.check_shareable()?;
        let (gpu, handle) = (external.select_gpu(context, gpu), external.handle);
        let is_match = |cached: &&CachedStream| (cached.gpu, cached.handle) == (gpu, handle);
        if let Some(cached) = lock(&self.cached_streams).iter().rfind(is_match) {
            return Ok(cached.stream.clone_ref(py));
        }
        external.check_not_capturing(context, gpu)?;
        // SAFETY: the result keeps the stream's owner alive, and `handle` is not the per-thread default stream.
        let inner = self.shared.with_proxy(py, |proxy| unsafe { proxy.stream(gpu, handle) })?;
        let stream = Py::new(py, Stream::new(&self.shared, inner.or_raise()?, external.owner))?;
        let mut cache = lock(&self.cached_streams);
        cache.push_back(CachedStream { gpu, handle, stream: stream.clone_ref(py) });
        let evicted = (cache.len() > MAX_CACHED_STREAMS).then(|| cache.pop_front()).flatten();
        drop(cache);
        if let Some(evicted) = evicted {
            // The cache may hold the last reference, so raise the evicted stream's unreported failure before it is
            // lost.
            evicted.stream.get().check(py)?;
        }
        Ok(stream)
    }
}

#[pymethods]
impl Proxy {
    #[new]
    #[pyo3(signature = (within = None, /))]
    fn new(py: Python<'_>, within: Option<WorldOrContext<'_>>) -> PyResult<Self> {
        let context = match &within {
            Some(WorldOrContext::World(world)) => world.get().worker.get().shared.context.clone(),
            Some(WorldOrContext::Context(context)) => context.get().0.clone(),
            None => Context::new(py, None)?.0,
        };
        let mut worker = py.detach(|| context.worker()).or_raise()?;
        let address = worker.address().to_vec();
        let rank_addresses = match &within {
            Some(WorldOrContext::World(world)) => {
                world.get().all_gather(py, Bytes(address.clone()))?
            }
            _ => Vec::new(),
        };
        let add_rank = |(rank, address): (usize, &Vec<u8>)| {
            worker.add_peer(address).inspect(|peer| worker.name_peer(*peer, format!("rank {rank}")))
        };
        let peers: uct::Result<Vec<_>> = rank_addresses.iter().enumerate().map(add_rank).collect();
        let peers = peers.or_raise()?;
        let shared = Arc::new(SharedProxy {
            proxy: uct::Proxy::start(worker).or_raise()?,
            generation: ForkGeneration::current(),
            _deferred: RunDeferredOnDrop,
        });
        exit::register(py, &shared)?;
        let peers = peers.into_iter().map(|id| ProxyPeer { shared: shared.clone(), id });
        Ok(Self {
            peers: PyTuple::new(py, peers)?.unbind(),
            shared,
            address: PyBytes::new(py, &address).unbind(),
            cached_streams: Mutex::default(),
        })
    }

    /// Returns the proxy with this `address` as a peer.
    fn add_peer(&self, py: Python<'_>, address: Bytes) -> PyResult<ProxyPeer> {
        let add = |proxy: &uct::Proxy| proxy.with_worker(|worker| worker.add_peer(&address.0));
        Ok(ProxyPeer {
            shared: self.shared.clone(),
            id: self.shared.with_proxy(py, add)?.or_raise()?,
        })
    }

    /// Wraps a CUDA stream for this proxy's operations. `None` is the stream that is current in PyTorch or CuPy at this
    /// call. The same stream gives the same object.
    #[pyo3(signature = (stream = None, *, gpu = None))]
    fn stream(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        #[pyo3(from_py_with = integer::gpu)] gpu: Option<u32>,
    ) -> PyResult<Py<Stream>> {
        self.resolve_stream(py, stream, gpu, [])
    }

    /// Creates a stream on `gpu` that does not synchronize with the default stream.
    #[pyo3(signature = (gpu = 0))]
    fn new_stream(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = integer::gpu)] gpu: u32,
    ) -> PyResult<Stream> {
        let inner = self.shared.with_proxy(py, |proxy| proxy.new_stream(gpu))?.or_raise()?;
        Ok(Stream::new(&self.shared, inner, None))
    }

    /// Returns the calling thread as a stream, whose calls block. They use GPU memory after the work on `stream`, as
    /// `Peer.send` does. A call that times out or is interrupted aborts the peers that it waits for.
    #[pyo3(signature = (*, stream = None, timeout = None))]
    pub fn host_stream(
        &self,
        py: Python<'_>,
        stream: Option<Py<PyAny>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Stream> {
        let mut inner = self.shared.with_proxy(py, uct::Proxy::host_stream)?.or_raise()?;
        inner.set_timeout(parse_timeout(timeout)?);
        Ok(Stream::new(&self.shared, inner, stream))
    }
}

/// The endpoint through which a proxy reaches another proxy, or itself.
#[pyclass(frozen, module = "uctrs")]
pub struct ProxyPeer {
    pub shared: Arc<SharedProxy>,
    pub id: uct::Peer,
}

#[pymethods]
impl ProxyPeer {
    /// Raises the peer's error if it has disconnected.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.shared
            .with_proxy(py, |proxy| proxy.with_worker(|worker| worker.check(self.id)))?
            .or_raise()
    }

    /// Disconnects at once, and releases the streams that wait for the peer, with an error.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.with_proxy(py, |proxy| proxy.abort(self.id))
    }

    /// Removes the peer, and unmaps its GPU memory.
    fn remove(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.with_proxy(py, |proxy| proxy.remove_peer(self.id))
    }

    /// The traffic statistics of the connection between the two proxies.
    #[getter]
    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Record<'py>> {
        let read = |proxy: &uct::Proxy| proxy.with_worker(|worker| worker.counters(self.id));
        create_counters(py, self.shared.with_proxy(py, read)?)
    }

    /// Returns who moves the data when a stream puts into the peer's host memory, or with `gpu` into its GPU memory:
    /// `native` for the stream itself, through a mapping; `proxy` for the proxy thread; or `unsupported`.
    #[pyo3(signature = (*, gpu = false))]
    fn order(&self, py: Python<'_>, gpu: bool) -> PyResult<&'static str> {
        let memory = if gpu { MemoryType::Gpu } else { MemoryType::Host };
        let order = self.shared.with_proxy(py, |proxy| proxy.order(self.id, memory))?;
        Ok(match order.map_err(to_peer_exception)? {
            StreamOrder::Native => "native",
            StreamOrder::Proxy => "proxy",
            StreamOrder::Unsupported => "unsupported",
        })
    }

    fn __repr__(&self) -> String {
        format!("<{:?} of a proxy>", self.id)
    }
}
