//! `RemoteRegion`: puts, gets, signals and atomics on a peer's memory.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use uct::{Atomic, AtomicKind, MemoryType, Path, RemoteKey, Width};

use crate::buffer::{CallOptions, Operand};
use crate::closable::{Closable, Ref};
use crate::error::create_invalid_error;
use crate::integer;
use crate::operation::{Operation, ResultKind};
use crate::peer::Peer;
use crate::request::Request;
use crate::shared::lock;
use crate::wait::Seconds;

/// The `signal` argument of a put: a remote region, and the offset of the counter in it.
type Signal<'py> = (Bound<'py, RemoteRegion>, Bound<'py, PyAny>);

/// A peer's region, as `Peer.unpack` returns it.
#[pyclass(frozen, module = "uctrs")]
pub struct RemoteRegion {
    key: Arc<Closable<RemoteKey>>,
    /// Set once `address` has been read. It keeps the mapping valid even if the peer is removed.
    exported_key: Mutex<Option<RemoteKey>>,
    /// The peer that owns the region.
    #[pyo3(get)]
    pub peer: Peer,
    len: usize,
    /// Whether the region is GPU memory.
    #[pyo3(get)]
    pub on_gpu: bool,
    /// How the region is accessed: `mapped`, `native`, `emulated` or `staged`.
    #[pyo3(get)]
    path: &'static str,
    /// Why no transport reaches the region, if `path` is `staged`.
    #[pyo3(get)]
    why_staged: Option<String>,
}

impl RemoteRegion {
    pub fn new(peer: Peer, key: RemoteKey) -> Self {
        let path = match key.path() {
            Path::Mapped => "mapped",
            Path::Native => "native",
            Path::Emulated => "emulated",
            Path::Staged => "staged",
        };
        let (len, on_gpu) = (key.len() as usize, key.memory() == MemoryType::Gpu);
        let why_staged = key.why_staged().map(String::from);
        let key = Arc::new(Closable::new(key));
        peer.shared.add_peer_resource(peer.id, &key);
        Self { key, exported_key: Mutex::default(), peer, len, on_gpu, path, why_staged }
    }

    #[inline]
    pub fn borrow_key<'a>(&'a self, py: Python<'a>) -> PyResult<Ref<'a, RemoteKey>> {
        let message = "the remote region is closed, or its peer has been removed";
        self.key.borrow(py).ok_or_else(|| create_invalid_error(message))
    }

