//! An operation that has just been posted: a blocking call waits for it, and a non-blocking one returns a `Request`.

use std::sync::Arc;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use uct::{Done, Failure, Worker};

use crate::buffer::CallOptions;
use crate::error::QueueFullError;
use crate::message::Message;
use crate::peer::Peer;
use crate::request::Request;
use crate::shared::SharedWorker;
use crate::wait::charge_timeout;

/// How long a blocking call polls before it releases the GIL. A reply often arrives in less time than it takes to
/// release the GIL and the worker.
const SPIN_TIME: Duration = Duration::from_micros(2);

/// Polls for at most [`SPIN_TIME`] and at most `timeout`. Returns whether `request` is done.
#[inline]
pub fn spin_on_request(
    worker: &mut Worker,
    request: &uct::Request,
    timeout: Option<Duration>,
) -> bool {
    worker.wait_for(request, Some(timeout.map_or(SPIN_TIME, |timeout| timeout.min(SPIN_TIME))))
}

/// What an operation returns to Python.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResultKind {
    None,
    /// The previous value of an atomic's target.
    FetchedValue,
    /// A `Message` whose payload is in the caller's buffer.
    MessageInBuffer,
    /// A `Message` that owns its payload.
    MessageWithPayload,
}

/// What the binding needs to know about an operation in order to finish it.
#[derive(Clone, Copy)]
pub struct Descriptor {
    /// The operation's name in error messages.
    pub name: &'static str,
    pub result_kind: ResultKind,
    /// The most bytes that a call on the operation may copy.
    pub size: usize,
}

impl Descriptor {
    pub fn is_receive(self) -> bool {
        matches!(self.result_kind, ResultKind::MessageInBuffer | ResultKind::MessageWithPayload)
    }

    #[inline]
    pub fn convert_result(
        self,
        py: Python<'_>,
        shared: &Arc<SharedWorker>,
        done: Done,
    ) -> PyResult<Py<PyAny>> {
        match self.result_kind {
            ResultKind::None => Ok(py.None()),
            ResultKind::FetchedValue => done.value.into_py_any(py),
            kind => {
                Message::new(shared, done, kind == ResultKind::MessageWithPayload).into_py_any(py)
            }
        }
    }
}

/// Whether an operation has completed within the call that posted it.
pub enum Status {
    Done(Done),
    Pending(uct::Request),
}

impl Status {
    /// Takes the result of `request` if it has completed.
    #[inline(always)]
    pub fn test(worker: &mut Worker, request: uct::Request) -> Result<Self, Failure> {
        if worker.is_done(&request) {
            worker.wait(request).map(Self::Done)
        } else {
            Ok(Self::Pending(request))
        }
    }
}

pub struct Operation<'a> {
    shared: &'a Arc<SharedWorker>,
    descriptor: Descriptor,
    status: Status,
}

impl<'a> Operation<'a> {
    /// Calls `post`, which starts an operation on `size` bytes.
    #[inline]
    pub fn post(
        py: Python<'_>,
        shared: &'a Arc<SharedWorker>,
        name: &'static str,
        size: usize,
        post: impl FnOnce(&mut Worker) -> Result<uct::Request, Failure> + Send,
    ) -> PyResult<Self> {
        let post =
            |worker: &mut Worker| post(worker).and_then(|request| Status::test(worker, request));
        let status = shared.with_worker(py, size, post)?;
        let descriptor = Descriptor { name, result_kind: ResultKind::None, size };
        Ok(Self {
            shared,
            descriptor,
            status: status.map_err(|failure| shared.to_exception(py, failure))?,
        })
    }

    #[inline]
    pub fn returning(mut self, result_kind: ResultKind) -> Self {
        self.descriptor.result_kind = result_kind;
        self
    }

    /// Implements a blocking call: posts an operation to `peer` once its queue has room, and waits for it.
    #[inline]
    pub fn run<'s, 'py>(
        mut options: CallOptions<'s, 'py>,
        peer: &Peer,
        mut post: impl FnMut(&mut CallOptions<'s, 'py>) -> PyResult<Self>,
    ) -> PyResult<Py<PyAny>> {
        loop {
            match post(&mut options) {
                Ok(operation) => return operation.wait(&options, Some(peer.id)),
                Err(error) => wait_for_room(&mut options, peer, error)?,
            }
        }
    }

