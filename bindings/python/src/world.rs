//! The Python class `World`: the ranks of one job, like an MPI communicator, with their bootstrap and collectives.
//!
//! An *IPC domain* is a set of GPUs that can map each other's memory: an NVLink fabric, or else one node.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use uct::Handle;
use uct::bootstrap::{Bootstrap, Collective, Launch, PendingJoin, UniqueId};

use crate::buffer::Bytes;
use crate::context::Context;
use crate::error::{OrRaise, create_invalid_error, to_peer_exception};
use crate::integer;
use crate::peer::Peer;
use crate::record::{Record, create_record};
use crate::shared::{SharedWorker, lock};
use crate::task::Task;
use crate::wait::{Seconds, parse_bootstrap_timeout};
use crate::worker::Worker;

/// How often a coroutine checks the timers of its collective. Messages wake it at once.
const COLLECTIVE_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The result of a collective: one part for each rank, one for a broadcast, and none for a barrier.
type Parts = Vec<Vec<u8>>;

/// Joins the ranks of a job, and makes them peers of `worker`. An argument that is not given comes from the settings,
/// and then from the launcher. After a timeout or an interrupt, the ranks can join again.
#[pyclass(frozen, module = "uctrs")]
pub struct World {
    /// Locked only without the GIL, and never while waiting.
    world: Mutex<uct::World>,
    /// The worker whose peers the ranks are.
    #[pyo3(get)]
    pub worker: Py<Worker>,
    /// The rank of this process.
    #[pyo3(get)]
    rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    size: usize,
    /// The peer of each rank, including this one.
    #[pyo3(get)]
    peers: Py<PyTuple>,
    /// The index of this rank among the ranks of its node.
    #[pyo3(get)]
    local_rank: usize,
    /// The number of ranks on this node.
    #[pyo3(get)]
    ranks_per_node: usize,
    /// The number of ranks in this rank's GPU IPC domain.
    #[pyo3(get)]
    ranks_per_ipc_domain: usize,
    /// The ranks of each node.
    #[pyo3(get)]
    nodes: Vec<Vec<usize>>,
    /// The ranks of each IPC domain, which is an NVLink fabric, or a node for GPUs that have joined none.
    #[pyo3(get)]
    ipc_domains: Vec<Vec<usize>>,
    /// Why this rank's IPC domain is only its node; `None` if its GPU has joined a fabric.
    #[pyo3(get)]
    why_no_fabric: Option<String>,
}

/// Starts to join through the program's own `all_gather` function, whose exception propagates.
fn start_with_all_gather(
    bootstrap: Bootstrap<'_>,
    handle: &mut Handle,
    all_gather: &Bound<'_, PyAny>,
) -> PyResult<PendingJoin> {
    let gather = |local_part: &[u8], all_parts: &mut [u8]| {
        let parts = all_gather.call1((PyBytes::new(all_gather.py(), local_part),))?;
        let bytes: Vec<_> =
            parts.extract::<Vec<Bytes>>()?.into_iter().flat_map(|part| part.0).collect();
        if bytes.len() != all_parts.len() {
            let (actual, expected) = (bytes.len(), all_parts.len());
            return Err(create_invalid_error(format_args!(
                "all_gather must return one part for each rank: got {actual} bytes, expected {expected}"
            )));
        }
        all_parts.copy_from_slice(&bytes);
        Ok(())
    };
    let mut exception = None;
    let bootstrap = bootstrap.all_gather(|local_part, all_parts| {
        gather(local_part, all_parts)
            .map_err(|error| uct::Error::failed("all_gather", exception.insert(error)))
    });
    let pending = bootstrap.start(handle);
    exception.map_or_else(|| pending.or_raise(), Err)
}

/// A collective that a coroutine waits for. Dropping it before it has completed cancels it.
struct AsyncCollective {
    handle: Handle,
    collective: Option<Collective>,
}

impl AsyncCollective {
    async fn wait(mut self) -> uct::Result<Parts> {
        let collective = &mut self.collective;
        self.handle.wait_until(|worker| collective.as_mut()?.test(worker).transpose()).await
    }
}

impl Drop for AsyncCollective {
    fn drop(&mut self) {
        if let Some(collective) = self.collective.take() {
            collective.cancel(&mut self.handle.lock());
        }
    }
}

