//! `Batch`: many puts or gets with one completion.
//!
//! An *origin* records the library, such as PyTorch, that some memory comes from, and so which CUDA stream an operation
//! on it must wait for.
//!
//! `RunDeferredOnDrop` releases the Python buffers that the library has dropped without the GIL.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use uct::{Direction, OpError, Strides};

use crate::buffer::{Bytes, CallOptions, OriginSet};
use crate::closable::{Closable, Ref};
use crate::deferred::{RunDeferredOnDrop, run_deferred};
use crate::error::{create_invalid_error, to_exception};
use crate::indices::{Indices, extract_each_index};
use crate::integer;
use crate::operation::Operation;
use crate::peer::Peer;
use crate::region::Slice;
use crate::remote::RemoteRegion;
use crate::request::Request;
use crate::shared::lock;
use crate::table::{LocalTable, RemoteTable};
use crate::wait::Seconds;

/// Puts or gets to one peer, unordered among themselves. A batch can be run any number of times, and modified while it
/// is in flight. A call that fails adds nothing.
#[pyclass(frozen, module = "uctrs")]
pub struct Batch {
    /// Closed when the peer is removed. No Python code runs while it is locked.
    contents: Arc<Closable<Mutex<Contents>>>,
    peer: Peer,
    _deferred: RunDeferredOnDrop,
}

struct Contents {
    batch: uct::Batch,
    /// The origins of the local regions and tables, by the address of each set.
    origins: BTreeMap<usize, OriginSet>,
}

impl Contents {
    fn add_origins(&mut self, origins: &OriginSet) {
        if !origins.is_empty() {
            self.origins.entry(Arc::as_ptr(origins).addr()).or_insert_with(|| origins.clone());
        }
    }
}

impl Batch {
    fn borrow_contents<'a>(&'a self, py: Python<'a>) -> PyResult<Ref<'a, Mutex<Contents>>> {
        let message = "the batch's peer has been removed, or its worker is closed";
        self.contents.borrow(py).ok_or_else(|| create_invalid_error(message))
    }

    /// Posts a snapshot of the batch, so that other threads can modify it meanwhile.
    fn post(&self, options: &mut CallOptions<'_, '_>) -> PyResult<Operation<'_>> {
        let (batch, origin_sets): (_, Vec<_>) = {
            let contents = self.borrow_contents(options.py)?;
            let contents = lock(&contents);
            (contents.batch.clone(), contents.origins.values().cloned().collect())
        };
        let shared = &self.peer.shared;
        let origins = origin_sets.iter().flat_map(|set| set.iter().map(|origin| &**origin));
        options.wait_for_producers(&shared.context, origins)?;
        let size = batch.bytes() as usize;
        Operation::post(options.py, shared, "batch", size, move |worker| worker.post(&batch))
    }
}

#[pymethods]
impl Batch {
    #[new]
    fn new(peer: &Peer, direction: &str) -> PyResult<Self> {
        let direction = match direction {
            "put" => Direction::Put,
            "get" => Direction::Get,
            _ => {
                return Err(create_invalid_error(format_args!(
                    "direction={direction:?} is not put or get"
                )));
            }
        };
        let contents =
            Contents { batch: uct::Batch::new(peer.id, direction), origins: BTreeMap::new() };
        let contents = Arc::new(Closable::new(Mutex::new(contents)));
        peer.shared.add_peer_resource(peer.id, &contents);
        Ok(Self { contents, peer: peer.clone(), _deferred: RunDeferredOnDrop })
    }

    /// Adds a transfer between `local` and as many bytes at `offset` of `remote`. With `count`, the block repeats at
    /// the given strides, which default to its size.
    #[pyo3(signature = (local, remote, offset = 0, *, count = 1, local_stride = None, remote_stride = None))]
    fn add(
        &self,
        local: &Bound<'_, Slice>,
        remote: &RemoteRegion,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
        #[pyo3(from_py_with = integer::count)] count: u32,
        #[pyo3(from_py_with = integer::local_stride)] local_stride: Option<u64>,
        #[pyo3(from_py_with = integer::remote_stride)] remote_stride: Option<u64>,
    ) -> PyResult<()> {
        let (py, local) = (local.py(), local.get());
        let (registration, key) = (local.borrow_registration(py)?, remote.borrow_key(py)?);
        let size = local.__len__() as u64;
        let strides = Strides {
            count,
            local: local_stride.unwrap_or(size),
            remote: remote_stride.unwrap_or(size),
        };
        let block = registration.region.slice(local.range());
        let contents = self.borrow_contents(py)?;
        let mut contents = lock(&contents);
        match count {
            1 => contents.batch.push(block, key.at(offset)),
            _ => contents.batch.push_strided(block, key.at(offset), strides),
        }
        .map_err(|code| {
            to_exception(
                code,
                format_args!("block with size={size}, offset={offset}, count={count}"),
            )
        })?;
        contents.add_origins(&registration.origins);
        Ok(())
    }

