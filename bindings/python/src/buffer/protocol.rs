//! Python's buffer protocol, as a consumer and as an exporter.

use std::ffi::{CStr, c_int};

use pyo3::ffi::{self, Py_buffer};
use pyo3::prelude::*;

use super::{Export, Layout, READ_ONLY, View};
use crate::error::create_invalid_error;

/// An exported buffer, whose object cannot be resized until this is dropped. It is boxed because a `Py_buffer` may
/// point into itself.
pub struct Buffer(Box<Py_buffer>);

// SAFETY: after `get_view` returns, the `Py_buffer` is only passed to `PyBuffer_Release`, with the GIL held.
unsafe impl Send for Buffer {}
// SAFETY: `&Buffer` gives no access to the `Py_buffer` outside this module.
unsafe impl Sync for Buffer {}

impl Buffer {
    #[inline]
    fn acquire(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        // An all-zero value would be allocated by `calloc`, which is several times slower.
        let mut raw = Box::new(Py_buffer { ndim: 1, ..Py_buffer::new() });
        // SAFETY: both pointers are valid, and the GIL is held.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *raw, flags) } {
            0 => Ok(Self(raw)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `PyObject_GetBuffer` filled the `Py_buffer` in, and it is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

/// Describes `object`. The inner `Err` means that it exports no buffer, and has its exception if it raised one.
#[inline]
pub fn get_view(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Result<View, Option<PyErr>>> {
    // SAFETY: `object` is alive, and the GIL is held.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Ok(Err(None));
    }
    let (buffer, has_format) = match Buffer::acquire(object, ffi::PyBUF_RECORDS_RO) {
        Ok(buffer) => (buffer, true),
        // NumPy has no format string for datetimes or bfloat16.
        Err(error) => match Buffer::acquire(object, ffi::PyBUF_STRIDES) {
            Ok(buffer) => (buffer, false),
            Err(_) => return Ok(Err(Some(error))),
        },
    };
    let raw = &*buffer.0;
    let format = if raw.format.is_null() {
        &[][..]
    } else {
        // SAFETY: a non-null `format` is a C string until the buffer is released.
        unsafe { CStr::from_ptr(raw.format) }.to_bytes()
    };
    let has_objects = if has_format {
        // Field names, which can contain an `O`, stand between colons.
        format.contains(&b'O')
            && format.split(|byte| *byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
    } else {
        object.getattr("dtype")?.getattr("hasobject")?.is_truthy()?
    };
    if has_objects {
        return Err(create_invalid_error(format_args!(
            "{name} holds Python objects, not plain data"
        )));
    }
    let get_axes = |array: *mut isize| {
        // SAFETY: `shape` and `strides` are null or have `ndim` entries.
        (!array.is_null()).then(|| unsafe { std::slice::from_raw_parts(array, raw.ndim as usize) })
    };
    let (layout, len) = match get_axes(raw.shape) {
        Some(shape) => Layout::new(name, raw.itemsize as usize, shape, get_axes(raw.strides), 1)?,
        None => Layout::new::<isize>(name, raw.len as usize, &[], None, 1)?,
    };
    let is_integer = matches!(format, [b'i' | b'I' | b'l' | b'L' | b'q' | b'Q']);
    Ok(Ok(View {
        address: raw.buf as usize,
        len,
        layout,
        read_only_reason: (raw.readonly != 0).then_some(READ_ONLY),
        integer_size: (is_integer && raw.ndim == 1).then_some(raw.itemsize as usize),
        gpu_producer: None,
        export: Export::Buffer { _buffer: buffer },
    }))
}

/// Implements `__getbuffer__` for `memory`, which is an address, a length and whether the bytes are writable, or the
/// exception to raise.
///
/// # Safety
/// `view` is the argument of `__getbuffer__`, and the memory stays valid until `view` is released.
pub unsafe fn fill_buffer(
    exporter: &Bound<'_, PyAny>,
    memory: PyResult<(*const u8, usize, bool)>,
    view: *mut Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    // SAFETY: `view` is null or points to a `Py_buffer`, whose `obj` must be null after a failure.
    let status = unsafe {
        if let Some(view) = view.as_mut() {
            view.obj = std::ptr::null_mut();
        }
        let (address, len, is_writable) = memory?;
        let read_only = c_int::from(!is_writable);
        ffi::PyBuffer_FillInfo(view, exporter.as_ptr(), address as _, len as _, read_only, flags)
    };
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(exporter.py())) }
}
