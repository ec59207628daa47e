//! The implementation of tagged receives, probes and matched probes (claims) that `Worker` and `Peer` share.

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use uct::{Failure, Filter, Target, Worker};

use crate::buffer::{CallOptions, Operand, ShortBuffer};
use crate::error::{OrRaise, create_invalid_error};
use crate::message::Message;
use crate::operation::{Descriptor, Operation, ResultKind, spin_on_request};
use crate::peer::Peer;
use crate::record::{Record, create_envelope};
use crate::request::Request;
use crate::shared::{SharedWorker, lock};
use crate::wait::{Seconds, parse_timeout};

/// Returns the filter for the arguments of a receive. With no `tag`, every tag of the tag context matches.
#[inline]
pub fn create_filter(tag: Option<u64>, mask: Option<u64>, context: u16, truncate: bool) -> Filter {
    let filter = tag.map_or(Filter::ANY, |tag| Filter::tag(tag).mask(mask.unwrap_or(u64::MAX)));
    if truncate { filter.context(context).truncate() } else { filter.context(context) }
}

/// The target of a receive that is about to be posted.
pub struct ReceiveTarget<'a, 'py> {
    shared: &'a Arc<SharedWorker>,
    /// `None` if the receive allocates its own memory.
    operand: Option<Operand<'a>>,
    options: CallOptions<'a, 'py>,
}

impl<'a, 'py> ReceiveTarget<'a, 'py> {
    #[inline]
    pub fn new(
        shared: &'a Arc<SharedWorker>,
        buffer: Option<&'a Bound<'py, PyAny>>,
        mut options: CallOptions<'a, 'py>,
    ) -> PyResult<Self> {
        let operand =
            buffer.map(|buffer| Operand::new_target(buffer, &shared.context, &mut options, true));
        Ok(Self { shared, operand: operand.transpose()?, options })
    }

    #[inline]
    fn take_target(&mut self) -> (Descriptor, Target<'_>) {
        let (size, result_kind, target) = match &mut self.operand {
            Some(operand) => {
                (operand.len(), ResultKind::MessageInBuffer, operand.take_target(self.options.py))
            }
            None => (0, ResultKind::MessageWithPayload, Target::any_size()),
        };
        (Descriptor { name: "recv", result_kind, size }, target)
    }

    /// Posts the receive with `post`, and waits for its message from `peer`, or from any peer if that is `None`.
    #[inline]
    pub fn receive(
        mut self,
        peer: Option<uct::Peer>,
        post: impl FnOnce(&mut Worker, Target<'_>) -> Result<uct::Request, Failure> + Send,
    ) -> PyResult<Py<PyAny>> {
        let (shared, py) = (self.shared, self.options.py);
        let (Descriptor { name, result_kind, size }, target) = self.take_target();
        let operation = Operation::post(py, shared, name, size, |worker| post(worker, target))?;
        operation.returning(result_kind).wait(&self.options, peer)
    }

    /// Posts the receive with `post`. Its message stays with the worker even if it has already arrived.
    #[inline]
    pub fn start(
        mut self,
        post: impl FnOnce(&mut Worker, Target<'_>) -> Result<uct::Request, Failure> + Send,
    ) -> PyResult<Request> {
        let (shared, py) = (self.shared, self.options.py);
        let (descriptor, target) = self.take_target();
        let request = shared.with_worker(py, descriptor.size, |worker| post(worker, target))?;
        let request = request.map_err(|failure| shared.to_exception(py, failure))?;
        Ok(Request::new_pending(shared, descriptor, request))
    }
}

/// Implements a blocking receive of the first message that `filter` accepts, from `peer` or from any peer.
///
/// A short `buffer` is first only lent to the worker, for as long as the call polls. Unless the message arrives in that
/// time, the receive is withdrawn, and posted again with an owner that keeps the buffer alive.
#[inline]
pub fn receive_message<'py>(
    shared: &Arc<SharedWorker>,
    filter: Filter,
    peer: Option<uct::Peer>,
    buffer: Option<&Bound<'py, PyAny>>,
    options: CallOptions<'_, 'py>,
) -> PyResult<Py<PyAny>> {
    let (py, timeout) = (options.py, options.timeout);
    let filter = peer.map_or(filter, |peer| filter.peer(peer));
    if let Some(buffer) = buffer.filter(|_| options.stream.is_none())
        && let Some(buffer) = ShortBuffer::acquire(buffer, true, &mut MaybeUninit::uninit())
    {
        let (address, len) = buffer.get_range();
        // SAFETY: `buffer` keeps the writable host memory valid, and the receive ends before the worker is unlocked.
        let target = unsafe { Target::host(address, len, None) };
        let result = shared.with_worker(py, len, |worker| {
            let request = worker.receive(filter, target)?;
            if spin_on_request(worker, &request, timeout) {
                return worker.wait(request).map(Some);
            }
            worker.withdraw(request);
            Ok(None)
        })?;
        if let Some(done) = result.map_err(|failure| shared.to_exception(py, failure))? {
            return Message::new(shared, done, false).into_py_any(py);
        }
    }
    ReceiveTarget::new(shared, buffer, options)?
        .receive(peer, |worker, target| worker.receive(filter, target))
}

/// Repeats `find` until it returns a message or `timeout` expires.
fn wait_for_message<T: Send>(
    py: Python<'_>,
    shared: &SharedWorker,
    timeout: Option<Seconds>,
    mut find: impl FnMut(&mut Worker) -> Result<Option<T>, Failure> + Send,
) -> PyResult<Option<T>> {
    let handle = shared.borrow_handle(py)?;
    let future = handle.wait_until(|worker| find(worker).transpose());
    shared.block_on(py, future, parse_timeout(timeout)?)?.transpose().or_raise()
}

pub fn probe_message<'py>(
    py: Python<'py>,
    shared: &Arc<SharedWorker>,
    filter: Filter,
    timeout: Option<Seconds>,
) -> PyResult<Option<Record<'py>>> {
    let envelope = wait_for_message(py, shared, timeout, |worker| worker.probe(filter))?;
    envelope.map(|envelope| create_envelope(py, shared, envelope)).transpose()
}

