//! The state that a `Worker` shares with its peers, keys and requests, and the rules for locking it.
//!
//! `run_deferred` releases the Python buffers, and emits the log messages, that the library has queued without the GIL.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use pyo3::prelude::*;
use ucs::ForkGeneration;
use uct::log::Level;
use uct::{Driver, Failure, Handle, Worker, block_on};

use crate::closable::{Closable, Close, Ref};
use crate::deferred::{defer_log_message, run_deferred};
use crate::error::{IntoException, OrRaise, create_invalid_error, to_peer_exception};
use crate::exit::{self, CloseAtExit, push_weak};
use crate::record::create_envelope;
use crate::wait::{InterruptibleDriver, check_interrupt, wait_in_intervals};

/// A call that may copy more bytes than this releases the GIL. Reacquiring it can cost a whole switch interval.
const RELEASE_GIL_THRESHOLD: usize = 64 << 10;

/// A worker's thread-safe handle, and the objects that must be closed with each of its peers.
pub struct SharedWorker {
    handle: Closable<Handle>,
    pub context: uct::Context,
    generation: ForkGeneration,
    /// The keys, remote tables and batches of each peer. Locked only with the GIL held.
    peer_resources: Mutex<HashMap<uct::Peer, Vec<Weak<dyn Close>>>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails in a child that was forked after `generation`, since it has none of the library's threads.
#[inline]
pub fn check_not_forked(generation: ForkGeneration) -> PyResult<()> {
    if generation.is_current() {
        return Ok(());
    }
    Err(create_invalid_error(
        "the worker belongs to the parent process; create a new one after fork",
    ))
}

/// Returns the setting `close_timeout`.
pub fn get_close_timeout(context: &uct::Context) -> PyResult<Duration> {
    let timeout = context.registry().settings().duration(&uct::settings::CLOSE_TIMEOUT);
    Ok(timeout.or_raise()?.unwrap_or_default())
}

impl SharedWorker {
    pub fn new(py: Python<'_>, handle: Handle, context: uct::Context) -> PyResult<Arc<Self>> {
        let shared = Arc::new(Self {
            handle: Closable::new(handle),
            context,
            generation: ForkGeneration::current(),
            peer_resources: Mutex::default(),
        });
        exit::register(py, &shared)?;
        Ok(shared)
    }

    /// Fails if the worker is closed or belongs to the parent process.
    #[inline]
    pub fn borrow_handle<'a>(&'a self, py: Python<'a>) -> PyResult<Ref<'a, Handle>> {
        check_not_forked(self.generation)?;
        self.handle.borrow(py).ok_or_else(|| create_invalid_error("the worker is closed"))
    }

    pub fn clone_handle(&self, py: Python<'_>) -> PyResult<Handle> {
        self.borrow_handle(py).map(|handle| handle.clone())
    }

    /// Locks the worker for a `call` that does not wait, and that copies at most `copy_size` bytes.
    #[inline]
    pub fn with_worker<T: Send>(
        &self,
        py: Python<'_>,
        copy_size: usize,
        call: impl FnOnce(&mut Worker) -> T + Send,
    ) -> PyResult<T> {
        let handle = &*self.borrow_handle(py)?;
        let result = match (copy_size <= RELEASE_GIL_THRESHOLD).then(|| handle.try_lock()).flatten()
        {
            Some(mut worker) => call(&mut worker),
            None => py.detach(|| call(&mut handle.lock())),
        };
        run_deferred(py);
        Ok(result)
    }

    /// Waits for one of the handle's futures without the GIL. Returns `None` if `timeout` expires first.
    #[inline]
    pub fn block_on<T: Send>(
        &self,
        py: Python<'_>,
        future: impl Future<Output = T> + Send,
        timeout: Option<Duration>,
    ) -> PyResult<Option<T>> {
        let mut future = pin!(future);
        let poll = |interval| py.detach(|| block_on(future.as_mut(), Some(interval)));
        let result = wait_in_intervals(timeout, poll, || check_interrupt(py, Some(self)));
        run_deferred(py);
        result
    }

