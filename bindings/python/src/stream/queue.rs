//! The Python class `Stream`, which enqueues sends, receives, puts and signal waits on a CUDA stream. A *host stream*
//! runs them on the calling thread instead.
//!
//! The *proxy* is a host thread that performs transfers on behalf of GPU streams. An *inbox* is the target of a
//! put-with-signal: a counter (the signal) and an optional region. An *outbox* is the initiator's handle to an inbox.
//! An *origin* records the library, such as PyTorch, that some memory comes from, and so which CUDA stream an operation
//! on it must wait for. `RunDeferredOnDrop` releases the Python buffers that the library has dropped without the GIL.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use uct::{Access, StreamOp};

use super::proxy::SharedProxy;
use super::{ExternalStream, Inbox, Outbox, ProxyPeer, retry_until_timeout};
use crate::buffer::{CallOptions, View};
use crate::deferred::RunDeferredOnDrop;
use crate::error::{create_invalid_error, to_peer_exception};
use crate::integer;
use crate::region::{Registration, Slice};
use crate::shared::lock;
use crate::wait::{Seconds, parse_timeout};

thread_local! {
    /// The exception that a signal handler has raised during a call on a host stream.
    static INTERRUPT: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs the signal handlers, and returns whether one has raised an exception.
fn poll_interrupt() -> bool {
    let interrupt = INTERRUPT.take().or_else(|| Python::attach(|py| py.check_signals()).err());
    interrupt.map(|interrupt| INTERRUPT.set(Some(interrupt))).is_some()
}

/// A GPU stream, on which each call only enqueues work, or the calling thread. A failure of enqueued work is raised by
/// the next call, by `check` or by `synchronize`.
#[pyclass(frozen, module = "uctrs")]
pub struct Stream {
    shared: Arc<SharedStream>,
    /// The operations that a group has collected; `None` outside its `with` block.
    group: Mutex<Option<Vec<OwnedOp>>>,
}

/// The state that a stream shares with its groups.
struct SharedStream {
    /// Locked only without the GIL.
    stream: Mutex<uct::Stream>,
    gpu: Option<u32>,
    handle: Option<usize>,
    timeout: Option<Duration>,
    proxy: Arc<SharedProxy>,
    /// For a GPU stream, the object that owns `handle`. For a host stream, its `stream` argument.
    external: Option<Py<PyAny>>,
    _deferred: RunDeferredOnDrop,
}

/// The local memory of an operation.
struct OwnedSlice {
    registration: Registration,
    range: Range<usize>,
}

impl OwnedSlice {
    fn as_slice(&self) -> uct::Slice<'_> {
        self.registration.region.slice(self.range.clone())
    }
}

/// A [`StreamOp`] that owns its arguments.
enum OwnedOp {
    PutSignal(OwnedSlice, Py<Outbox>, u64),
    Signal(Py<Outbox>),
    WaitSignal(Py<Inbox>, u64),
    Send(uct::Peer, u32, OwnedSlice),
    Receive(uct::Peer, u32, OwnedSlice, uct::Receipt),
}

impl OwnedOp {
    fn as_op(&self) -> StreamOp<'_> {
        match *self {
            Self::PutSignal(ref data, ref outbox, offset) => {
                StreamOp::PutSignal { source: data.as_slice(), outbox: &outbox.get().0, offset }
            }
            Self::Signal(ref outbox) => StreamOp::Signal(&outbox.get().0),
            Self::WaitSignal(ref inbox, count) => StreamOp::WaitSignal(&inbox.get().inner, count),
            Self::Send(peer, tag, ref data) => {
                StreamOp::Send { peer, tag, source: data.as_slice() }
            }
            Self::Receive(peer, tag, ref buffer, ref receipt) => {
                StreamOp::Receive { peer, tag, target: buffer.as_slice(), receipt: Some(receipt) }
            }
        }
    }

    fn get_registration(&self) -> Option<&Registration> {
        match self {
            Self::PutSignal(slice, ..) | Self::Send(.., slice) | Self::Receive(_, _, slice, _) => {
                Some(&slice.registration)
            }
            Self::Signal(_) | Self::WaitSignal(..) => None,
        }
    }
}