pub fn claim_message(
    py: Python<'_>,
    shared: &Arc<SharedWorker>,
    filter: Filter,
    timeout: Option<Seconds>,
) -> PyResult<Option<ClaimedMessage>> {
    let message = wait_for_message(py, shared, timeout, |worker| worker.claim(filter))?;
    Ok(message.map(|message| {
        let uct::Envelope { peer, tag, len, immediate } = message.envelope();
        let (peer, message) = (Peer::new(shared, peer), Mutex::new(Some(message)));
        ClaimedMessage { message, peer, tag, size: len, immediate }
    }))
}

/// A message that `claim` has removed from the unexpected queue, so that no other receive can match it. Deleting it
/// unreceived returns it to that queue.
#[pyclass(frozen, module = "uctrs")]
pub struct ClaimedMessage {
    /// `None` once a receive has been posted for it.
    message: Mutex<Option<uct::Message>>,
    /// The sender.
    #[pyo3(get)]
    peer: Peer,
    /// The sender's tag.
    #[pyo3(get)]
    tag: u64,
    /// The size of the message in bytes.
    #[pyo3(get)]
    size: usize,
    /// The sender's immediate data.
    #[pyo3(get)]
    immediate: u64,
}

impl ClaimedMessage {
    fn take_message(&self) -> PyResult<uct::Message> {
        lock(&self.message).take().ok_or_else(|| {
            create_invalid_error("a receive has already been posted for this message")
        })
    }
}

#[pymethods]
impl ClaimedMessage {
    /// Receives the message into `buffer`, or into new memory. If the receive times out, or `buffer` is too small, the
    /// message returns to the unexpected queue.
    #[pyo3(signature = (buffer = None, *, stream = None, timeout = None))]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        buffer: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Py<PyAny>> {
        let target =
            ReceiveTarget::new(&self.peer.shared, buffer, CallOptions::new(py, stream, timeout)?)?;
        let message = self.take_message()?;
        target.receive(Some(self.peer.id), |worker, target| worker.receive_claimed(message, target))
    }

    /// The non-blocking form of `recv`.
    #[pyo3(signature = (buffer = None, *, stream = None))]
    fn irecv<'py>(
        &self,
        py: Python<'py>,
        buffer: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Request> {
        let target =
            ReceiveTarget::new(&self.peer.shared, buffer, CallOptions::new(py, stream, None)?)?;
        let message = self.take_message()?;
        target.start(|worker, target| worker.receive_claimed(message, target))
    }
}
