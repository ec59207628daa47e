//! `Context`: providers, settings and memory registration.
//!
//! `run_deferred` releases the Python buffers, and emits the log messages, that the library has queued without the GIL.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use uct::Access;

use crate::buffer::{CallOptions, Origin, View};
use crate::deferred::run_deferred;
use crate::error::{OrRaise, create_invalid_error};
use crate::integer;
use crate::record::{Record, create_record};
use crate::region::{Region, Registration};
use crate::{log, settings};

/// The providers, their settings and their memory domains. A keyword such as `ib_sl=3` overrides `UCT_IB_SL`.
#[pyclass(frozen, module = "uctrs")]
pub struct Context(pub uct::Context);

#[pymethods]
impl Context {
    #[new]
    #[pyo3(signature = (**settings))]
    pub fn new(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let settings = settings::parse_keywords(settings)?;
        log::update_level(py, &settings)?;
        // The GIL stays held, so that no Python thread changes the environment while it is read.
        let context = uct::Context::new(settings);
        run_deferred(py);
        context.map(Self).or_raise()
    }

    /// Every setting by its keyword, with its effective value.
    #[getter]
    fn settings<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (registry, records) = (self.0.registry(), PyDict::new(py));
        for setting in registry.schema() {
            let (value, origin) = registry.settings().raw(setting);
            let fields = (value, origin.to_string(), setting.default, setting.doc);
            records.set_item(
                settings::to_keyword(setting.name),
                create_record(py, "Setting", fields)?,
            )?;
        }
        Ok(records)
    }

    /// Every provider that was found, including the unavailable ones.
    #[getter]
    fn providers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Record<'py>>> {
        let providers = self.0.registry().providers().iter();
        providers
            .map(|p| create_record(py, "Provider", (&p.name, &p.path, &p.unavailable)))
            .collect()
    }

    /// Every transport on every device, including the rejected ones.
    #[getter]
    fn transports<'py>(&self, py: Python<'py>) -> PyResult<Vec<Record<'py>>> {
        let resources = self.0.registry().resources().iter();
        resources
            .map(|r| {
                create_record(py, "Transport", (&r.transport, &r.name, &r.provider, &r.rejected))
            })
            .collect()
    }

    /// Allocates `size` zeroed bytes that peers access by the fastest path, on the host or on the GPU with the ordinal
    /// `gpu`.
    #[pyo3(signature = (size, access = "all", *, gpu = None))]
    fn allocate(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = integer::size)] size: usize,
        access: &str,
        #[pyo3(from_py_with = integer::gpu)] gpu: Option<u32>,
    ) -> PyResult<Py<Region>> {
        let access = parse_access(access)? | Access::LOCAL_WRITE;
        let region = py.detach(|| match gpu {
            Some(gpu) => self.0.allocate_on_gpu(gpu, size, access),
            None => self.0.allocate(size, access),
        });
        run_deferred(py);
        // An origin tells later operations whose CUDA stream to wait for. Any library may use this memory.
        let origins = gpu.map(|gpu| Arc::new(Origin::for_any_library(gpu))).into_iter().collect();
        Region::create(
            py,
            Registration { region: region.or_raise()?, origins, context: self.0.clone() },
        )
    }

    /// Registers `buffer` in place, and keeps it alive. For GPU memory it first waits for `stream`, so that peers can
    /// read the region at once.
    #[pyo3(signature = (buffer, access = "all", *, stream = None))]
    fn register<'py>(
        &self,
        buffer: &Bound<'py, PyAny>,
        access: &str,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Py<Region>> {
        let (py, access) = (buffer.py(), parse_access(access)?);
        let view = View::new_contiguous(buffer, "buffer")?;
        let origin = view.find_origin(py, &self.0, "buffer")?;
        CallOptions::new(py, stream, None)?.wait_for_producers(&self.0, &origin)?;
        Region::create(py, Registration::new(buffer, view, "buffer", &self.0, access)?)
    }
}

fn parse_access(access: &str) -> PyResult<Access> {
    match access {
        "none" => Ok(Access::empty()),
        "read" => Ok(Access::REMOTE_READ),
        "write" => Ok(Access::REMOTE_WRITE),
        "read_write" => Ok(Access::REMOTE_READ | Access::REMOTE_WRITE),
        "all" => Ok(Access::REMOTE_ATOMIC),
        _ => Err(create_invalid_error(format_args!(
            "access={access:?} is not one of none, read, write, read_write, all"
        ))),
    }
}