    /// Waits for the result. If the wait times out or is interrupted, the operation is withdrawn. A timeout's message
    /// names `peer`.
    #[inline(always)]
    pub fn wait(
        self,
        options: &CallOptions<'_, '_>,
        peer: Option<uct::Peer>,
    ) -> PyResult<Py<PyAny>> {
        match self.status {
            Status::Done(done) => self.descriptor.convert_result(options.py, self.shared, done),
            Status::Pending(request) => {
                Self::wait_pending(self.shared, self.descriptor, request, options, peer)
            }
        }
    }

    fn wait_pending(
        shared: &Arc<SharedWorker>,
        descriptor: Descriptor,
        request: uct::Request,
        options: &CallOptions<'_, '_>,
        peer: Option<uct::Peer>,
    ) -> PyResult<Py<PyAny>> {
        let (py, timeout) = (options.py, options.timeout);
        let status = shared.with_worker(py, descriptor.size, |worker| {
            spin_on_request(worker, &request, timeout);
            Status::test(worker, request)
        })?;
        let request = match status.map_err(|failure| shared.to_exception(py, failure))? {
            Status::Done(done) => return descriptor.convert_result(py, shared, done),
            Status::Pending(request) => request,
        };
        let handle = shared.borrow_handle(py)?;
        let waited = shared.block_on(py, handle.wait_for(&request), timeout);
        if let Ok(Some(())) = waited {
            let result = shared.with_worker(py, 0, |worker| worker.wait(request))?;
            let done = result.map_err(|failure| shared.to_exception(py, failure))?;
            return descriptor.convert_result(py, shared, done);
        }
        end_blocking_call(
            Request::new_pending(shared, descriptor, request),
            options,
            peer,
            waited.err(),
        )
    }

    pub fn into_request(self, py: Python<'_>) -> PyResult<Request> {
        let Self { shared, descriptor, status } = self;
        Ok(match status {
            Status::Done(done) => Request::new_finished(
                shared,
                descriptor,
                descriptor.convert_result(py, shared, done)?,
            ),
            Status::Pending(request) => Request::new_pending(shared, descriptor, request),
        })
    }
}

/// Raises `error`, unless it says that the queue of `peer` is full. In that case this waits until it has room.
#[cold]
fn wait_for_room(options: &mut CallOptions<'_, '_>, peer: &Peer, error: PyErr) -> PyResult<()> {
    let py = options.py;
    if !error.is_instance_of::<QueueFullError>(py) {
        return Err(error);
    }
    py.check_signals()?;
    let (handle, id) = (peer.shared.borrow_handle(py)?, peer.id);
    let has_room = handle.wait_until(|worker| worker.has_room(id).then_some(()));
    let had_time = options.timeout != Some(Duration::ZERO);
    let waited = charge_timeout(&mut options.timeout, |timeout| {
        peer.shared.block_on(py, has_room, timeout)
    })?;
    waited.filter(|()| had_time).ok_or_else(|| {
        options.create_timeout_error(format_args!(
            "timed out with no effect, waiting for room: {}",
            error.value(py)
        ))
    })
}

/// Ends a blocking call whose wait has timed out, or has raised `interrupt`.
#[cold]
fn end_blocking_call(
    request: Request,
    options: &CallOptions<'_, '_>,
    peer: Option<uct::Peer>,
    interrupt: Option<PyErr>,
) -> PyResult<Py<PyAny>> {
    let py = options.py;
    if interrupt.is_none() && request.done(py)? {
        return request.take_result(py);
    }
    // Withdrawing fails only if the worker has been closed, which has ended the operation.
    let has_no_effect = request.withdraw(py).unwrap_or(true);
    let error = interrupt.unwrap_or_else(|| {
        let format_prefix =
            |worker: &mut Worker| peer.map(|peer| worker.get_peer_name(peer) + ": ");
        let prefix =
            request.shared.with_worker(py, 0, format_prefix).ok().flatten().unwrap_or_default();
        let outcome = if has_no_effect {
            " with no effect"
        } else {
            ", but goes on; this exception's request tracks it"
        };
        options.create_timeout_error(format_args!(
            "{prefix}{} timed out{outcome}",
            request.descriptor.name
        ))
    });
    if has_no_effect {
        return Err(error);
    }
    _ = error.value(py).setattr("request", request);
    Err(error)
}
