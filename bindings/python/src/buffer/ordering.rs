//! The ordering rule for GPU memory: an operation starts after the work that is queued on the current stream of the
//! memory's library, or on the stream that the caller names.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use uct::MemoryType;
use uct::transport::provider::{self, Accelerator};

use super::{Export, View, cuda_array, dlpack, torch};
use crate::error::{
    OrRaise, UnavailableError, UnsupportedError, create_invalid_error, create_timeout_error,
};
use crate::stream::ExternalStream;
use crate::wait::{Seconds, charge_timeout, parse_timeout, wait_without_gil};

/// The type of `uctrs.NO_SYNC`. As a `stream` argument, it says that the caller has ordered the GPU work itself.
#[pyclass(frozen, module = "uctrs._native")]
pub struct NoSync;

#[pymethods]
impl NoSync {
    fn __repr__(&self) -> &'static str {
        "uctrs.NO_SYNC"
    }
}

/// The library whose streams use some GPU memory.
pub enum Producer {
    Torch,
    Cupy,
    /// Any library can use the memory, as for `Context.allocate`.
    AnyLibrary,
    /// The memory is immutable, and its export has waited for its value.
    Synchronized,
    /// Another library, which orders its work when this object is exported by DLPack.
    Dlpack(Py<PyAny>),
    /// Another library, which names its stream in this object's `__cuda_array_interface__`.
    CudaArray(Py<PyAny>),
}

impl Producer {
    /// The producer's name in `uctrs._arrays`, if that module knows its current stream.
    fn get_library_name(&self) -> Option<&'static str> {
        match self {
            Self::Torch => Some("torch"),
            Self::Cupy => Some("cupy"),
            Self::AnyLibrary => Some("any"),
            _ => None,
        }
    }

    /// Returns the streams of `gpu` that may have work queued on the memory.
    fn get_current_streams(&self, py: Python<'_>, gpu: u32) -> PyResult<Vec<ExternalStream>> {
        static GET_STREAMS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let streams: Vec<(usize, Option<Py<PyAny>>)> = match self {
            Self::Synchronized => Vec::new(),
            Self::Dlpack(object) => {
                dlpack::order_before_default_stream(object.bind(py))?;
                vec![(0, None)]
            }
            Self::CudaArray(object) => {
                let handle = cuda_array::get_stream(object.bind(py))?;
                handle.map(|handle| (handle, Some(object.clone_ref(py)))).into_iter().collect()
            }
            Self::Torch | Self::Cupy | Self::AnyLibrary => GET_STREAMS
                .import(py, "uctrs._arrays", "get_current_streams")?
                .call1((self.get_library_name(), gpu))?
                .extract()?,
        };
        let to_stream = |(handle, owner)| ExternalStream::new(handle, Some(gpu), owner);
        Ok(streams.into_iter().map(to_stream).collect())
    }
}

/// What must be checked or waited for before each use of some memory.
pub struct Origin {
    /// The ordinal of the memory's GPU, and its producer. `None` for host memory.
    gpu: Option<(u32, Producer)>,
    /// For a registered PyTorch tensor, a function that raises once its storage has been replaced.
    storage_check: Option<Py<PyAny>>,
}

/// The origins of the memory of a region or of a table. It is empty for plain host memory.
pub type OriginSet = Arc<[Arc<Origin>]>;

impl Origin {
    /// The origin of memory on `gpu` that no array library has allocated.
    pub fn for_any_library(gpu: u32) -> Self {
        Self { gpu: Some((gpu, Producer::AnyLibrary)), storage_check: None }
    }

    pub fn check_storage(&self, py: Python<'_>) -> PyResult<()> {
        self.storage_check.as_ref().map_or(Ok(()), |check| check.call0(py).map(drop))
    }
}

