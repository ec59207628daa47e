//! Uses the memory of Python objects in place.
//!
//! - `protocol`, `dlpack`, `cuda_array` and `torch` each describe one kind of object as a [`View`], with its `layout`.
//! - `storage_lock` keeps the memory of a PyTorch tensor in place.
//! - `ordering` waits for the GPU work that is queued on a view's memory.
//! - `operand` turns a view or a registered slice into the local side of an operation, and `segments` does so for
//!   non-contiguous arrays and lists.
//! - `short` lets messages bypass all of that for short `bytes` and `bytearray` objects.

mod cuda_array;
mod dlpack;
mod layout;
mod operand;
mod ordering;
mod protocol;
mod segments;
mod short;
mod storage_lock;
mod torch;

use std::sync::Arc;

pub use layout::Layout;
pub use operand::{Bytes, Operand};
pub use ordering::{CallOptions, NoSync, Origin, OriginSet, Producer, find_current_stream};
pub use protocol::fill_buffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
pub use short::ShortBuffer;

use crate::deferred::KeepAlive;
use crate::error::create_invalid_error;

/// The memory of a Python object.
pub struct View {
    /// The address of the first item.
    pub address: usize,
    /// The total size of the items in bytes.
    pub len: usize,
    pub layout: Layout,
    /// Why the memory must not be written, as a predicate for error messages. `None` if it is writable.
    pub read_only_reason: Option<&'static str>,
    /// The item size, if the object is a one-dimensional array of integers in native byte order.
    pub integer_size: Option<usize>,
    /// The library whose streams use the memory. `None` for host memory.
    gpu_producer: Option<Producer>,
    export: Export,
}

const READ_ONLY: &str = "is read-only";

/// Keeps the memory of a [`View`] valid. Dropping it runs Python code.
pub enum Export {
    /// A `Py_buffer` of the buffer protocol.
    Buffer { _buffer: protocol::Buffer },
    /// A reference to the object that owns the memory, such as a DLPack capsule.
    Object { _object: Py<PyAny> },
    /// A PyTorch storage that cannot be resized meanwhile.
    TorchStorage { _lock: storage_lock::StorageLock },
}

impl View {
    /// Describes an object of any layout. `name` is the parameter's name, for error messages.
    #[inline]
    pub fn new(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        match protocol::get_view(object, name)? {
            Ok(view) => Ok(view),
            Err(buffer_error) => Self::from_array(object, name, buffer_error),
        }
    }

    /// Describes an object that is C-contiguous.
    #[inline]
    pub fn new_contiguous(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        let view = Self::new(object, name)?;
        view.check_contiguous(name).map(|()| view)
    }

    #[inline]
    fn check_contiguous(&self, name: &str) -> PyResult<()> {
        if self.layout.is_contiguous() {
            return Ok(());
        }
        Err(create_invalid_error(format_args!(
            "{name} is not C-contiguous; use a contiguous copy, a message, or a batch with strides"
        )))
    }

    /// Describes an object that exports no buffer. GPU arrays can implement the buffer protocol only to raise
    /// `buffer_error`.
    fn from_array(
        object: &Bound<'_, PyAny>,
        name: &str,
        buffer_error: Option<PyErr>,
    ) -> PyResult<Self> {
        static IDENTIFY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let identify = IDENTIFY.import(object.py(), "uctrs._arrays", "identify_library")?;
        let library = identify.call1((object,))?;
        let library: Option<&str> = library.extract()?;
        if library == Some("torch") {
            return torch::get_view(object, name);
        }
        let view = match dlpack::get_view(object, name, library == Some("jax"))? {
            Some(view) => Some(view),
            None => cuda_array::get_view(object, name)?,
        };
        let Some(mut view) = view else {
            let message = format!(
                "{name}: {} implements neither the buffer protocol, __dlpack__ nor \
                 __cuda_array_interface__",
                object.get_type().name()?
            );
            return Err(buffer_error.unwrap_or_else(|| PyTypeError::new_err(message)));
        };
        match library {
            Some("cupy") => view.gpu_producer = view.gpu_producer.map(|_| Producer::Cupy),
            // JAX's DLPack capsules do not always have the read-only flag.
            Some("jax") => {
                view.read_only_reason = Some("is read-only: JAX arrays are immutable");
                view.gpu_producer = view.gpu_producer.map(|_| Producer::Synchronized);
            }
            _ => {}
        }
        Ok(view)
    }

    #[inline]
    pub fn is_on_gpu(&self) -> bool {
        self.gpu_producer.is_some() && self.len > 0
    }

    #[inline]
    pub fn check_writable(&self, name: &str) -> PyResult<()> {
        self.read_only_reason
            .map_or(Ok(()), |reason| Err(create_invalid_error(format_args!("{name} {reason}"))))
    }

    /// Returns the bytes of contiguous host memory, which the caller may only copy.
    #[inline]
    pub fn as_host_bytes(&self) -> Option<&[u8]> {
        if self.len == 0 {
            return Some(&[]);
        }
        (self.gpu_producer.is_none() && self.layout.is_contiguous()).then(|| {
            // SAFETY: `self.export` keeps `address..address + len` valid. The bytes are only copied, so a concurrent
            // writer can at worst cause a mix of old and new ones.
            unsafe { std::slice::from_raw_parts(self.address as _, self.len) }
        })
    }

    /// Returns an owner that keeps the memory valid until the library drops it.
    #[inline]
    pub fn into_owner(self) -> Arc<KeepAlive> {
        Arc::new(KeepAlive::new(self.export))
    }
}
