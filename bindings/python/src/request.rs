//! `Request`: the handle of a non-blocking operation, which Python code waits for, awaits, cancels or releases.

use std::sync::Arc;

use pyo3::prelude::*;
use uct::{Failure, OpError, RequestId, Worker};

use crate::error::{create_invalid_error, create_timeout_error};
use crate::gil_cell::GilCell;
use crate::operation::{Descriptor, ResultKind, Status};
use crate::shared::SharedWorker;
use crate::task::Task;
use crate::wait::{Seconds, parse_timeout};

/// An operation in flight: `wait` for it, or `await` it. Deleting the request withdraws a receive; any other operation
/// goes on.
#[pyclass(frozen, generic, module = "uctrs")]
pub struct Request {
    pub shared: Arc<SharedWorker>,
    pub descriptor: Descriptor,
    state: GilCell<State>,
}

enum State {
    /// A thread or task that waits for the operation holds a clone. A receive stays in this state until the program has
    /// seen that it is done, so that withdrawing it still returns its message to the unexpected queue.
    Pending(Arc<uct::Request>),
    /// The operation has completed, with this Python result or failure.
    Finished(Result<Py<PyAny>, Failure>),
    /// The operation is released, or its result goes to the completion queue.
    Detached(RequestId),
    /// A thread has taken the request out in order to pass it to the worker.
    InUse,
}

impl Request {
    pub fn new_pending(
        shared: &Arc<SharedWorker>,
        descriptor: Descriptor,
        request: uct::Request,
    ) -> Self {
        Self {
            shared: shared.clone(),
            descriptor,
            state: GilCell::new(State::Pending(Arc::new(request))),
        }
    }

    pub fn new_finished(
        shared: &Arc<SharedWorker>,
        descriptor: Descriptor,
        result: Py<PyAny>,
    ) -> Self {
        Self {
            shared: shared.clone(),
            descriptor,
            state: GilCell::new(State::Finished(Ok(result))),
        }
    }

    fn set_state(&self, py: Python<'_>, state: State) {
        *self.state.borrow_mut(py) = state;
    }

    /// Calls `inspect` with the library's request, or returns `None` if the operation has finished. The worker wakes one
    /// waiter for each request, so this fails if there already is one. `inspect` must not release the GIL.
    #[inline]
    pub fn inspect_pending<T>(
        &self,
        py: Python<'_>,
        inspect: impl FnOnce(&Arc<uct::Request>) -> T,
    ) -> PyResult<Option<T>> {
        match &*self.state.borrow_mut(py) {
            State::Pending(request) if Arc::strong_count(request) == 1 => {
                Ok(Some(inspect(request)))
            }
            State::Finished(_) => Ok(None),
            state => Err(self.describe_unavailable(state)),
        }
    }

    /// Returns the library's request for a new waiter, under the conditions of [`Self::inspect_pending`].
    pub fn clone_for_waiter(&self, py: Python<'_>) -> PyResult<Option<Arc<uct::Request>>> {
        self.inspect_pending(py, Arc::clone)
    }

    /// Takes the library's request out, under the same conditions as [`Self::clone_for_waiter`]. The caller must set a
    /// new state.
    fn take_pending(&self, py: Python<'_>) -> PyResult<Option<uct::Request>> {
        let mut state = self.state.borrow_mut(py);
        match &*state {
            State::Pending(request) if Arc::strong_count(request) == 1 => {
                drop(self.shared.borrow_handle(py)?)
            }
            State::Finished(_) => return Ok(None),
            state => return Err(self.describe_unavailable(state)),
        }
        let State::Pending(request) = std::mem::replace(&mut *state, State::InUse) else {
            unreachable!()
        };
        Ok(Arc::into_inner(request))
    }

    fn describe_unavailable(&self, state: &State) -> PyErr {
        let name = self.descriptor.name;
        match state {
            State::Detached(_) => {
                create_invalid_error(format_args!("this {name} has been released or tracked"))
            }
            _ => create_invalid_error(format_args!(
                "another thread or task is waiting for this {name}"
            )),
        }
    }

    /// Takes the result from the worker if the operation has completed. Returns whether it has.
    fn try_finish(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(request) = self.take_pending(py)? else { return Ok(true) };
        let result = match self.shared.with_worker(py, 0, |worker| Status::test(worker, request))? {
            Ok(Status::Pending(request)) => {
                self.set_state(py, State::Pending(Arc::new(request)));
                return Ok(false);
            }
            Ok(Status::Done(done)) => Ok(self.descriptor.convert_result(py, &self.shared, done)?),
            Err(failure) => Err(failure),
        };
        self.set_state(py, State::Finished(result));
        Ok(true)
    }

    /// Records that the program knows the operation to be done. A message in the program's buffer is then delivered.
    pub fn mark_observed(&self, py: Python<'_>) {
        if self.descriptor.result_kind == ResultKind::MessageInBuffer {
            // If another thread is waiting for the request, that thread takes the result.
            _ = self.try_finish(py);
        }
    }