impl Stream {
    pub fn new(
        proxy: &Arc<SharedProxy>,
        mut stream: uct::Stream,
        external: Option<Py<PyAny>>,
    ) -> Self {
        stream.set_interrupt(poll_interrupt);
        let shared = SharedStream {
            gpu: stream.gpu(),
            handle: stream.handle(),
            timeout: stream.timeout(),
            stream: Mutex::new(stream),
            proxy: proxy.clone(),
            external,
            _deferred: RunDeferredOnDrop,
        };
        Self { shared: Arc::new(shared), group: Mutex::default() }
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.shared.timeout
    }

    pub fn check_not_capturing(&self) -> PyResult<()> {
        let Some((gpu, handle)) = self.shared.gpu.zip(self.shared.handle) else { return Ok(()) };
        let context = self.shared.proxy.get_proxy()?.context();
        ExternalStream::new(handle, Some(gpu), None).check_not_capturing(context, gpu)
    }

    /// Runs `call` without the GIL, unless there is an earlier failure to raise.
    pub fn with_stream<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut uct::Stream) -> uct::Result<T> + Send,
    ) -> PyResult<T> {
        let result = self.shared.proxy.with_proxy(py, |_| {
            let mut stream = lock(&self.shared.stream);
            stream.check().and_then(|()| call(&mut stream))
        })?;
        INTERRUPT.take().map_or_else(|| result.map_err(to_peer_exception), Err)
    }

    /// Adds `op` to the open group, or else enqueues it.
    fn add_op(&self, py: Python<'_>, op: OwnedOp) -> PyResult<()> {
        if let Some(group) = &mut *lock(&self.group) {
            group.push(op);
            return Ok(());
        }
        let (_deferred, ops) = (RunDeferredOnDrop, [op]);
        self.enqueue_ops(py, &ops)
    }

    fn enqueue_ops(&self, py: Python<'_>, ops: &[OwnedOp]) -> PyResult<()> {
        let mut origins =
            ops.iter().filter_map(OwnedOp::get_registration).flat_map(Registration::iter_origins);
        if self.shared.gpu.is_some() {
            origins.try_for_each(|origin| origin.check_storage(py))?;
        } else {
            let stream = self.shared.external.as_ref().map(|stream| stream.bind(py));
            CallOptions::with_duration(py, stream, self.shared.timeout)
                .wait_for_producers(self.shared.proxy.get_proxy()?.context(), origins)?;
        }
        let ops: Vec<_> = ops.iter().map(OwnedOp::as_op).collect();
        self.with_stream(py, |stream| stream.queue(&ops))
    }

    /// Returns `memory` as a slice. Memory that is not in a region is registered for one operation.
    fn to_slice(
        &self,
        memory: &Bound<'_, PyAny>,
        name: &str,
        is_written: bool,
    ) -> PyResult<OwnedSlice> {
        if let Ok(slice) = memory.cast::<Slice>() {
            let registration = slice.get().borrow_registration(memory.py())?.clone();
            return Ok(OwnedSlice { registration, range: slice.get().range() });
        }
        let view = View::new_contiguous(memory, name)?;
        if is_written {
            view.check_writable(name)?;
        }
        // Registering GPU memory can load kernels, which would invalidate a capture.
        self.check_not_capturing()?;
        let (range, context) = (0..view.len, self.shared.proxy.context());
        Ok(OwnedSlice {
            registration: Registration::new(memory, view, name, context, Access::empty())?,
            range,
        })
    }
}

