//! `Inbox` and `Outbox`: the target and the initiator of a stream-ordered put-with-signal.
//!
//! The *signal* is a counter that the initiator increments after each put. A `ProxyPeer` is an endpoint of the proxy,
//! the host thread that performs transfers on behalf of CUDA streams. `RunDeferredOnDrop` releases the Python buffers
//! that the library has dropped without the GIL.

use pyo3::prelude::*;

use super::{ProxyPeer, retry_until_timeout};
use crate::buffer::Bytes;
use crate::deferred::RunDeferredOnDrop;
use crate::error::OrRaise;
use crate::integer;
use crate::region::Region;
use crate::wait::{Seconds, parse_timeout};

/// A signal counter that `peer` increments, after putting data into `region` if one is given.
#[pyclass(frozen, module = "uctrs")]
pub struct Inbox {
    pub inner: uct::Inbox,
    _deferred: RunDeferredOnDrop,
}

#[pymethods]
impl Inbox {
    #[new]
    #[pyo3(signature = (peer, region = None))]
    fn new(py: Python<'_>, peer: &ProxyPeer, region: Option<&Bound<'_, Region>>) -> PyResult<Self> {
        let registration = region.map(Region::borrow).transpose()?;
        let region = registration.as_ref().map(|registration| &registration.region);
        let inner = peer.shared.with_proxy(py, |proxy| proxy.inbox(peer.id, region))?.or_raise()?;
        Ok(Self { inner, _deferred: RunDeferredOnDrop })
    }

    /// The key that the peer passes to `Outbox`.
    #[getter]
    fn key(&self) -> &[u8] {
        self.inner.key()
    }

    /// The signal's value. When it is n, the data of the first n puts can be read.
    #[getter]
    fn count(&self) -> u64 {
        self.inner.count()
    }

    /// Whether puts are staged through host memory, and so arrive only while a stream waits for them.
    #[getter]
    fn staged(&self) -> bool {
        self.inner.is_staged()
    }

    /// Returns the address of the signal, for a kernel on `gpu` to poll.
    #[pyo3(signature = (gpu = 0))]
    fn address(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = integer::gpu)] gpu: u32,
    ) -> PyResult<usize> {
        py.detach(|| self.inner.address(gpu).map(|address| address as usize)).or_raise()
    }
}

/// The initiator's handle to the inbox that `peer` has created with `key`. Each inbox can have one outbox.
#[pyclass(frozen, module = "uctrs")]
pub struct Outbox(pub uct::Outbox);

#[pymethods]
impl Outbox {
    #[new]
    #[pyo3(signature = (peer, key, *, timeout = None))]
    fn new(
        py: Python<'_>,
        peer: &ProxyPeer,
        key: Bytes,
        timeout: Option<Seconds>,
    ) -> PyResult<Self> {
        let proxy = peer.shared.get_proxy()?;
        let open = |interval| proxy.outbox(peer.id, &key.0, Some(interval));
        retry_until_timeout(py, parse_timeout(timeout)?, open).map(Self)
    }
}
