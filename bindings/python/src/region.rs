//! `Region` and `Slice`: local registered memory.
//!
//! An *origin* records the library, such as PyTorch, that some memory comes from, and so which CUDA stream an operation
//! on it must wait for.
//!
//! `run_deferred` releases the Python buffers, and emits the log messages, that the library has queued without the GIL.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::ffi::Py_buffer;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PySlice, PyTuple};
use uct::Access;

use crate::buffer::{Bytes, CallOptions, Origin, OriginSet, View, fill_buffer};
use crate::closable::{Closable, Ref};
use crate::deferred::{RunDeferredOnDrop, run_deferred};
use crate::error::{OrRaise, create_invalid_error};
use crate::integer;

/// A region, with what the ordering rule needs to know about its memory.
#[derive(Clone)]
pub struct Registration {
    pub region: uct::Region,
    pub origins: OriginSet,
    pub context: uct::Context,
}

impl Registration {
    /// Registers the contiguous `view` of `object`, with `access` for peers.
    pub fn new(
        object: &Bound<'_, PyAny>,
        view: View,
        name: &str,
        context: &uct::Context,
        mut access: Access,
    ) -> PyResult<Self> {
        let origins = view.find_region_origins(object, context, name)?;
        match view.read_only_reason {
            None => access |= Access::LOCAL_WRITE,
            Some(reason) if access.contains(Access::LOCAL_WRITE) => {
                return Err(create_invalid_error(format_args!(
                    "{name} {reason}; register it with access=\"read\""
                )));
            }
            Some(_) => {}
        }
        let (py, address, len, owner) = (object.py(), view.address, view.len, view.into_owner());
        // SAFETY: `owner` keeps the memory valid, and the memory is writable if `access` allows writes.
        let region =
            py.detach(|| unsafe { context.register(address as _, len, access, Some(owner)) });
        run_deferred(py);
        Ok(Self { region: region.or_raise()?, origins, context: context.clone() })
    }

    pub fn iter_origins(&self) -> impl Iterator<Item = &Origin> {
        self.origins.iter().map(|origin| &**origin)
    }
}

/// A byte range of a region. Host memory implements the buffer protocol, and GPU memory `__cuda_array_interface__`.
#[pyclass(frozen, subclass, module = "uctrs")]
pub struct Slice {
    /// Shared by the region and all its slices.
    registration: Arc<Closable<Registration>>,
    offset: usize,
    len: usize,
    /// The ordinal of the GPU; `None` for host memory.
    #[pyo3(get)]
    gpu: Option<u32>,
    /// Set once `__cuda_array_interface__` has been read. That protocol has no release call, so the memory then stays
    /// valid for as long as this object lives.
    exported_region: OnceLock<uct::Region>,
    _deferred: RunDeferredOnDrop,
}

impl Slice {
    /// Returns a slice of all of `registration`.
    pub fn new(registration: Registration) -> Self {
        Self {
            offset: 0,
            len: registration.region.len(),
            gpu: registration.region.gpu(),
            registration: Arc::new(Closable::new(registration)),
            exported_region: OnceLock::new(),
            _deferred: RunDeferredOnDrop,
        }
    }

    #[inline]
    pub fn borrow_registration<'a>(&'a self, py: Python<'a>) -> PyResult<Ref<'a, Registration>> {
        self.registration.borrow(py).ok_or_else(|| create_invalid_error("the region is closed"))
    }

    /// The slice's byte range in its region.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    /// Borrows the registration once the ordering rule allows access to its memory.
    fn borrow_ordered<'a>(
        &'a self,
        py: Python<'a>,
        stream: Option<&Bound<'a, PyAny>>,
    ) -> PyResult<Ref<'a, Registration>> {
        let registration = self.borrow_registration(py)?;
        CallOptions::new(py, stream, None)?
            .wait_for_producers(&registration.context, registration.iter_origins())?;
        Ok(registration)
    }

    /// Returns the region, the slice's address, and whether it is writable, for an export to another library.
    fn prepare_export(&self, py: Python<'_>) -> PyResult<(uct::Region, usize, bool)> {
        let registration = self.borrow_registration(py)?;
        registration.iter_origins().try_for_each(|origin| origin.check_storage(py))?;
        let region = &registration.region;
        let is_writable = region.access().contains(Access::LOCAL_WRITE);
        Ok((region.clone(), region.as_ptr() as usize + self.offset, is_writable))
    }
}

#[pymethods]
impl Slice {
    pub fn __len__(&self) -> usize {
        self.len
    }