impl View {
    /// Returns the origin of GPU memory for one operation, or `None` for host memory.
    ///
    /// The library would take an address that the driver does not know for host memory, so this refuses it.
    pub fn find_origin(
        &self,
        py: Python<'_>,
        context: &uct::Context,
        name: &str,
    ) -> PyResult<Option<Origin>> {
        let Some(producer) = self.gpu_producer.as_ref().filter(|_| self.len > 0) else {
            return Ok(None);
        };
        let (address, producer) = (
            self.address,
            match producer {
                Producer::Torch => Producer::Torch,
                Producer::Cupy => Producer::Cupy,
                Producer::AnyLibrary => Producer::AnyLibrary,
                Producer::Synchronized => Producer::Synchronized,
                Producer::Dlpack(object) => Producer::Dlpack(object.clone_ref(py)),
                Producer::CudaArray(object) => Producer::CudaArray(object.clone_ref(py)),
            },
        );
        let pointer = require_accelerator(context)?.query_pointer(address);
        if pointer.memory != MemoryType::Gpu && !pointer.pinned {
            return Err(create_invalid_error(format_args!(
                "{name}: the GPU driver does not know address {address:#x}"
            )));
        }
        Ok(Some(Origin { gpu: Some((pointer.device, producer)), storage_check: None }))
    }

    /// Returns the origins of a region that is made from this view of `object`.
    pub fn find_region_origins(
        &self,
        object: &Bound<'_, PyAny>,
        context: &uct::Context,
        name: &str,
    ) -> PyResult<OriginSet> {
        let mut origin = self.find_origin(object.py(), context, name)?;
        if matches!(self.export, Export::TorchStorage { .. }) && self.len > 0 {
            let storage_check = Some(torch::watch_storage(object)?);
            origin = Some(Origin { gpu: origin.and_then(|origin| origin.gpu), storage_check });
        }
        Ok(origin.map(Arc::new).into_iter().collect())
    }
}

/// The `stream` and `timeout` arguments of a call that uses local memory.
pub struct CallOptions<'a, 'py> {
    pub py: Python<'py>,
    pub stream: Option<&'a Bound<'py, PyAny>>,
    /// The time that is left for the call.
    pub timeout: Option<Duration>,
    /// The value of `timeout` at the start of the call, for error messages.
    initial_timeout: Option<Duration>,
}

impl<'a, 'py> CallOptions<'a, 'py> {
    #[inline]
    pub fn new(
        py: Python<'py>,
        stream: Option<&'a Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Self> {
        Ok(Self::with_duration(py, stream, parse_timeout(timeout)?))
    }

    #[inline]
    pub fn with_duration(
        py: Python<'py>,
        stream: Option<&'a Bound<'py, PyAny>>,
        timeout: Option<Duration>,
    ) -> Self {
        Self { py, stream, timeout, initial_timeout: timeout }
    }

    /// Returns the `TimedOutError` of this call: `message`, followed by the `timeout` argument.
    #[cold]
    pub fn create_timeout_error(&self, message: impl std::fmt::Display) -> PyErr {
        let timeout = self.initial_timeout.unwrap_or_default().as_secs_f64();
        create_timeout_error(format_args!("{message}: timeout={timeout}"))
    }

