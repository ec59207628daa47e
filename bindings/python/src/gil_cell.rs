//! A mutable value that the GIL guards.

use std::cell::{RefCell, RefMut};

use pyo3::Python;

/// A `RefCell` that threads share. Unlike a mutex, it costs no atomic instruction.
///
/// A borrow must not span code that releases the GIL: another thread's borrow would then panic.
pub struct GilCell<T>(RefCell<T>);

// SAFETY: every shared access to the cell takes a `Python` token, and the module declares that it needs the GIL. A
// `RefMut` is not `Send`, so it cannot enter a closure that runs without the GIL.
unsafe impl<T: Send> Sync for GilCell<T> {}

impl<T> GilCell<T> {
    pub fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    #[inline]
    pub fn borrow_mut<'a>(&'a self, _py: Python<'a>) -> RefMut<'a, T> {
        self.0.borrow_mut()
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}
