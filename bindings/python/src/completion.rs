//! Waiting for many operations: a worker's completion queue, and `wait_any`.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use uct::{Done, Failure};

use crate::error::create_invalid_error;
use crate::operation::Descriptor;
use crate::request::Request;
use crate::shared::{SharedWorker, lock};

/// Maps the user words of the library's completion queue to Python objects.
#[derive(Default)]
pub struct CompletionQueue {
    /// Locked only with the GIL held.
    tracked: Mutex<HashMap<u64, Tracked>>,
    next_token: AtomicU64,
    /// The tokens of requests that had finished before they were tracked, which the library no longer knows.
    finished_tokens: Mutex<VecDeque<u64>>,
    /// Whether `Worker.wake` has been called since a wait last returned because of it.
    is_woken: AtomicBool,
}

/// What the completion queue keeps for a request until it reports the result.
struct Tracked {
    descriptor: Descriptor,
    user_data: Py<PyAny>,
    /// The request, if it has the result itself.
    finished_request: Option<Py<Request>>,
}

/// What ends a wait on a [`CompletionQueue`].
pub enum Event {
    /// The worker has completed the request with this token.
    Completed(u64, Result<Done, Failure>),
    /// The request with this token already had its result when it was tracked.
    FinishedEarlier(u64),
    /// `Worker.wake` was called.
    Woken,
}

impl CompletionQueue {
    pub fn track(
        self: &Arc<Self>,
        shared: &Arc<SharedWorker>,
        request: &Bound<'_, Request>,
        user_data: Py<PyAny>,
    ) -> PyResult<()> {
        let (py, token) = (request.py(), self.next_token.fetch_add(1, Ordering::Relaxed));
        check_owner(shared, request.get())?;
        // Another thread can take the completion as soon as the worker has the request.
        let entry =
            Tracked { descriptor: request.get().descriptor, user_data, finished_request: None };
        lock(&self.tracked).insert(token, entry);
        match request.get().detach(py, |worker, request| _ = worker.track(request, token)) {
            Ok(true) => Ok(()),
            Ok(false) => {
                if let Some(entry) = lock(&self.tracked).get_mut(&token) {
                    entry.finished_request = Some(request.clone().unbind());
                }
                lock(&self.finished_tokens).push_back(token);
                self.notify_waiters(py, shared)
            }
            Err(error) => {
                let _entry = lock(&self.tracked).remove(&token);
                Err(error)
            }
        }
    }

    pub fn wake(self: &Arc<Self>, py: Python<'_>, shared: &SharedWorker) -> PyResult<()> {
        // The worker's lock orders this store before the waiters' next poll.
        self.is_woken.store(true, Ordering::Relaxed);
        self.notify_waiters(py, shared)
    }

    /// Makes the waiters poll again. Each of them holds a clone of `self`, and with none this saves a system call.
    fn notify_waiters(self: &Arc<Self>, py: Python<'_>, shared: &SharedWorker) -> PyResult<()> {
        if Arc::strong_count(self) == 1 {
            return Ok(());
        }
        shared.with_worker(py, 0, |worker| worker.waker().wake())
    }

    pub fn wait_for_event(
        self: &Arc<Self>,
        py: Python<'_>,
        shared: &SharedWorker,
    ) -> PyResult<impl Future<Output = Event> + Send + use<>> {
        let (queue, handle) = (self.clone(), shared.clone_handle(py)?);
        Ok(async move { handle.wait_until(|worker| queue.poll_event(worker)).await })
    }

    /// Takes the next event, if there is one. It makes no progress.
    pub fn poll_event(&self, worker: &mut uct::Worker) -> Option<Event> {
        let completed =
            worker.next_completion().map(|entry| Event::Completed(entry.user_data, entry.result));
        completed
            .or_else(|| lock(&self.finished_tokens).pop_front().map(Event::FinishedEarlier))
            .or_else(|| self.is_woken.swap(false, Ordering::Relaxed).then_some(Event::Woken))
    }

    /// Returns the `Completion` for `event`, or `None` for a wake-up.
    pub fn convert_event(
        &self,
        py: Python<'_>,
        shared: &Arc<SharedWorker>,
        event: Event,
    ) -> PyResult<Py<PyAny>> {
        let (Event::Completed(token, _) | Event::FinishedEarlier(token)) = event else {
            return Ok(py.None());
        };
        let Some(entry) = lock(&self.tracked).remove(&token) else { return Ok(py.None()) };
        let result = match (event, entry.finished_request) {
            (Event::Completed(_, Ok(done)), _) => entry.descriptor.convert_result(py, shared, done),
            (Event::Completed(_, Err(failure)), _) => Err(shared.to_exception(py, failure)),
            (_, request) => {
                request.map_or_else(|| Ok(py.None()), |request| request.get().take_result(py))
            }
        };
        let (result, error) = match result {
            Ok(result) => (result, None),
            Err(error) => (py.None(), Some(error.into_value(py))),
        };
        static COMPLETION: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let class = COMPLETION.import(py, "uctrs._records", "Completion")?;
        class.call1((entry.user_data, result, error)).map(Bound::unbind)
    }

    /// Drops the user objects, which may refer to the worker.
    pub fn clear(&self) {
        let _tracked = std::mem::take(&mut *lock(&self.tracked));
    }
}

fn check_owner(shared: &Arc<SharedWorker>, request: &Request) -> PyResult<()> {
    if Arc::ptr_eq(shared, &request.shared) {
        return Ok(());
    }
    Err(create_invalid_error(format_args!(
        "this {} belongs to another worker",
        request.descriptor.name
    )))
}

/// Returns the index of a request that is known to be done, without releasing the GIL or making progress. Returns
/// `None` if there is none, or if another thread has the worker.
pub fn find_done_request(
    py: Python<'_>,
    shared: &Arc<SharedWorker>,
    requests: &[Py<Request>],
) -> PyResult<Option<usize>> {
    let handle = shared.borrow_handle(py)?;
    let Some(worker) = handle.try_lock() else { return Ok(None) };
    let mut done_index = None;
    for (index, request) in requests.iter().enumerate() {
        check_owner(shared, request.get())?;
        let is_first_done = |request: &Arc<_>| done_index.is_none() && worker.is_done(request);
        match request.get().inspect_pending(py, is_first_done)? {
            None => return Ok(Some(index)),
            Some(true) => done_index = Some(index),
            Some(false) => {}
        }
    }
    Ok(done_index)
}

/// Returns a future for the index of a request that has completed.
pub fn wait_for_any(
    py: Python<'_>,
    shared: &Arc<SharedWorker>,
    requests: &[Py<Request>],
) -> PyResult<impl Future<Output = usize> + Send + use<>> {
    if requests.is_empty() {
        return Err(create_invalid_error("requests is empty"));
    }
    let (handle, mut pending, mut finished_index) = (shared.clone_handle(py)?, Vec::new(), None);
    for (index, request) in requests.iter().enumerate() {
        check_owner(shared, request.get())?;
        let Some(request) = request.get().clone_for_waiter(py)? else {
            finished_index = Some(index);
            break;
        };
        pending.push(request);
    }
    Ok(async move {
        match finished_index {
            Some(index) => index,
            None => handle.wait_any(&pending).await,
        }
    })
}

/// Returns the `index` that a wait on `requests` has found.
pub fn report_index(py: Python<'_>, requests: &[Py<Request>], index: usize) -> PyResult<Py<PyAny>> {
    requests[index].get().mark_observed(py);
    index.into_py_any(py)
}
