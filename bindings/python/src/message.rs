//! `Message`: the result of a receive.

use std::ffi::c_int;
use std::sync::Arc;

use pyo3::ffi::Py_buffer;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use uct::Done;

use crate::buffer::fill_buffer;
use crate::error::create_invalid_error;
use crate::peer::Peer;
use crate::shared::SharedWorker;

/// A received message. If the receive had no buffer, this object is a read-only buffer of the payload.
#[pyclass(frozen, module = "uctrs")]
pub struct Message {
    shared: Arc<SharedWorker>,
    done: Done,
    has_payload: bool,
}

impl Message {
    #[inline]
    pub fn new(shared: &Arc<SharedWorker>, done: Done, has_payload: bool) -> Self {
        Self { shared: shared.clone(), done, has_payload }
    }

    fn get_payload(&self) -> PyResult<&[u8]> {
        let message = "the payload is in the buffer that was passed to recv";
        self.has_payload.then(|| self.done.bytes()).ok_or_else(|| create_invalid_error(message))
    }
}

#[pymethods]
impl Message {
    /// The sender.
    #[getter]
    fn peer(&self) -> Peer {
        Peer::new(&self.shared, self.done.peer)
    }

    /// The sender's tag, or the handler id of an active message.
    #[getter]
    fn tag(&self) -> u64 {
        self.done.tag
    }

    /// The number of bytes received.
    #[getter]
    fn size(&self) -> usize {
        self.done.len
    }

    /// The size that the sender sent. It exceeds `size` only if the receive has truncated the message.
    #[getter]
    fn sent_size(&self) -> usize {
        self.done.message_len
    }

    /// The sender's 64 bits of immediate data.
    #[getter]
    fn immediate(&self) -> u64 {
        self.done.immediate
    }

    /// A copy of the payload. `memoryview(message)` makes no copy.
    #[getter]
    fn data<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.get_payload()?))
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = this.get().get_payload().map(|bytes| (bytes.as_ptr(), bytes.len(), false));
        // SAFETY: `view` is this call's argument, and it keeps this immutable message alive.
        unsafe { fill_buffer(this.as_any(), memory, view, flags) }
    }

    fn __repr__(&self) -> String {
        let Done { peer, tag, len, .. } = self.done;
        format!("<Message of {len} bytes with tag {tag} from {peer:?}>")
    }
}