    #[inline]
    fn post_put(
        &self,
        data: &Bound<'_, PyAny>,
        offset: u64,
        signal: Option<&Signal<'_>>,
        options: &mut CallOptions<'_, '_>,
    ) -> PyResult<Operation<'_>> {
        let (py, shared) = (data.py(), &self.peer.shared);
        let mut operand = Operand::new_source(data, &shared.context, options, false)?;
        let key = self.borrow_key(py)?;
        let signal_key = signal.map(|(region, _)| region.get().borrow_key(py)).transpose()?;
        let signal_offset =
            signal.map(|(_, offset)| integer::extract("signal offset", offset)).transpose()?;
        let counter = signal_key.as_ref().zip(signal_offset).map(|(key, offset)| key.at(offset));
        let (size, source, remote) = (operand.len(), operand.take_source(py), key.at(offset));
        Operation::post(py, shared, "put", size, |worker| match counter {
            Some(counter) => worker.put_signal(source, remote, counter),
            None => worker.put(source, remote),
        })
    }

    fn post_get(
        &self,
        buffer: &Bound<'_, PyAny>,
        offset: u64,
        options: &mut CallOptions<'_, '_>,
    ) -> PyResult<Operation<'_>> {
        let (py, shared) = (buffer.py(), &self.peer.shared);
        let mut operand = Operand::new_target(buffer, &shared.context, options, false)?;
        let key = self.borrow_key(py)?;
        let (size, target, remote) = (operand.len(), operand.take_target(py), key.at(offset));
        Operation::post(py, shared, "get", size, |worker| worker.get(target, remote))
    }

    fn post_signal(&self, py: Python<'_>, offset: u64) -> PyResult<Operation<'_>> {
        let key = &*self.borrow_key(py)?;
        Operation::post(py, &self.peer.shared, "signal", 0, |worker| worker.signal(key.at(offset)))
    }

    fn post_atomic(&self, py: Python<'_>, offset: u64, atomic: Atomic) -> PyResult<Operation<'_>> {
        let key = &*self.borrow_key(py)?;
        let post = |worker: &mut uct::Worker| worker.fetch(key.at(offset), atomic);
        Ok(Operation::post(py, &self.peer.shared, "atomic", 0, post)?
            .returning(ResultKind::FetchedValue))
    }
}

impl Drop for RemoteRegion {
    fn drop(&mut self) {
        // The library leaves an unused GPU mapping in place until something is closed explicitly.
        if self.on_gpu {
            Python::try_attach(|py| self.close(py));
        }
    }
}

#[pymethods]
impl RemoteRegion {
    /// Writes `data` at `offset`, and then increments `signal`. It returns when `data` can be reused. The bytes are
    /// visible at the peer after a flush, and before the signal.
    #[pyo3(signature = (data, offset = 0, *, signal = None, stream = None, timeout = None))]
    fn put<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
        signal: Option<Signal<'py>>,
        stream: Option<&Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        Operation::run(CallOptions::new(data.py(), stream, timeout)?, &self.peer, |options| {
            self.post_put(data, offset, signal.as_ref(), options)
        })
    }

    /// The non-blocking form of `put`.
    #[pyo3(signature = (data, offset = 0, *, signal = None, stream = None))]
    fn iput<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
        signal: Option<Signal<'py>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Request> {
        let options = &mut CallOptions::new(data.py(), stream, None)?;
        self.post_put(data, offset, signal.as_ref(), options)?.into_request(data.py())
    }

    /// Fills `buffer` with the bytes that start at `offset`.
    #[pyo3(signature = (buffer, offset = 0, *, stream = None, timeout = None))]
    fn get<'py>(
        &self,
        buffer: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
        stream: Option<&Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        Operation::run(CallOptions::new(buffer.py(), stream, timeout)?, &self.peer, |options| {
            self.post_get(buffer, offset, options)
        })
    }

    /// The non-blocking form of `get`.
    #[pyo3(signature = (buffer, offset = 0, *, stream = None))]
    fn iget<'py>(
        &self,
        buffer: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Request> {
        let options = &mut CallOptions::new(buffer.py(), stream, None)?;
        self.post_get(buffer, offset, options)?.into_request(buffer.py())
    }

    /// Increments the 64-bit counter at `offset`, after the data of all earlier puts to the peer has arrived.
    #[pyo3(signature = (offset, *, timeout = None))]
    fn signal(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        Operation::run(CallOptions::new(py, None, timeout)?, &self.peer, |_| {
            self.post_signal(py, offset)
        })
    }

    /// The non-blocking form of `signal`.
    fn isignal(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
    ) -> PyResult<Request> {
        self.post_signal(py, offset)?.into_request(py)
    }

    /// Applies the atomic `op` to the word of `size` bytes at `offset`, and returns its previous value, unsigned.
    #[pyo3(signature = (op, offset, value, *, compare = None, size = 8, timeout = None))]
    #[expect(clippy::too_many_arguments)]
    fn atomic(
        &self,
        py: Python<'_>,
        op: &str,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
        value: i128,
        compare: Option<i128>,
        #[pyo3(from_py_with = integer::size)] size: u32,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        let atomic = parse_atomic(op, value, compare, size)?;
        Operation::run(CallOptions::new(py, None, timeout)?, &self.peer, |_| {
            self.post_atomic(py, offset, atomic)
        })
    }

    /// The non-blocking form of `atomic`.
    #[pyo3(signature = (op, offset, value, *, compare = None, size = 8))]
    fn iatomic(
        &self,
        py: Python<'_>,
        op: &str,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
        value: i128,
        compare: Option<i128>,
        #[pyo3(from_py_with = integer::size)] size: u32,
    ) -> PyResult<Request> {
        self.post_atomic(py, offset, parse_atomic(op, value, compare, size)?)?.into_request(py)
    }

    fn __len__(&self) -> usize {
        self.len
    }

    /// The address at which the region is mapped in this process, for the caller's own kernels, or `None` if it is not
    /// mapped. It is valid until this object is closed or deleted.
    #[getter]
    fn address(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let mut exported_key = lock(&self.exported_key);
        let key =
            exported_key.take().map_or_else(|| self.borrow_key(py).map(|key| key.clone()), Ok)?;
        Ok(exported_key.insert(key).direct().map(|pointer| pointer.as_ptr() as usize))
    }

    /// Closes the key. The peer's memory is unmapped as soon as no operation, table or batch uses it. Unmapping GPU
    /// memory can wait for all work that is queued on the GPU.
    fn close(&self, py: Python<'_>) {
        let exported_key = lock(&self.exported_key).take();
        let keys = [exported_key, self.key.close(py)];
        py.detach(|| keys.into_iter().flatten().for_each(RemoteKey::close));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        let memory = if self.on_gpu { "GPU" } else { "host" };
        format!(
            "<RemoteRegion of {} bytes of {memory} memory at {:?}, {}>",
            self.len, self.peer.id, self.path
        )
    }
}

fn parse_atomic(op: &str, value: i128, compare: Option<i128>, size: u32) -> PyResult<Atomic> {
    /// In the order of `AtomicKind::ALL`.
    const NAMES: [&str; 6] = ["add", "and", "or", "xor", "swap", "compare_swap"];
    let Some(index) = NAMES.iter().position(|name| *name == op) else {
        return Err(create_invalid_error(format_args!(
            "op={op:?} is not one of {}",
            NAMES.join(", ")
        )));
    };
    let width = match size {
        4 => Width::U32,
        8 => Width::U64,
        _ => return Err(create_invalid_error(format_args!("size={size} is not 4 or 8"))),
    };
    // A negative number stands for its two's complement.
    let to_word = |name: &str, number: i128| {
        if (-1 << (8 * size - 1)..1 << (8 * size)).contains(&number) {
            Ok(number as u64 & u64::MAX >> (64 - 8 * size))
        } else {
            Err(create_invalid_error(format_args!(
                "{name}={number} does not fit into {size} bytes"
            )))
        }
    };
    match (AtomicKind::ALL[index], compare) {
        (AtomicKind::CompareSwap, Some(compare)) => {
            Ok(Atomic::compare_swap(width, to_word("compare", compare)?, to_word("value", value)?))
        }
        (AtomicKind::CompareSwap, None) => {
            Err(create_invalid_error("op=\"compare_swap\" requires compare"))
        }
        (_, Some(_)) => Err(create_invalid_error(format_args!("op={op:?} does not take compare"))),
        (kind, None) => Ok(Atomic::new(kind, width, to_word("value", value)?)),
    }
}