    fn __getitem__(&self, range: &Bound<'_, PySlice>) -> PyResult<Self> {
        let range = range.indices(self.len as isize)?;
        if range.step != 1 {
            return Err(create_invalid_error(format_args!(
                "a slice must be contiguous: step={}",
                range.step
            )));
        }
        Ok(Self {
            registration: self.registration.clone(),
            offset: self.offset + range.start as usize,
            len: range.slicelength,
            gpu: self.gpu,
            exported_region: OnceLock::new(),
            _deferred: RunDeferredOnDrop,
        })
    }

    /// The address of the first byte, which is a device pointer for GPU memory. It is valid until the region is closed.
    #[getter]
    fn address(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.borrow_registration(py)?.region.as_ptr() as usize + self.offset)
    }

    /// Returns a copy of the bytes, from host or GPU memory.
    #[pyo3(signature = (*, stream = None))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let region = &self.borrow_ordered(py, stream)?.region;
        PyBytes::new_with(py, self.len, |bytes| {
            py.detach(|| region.read(self.offset, bytes)).or_raise()
        })
    }

    /// Copies `data` from host memory to the start of the slice.
    #[pyo3(signature = (data, *, stream = None))]
    fn write<'py>(
        &self,
        py: Python<'py>,
        data: Bytes,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        if data.0.len() > self.len {
            let (size, capacity) = (data.0.len(), self.len);
            return Err(create_invalid_error(format_args!(
                "data has {size} bytes, but the slice has only {capacity}"
            )));
        }
        let region = &self.borrow_ordered(py, stream)?.region;
        py.detach(|| region.write(self.offset, &data.0)).or_raise()
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.gpu.is_none() {
            return Err(PyAttributeError::new_err("host memory has no __cuda_array_interface__"));
        }
        let (region, address, is_writable) = self.prepare_export(py)?;
        self.exported_region.get_or_init(|| region);
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", (self.len,))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("data", (address, !is_writable))?;
        Ok(interface)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (slice, mut exported_region) = (this.get(), None);
        let memory = match slice.gpu {
            Some(_) => {
                Err(PyBufferError::new_err("the slice is GPU memory; read() copies it to the host"))
            }
            None => slice.prepare_export(this.py()).map(|(region, address, is_writable)| {
                exported_region = Some(region);
                (address as _, slice.len, is_writable)
            }),
        };
        // SAFETY: `view` is this call's argument, and is not null once it has been filled in. The region in its
        // `internal` field keeps the memory valid until `__releasebuffer__`.
        unsafe {
            fill_buffer(this.as_any(), memory, view, flags)?;
            (*view).internal = Box::into_raw(Box::new(exported_region)).cast();
        }
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, view: *mut Py_buffer) {
        let _deferred = RunDeferredOnDrop;
        // SAFETY: `__getbuffer__` stored this box, and each view is released once.
        drop(unsafe { Box::from_raw((*view).internal.cast::<Option<uct::Region>>()) });
    }

    fn __repr__(&self) -> String {
        let location = self.gpu.map_or("the host".into(), |gpu| format!("GPU {gpu}"));
        format!("<{} registered bytes on {location}>", self.len)
    }
}

/// Registered memory, which peers access with its `key`.
#[pyclass(frozen, extends = Slice, module = "uctrs")]
pub struct Region;

impl Region {
    pub fn create(py: Python<'_>, registration: Registration) -> PyResult<Py<Self>> {
        Py::new(py, PyClassInitializer::from(Slice::new(registration)).add_subclass(Self))
    }

    /// Fails if the region is closed.
    pub fn borrow<'a>(this: &'a Bound<'_, Self>) -> PyResult<Ref<'a, Registration>> {
        this.as_super().get().borrow_registration(this.py())
    }
}

#[pymethods]
impl Region {
    /// The packed remote key, which a peer passes to `Peer.unpack`. It works over any transport.
    #[getter]
    fn key<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(this.py(), Self::borrow(this)?.region.key()))
    }

    /// Returns the value of the signal counter at `offset`.
    fn signal_count(
        this: &Bound<'_, Self>,
        #[pyo3(from_py_with = integer::offset)] offset: usize,
    ) -> PyResult<u64> {
        Self::borrow(this)?.region.signal(offset).or_raise()
    }

    /// Closes the region and its slices. The memory is deregistered and released as soon as no operation, table, batch
    /// or exported view uses it.
    fn close(this: &Bound<'_, Self>) {
        this.as_super().get().registration.close_with(this.py(), |closed| closed.region.close());
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(this: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) {
        Self::close(this);
    }
}
