//! Blocking waits that release the GIL and run Python's signal handlers at regular intervals.
//!
//! `run_deferred` releases the Python buffers, and emits the log messages, that the library has queued without the GIL.

use std::fmt;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use uct::{Driver, Handle, Worker, block_on};

use crate::deferred::run_deferred;
use crate::error::create_invalid_error;
use crate::shared::SharedWorker;

/// The longest time for which a wait does not run Python's signal handlers.
pub const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A `timeout` argument other than `None`. Unlike that of an `f64`, its conversion error names the parameter.
#[derive(Clone, Copy, Default)]
pub struct Seconds(pub f64);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    #[inline]
    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        value.extract().map(Self).map_err(|error| describe_timeout_type(&value, error))
    }
}

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cold]
fn describe_timeout_type(value: &Bound<'_, PyAny>, error: PyErr) -> PyErr {
    if error.is_instance_of::<PyTypeError>(value.py())
        && let Ok(type_name) = value.get_type().name()
    {
        return PyTypeError::new_err(format!(
            "timeout has the type {type_name}, expected seconds or None"
        ));
    }
    error
}

/// Converts a `timeout` argument in seconds. A negative one has expired, and an infinite one never does.
#[inline]
pub fn parse_timeout(timeout: Option<Seconds>) -> PyResult<Option<Duration>> {
    let timeout = timeout.map(|seconds| seconds.0);
    match timeout {
        Some(seconds) if seconds.is_nan() => {
            Err(create_invalid_error("timeout is NaN, expected seconds or None"))
        }
        _ => Ok(timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok())),
    }
}

/// As [`parse_timeout`], for a call in which `None` selects the setting `bootstrap_timeout`.
pub fn parse_bootstrap_timeout(timeout: Option<Seconds>) -> PyResult<Option<Duration>> {
    Ok(parse_timeout(timeout)?.or(timeout.map(|_| Duration::MAX)))
}

/// Runs `wait`, and subtracts the time that it takes from `timeout`.
pub fn charge_timeout<T>(
    timeout: &mut Option<Duration>,
    wait: impl FnOnce(Option<Duration>) -> T,
) -> T {
    let start = Instant::now();
    let result = wait(*timeout);
    *timeout = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
    result
}

/// Calls `wait` with at most [`SIGNAL_CHECK_INTERVAL`] at a time, and `check` after each call that returns `None`.
/// Returns `None` once `timeout` has expired.
#[inline]
pub fn wait_in_intervals<T>(
    timeout: Option<Duration>,
    mut wait: impl FnMut(Duration) -> Option<T>,
    mut check: impl FnMut() -> PyResult<()>,
) -> PyResult<Option<T>> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let remaining = deadline
            .map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        if let Some(result) = wait(remaining.min(SIGNAL_CHECK_INTERVAL)) {
            return Ok(Some(result));
        }
        check()?;
        if remaining <= SIGNAL_CHECK_INTERVAL {
            return Ok(None);
        }
    }
}

/// [`wait_in_intervals`] for a `wait` that runs without the GIL and that Ctrl-C interrupts.
pub fn wait_without_gil<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut wait: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let wait = |interval| py.detach(|| wait(interval));
    let result = wait_in_intervals(timeout, wait, || check_interrupt(py, None));
    run_deferred(py);
    result
}

/// Runs the deferred work and the signal handlers. Fails if a handler raises, or if `worker` has been closed.
pub fn check_interrupt(py: Python<'_>, worker: Option<&SharedWorker>) -> PyResult<()> {
    run_deferred(py);
    py.check_signals()?;
    worker.map_or(Ok(()), |worker| worker.borrow_handle(py).map(drop))
}

/// A [`Driver`] whose waits end, as if timed out, when a signal handler raises an exception.
pub struct InterruptibleDriver<'a> {
    handle: Handle,
    /// The worker whose closing also ends the waits.
    worker: Option<&'a SharedWorker>,
    interrupt: Option<PyErr>,
}

impl<'a> InterruptibleDriver<'a> {
    pub fn new(handle: Handle, worker: Option<&'a SharedWorker>) -> Self {
        Self { handle, worker, interrupt: None }
    }

    /// Runs `call` without the GIL. If it was interrupted, the interrupt replaces its result.
    pub fn run<T: Send>(
        self,
        py: Python<'_>,
        call: impl FnOnce(&mut Self) -> T + Send,
    ) -> PyResult<T> {
        // The handle may be the last one, whose drop joins the progress thread, so it also drops without the GIL.
        let (result, interrupt) = py.detach(|| {
            let mut driver = self;
            (call(&mut driver), driver.interrupt)
        });
        run_deferred(py);
        interrupt.map_or(Ok(result), Err)
    }
}

impl Driver for InterruptibleDriver<'_> {
    fn with<T>(&mut self, call: impl FnOnce(&mut Worker) -> T) -> T {
        self.handle.with(call)
    }

    fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        if self.interrupt.is_some() {
            return None;
        }
        let wait =
            |interval| block_on(Handle::wait_until(&self.handle, &mut ready), Some(interval));
        let check = || Python::attach(|py| check_interrupt(py, self.worker));
        wait_in_intervals(timeout, wait, check).unwrap_or_else(|error| {
            self.interrupt = Some(error);
            None
        })
    }
}