    /// Returns the result of an operation that has completed, or raises its error.
    pub fn take_result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.try_finish(py)?;
        let failure = match &*self.state.borrow_mut(py) {
            State::Finished(Ok(result)) => return Ok(result.clone_ref(py)),
            State::Finished(Err(failure)) => failure.clone(),
            state => return Err(self.describe_unavailable(state)),
        };
        Err(self.shared.to_exception(py, failure))
    }

    /// Stops waiting for the operation, and returns whether it has had no effect. That always holds for a receive. A
    /// send that has started goes on from a copy.
    pub fn withdraw(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(request) = self.take_pending(py)? else { return Ok(false) };
        let started =
            self.shared.with_worker(py, self.descriptor.size, |worker| worker.withdraw(request))?;
        let has_no_effect = started.is_none();
        self.set_state(
            py,
            match started {
                Some(request) => State::Pending(Arc::new(request)),
                None => State::Finished(Err(OpError::Cancelled.into())),
            },
        );
        Ok(has_no_effect)
    }

    /// Passes the library's request to `detach`. Returns `false` if the operation has finished before.
    pub fn detach(
        &self,
        py: Python<'_>,
        detach: impl FnOnce(&mut Worker, uct::Request) + Send,
    ) -> PyResult<bool> {
        let Some(request) = self.take_pending(py)? else { return Ok(false) };
        let id = self.shared.with_worker(py, 0, |worker| {
            let id = worker.request_id(&request);
            detach(worker, request);
            id
        })?;
        self.set_state(py, State::Detached(id));
        Ok(true)
    }
}

#[pymethods]
impl Request {
    /// Makes progress, and returns whether `wait` would return at once.
    pub fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let request = match &*self.state.borrow_mut(py) {
            State::Pending(request) => request.clone(),
            State::Finished(_) => return Ok(true),
            State::InUse => return Ok(false),
            state => return Err(self.describe_unavailable(state)),
        };
        let is_done = self.shared.with_worker(py, 0, |worker| {
            worker.is_done(&request) || worker.progress() && worker.is_done(&request)
        })?;
        drop(request);
        if is_done {
            self.mark_observed(py);
        }
        Ok(is_done)
    }

    /// Waits for the operation, and returns its result or raises its error. After a timeout the operation goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        let timeout = parse_timeout(timeout)?;
        if let Some(request) = self.clone_for_waiter(py)?
            && !self.shared.with_worker(py, 0, |worker| worker.is_done(&request))?
            && self
                .shared
                .block_on(py, self.shared.borrow_handle(py)?.wait_for(&request), timeout)?
                .is_none()
        {
            let (name, timeout) = (self.descriptor.name, timeout.unwrap_or_default().as_secs_f64());
            return Err(create_timeout_error(format_args!(
                "the wait timed out, and the {name} goes on: timeout={timeout}"
            )));
        }
        self.take_result(py)
    }

    /// Cancels the operation if it has had no effect yet, and returns whether that succeeded. Any thread can call it. A
    /// cancelled receive leaves its message for another receive.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let state = self.state.borrow_mut(py);
        match &*state {
            State::Pending(request)
                if self.descriptor.is_receive() && Arc::strong_count(request) == 1 =>
            {
                drop(state);
                self.withdraw(py)
            }
            State::Pending(request) => {
                let request = request.clone();
                drop(state);
                let is_cancelled =
                    self.shared.with_worker(py, 0, |worker| worker.cancel(&request))?;
                drop(request);
                if is_cancelled {
                    // This releases the buffer, unless a waiter is about to.
                    _ = self.try_finish(py);
                }
                Ok(is_cancelled)
            }
            &State::Detached(id) => {
                drop(state);
                self.shared.with_worker(py, 0, |worker| worker.cancel_id(id))
            }
            State::Finished(_) | State::InUse => Ok(false),
        }
    }

    /// Lets the operation complete with nobody waiting for it. Unlike deleting the request, this also holds for a
    /// receive, which then consumes a message.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        self.detach(py, Worker::release).map(drop)
    }

    fn __await__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let (py, request) = (this.py(), this.get());
        let pending = match request.clone_for_waiter(py)? {
            Some(pending) => Some((pending, request.shared.clone_handle(py)?)),
            None => None,
        };
        let future = async move {
            if let Some((pending, handle)) = pending {
                handle.wait_for(&pending).await;
            }
        };
        let (finished, cancelled) = (this.clone().unbind(), this.clone().unbind());
        let task = Task::new(future, move |py, ()| finished.get().take_result(py))
            .on_cancel(move |py| _ = cancelled.get().withdraw(py));
        task.into_coroutine(py)?.call_method0("__await__")
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if matches!(self.state.get_mut(), State::Pending(_)) {
            // If the worker is closed or belongs to the parent process, the library's own destructor runs instead.
            Python::try_attach(|py| {
                _ = if self.descriptor.is_receive() {
                    self.withdraw(py).map(drop)
                } else {
                    self.release(py)
                };
            });
        }
    }
}
