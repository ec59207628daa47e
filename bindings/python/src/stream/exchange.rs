//! `Exchange`: a persistent set of sends and receives that is scheduled once in each iteration.
//!
//! It resembles MPI's persistent requests, enqueued on a CUDA stream, as for a halo exchange. The *fields* are the
//! arrays that hold the messages. The *proxy* is a host thread that performs transfers on behalf of GPU streams. An
//! *origin* records the library, such as PyTorch, that some memory comes from, and so which CUDA stream an operation on
//! it must wait for. `RunDeferredOnDrop` releases the Python buffers that the library has dropped without the GIL.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;

use super::part::Fields;
use super::{Proxy, ProxyPeer, Stream, retry_until_timeout};
use crate::buffer::OriginSet;
use crate::deferred::RunDeferredOnDrop;
use crate::error::{OrRaise, create_invalid_error};
use crate::integer;
use crate::settings::is_list_or_tuple;
use crate::wait::{Seconds, parse_timeout};

/// An item of `sends` or `receives`: a peer, a tag, a view of a field, and optionally row indices into that view.
#[derive(FromPyObject)]
enum MessageSpec<'py> {
    /// `(peer, tag, view)`: all items of the view.
    Strided(Bound<'py, ProxyPeer>, u32, Bound<'py, PyAny>),
    /// `(peer, tag, view, indices)`: the selected rows of the view.
    Indexed(Bound<'py, ProxyPeer>, u32, Bound<'py, PyAny>, Bound<'py, PyAny>),
}

/// Sends and receives between views of `fields`. They match by tag with those of the peers' exchanges that have the
/// same `id`. Each iteration calls `schedule_exchange` and then `schedule_wait`.
#[pyclass(module = "uctrs")]
pub struct Exchange {
    /// The mutex only makes the exchange `Sync`.
    inner: Mutex<uct::Exchange>,
    is_connected: bool,
    /// The ordinal of the GPU on whose streams the exchange runs; `None` if it runs on the host.
    #[pyo3(get)]
    gpu: Option<u32>,
    origins: OriginSet,
    /// The stream of a host exchange for `stream=None`, created on first use.
    host_stream: Option<Py<Stream>>,
    proxy: Py<Proxy>,
    _deferred: RunDeferredOnDrop,
}

type ScheduleFn = fn(&mut [&mut uct::Exchange], &mut uct::Stream) -> uct::Result<()>;

