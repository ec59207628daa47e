//! The CUDA streams of PyTorch, CuPy and any object that implements `__cuda_stream__`.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::error::create_invalid_error;

/// `cudaStreamLegacy`, which names the same stream as handle 0.
const STREAM_LEGACY: usize = 1;
/// `cudaStreamPerThread`.
const STREAM_PER_THREAD: usize = 2;

/// A CUDA stream that another library owns.
pub struct ExternalStream {
    /// The `cudaStream_t`; 0 is the default stream.
    pub handle: usize,
    /// The ordinal of the stream's GPU, if its library reports it.
    pub gpu: Option<u32>,
    /// Keeps `handle` valid.
    pub owner: Option<Py<PyAny>>,
}

impl ExternalStream {
    pub fn new(handle: usize, gpu: Option<u32>, owner: Option<Py<PyAny>>) -> Self {
        Self { handle: if handle == STREAM_LEGACY { 0 } else { handle }, gpu, owner }
    }

    /// Reads a `stream` argument.
    pub fn parse(stream: &Bound<'_, PyAny>) -> PyResult<Self> {
        let find_attribute = |names: &[&str]| {
            names.iter().find_map(|name| stream.getattr_opt(*name).transpose()).transpose()
        };
        let handle =
            if let Some(protocol) = stream.getattr_opt(intern!(stream.py(), "__cuda_stream__"))? {
                // An early form of the protocol has a property in place of the method.
                let value = if protocol.is_callable() { protocol.call0()? } else { protocol };
                let (version, handle) = value.extract::<(i64, usize)>()?;
                if version != 0 {
                    return Err(create_invalid_error(format_args!(
                        "stream: __cuda_stream__ has version {version}, not 0"
                    )));
                }
                handle
            } else if let Some(handle) = find_attribute(&["cuda_stream", "ptr"])?
            // CuPy's memory pointers also have a `ptr`.
            && stream.hasattr("wait_event")?
            {
                handle.extract()?
            } else {
                return Err(PyTypeError::new_err(format!(
                    "stream: {} has no __cuda_stream__, and is not a PyTorch or CuPy stream",
                    stream.get_type().name()?
                )));
            };
        // CuPy's default stream has the device -1.
        let gpu = find_attribute(&["device_index", "device_id", "gpu"])?
            .and_then(|gpu| gpu.extract().ok());
        Ok(Self::new(handle, gpu, Some(stream.clone().unbind())))
    }

    /// Returns the stream's own GPU, or else `fallback`, or else the calling thread's current GPU.
    pub fn select_gpu(&self, context: &uct::Context, fallback: Option<u32>) -> u32 {
        self.gpu.or(fallback).or_else(|| context.accelerator()?.current_device()).unwrap_or(0)
    }

    /// Fails for the per-thread default stream, whose handle names a different stream on each thread.
    pub fn check_shareable(&self) -> PyResult<()> {
        if self.handle == STREAM_PER_THREAD {
            return Err(create_invalid_error(
                "stream: a proxy cannot use the per-thread default stream; create a stream",
            ));
        }
        Ok(())
    }
}