    /// Repeats a resumable `wait` without the GIL until it returns `Some`. Ctrl-C and closing the worker end it.
    pub fn wait_until_ready<T: Send>(
        &self,
        py: Python<'_>,
        mut wait: impl FnMut(Duration) -> Option<T> + Send,
    ) -> PyResult<T> {
        let wait = |interval| py.detach(|| wait(interval));
        let result = wait_in_intervals(None, wait, || check_interrupt(py, Some(self)));
        run_deferred(py);
        Ok(result?.expect("a wait with no timeout has a result"))
    }

    /// Runs a blocking call of the library without the GIL. Ctrl-C ends its waits and replaces its result.
    pub fn with_driver<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut InterruptibleDriver<'_>) -> T + Send,
    ) -> PyResult<T> {
        InterruptibleDriver::new(self.clone_handle(py)?, Some(self)).run(py, call)
    }

    /// Converts the failure of an operation. If it is a receive that had matched, the exception has the `envelope`.
    #[cold]
    pub fn to_exception(self: &Arc<Self>, py: Python<'_>, failure: Failure) -> PyErr {
        let envelope = failure.envelope();
        let exception = failure.into_exception();
        let set_envelope = |envelope| {
            exception.value(py).setattr("envelope", create_envelope(py, self, envelope)?)
        };
        envelope.map_or(Ok(()), set_envelope).err().unwrap_or(exception)
    }

    /// Refuses further calls, and returns the handle for closing. Returns `None` if this process has nothing to close.
    fn take_handle(&self, py: Python<'_>) -> Option<Handle> {
        let handle = self.handle.borrow(py)?.clone();
        drop(self.handle.close(py));
        if !self.generation.is_current() {
            // A thread of the parent process may have held the worker's lock at the fork.
            std::mem::forget(handle);
            return None;
        }
        let resources = std::mem::take(&mut *lock(&self.peer_resources));
        close_resources(py, resources.into_values());
        Some(handle)
    }

    /// Starts to close the worker, and returns a future for the result.
    pub fn start_close(
        &self,
        py: Python<'_>,
    ) -> PyResult<impl Future<Output = Result<(), Failure>> + Send + use<>> {
        let timeout = get_close_timeout(&self.context)?;
        let closing = self.take_handle(py).map(|handle| {
            let request = py.detach(|| handle.lock().start_close(timeout));
            (ClosingWorker(handle), request)
        });
        Ok(async move {
            let Some((worker, request)) = closing else { return Ok(()) };
            worker.0.wait(request).await.map(drop)
        })
    }

    /// Has `resource` closed when `peer` is removed or the worker is closed.
    pub fn add_peer_resource<T: Close + 'static>(&self, peer: uct::Peer, resource: &Arc<T>) {
        let mut resources = lock(&self.peer_resources);
        push_weak(resources.entry(peer).or_default(), Arc::downgrade(resource) as _);
    }

    /// Closes the keys, tables and batches of `peer`, which keep its memory mapped, and then removes `peer`.
    pub fn remove_peer(&self, py: Python<'_>, peer: uct::Peer) -> PyResult<()> {
        self.borrow_handle(py)?;
        let resources = lock(&self.peer_resources).remove(&peer);
        close_resources(py, resources);
        // Unmapping GPU memory can wait for the GPU, so this releases the GIL.
        self.with_worker(py, usize::MAX, |worker| worker.remove_peer(peer))
    }
}

fn close_resources(py: Python<'_>, lists: impl IntoIterator<Item = Vec<Weak<dyn Close>>>) {
    for resource in lists.into_iter().flatten().filter_map(|resource| resource.upgrade()) {
        resource.close_and_drop(py);
    }
}

impl CloseAtExit for SharedWorker {
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(handle) = self.take_handle(py) else { return Ok(()) };
        let timeout = get_close_timeout(&self.context)?;
        let driver = InterruptibleDriver::new(handle, None);
        driver.run(py, |driver| driver.close_peers(timeout))?.map_err(to_peer_exception)
    }
}

/// A worker that a coroutine is closing. Dropping it early closes the remaining connections at once.
struct ClosingWorker(Handle);

impl Drop for ClosingWorker {
    fn drop(&mut self) {
        if let Err(error) = self.0.close_peers(Duration::ZERO) {
            defer_log_message(Level::WARN, &format!("close_async was cancelled: {error}"));
        }
    }
}

impl Drop for SharedWorker {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close_and_log(py));
    }
}