    /// Checks that the memory of `origins` is still valid, and waits for the streams that the ordering rule names.
    /// Fails if one of them is capturing a graph, which the operation would not become part of.
    #[inline(never)]
    pub fn wait_for_producers<'o>(
        &mut self,
        context: &uct::Context,
        origins: impl IntoIterator<Item = &'o Origin>,
    ) -> PyResult<()> {
        let py = self.py;
        let is_no_sync = self.stream.is_some_and(|stream| stream.is_instance_of::<NoSync>());
        let explicit =
            self.stream.filter(|_| !is_no_sync).map(ExternalStream::parse).transpose()?;
        let (mut streams, mut first_gpu) = (Vec::new(), None);
        let mut queried_libraries = Vec::new();
        for origin in origins {
            origin.check_storage(py)?;
            let Some((gpu, producer)) = &origin.gpu else { continue };
            first_gpu.get_or_insert(*gpu);
            let library = producer.get_library_name().map(|name| (name, *gpu));
            let is_queried = library.is_some_and(|library| queried_libraries.contains(&library));
            if explicit.is_none() && !is_queried && (library.is_some() || !is_no_sync) {
                queried_libraries.extend(library);
                streams.extend(producer.get_current_streams(py, *gpu)?);
            }
        }
        streams.extend(explicit);
        streams.dedup_by_key(|stream| (stream.gpu, stream.handle));
        for stream in &streams {
            let gpu = stream.select_gpu(context, first_gpu);
            if !is_no_sync {
                self.wait_for_stream(context, gpu, stream)?;
            } else if stream.handle != 0 {
                stream.check_not_capturing(context, gpu)?;
            }
        }
        Ok(())
    }

    fn wait_for_stream(
        &mut self,
        context: &uct::Context,
        gpu: u32,
        stream: &ExternalStream,
    ) -> PyResult<()> {
        let (py, handle) = (self.py, stream.handle);
        // SAFETY: `stream` keeps the handle alive. Releasing the GIL stays on this thread, so the per-thread default
        // stream keeps its meaning.
        let event = py.detach(|| unsafe { context.record_stream_event(gpu, handle) }).or_raise()?;
        let Some(event) = event else { return Ok(()) };
        let wait =
            |interval| event.wait(Some(interval)).map(|is_done| is_done.then_some(())).transpose();
        let result =
            charge_timeout(&mut self.timeout, |timeout| wait_without_gil(py, timeout, wait))?;
        let message = format_args!(
            "timed out waiting for stream {handle:#x} on GPU {gpu}; the operation has had no effect"
        );
        result.ok_or_else(|| self.create_timeout_error(message))?.or_raise()
    }
}

/// Returns the stream of `gpu` that `stream=None` means for work that is queued on the memory of `origins`. With no GPU
/// memory among them, it is the current stream of any loaded library.
pub fn find_current_stream<'o>(
    py: Python<'_>,
    gpu: u32,
    origins: impl IntoIterator<Item = &'o Origin>,
) -> PyResult<ExternalStream> {
    let mut producers: Vec<_> =
        origins.into_iter().filter_map(|origin| Some(&origin.gpu.as_ref()?.1)).collect();
    if producers.is_empty() {
        producers.push(&Producer::AnyLibrary);
    }
    let mut current: Option<ExternalStream> = None;
    for producer in producers {
        for stream in producer.get_current_streams(py, gpu)? {
            // A library that is merely loaded has the default stream as its current one.
            if stream.handle == 0 && matches!(producer, Producer::AnyLibrary) {
                continue;
            }
            let (handle, first) = (stream.handle, current.get_or_insert(stream).handle);
            if handle != first {
                return Err(create_invalid_error(format_args!(
                    "stream=None is ambiguous: the current streams of the libraries on GPU {gpu} are \
                     {first:#x} and {handle:#x}; pass a stream"
                )));
            }
        }
    }
    Ok(current.unwrap_or_else(|| ExternalStream::new(0, Some(gpu), None)))
}

impl ExternalStream {
    /// Fails if the stream is capturing a graph. This leaves the capture intact.
    pub fn check_not_capturing(&self, context: &uct::Context, gpu: u32) -> PyResult<()> {
        let stream = provider::Stream { device: gpu, handle: self.handle };
        // SAFETY: `self` keeps the handle alive.
        if unsafe { require_accelerator(context)?.is_capturing(stream) }.or_raise()? {
            return Err(UnsupportedError::new_err(format!(
                "stream {:#x} on GPU {gpu} is capturing a graph, which cannot contain this \
                 operation; call it between the graphs",
                self.handle
            )));
        }
        Ok(())
    }
}

fn require_accelerator(context: &uct::Context) -> PyResult<&Arc<dyn Accelerator>> {
    context.accelerator().ok_or_else(|| {
        UnavailableError::new_err(
            "cannot use a GPU: no provider has GPUs; Context.providers says why",
        )
    })
}
