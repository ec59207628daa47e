//! Closes the workers and proxies that are still open when the process ends normally.
//!
//! A *proxy* is a worker with a thread that performs transfers on behalf of CUDA streams.

use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use uct::log::Level;

use crate::shared::lock;

/// Locked only with the GIL held, so a forked child never inherits it locked.
static OPEN_OBJECTS: Mutex<Vec<Weak<dyn CloseAtExit>>> = Mutex::new(Vec::new());

/// An object whose sends are delivered by closing it.
pub trait CloseAtExit: Send + Sync {
    fn close(&self, py: Python<'_>) -> PyResult<()>;

    /// Closes the object where no caller could catch an exception.
    fn close_and_log(&self, py: Python<'_>) {
        if let Err(error) = self.close(py) {
            crate::log::emit(py, Level::WARN, &error.to_string());
        }
    }
}

/// Has `object` closed at the end of the process, if it is still alive then.
pub fn register<T: CloseAtExit + 'static>(py: Python<'_>, object: &Arc<T>) -> PyResult<()> {
    push_weak(&mut lock(&OPEN_OBJECTS), Arc::downgrade(object) as _);
    py.import("uctrs._exit")?.call_method0("install_multiprocessing_hook").map(drop)
}

/// Appends `object`, and removes the dead entries at an amortized constant cost.
pub fn push_weak<T: ?Sized>(objects: &mut Vec<Weak<T>>, object: Weak<T>) {
    if objects.len() == objects.capacity() {
        objects.retain(|object| object.strong_count() > 0);
        objects.reserve(objects.len());
    }
    objects.push(object);
}

/// Closes every open worker and proxy, and emits the remaining log messages.
#[pyfunction]
pub fn close_all(py: Python<'_>) {
    let objects = std::mem::take(&mut *lock(&OPEN_OBJECTS));
    for object in objects.iter().filter_map(Weak::upgrade) {
        object.close_and_log(py);
    }
    crate::deferred::finish_at_exit(py);
}
