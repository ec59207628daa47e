//! `Peer`, an endpoint: tagged and active messages, key unpacking, signal waits and flushes for one remote worker.

use std::mem::MaybeUninit;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use uct::{Failure, MemoryType, SendOptions, Source, Verdict, Worker};

use crate::buffer::{Bytes, CallOptions, Operand, ShortBuffer};
use crate::error::{IntoException, OrRaise, create_timeout_error};
use crate::integer;
use crate::operation::Operation;
use crate::receive::{
    ClaimedMessage, ReceiveTarget, claim_message, create_filter, probe_message, receive_message,
};
use crate::record::{Record, create_counters, create_record};
use crate::region::Region;
use crate::remote::RemoteRegion;
use crate::request::Request;
use crate::shared::SharedWorker;
use crate::task::Task;
use crate::wait::{Seconds, parse_timeout};

/// The endpoint through which a worker reaches another worker.
#[pyclass(frozen, eq, hash, module = "uctrs")]
#[derive(Clone)]
pub struct Peer {
    pub shared: Arc<SharedWorker>,
    pub id: uct::Peer,
}

impl Peer {
    pub fn new(shared: &Arc<SharedWorker>, id: uct::Peer) -> Self {
        Self { shared: shared.clone(), id }
    }

    /// Posts a send of `data` with `send`.
    #[inline]
    fn post_send(
        &self,
        data: &Bound<'_, PyAny>,
        options: &mut CallOptions<'_, '_>,
        send: impl FnOnce(&mut Worker, Source<'_>) -> Result<uct::Request, Failure> + Send,
    ) -> PyResult<Operation<'_>> {
        if options.stream.is_none()
            && let Some(buffer) = ShortBuffer::acquire(data, false, &mut MaybeUninit::uninit())
        {
            let bytes = buffer.as_bytes();
            return Operation::post(data.py(), &self.shared, "send", bytes.len(), |worker| {
                send(worker, bytes.into())
            });
        }
        let mut operand = Operand::new_source(data, &self.shared.context, options, true)?;
        let (size, source) = (operand.len(), operand.take_source(data.py()));
        Operation::post(data.py(), &self.shared, "send", size, |worker| send(worker, source))
    }

