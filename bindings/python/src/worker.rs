//! `Worker`: an address, its peers, and receives from any of them.
//!
//! `run_deferred` releases the Python buffers, and emits the log messages, that the library has queued without the GIL.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use uct::{Filter, Handle};

use crate::buffer::{Bytes, CallOptions};
use crate::completion::{CompletionQueue, find_done_request, report_index, wait_for_any};
use crate::context::Context;
use crate::deferred::run_deferred;
use crate::error::{IntoException, OrRaise};
use crate::exit::CloseAtExit;
use crate::integer;
use crate::listener::{Listener, PendingConnect};
use crate::operation::Operation;
use crate::peer::Peer;
use crate::receive::{
    ClaimedMessage, ReceiveTarget, claim_message, create_filter, probe_message, receive_message,
};
use crate::record::Record;
use crate::request::Request;
use crate::settings;
use crate::shared::SharedWorker;
use crate::task::Task;
use crate::wait::{Seconds, parse_timeout};

/// Sends and receives for any number of threads and tasks. Its progress thread serves peers while Python computes.
#[pyclass(frozen, module = "uctrs")]
pub struct Worker {
    pub shared: Arc<SharedWorker>,
    /// The context that the worker belongs to.
    #[pyo3(get)]
    context: Py<Context>,
    /// What a peer passes to `add_peer`. It contains the connection secret, so share it only with peers.
    #[pyo3(get)]
    address: Py<PyBytes>,
    completions: Arc<CompletionQueue>,
    /// The `HandlerDispatcher` of `uctrs._handlers`, created on first use.
    dispatcher: PyOnceLock<Py<PyAny>>,
}

impl Worker {
    fn get_dispatcher<'a, 'py>(&'a self, py: Python<'py>) -> PyResult<&'a Bound<'py, PyAny>> {
        self.shared.borrow_handle(py)?;
        let create =
            || py.import("uctrs._handlers")?.call_method0("HandlerDispatcher").map(Bound::unbind);
        Ok(self.dispatcher.get_or_try_init(py, create)?.bind(py))
    }

    fn post_flush(&self, py: Python<'_>) -> PyResult<Operation<'_>> {
        Operation::post(py, &self.shared, "flush", 0, |worker| worker.flush_all())
    }
}

#[pymethods]
impl Worker {
    #[new]
    #[pyo3(signature = (context = None))]
    pub fn new(py: Python<'_>, context: Option<Py<Context>>) -> PyResult<Self> {
        let context = context.map_or_else(|| Py::new(py, Context::new(py, None)?), Ok)?;
        let inner_context = context.get().0.clone();
        let worker = py.detach(|| inner_context.worker());
        run_deferred(py);
        let worker = worker.or_raise()?;
        let (address, handle) = (PyBytes::new(py, worker.address()).unbind(), Handle::new(worker));
        handle.start_progress_thread().or_raise()?;
        Ok(Self {
            shared: SharedWorker::new(py, handle, inner_context)?,
            context,
            address,
            completions: Arc::default(),
            dispatcher: PyOnceLock::new(),
        })
    }

    /// Returns the peer with this worker `address`, which connects on first use. With `settings`, it is a separate
    /// connection to that worker.
    #[pyo3(signature = (address, /, **settings))]
    fn add_peer(
        &self,
        py: Python<'_>,
        address: Bytes,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Peer> {
        let settings = settings::parse_keywords(settings)?;
        let peer =
            self.shared.with_worker(py, 0, |worker| match settings.explicit_values().next() {
                Some(_) => worker.add_peer_with(&address.0, &settings),
                None => worker.add_peer(&address.0),
            })?;
        Ok(Peer::new(&self.shared, peer.or_raise()?))
    }

    /// Listens on `address`, which is `HOST:PORT`, for clients that call `connect` with the same `secret`. Port 0 picks
    /// a free port.
    fn listen(&self, py: Python<'_>, address: &str, secret: &str) -> PyResult<Listener> {
        Listener::bind(py, &self.shared, address, secret)
    }

    /// Returns the worker that listens on `address` as a peer. It retries until the listener is up, for `timeout` or
    /// else the setting `bootstrap_timeout`.
    #[pyo3(signature = (address, secret, *, timeout = None))]
    fn connect(
        &self,
        py: Python<'_>,
        address: &str,
        secret: &str,
        timeout: Option<Seconds>,
    ) -> PyResult<Peer> {
        PendingConnect::start(py, &self.shared, address, secret, timeout)?.wait(py)
    }

    /// `connect` as a coroutine.
    #[pyo3(signature = (address, secret, *, timeout = None))]
    fn connect_async<'py>(
        &self,
        py: Python<'py>,
        address: &str,
        secret: &str,
        timeout: Option<Seconds>,
    ) -> PyResult<Bound<'py, PyAny>> {
        PendingConnect::start(py, &self.shared, address, secret, timeout)?.into_coroutine(py)
    }

    /// Every peer that was added or has connected to this worker, and has not disconnected.
    #[getter]
    fn peers(&self, py: Python<'_>) -> PyResult<Vec<Peer>> {
        let peers = self.shared.with_worker(py, 0, |worker| worker.peers().collect::<Vec<_>>())?;
        Ok(peers.into_iter().map(|peer| Peer::new(&self.shared, peer)).collect())
    }