impl World {
    fn shared(&self) -> &SharedWorker {
        &self.worker.get().shared
    }

    fn start_collective(
        &self,
        py: Python<'_>,
        start: impl FnOnce(&mut uct::World, &mut Handle) -> uct::Result<Collective> + Send,
    ) -> PyResult<Collective> {
        let mut handle = self.shared().clone_handle(py)?;
        py.detach(|| start(&mut lock(&self.world), &mut handle)).map_err(to_peer_exception)
    }

    fn wait_for_collective(&self, py: Python<'_>, collective: Collective) -> PyResult<Parts> {
        self.shared().with_driver(py, |driver| collective.wait(driver))?.map_err(to_peer_exception)
    }

    fn create_coroutine<'py, T: for<'a> IntoPyObject<'a> + 'static>(
        &self,
        py: Python<'py>,
        collective: Collective,
        extract: fn(Parts) -> T,
    ) -> PyResult<Bound<'py, PyAny>> {
        let pending = AsyncCollective {
            handle: self.shared().clone_handle(py)?,
            collective: Some(collective),
        };
        let convert = move |py: Python<'_>, parts: uct::Result<_>| {
            extract(parts.map_err(to_peer_exception)?).into_py_any(py)
        };
        Task::new(pending.wait(), convert)
            .with_poll_interval(COLLECTIVE_POLL_INTERVAL)
            .into_coroutine(py)
    }

    fn start_barrier(&self, py: Python<'_>) -> PyResult<Collective> {
        self.start_collective(py, |world, handle| world.start_barrier(handle))
    }

    fn start_all_gather(&self, py: Python<'_>, data: &Bytes) -> PyResult<Collective> {
        self.start_collective(py, |world, handle| world.start_all_gather_uneven(handle, &data.0))
    }

    fn start_broadcast(&self, py: Python<'_>, data: &Bytes, root: usize) -> PyResult<Collective> {
        if root >= self.size {
            return Err(integer::reject_range("root", root, self.size as u64 - 1));
        }
        self.start_collective(py, |world, handle| world.start_broadcast(handle, root, &data.0))
    }
}

fn take_only_part(mut parts: Parts) -> Vec<u8> {
    parts.pop().unwrap_or_default()
}