    /// Adds a transfer for each pair of indices. The local and the remote block of a pair must have the same size.
    fn select(
        &self,
        local: &LocalTable,
        local_indices: &Bound<'_, PyAny>,
        remote: &RemoteTable,
        remote_indices: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let py = local_indices.py();
        let local_blocks = Indices::new(local_indices, "local_indices")?;
        let remote_blocks = Indices::new(remote_indices, "remote_indices")?;
        let (local_count, remote_count) = (local_blocks.len(), remote_blocks.len());
        if local_count != remote_count {
            return Err(create_invalid_error(format_args!(
                "got {local_count} local_indices, but {remote_count} remote_indices"
            )));
        }
        let ((local_table, origins), remote_table) = (&*local.borrow(py)?, remote.borrow(py)?);
        let result = {
            let contents = self.borrow_contents(py)?;
            let mut contents = lock(&contents);
            let result =
                contents.batch.select(local_table, &local_blocks, &remote_table, &remote_blocks);
            result.map(|()| contents.add_origins(origins))
        };
        match result {
            Ok(()) => Ok(()),
            Err(OpError::OutOfBounds) => {
                let local_max =
                    extract_each_index(local_indices, "local_indices")?.into_iter().max();
                let remote_max =
                    extract_each_index(remote_indices, "remote_indices")?.into_iter().max();
                Err(create_invalid_error(format_args!(
                    "an index is past the end of its table: local_indices reach {} of {} blocks, \
                     remote_indices {} of {}",
                    local_max.unwrap_or(0),
                    local.__len__(),
                    remote_max.unwrap_or(0),
                    remote.__len__(),
                )))
            }
            Err(code) => Err(to_exception(code, format_args!("selecting {local_count} blocks"))),
        }
    }

    /// Ends the batch by incrementing the signal at `offset` of `remote`, after the data has been written or read.
    fn signal(
        &self,
        py: Python<'_>,
        remote: &RemoteRegion,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
    ) -> PyResult<()> {
        let (contents, key) = (self.borrow_contents(py)?, remote.borrow_key(py)?);
        let result = lock(&contents).batch.signal(key.at(offset));
        result.map_err(|code| to_exception(code, format_args!("signal at offset={offset}")))
    }

    /// Ends the batch with a message, which the peer receives after the data has been written or read.
    #[pyo3(signature = (data, tag = 0))]
    fn notify(
        &self,
        py: Python<'_>,
        data: Bytes,
        #[pyo3(from_py_with = integer::tag)] tag: u64,
    ) -> PyResult<()> {
        lock(&*self.borrow_contents(py)?).batch.notify(tag, &data.0);
        Ok(())
    }

    /// Removes all transfers, the signal and the message.
    fn clear(&self, py: Python<'_>) {
        let Some(contents) = self.contents.borrow(py) else { return };
        let origins = {
            let mut contents = lock(&contents);
            contents.batch.clear();
            std::mem::take(&mut contents.origins)
        };
        drop(origins);
        run_deferred(py);
    }

    /// The number of bytes that one run transfers.
    #[getter]
    fn size(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(lock(&*self.borrow_contents(py)?).batch.bytes())
    }

    /// Posts the batch, and returns when the sources of its puts can be reused, or the data of its gets has arrived.
    #[pyo3(signature = (*, stream = None, timeout = None))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        Operation::run(CallOptions::new(py, stream, timeout)?, &self.peer, |options| {
            self.post(options)
        })
    }

    /// The non-blocking form of `run`.
    #[pyo3(signature = (*, stream = None))]
    fn irun<'py>(&self, py: Python<'py>, stream: Option<&Bound<'py, PyAny>>) -> PyResult<Request> {
        self.post(&mut CallOptions::new(py, stream, None)?)?.into_request(py)
    }
}