#[pymethods]
impl Stream {
    /// Sends a message to one of the peer's streams. This stream may be held until the message is received.
    #[pyo3(signature = (peer, data, tag = 0))]
    fn send(
        &self,
        peer: &ProxyPeer,
        data: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = integer::tag)] tag: u32,
    ) -> PyResult<()> {
        self.add_op(data.py(), OwnedOp::Send(peer.id, tag, self.to_slice(data, "data", false)?))
    }

    /// Holds the stream until a message from one of the peer's streams has been written to the start of `buffer`.
    #[pyo3(signature = (peer, buffer, tag = 0))]
    fn recv(
        &self,
        peer: &ProxyPeer,
        buffer: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = integer::tag)] tag: u32,
    ) -> PyResult<Receipt> {
        let (target, receipt) = (self.to_slice(buffer, "buffer", true)?, uct::Receipt::default());
        self.add_op(buffer.py(), OwnedOp::Receive(peer.id, tag, target, receipt.clone()))?;
        Ok(Receipt(receipt))
    }

    /// Puts `data` at `offset` of the inbox's region, and then increments the inbox's signal.
    #[pyo3(signature = (outbox, data, offset = 0))]
    fn put_signal(
        &self,
        outbox: Py<Outbox>,
        data: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = integer::offset)] offset: u64,
    ) -> PyResult<()> {
        self.add_op(
            data.py(),
            OwnedOp::PutSignal(self.to_slice(data, "data", false)?, outbox, offset),
        )
    }

    /// Increments the inbox's signal.
    fn signal(&self, py: Python<'_>, outbox: Py<Outbox>) -> PyResult<()> {
        self.add_op(py, OwnedOp::Signal(outbox))
    }

    /// Holds the stream until the signal has reached `count`. Later work sees the data of that many puts.
    fn wait_signal(
        &self,
        py: Python<'_>,
        inbox: Py<Inbox>,
        #[pyo3(from_py_with = integer::count)] count: u64,
    ) -> PyResult<()> {
        self.add_op(py, OwnedOp::WaitSignal(inbox, count))
    }

    /// Returns a context manager whose operations start together at the end of its block, so none waits for another.
    fn group(&self, py: Python<'_>) -> PyResult<Group> {
        Py::new(py, Self { shared: self.shared.clone(), group: Mutex::default() }).map(Group)
    }

    /// Raises the first failure that has not been raised yet. It does not wait.
    pub fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.with_stream(py, |_| Ok(()))
    }

    /// Waits until all enqueued work has completed, and then calls `check`. After a timeout the work continues.
    #[pyo3(signature = (timeout = None))]
    fn synchronize(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        self.shared.proxy.get_proxy()?;
        let wait = |interval| lock(&self.shared.stream).synchronize(Some(interval));
        retry_until_timeout(py, parse_timeout(timeout)?, wait).and_then(|()| self.check(py))
    }

    /// The ordinal of the stream's GPU; `None` for a host stream.
    #[getter]
    fn gpu(&self) -> Option<u32> {
        self.shared.gpu
    }

    /// The bytes of GPU memory that enqueued operations have staged, or will stage, through host memory.
    #[getter]
    fn staged_bytes(&self, py: Python<'_>) -> PyResult<u64> {
        self.shared.proxy.with_proxy(py, |_| lock(&self.shared.stream).staged_bytes())
    }

    fn __cuda_stream__(&self) -> PyResult<(u32, usize)> {
        Ok((
            0,
            self.shared
                .handle
                .ok_or_else(|| create_invalid_error("a host stream is not a CUDA stream"))?,
        ))
    }
}

/// Yields a stream that collects its operations, and enqueues them if the `with` block raises no exception.
#[pyclass(frozen, module = "uctrs._native")]
pub struct Group(Py<Stream>);

#[pymethods]
impl Group {
    fn __enter__(&self, py: Python<'_>) -> Py<Stream> {
        lock(&self.0.get().group).get_or_insert_default();
        self.0.clone_ref(py)
    }

    #[pyo3(signature = (exception_type, /, *_exception))]
    fn __exit__(
        &self,
        exception_type: &Bound<'_, PyAny>,
        _exception: &Bound<'_, PyTuple>,
    ) -> PyResult<()> {
        let _deferred = RunDeferredOnDrop;
        let ops = lock(&self.0.get().group).take();
        let Some(ops) = ops.filter(|_| exception_type.is_none()) else { return Ok(()) };
        self.0.get().enqueue_ops(exception_type.py(), &ops)
    }
}

/// Reports the size of a message that a stream has received.
#[pyclass(frozen, module = "uctrs")]
pub struct Receipt(uct::Receipt);

#[pymethods]
impl Receipt {
    /// The message's size in bytes; `None` until it has arrived.
    #[getter]
    fn size(&self) -> Option<usize> {
        self.0.length()
    }
}