impl Exchange {
    fn inner(&mut self) -> &mut uct::Exchange {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn get_host_stream(&mut self, py: Python<'_>) -> PyResult<Py<Stream>> {
        let create = || Py::new(py, self.proxy.get().host_stream(py, None, None)?);
        let stream = self.host_stream.take().map_or_else(create, Ok)?;
        Ok(self.host_stream.insert(stream).clone_ref(py))
    }

    fn schedule_group(
        py: Python<'_>,
        group: &mut [&mut Self],
        stream: Option<&Bound<'_, PyAny>>,
        schedule: ScheduleFn,
    ) -> PyResult<()> {
        let Some(gpu) = group.first().map(|first| first.gpu) else { return Ok(()) };
        let origins =
            group.iter().flat_map(|exchange| exchange.origins.iter().map(|origin| &**origin));
        origins.clone().try_for_each(|origin| origin.check_storage(py))?;
        let stream = if stream.is_some() || gpu.is_some() {
            group[0].proxy.get().resolve_stream(py, stream, gpu, origins)?
        } else {
            group[0].get_host_stream(py)?
        };
        for exchange in group.iter_mut().filter(|exchange| !exchange.is_connected) {
            // Connecting allocates and maps GPU memory, which would invalidate a capture.
            stream.get().check_not_capturing()?;
            exchange.wait_connected(py, stream.get().timeout())?;
        }
        let mut group: Vec<_> = group.iter_mut().map(|exchange| exchange.inner()).collect();
        stream.get().with_stream(py, |stream| schedule(&mut group, stream))
    }

    fn wait_connected(&mut self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<()> {
        if !self.is_connected {
            self.proxy.get().shared.get_proxy()?;
            let inner = self.inner();
            retry_until_timeout(py, timeout, |interval| inner.connect(Some(interval)))?;
            self.is_connected = true;
        }
        Ok(())
    }
}

#[pymethods]
impl Exchange {
    #[new]
    #[pyo3(signature = (proxy, id, fields, *, sends = None, receives = None, gpu = None))]
    fn new(
        py: Python<'_>,
        proxy: Py<Proxy>,
        #[pyo3(from_py_with = integer::id)] id: u32,
        fields: &Bound<'_, PyAny>,
        sends: Option<Vec<MessageSpec<'_>>>,
        receives: Option<Vec<MessageSpec<'_>>>,
        #[pyo3(from_py_with = integer::gpu)] gpu: Option<u32>,
    ) -> PyResult<Self> {
        if !is_list_or_tuple(fields) {
            let type_name = fields.get_type().name()?;
            return Err(create_invalid_error(format_args!(
                "fields is a {type_name}, expected a list of arrays"
            )));
        }
        let shared = &proxy.get().shared;
        let fields = Fields::register(shared.context(), &fields.extract::<Vec<_>>()?)?;
        let mut plan = shared.get_proxy()?.exchange(id);
        let gpu = gpu.or_else(|| fields.find_gpu());
        gpu.map(|gpu| plan.on_gpu(gpu)).transpose().or_raise()?;
        for (specs, is_receive) in [(sends, false), (receives, true)] {
            for spec in specs.iter().flatten() {
                let (peer, tag, view, indices) = match spec {
                    MessageSpec::Strided(peer, tag, view) => (peer, tag, view, None),
                    MessageSpec::Indexed(peer, tag, view, indices) => {
                        (peer, tag, view, Some(indices))
                    }
                };
                let part = fields.create_part(view, indices, is_receive)?;
                let add =
                    if is_receive { uct::ExchangePlan::receive } else { uct::ExchangePlan::send };
                add(&mut plan, peer.get().id, *tag, part).or_raise()?;
            }
        }
        Ok(Self {
            inner: shared.with_proxy(py, |_| plan.build())?.or_raise()?.into(),
            is_connected: false,
            gpu,
            origins: fields.collect_origins(),
            host_stream: None,
            proxy,
            _deferred: RunDeferredOnDrop,
        })
    }

    /// Waits until the peers have created their exchanges, and checks that the messages match. The first iteration does
    /// this implicitly.
    #[pyo3(signature = (timeout = None))]
    fn connect(&mut self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        self.wait_connected(py, parse_timeout(timeout)?)
    }

    /// Enqueues the sends of the next iteration on `stream`, which defaults to the current stream of the fields'
    /// library. Later work on the stream may overwrite their sources.
    #[pyo3(signature = (stream = None))]
    fn schedule_exchange(
        &mut self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        Self::schedule_group(py, &mut [self], stream, uct::Exchange::schedule_exchanges)
    }

    /// Enqueues the receives of the current iteration. They do not write the fields before this point of the stream.
    #[pyo3(signature = (stream = None))]
    fn schedule_wait(&mut self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        Self::schedule_group(py, &mut [self], stream, uct::Exchange::schedule_waits)
    }

    /// The bytes of GPU memory that each iteration stages through host memory. It is known once connected.
    #[getter]
    fn staged_bytes(&mut self) -> usize {
        self.inner().staged_bytes()
    }
}

/// `Exchange.schedule_exchange` for a group. If one exchange is refused, none is enqueued.
#[pyfunction]
#[pyo3(signature = (exchanges, stream = None))]
pub fn schedule_exchanges(
    py: Python<'_>,
    mut exchanges: Vec<PyRefMut<'_, Exchange>>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let mut group: Vec<_> = exchanges.iter_mut().map(|exchange| &mut **exchange).collect();
    Exchange::schedule_group(py, &mut group, stream, uct::Exchange::schedule_exchanges)
}

/// `Exchange.schedule_wait` for a group.
#[pyfunction]
#[pyo3(signature = (exchanges, stream = None))]
pub fn schedule_waits(
    py: Python<'_>,
    mut exchanges: Vec<PyRefMut<'_, Exchange>>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let mut group: Vec<_> = exchanges.iter_mut().map(|exchange| &mut **exchange).collect();
    Exchange::schedule_group(py, &mut group, stream, uct::Exchange::schedule_waits)
}