    #[inline]
    fn post_tagged(
        &self,
        data: &Bound<'_, PyAny>,
        tag: u64,
        send_options: SendOptions,
        options: &mut CallOptions<'_, '_>,
    ) -> PyResult<Operation<'_>> {
        self.post_send(data, options, |worker, source| {
            worker.send_with(self.id, tag, source, send_options)
        })
    }

    fn post_active(
        &self,
        id: u16,
        data: &Bound<'_, PyAny>,
        immediate: u64,
        options: &mut CallOptions<'_, '_>,
    ) -> PyResult<Operation<'_>> {
        self.post_send(data, options, |worker, source| {
            worker.send_active(self.id, id, immediate, source)
        })
    }

    fn post_flush(&self, py: Python<'_>) -> PyResult<Operation<'_>> {
        Operation::post(py, &self.shared, "flush", 0, |worker| worker.flush(self.id))
    }

    fn post_flush_rma(&self, py: Python<'_>) -> PyResult<Operation<'_>> {
        Operation::post(py, &self.shared, "flush_rma", 0, |worker| worker.flush_rma(self.id))
    }

    fn post_connect(&self, py: Python<'_>) -> PyResult<Operation<'_>> {
        Operation::post(py, &self.shared, "connect", 0, |worker| worker.start_connect(self.id))
    }

    /// Runs the future that `start` returns. If it fails and the peer has disconnected, the exception is the peer's.
    fn with_peer_error<T, F: Future<Output = uct::Result<T>>, S: FnOnce(uct::Handle) -> F>(
        &self,
        py: Python<'_>,
        start: S,
    ) -> PyResult<impl Future<Output = PyResult<T>> + use<T, F, S>> {
        let (handle, id) = (self.shared.clone_handle(py)?, self.id);
        Ok(async move {
            start(handle.clone()).await.map_err(|error| match handle.lock().check(id) {
                Ok(()) => error.into_exception(),
                Err(failure) => failure.into_exception(),
            })
        })
    }

    fn start_unpack(
        &self,
        py: Python<'_>,
        key: Bytes,
    ) -> PyResult<impl Future<Output = PyResult<uct::RemoteKey>> + use<>> {
        let id = self.id;
        self.with_peer_error(py, move |handle| async move { handle.unpack(id, &key.0).await })
    }

    fn start_signal_wait(
        &self,
        region: &Bound<'_, Region>,
        offset: usize,
        count: u64,
    ) -> PyResult<impl Future<Output = PyResult<u64>> + use<>> {
        let (py, id, region) = (region.py(), self.id, Region::borrow(region)?.region.clone());
        self.with_peer_error(py, move |handle| async move {
            handle.wait_signal(id, &region, offset, count).await
        })
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl std::hash::Hash for Peer {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

#[pymethods]
impl Peer {
    /// Sends a tagged message, and returns when `data` can be reused. A rendezvous message waits for its receive, and
    /// with `synchronous` every message does. `data` can be a non-contiguous array or a list of arrays. The message
    /// matches only receives with the same tag `context`, and carries the 64 bits of `immediate` beside its tag.
    #[pyo3(signature = (
        data, tag = 0, *, context = 0, immediate = 0, synchronous = false, stream = None, timeout = None
    ))]
    #[expect(clippy::too_many_arguments)]
    fn send<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = integer::tag)] tag: u64,
        #[pyo3(from_py_with = integer::context)] context: u16,
        #[pyo3(from_py_with = integer::immediate)] immediate: u64,
        synchronous: bool,
        stream: Option<&Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        Operation::run(CallOptions::new(data.py(), stream, timeout)?, self, |options| {
            self.post_tagged(data, tag, SendOptions { context, immediate, synchronous }, options)
        })
    }

    /// The non-blocking form of `send`.
    #[pyo3(signature = (data, tag = 0, *, context = 0, immediate = 0, synchronous = false, stream = None))]
    fn isend<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = integer::tag)] tag: u64,
        #[pyo3(from_py_with = integer::context)] context: u16,
        #[pyo3(from_py_with = integer::immediate)] immediate: u64,
        synchronous: bool,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Request> {
        let options = &mut CallOptions::new(data.py(), stream, None)?;
        self.post_tagged(data, tag, SendOptions { context, immediate, synchronous }, options)?
            .into_request(data.py())
    }

    /// Sends an active message to the peer's handler `id`, and returns when `data` can be reused.
    #[pyo3(signature = (id, data, *, immediate = 0, stream = None, timeout = None))]
    fn send_active<'py>(
        &self,
        #[pyo3(from_py_with = integer::id)] id: u16,
        data: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = integer::immediate)] immediate: u64,
        stream: Option<&Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        Operation::run(CallOptions::new(data.py(), stream, timeout)?, self, |options| {
            self.post_active(id, data, immediate, options)
        })
    }

    /// The non-blocking form of `send_active`.
    #[pyo3(signature = (id, data, *, immediate = 0, stream = None))]
    fn isend_active<'py>(
        &self,
        #[pyo3(from_py_with = integer::id)] id: u16,
        data: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = integer::immediate)] immediate: u64,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Request> {
        let options = &mut CallOptions::new(data.py(), stream, None)?;
        self.post_active(id, data, immediate, options)?.into_request(data.py())
    }

    /// Receives the first message of the tag `context` whose tag equals `tag` in the bits of `mask`, into `buffer` or
    /// into new memory. `buffer` can be a non-contiguous array or a list of arrays. A message that does not fit fails
    /// the receive and stays queued, unless `truncate` is set.
    #[pyo3(signature = (
        buffer = None, tag = None, *, mask = None, context = 0, truncate = false, stream = None, timeout = None
    ))]
    #[expect(clippy::too_many_arguments)]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        buffer: Option<&Bound<'py, PyAny>>,
        #[pyo3(from_py_with = integer::tag)] tag: Option<u64>,
        #[pyo3(from_py_with = integer::mask)] mask: Option<u64>,
        #[pyo3(from_py_with = integer::context)] context: u16,
        truncate: bool,
        stream: Option<&Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        let filter = create_filter(tag, mask, context, truncate);
        receive_message(
            &self.shared,
            filter,
            Some(self.id),
            buffer,
            CallOptions::new(py, stream, timeout)?,
        )
    }

    /// The non-blocking form of `recv`.
    #[pyo3(signature = (buffer = None, tag = None, *, mask = None, context = 0, truncate = false, stream = None))]
    #[expect(clippy::too_many_arguments)]
    fn irecv<'py>(
        &self,
        py: Python<'py>,
        buffer: Option<&Bound<'py, PyAny>>,
        #[pyo3(from_py_with = integer::tag)] tag: Option<u64>,
        #[pyo3(from_py_with = integer::mask)] mask: Option<u64>,
        #[pyo3(from_py_with = integer::context)] context: u16,
        truncate: bool,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Request> {
        let filter = create_filter(tag, mask, context, truncate).peer(self.id);
        ReceiveTarget::new(&self.shared, buffer, CallOptions::new(py, stream, None)?)?
            .start(|worker, target| worker.receive(filter, target))
    }

    /// Returns the envelope of the message that `recv` would match, or `None` if none arrives within `timeout`.
    #[pyo3(signature = (tag = None, *, mask = None, context = 0, timeout = Some(Seconds(0.0))))]
    #[pyo3(text_signature = "($self, tag=None, *, mask=None, context=0, timeout=0)")]
    fn probe<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = integer::tag)] tag: Option<u64>,
        #[pyo3(from_py_with = integer::mask)] mask: Option<u64>,
        #[pyo3(from_py_with = integer::context)] context: u16,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<Record<'py>>> {
        probe_message(
            py,
            &self.shared,
            create_filter(tag, mask, context, false).peer(self.id),
            timeout,
        )
    }

    /// As `probe`, but removes the message from the unexpected queue, so that only the result can receive it.
    #[pyo3(signature = (tag = None, *, mask = None, context = 0, truncate = false, timeout = Some(Seconds(0.0))))]
    #[pyo3(
        text_signature = "($self, tag=None, *, mask=None, context=0, truncate=False, timeout=0)"
    )]
    fn claim(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = integer::tag)] tag: Option<u64>,
        #[pyo3(from_py_with = integer::mask)] mask: Option<u64>,
        #[pyo3(from_py_with = integer::context)] context: u16,
        truncate: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<ClaimedMessage>> {
        claim_message(
            py,
            &self.shared,
            create_filter(tag, mask, context, truncate).peer(self.id),
            timeout,
        )
    }

    /// Unpacks the `key` of one of the peer's regions.
    #[pyo3(signature = (key, *, timeout = None))]
    fn unpack(
        &self,
        py: Python<'_>,
        key: Bytes,
        timeout: Option<Seconds>,
    ) -> PyResult<RemoteRegion> {
        let key = self.shared.block_on(py, self.start_unpack(py, key)?, parse_timeout(timeout)?)?;
        let key = key.ok_or_else(|| {
            let timeout = timeout.unwrap_or_default();
            create_timeout_error(format_args!(
                "unpack timed out while connecting to the peer: timeout={timeout}"
            ))
        })?;
        Ok(RemoteRegion::new(self.clone(), key?))
    }

    /// `unpack` as a coroutine.
    fn unpack_async<'py>(&self, py: Python<'py>, key: Bytes) -> PyResult<Bound<'py, PyAny>> {
        let peer = self.clone();
        let convert =
            |py: Python<'_>, key: PyResult<_>| RemoteRegion::new(peer, key?).into_py_any(py);
        Task::new(self.start_unpack(py, key)?, convert).into_coroutine(py)
    }

    /// Waits until the peer has incremented the signal at `offset` of `region` to `count`. Returns the signal's value.
    #[pyo3(signature = (region, offset, count, *, timeout = None))]
    fn wait_signal(
        &self,
        region: &Bound<'_, Region>,
        #[pyo3(from_py_with = integer::offset)] offset: usize,
        #[pyo3(from_py_with = integer::count)] count: u64,
        timeout: Option<Seconds>,
    ) -> PyResult<u64> {
        let future = self.start_signal_wait(region, offset, count)?;
        self.shared.block_on(region.py(), future, parse_timeout(timeout)?)?.unwrap_or_else(|| {
            let timeout = timeout.unwrap_or_default();
            Err(create_timeout_error(format_args!(
                "wait_signal timed out: offset={offset}, count={count}, timeout={timeout}"
            )))
        })
    }

    /// `wait_signal` as a coroutine.
    fn wait_signal_async<'py>(
        &self,
        region: &Bound<'py, Region>,
        #[pyo3(from_py_with = integer::offset)] offset: usize,
        #[pyo3(from_py_with = integer::count)] count: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let future = self.start_signal_wait(region, offset, count)?;
        Task::new(future, |py, value| value?.into_py_any(py)).into_coroutine(region.py())
    }

    /// Orders later operations, including messages, after the earlier puts, gets and atomics.
    fn fence(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.with_worker(py, 0, |worker| worker.fence(self.id).map(drop))?.or_raise()
    }

    /// Waits until all earlier puts, gets, atomics and signals have taken effect, and all earlier sends will arrive
    /// even if this process ends.
    #[pyo3(signature = (*, timeout = None))]
    fn flush(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        Operation::run(CallOptions::new(py, None, timeout)?, self, |_| self.post_flush(py))
    }

    /// The non-blocking form of `flush`.
    fn iflush(&self, py: Python<'_>) -> PyResult<Request> {
        self.post_flush(py)?.into_request(py)
    }

    /// As `flush`, but does not wait for sends.
    #[pyo3(signature = (*, timeout = None))]
    fn flush_rma(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        Operation::run(CallOptions::new(py, None, timeout)?, self, |_| self.post_flush_rma(py))
    }

    /// The non-blocking form of `flush_rma`.
    fn iflush_rma(&self, py: Python<'_>) -> PyResult<Request> {
        self.post_flush_rma(py)?.into_request(py)
    }

    /// Connects now rather than on first use. Only the death of a connected peer is detected.
    #[pyo3(signature = (*, timeout = None))]
    fn connect(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        Operation::run(CallOptions::new(py, None, timeout)?, self, |_| self.post_connect(py))
    }

    /// The non-blocking form of `connect`.
    fn iconnect(&self, py: Python<'_>) -> PyResult<Request> {
        self.post_connect(py)?.into_request(py)
    }

    /// Raises the peer's error if it has disconnected.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.with_worker(py, 0, |worker| worker.check(self.id))?.or_raise()
    }

    /// Disconnects at once, and fails the peer's operations. Messages that have arrived can still be received.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.with_worker(py, 0, |worker| worker.abort(self.id))
    }

    /// Removes the peer, discards its unreceived messages, and closes its remote regions, remote tables and batches.
    /// Earlier sends are delivered in the background.
    fn remove(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.remove_peer(py, self.id)
    }

    /// Sets the peer's name in error messages.
    fn set_name(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.shared.with_worker(py, 0, |worker| worker.name_peer(self.id, name))
    }

    /// The traffic statistics of this connection.
    #[getter]
    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Record<'py>> {
        create_counters(py, self.shared.with_worker(py, 0, |worker| worker.counters(self.id))?)
    }

    /// Returns the transport that is selected for the peer's host or GPU memory, and why the others were rejected.
    #[pyo3(signature = (*, gpu = false))]
    fn choice<'py>(&self, py: Python<'py>, gpu: bool) -> PyResult<Record<'py>> {
        let memory = if gpu { MemoryType::Gpu } else { MemoryType::Host };
        let choice =
            self.shared.with_worker(py, 0, |worker| worker.choice(self.id, memory))?.or_raise()?;
        let to_record = |verdict: Verdict| {
            create_record(py, "Verdict", (verdict.transport, verdict.device, verdict.reason))
        };
        let rejected = choice.rejected.into_iter().map(to_record).collect::<PyResult<Vec<_>>>()?;
        create_record(
            py,
            "Choice",
            (choice.chosen.map(to_record).transpose()?, choice.staged, rejected),
        )
    }

    fn __repr__(&self) -> String {
        format!("<{:?}>", self.id)
    }
}
