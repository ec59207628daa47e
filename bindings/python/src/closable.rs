//! A value that Python code can close while calls on other threads still use it.
//!
//! `run_deferred` releases the Python buffers, and emits the log messages, that the library has queued without the GIL.

use std::cell::{Cell, UnsafeCell};
use std::ops::Deref;

use pyo3::Python;

use crate::deferred::run_deferred;

/// Holds a value until it is closed and its last borrow has ended.
///
/// The GIL guards the bookkeeping, so a borrow costs no atomic instruction. A borrow may span code that releases the
/// GIL.
pub struct Closable<T> {
    /// `Some` while `is_open` is set or `borrow_count` is positive.
    value: UnsafeCell<Option<T>>,
    borrow_count: Cell<usize>,
    is_open: Cell<bool>,
}

// SAFETY: every access to the cells takes a `Python` token, and the module declares that it needs the GIL. Other
// threads can obtain `&T` and can drop the `T`, hence the bounds.
unsafe impl<T: Send + Sync> Sync for Closable<T> {}

/// A borrow of a [`Closable`]. Its token keeps it on a thread that holds the GIL.
pub struct Ref<'a, T> {
    owner: &'a Closable<T>,
    _py: Python<'a>,
}

impl<T> Closable<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: UnsafeCell::new(Some(value)),
            borrow_count: Cell::new(0),
            is_open: Cell::new(true),
        }
    }

    /// Borrows the value. Returns `None` once it is closed.
    #[inline]
    pub fn borrow<'a>(&'a self, py: Python<'a>) -> Option<Ref<'a, T>> {
        self.is_open.get().then(|| {
            self.borrow_count.set(self.borrow_count.get() + 1);
            Ref { owner: self, _py: py }
        })
    }

    /// Refuses new borrows. Returns the value, unless it was closed before or is borrowed; the last borrow then drops
    /// it.
    pub fn close(&self, _py: Python<'_>) -> Option<T> {
        self.is_open.set(false);
        self.take_if_unborrowed()
    }

    /// Closes the value and passes it to `release`, without the GIL, since unmapping GPU memory can wait for the GPU.
    pub fn close_with(&self, py: Python<'_>, release: impl FnOnce(T) + Send)
    where
        T: Send,
    {
        if let Some(value) = self.close(py) {
            py.detach(|| release(value));
            run_deferred(py);
        }
    }

    #[cold]
    fn take_if_unborrowed(&self) -> Option<T> {
        // SAFETY: the GIL is held, and no `Ref` exists while `borrow_count` is zero.
        (self.borrow_count.get() == 0).then(|| unsafe { (*self.value.get()).take() })?
    }
}

impl<T> Deref for Ref<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `value` is `Some`, and is not modified, while this borrow is counted in `borrow_count`.
        unsafe { (*self.owner.value.get()).as_ref().unwrap_unchecked() }
    }
}

impl<T> Drop for Ref<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.owner.borrow_count.set(self.owner.borrow_count.get() - 1);
        if !self.owner.is_open.get() {
            drop(self.owner.take_if_unborrowed());
        }
    }
}

/// A [`Closable`] of any type.
pub trait Close: Send + Sync {
    fn close_and_drop(&self, py: Python<'_>);
}

impl<T: Send + Sync> Close for Closable<T> {
    fn close_and_drop(&self, py: Python<'_>) {
        self.close_with(py, drop);
    }
}
