//! Short `bytes` and `bytearray` objects, which a call uses in place with no allocation and no layout analysis.

use std::mem::MaybeUninit;

use pyo3::ffi::{self, Py_buffer};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};

/// Host memory of at most this many bytes is copied during a call, which is cheaper than keeping it alive.
pub const MAX_SHORT_LEN: usize = 256;

/// An exported buffer on the caller's stack. Its object cannot be resized until this is dropped.
pub struct ShortBuffer<'a> {
    raw: &'a mut Py_buffer,
    _py: Python<'a>,
}

impl<'a> ShortBuffer<'a> {
    /// Exports `object` into `storage`, if it is a `bytearray` of at most [`MAX_SHORT_LEN`] bytes, or such a `bytes`
    /// that is not to be written. Subclasses are excluded, because they can override the export.
    #[inline(always)]
    pub fn acquire(
        object: &'a Bound<'_, PyAny>,
        is_written: bool,
        storage: &'a mut MaybeUninit<Py_buffer>,
    ) -> Option<Self> {
        let is_eligible = object.is_exact_instance_of::<PyByteArray>()
            || !is_written && object.is_exact_instance_of::<PyBytes>();
        // SAFETY: both types are variable-size objects whose size is their length, and the GIL is held.
        if !is_eligible || unsafe { ffi::Py_SIZE(object.as_ptr()) } as usize > MAX_SHORT_LEN {
            return None;
        }
        // SAFETY: both pointers are valid, and the GIL is held.
        if unsafe {
            ffi::PyObject_GetBuffer(object.as_ptr(), storage.as_mut_ptr(), ffi::PyBUF_SIMPLE)
        } != 0
        {
            // The general path repeats the export, and raises its error.
            drop(PyErr::take(object.py()));
            return None;
        }
        // SAFETY: a successful `PyObject_GetBuffer` has initialized `storage`.
        Some(Self { raw: unsafe { storage.assume_init_mut() }, _py: object.py() })
    }

    /// Returns the address and the length of the bytes.
    #[inline(always)]
    pub fn get_range(&self) -> (*mut u8, usize) {
        (self.raw.buf.cast(), self.raw.len as usize)
    }

    /// Returns the bytes, which the caller may only copy.
    #[inline(always)]
    pub fn as_bytes(&self) -> &[u8] {
        let (address, len) = self.get_range();
        // SAFETY: the export keeps the range valid, and neither type exports a null address. The bytes are only
        // copied, so a concurrent writer can at worst cause a mix of old and new ones.
        unsafe { std::slice::from_raw_parts(address, len) }
    }
}

impl Drop for ShortBuffer<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `PyObject_GetBuffer` has filled `raw` in, it is released once, and the token proves that the GIL is held.
        unsafe { ffi::PyBuffer_Release(self.raw) };
    }
}