    /// As `Peer.recv`, from any peer.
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
        receive_message(&self.shared, filter, None, buffer, CallOptions::new(py, stream, timeout)?)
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
        let filter = create_filter(tag, mask, context, truncate);
        ReceiveTarget::new(&self.shared, buffer, CallOptions::new(py, stream, None)?)?
            .start(|worker, target| worker.receive(filter, target))
    }

    /// As `Peer.probe`, for any peer.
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
        probe_message(py, &self.shared, create_filter(tag, mask, context, false), timeout)
    }

    /// As `Peer.claim`, for any peer.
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
        claim_message(py, &self.shared, create_filter(tag, mask, context, truncate), timeout)
    }

    /// Has `handler` called with the `Message` of each active message for `id`. A worker's handlers run one at a time,
    /// on a thread of their own, and may use the worker. Messages for an `id` without a handler wait for one.
    fn set_handler(
        this: &Bound<'_, Self>,
        #[pyo3(from_py_with = integer::id)] id: u16,
        handler: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        this.get()
            .get_dispatcher(this.py())?
            .call_method1("set_handler", (this, id, handler))
            .map(drop)
    }

    /// Removes the handler for `id`, which is not called again.
    fn remove_handler(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = integer::id)] id: u16,
    ) -> PyResult<()> {
        self.get_dispatcher(py)?.call_method1("remove_handler", (id,)).map(drop)
    }

    /// Starts to receive the next active message for an `id` that has no handler.
    fn irecv_active(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = integer::id)] id: u16,
    ) -> PyResult<Request> {
        ReceiveTarget::new(&self.shared, None, CallOptions::new(py, None, None)?)?
            .start(|worker, target| worker.receive(Filter::active(id), target))
    }

    /// Moves `request` to the completion queue, which reports its result together with `user_data`. The request can
    /// then only be cancelled.
    #[pyo3(signature = (request, user_data = None))]
    fn track(&self, request: &Bound<'_, Request>, user_data: Option<Py<PyAny>>) -> PyResult<()> {
        self.completions.track(
            &self.shared,
            request,
            user_data.unwrap_or_else(|| request.py().None()),
        )
    }

    /// Returns the `Completion` of the next tracked request that completes. Returns `None` after `timeout` or `wake`.
    #[pyo3(signature = (timeout = Some(Seconds(0.0))), text_signature = "($self, timeout=0)")]
    fn next_completion(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        let timeout = parse_timeout(timeout)?;
        let mut event =
            self.shared.with_worker(py, 0, |worker| self.completions.poll_event(worker))?;
        if event.is_none() {
            let future = self.completions.wait_for_event(py, &self.shared)?;
            event = self.shared.block_on(py, future, timeout)?;
        }
        event.map_or_else(
            || Ok(py.None()),
            |event| self.completions.convert_event(py, &self.shared, event),
        )
    }

    /// `next_completion` as a coroutine, with no timeout.
    fn next_completion_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (completions, shared) = (self.completions.clone(), self.shared.clone());
        let convert = move |py: Python<'_>, event| completions.convert_event(py, &shared, event);
        Task::new(self.completions.wait_for_event(py, &self.shared)?, convert).into_coroutine(py)
    }

    /// Makes the current or next `next_completion` that finds the queue empty return `None`. Any thread can call it.
    fn wake(&self, py: Python<'_>) -> PyResult<()> {
        self.completions.wake(py, &self.shared)
    }

    /// Returns the index of one of `requests` that is done, or `None` after `timeout`. It cancels no request.
    #[pyo3(signature = (requests, timeout = None))]
    fn wait_any(
        &self,
        py: Python<'_>,
        requests: Vec<Py<Request>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        let timeout = parse_timeout(timeout)?;
        let mut index = find_done_request(py, &self.shared, &requests)?;
        if index.is_none() {
            index =
                self.shared.block_on(py, wait_for_any(py, &self.shared, &requests)?, timeout)?;
        }
        index.map_or_else(|| Ok(py.None()), |index| report_index(py, &requests, index))
    }

    /// `wait_any` as a coroutine. Cancelling the coroutine does not cancel `requests`.
    fn wait_any_async<'py>(
        &self,
        py: Python<'py>,
        requests: Vec<Py<Request>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let future = wait_for_any(py, &self.shared, &requests)?;
        Task::new(future, move |py, index| report_index(py, &requests, index)).into_coroutine(py)
    }

    /// `Peer.flush` for all peers.
    #[pyo3(signature = (*, timeout = None))]
    fn flush(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        let options = CallOptions::new(py, None, timeout)?;
        self.post_flush(py)?.wait(&options, None)
    }

    /// The non-blocking form of `flush`.
    fn iflush(&self, py: Python<'_>) -> PyResult<Request> {
        self.post_flush(py)?.into_request(py)
    }

    /// Returns the next peer that has disconnected, with its exception, or `None` if none does within `timeout`.
    #[pyo3(signature = (timeout = Some(Seconds(0.0))), text_signature = "($self, timeout=0)")]
    fn next_ended(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        let handle = self.shared.borrow_handle(py)?;
        let future = handle.wait_until(uct::Worker::next_ended);
        let ended = self.shared.block_on(py, future, parse_timeout(timeout)?)?;
        ended
            .map(|(peer, failure)| (Peer::new(&self.shared, peer), failure.into_exception()))
            .into_py_any(py)
    }

    /// Delivers what was sent, for at most the setting `close_timeout`, and closes every connection. If sends were not
    /// delivered, the exception names their peers and their number.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let result = self.shared.close(py);
        self.completions.clear();
        result
    }

    /// Starts a `close`, and returns a coroutine that waits for it. Cancelling that closes the connections at once.
    fn close_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let future = self.shared.start_close(py)?;
        self.completions.clear();
        Task::new(future, |py, result| result.or_raise().map(|()| py.None())).into_coroutine(py)
    }

    fn __aenter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        let (py, worker) = (this.py(), this.into_any().unbind());
        Task::new(async {}, |_, ()| Ok(worker)).into_coroutine(py)
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        &self,
        py: Python<'py>,
        _exception: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.close_async(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}