#[pymethods]
impl World {
    #[new]
    #[pyo3(signature = (
        worker = None, *, rank = None, size = None, unique_id = None, file = None, all_gather = None, timeout = None,
        gpu = None
    ))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        worker: Option<Py<Worker>>,
        #[pyo3(from_py_with = integer::rank)] rank: Option<usize>,
        #[pyo3(from_py_with = integer::size)] size: Option<usize>,
        unique_id: Option<&str>,
        file: Option<PathBuf>,
        all_gather: Option<&Bound<'_, PyAny>>,
        timeout: Option<Seconds>,
        #[pyo3(from_py_with = integer::gpu)] gpu: Option<u32>,
    ) -> PyResult<Self> {
        if rank.is_some() != size.is_some() {
            let [rank, size] =
                [rank, size].map(|value| value.map_or("None".into(), |value| value.to_string()));
            return Err(create_invalid_error(format_args!(
                "rank={rank}, size={size}: pass both or neither"
            )));
        }
        let methods = [
            unique_id.map(|_| "unique_id"),
            file.as_ref().map(|_| "file"),
            all_gather.map(|_| "all_gather"),
        ];
        if let given @ [_, _, ..] = &Vec::from_iter(methods.into_iter().flatten())[..] {
            let given = given.join(" and ");
            return Err(create_invalid_error(format_args!(
                "pass at most one of unique_id, file and all_gather: got {given}"
            )));
        }
        let worker = worker.map_or_else(|| Py::new(py, Worker::new(py, None)?), Ok)?;
        let shared = &worker.get().shared;
        let mut bootstrap = Bootstrap::new();
        if let Some((rank, size)) = rank.zip(size) {
            bootstrap = bootstrap.rank(rank, size);
        }
        if let Some(unique_id) = unique_id {
            bootstrap = bootstrap.unique_id(unique_id.parse().or_raise()?);
        }
        if let Some(file) = file {
            bootstrap = bootstrap.file(file);
        }
        if let Some(timeout) = parse_bootstrap_timeout(timeout)? {
            bootstrap = bootstrap.timeout(timeout);
        }
        if let Some(gpu) = gpu {
            bootstrap = bootstrap.gpu(gpu);
        }
        let mut handle = shared.clone_handle(py)?;
        let mut pending = match all_gather {
            Some(all_gather) => start_with_all_gather(bootstrap, &mut handle, all_gather)?,
            None => bootstrap.start(&mut handle).or_raise()?,
        };
        // An interrupt drops `pending`, which withdraws this rank.
        let world = shared
            .wait_until_ready(py, |interval| pending.wait_for(&mut handle, interval).transpose());
        let world = world?.or_raise()?;
        let peers = PyTuple::new(py, world.peers().iter().map(|peer| Peer::new(shared, *peer)))?;
        Ok(Self {
            rank: world.rank(),
            size: world.size(),
            peers: peers.unbind(),
            local_rank: world.local_rank(),
            ranks_per_node: world.ranks_per_node(),
            ranks_per_ipc_domain: world.ranks_per_ipc_domain(),
            nodes: world.nodes().parts().into(),
            ipc_domains: world.ipc_domains().parts().into(),
            why_no_fabric: world.fabric().err().map(|reason| reason.to_string()),
            world: Mutex::new(world),
            worker,
        })
    }

    /// Returns the rank of `peer`, such as the sender of a message, or `None` if it is not in this world.
    fn rank_of(&self, py: Python<'_>, peer: &Peer) -> Option<usize> {
        let id = peer.id;
        py.detach(|| lock(&self.world).rank_of(id))
    }

    /// Waits until every rank has entered the barrier.
    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for_collective(py, self.start_barrier(py)?).map(drop)
    }

    /// Enters a barrier, and returns a coroutine that waits for it.
    fn barrier_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.create_coroutine(py, self.start_barrier(py)?, |_| None::<bool>)
    }

    /// Returns the `data` of every rank. The lengths may differ.
    pub fn all_gather(&self, py: Python<'_>, data: Bytes) -> PyResult<Parts> {
        self.wait_for_collective(py, self.start_all_gather(py, &data)?)
    }

    /// Starts an `all_gather`, and returns a coroutine that waits for it.
    fn all_gather_async<'py>(&self, py: Python<'py>, data: Bytes) -> PyResult<Bound<'py, PyAny>> {
        self.create_coroutine(py, self.start_all_gather(py, &data)?, |parts| parts)
    }

    /// Returns the `data` of rank `root` on every rank.
    #[pyo3(signature = (data, root = 0))]
    fn broadcast(
        &self,
        py: Python<'_>,
        data: Bytes,
        #[pyo3(from_py_with = integer::root)] root: usize,
    ) -> PyResult<Vec<u8>> {
        self.wait_for_collective(py, self.start_broadcast(py, &data, root)?).map(take_only_part)
    }

    /// Starts a `broadcast`, and returns a coroutine that waits for it.
    #[pyo3(signature = (data, root = 0))]
    fn broadcast_async<'py>(
        &self,
        py: Python<'py>,
        data: Bytes,
        #[pyo3(from_py_with = integer::root)] root: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.create_coroutine(py, self.start_broadcast(py, &data, root)?, take_only_part)
    }
}

/// Returns the rank and size that the launcher has set. They are known before the ranks join, in time to select a GPU.
#[pyfunction]
pub fn launch(py: Python<'_>) -> PyResult<Record<'_>> {
    let Launch { launcher, rank, size, local_rank, .. } = Launch::from_env().or_raise()?;
    create_record(py, "Launch", (launcher, rank, size, local_rank))
}

/// Starts a bootstrap server for one job, and returns the id that its ranks pass to `World`.
#[pyfunction]
#[pyo3(signature = (context = None))]
pub fn create_unique_id(context: Option<&Context>) -> PyResult<String> {
    let settings = context.map(|context| Ok(context.0.registry().settings().clone()));
    let settings = settings.unwrap_or_else(uct::Settings::from_env).or_raise()?;
    Ok(UniqueId::create(&settings).or_raise()?.to_string())
}
