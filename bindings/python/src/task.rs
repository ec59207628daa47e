//! Runs the library's futures under asyncio. `uctrs._asyncio` polls a [`Task`], and its event loop watches a
//! [`WakeQueue`].
//!
//! `run_deferred` releases the Python buffers, and emits the log messages, that the library has queued without the GIL.

use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustix::event::{EventfdFlags, eventfd};

use crate::deferred::run_deferred;
use crate::shared::lock;

/// Converts the output of a future to its Python result, with the GIL held.
type Converter = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send + Sync>;
type CancelHook = Box<dyn FnOnce(Python<'_>) + Send + Sync>;

/// A future that an event loop polls.
#[pyclass(module = "uctrs._native")]
pub struct Task {
    /// The mutex only makes the future `Sync`.
    future: Mutex<Option<Pin<Box<dyn Future<Output = Converter> + Send>>>>,
    converter: Option<Converter>,
    cancel_hook: Option<CancelHook>,
    waker: Option<Waker>,
    /// The seconds after which the task must be polled even if it is not woken, for a future that has timers.
    #[pyo3(get)]
    poll_interval: Option<f64>,
}

impl Task {
    pub fn new<T: Send + Sync + 'static>(
        future: impl Future<Output = T> + Send + 'static,
        convert: impl FnOnce(Python<'_>, T) -> PyResult<Py<PyAny>> + Send + Sync + 'static,
    ) -> Self {
        let future = Box::pin(async move {
            let output = future.await;
            Box::new(move |py: Python<'_>| convert(py, output)) as Converter
        });
        let future = Mutex::new(Some(future as _));
        Self { future, converter: None, cancel_hook: None, waker: None, poll_interval: None }
    }

    /// Has `hook` called if the coroutine is cancelled, after the future has been dropped.
    pub fn on_cancel(self, hook: impl FnOnce(Python<'_>) + Send + Sync + 'static) -> Self {
        Self { cancel_hook: Some(Box::new(hook)), ..self }
    }

    pub fn with_poll_interval(self, interval: Duration) -> Self {
        Self { poll_interval: Some(interval.as_secs_f64()), ..self }
    }

    pub fn into_coroutine(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        static RUN_TASK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        RUN_TASK.import(py, "uctrs._asyncio", "run_task")?.call1((self,))
    }
}

#[pymethods]
impl Task {
    /// Returns whether the future is ready. If it is not, `queue` reports `token` when it should be polled again.
    fn poll(&mut self, py: Python<'_>, queue: &WakeQueue, token: u64) -> bool {
        let create_waker =
            || Arc::new(TokenWaker { queue: Arc::downgrade(&queue.0), token }).into();
        let (waker, mut slot) = (self.waker.get_or_insert_with(create_waker), lock(&self.future));
        let future = &mut *slot;
        // A future can hold the last handle of a worker, so it also drops without the GIL.
        let converter = py.detach(|| {
            let Poll::Ready(converter) =
                future.as_mut()?.as_mut().poll(&mut Context::from_waker(waker))
            else {
                return None;
            };
            *future = None;
            Some(converter)
        });
        let is_ready = slot.is_none();
        drop(slot);
        self.converter = converter.or(self.converter.take());
        run_deferred(py);
        is_ready
    }

    /// Returns the result of a task that is ready, or raises its error.
    fn result(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.cancel_hook = None;
        self.converter.take().map_or_else(|| Ok(py.None()), |convert| convert(py))
    }

    /// Drops the future, and withdraws what it was waiting for.
    fn cancel(&mut self, py: Python<'_>) {
        let future = lock(&self.future).take();
        py.detach(|| drop(future));
        self.converter = None;
        if let Some(hook) = self.cancel_hook.take() {
            hook(py);
        }
        run_deferred(py);
    }
}

/// The tokens of an event loop's woken tasks. Other threads add to it without the GIL.
#[pyclass(frozen, module = "uctrs._native")]
pub struct WakeQueue(Arc<WokenTokens>);

/// The tokens of the tasks that have been woken, and that the event loop must poll again.
struct WokenTokens {
    /// An eventfd that is readable while `tokens` is not empty.
    fd: OwnedFd,
    tokens: Mutex<Vec<u64>>,
}

#[pymethods]
impl WakeQueue {
    #[new]
    fn new() -> std::io::Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(WokenTokens { fd, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.fd.as_raw_fd()
    }

    /// Removes and returns the tokens that have been woken since the last call.
    fn take_tokens(&self) -> Vec<u64> {
        let mut tokens = lock(&self.0.tokens);
        _ = rustix::io::read(&self.0.fd, &mut [0; 8]);
        std::mem::take(&mut tokens)
    }
}

/// The waker of one task, which adds the task's token to `queue`.
struct TokenWaker {
    /// Weak, because a worker can keep a waker after its event loop has closed.
    queue: Weak<WokenTokens>,
    token: u64,
}

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        let Some(queue) = self.queue.upgrade() else { return };
        let mut tokens = lock(&queue.tokens);
        if tokens.is_empty() {
            _ = rustix::io::write(&queue.fd, &1_u64.to_ne_bytes());
        }
        tokens.push(self.token);
    }
}
