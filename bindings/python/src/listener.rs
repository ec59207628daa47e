//! Client and server connections by IP address and port: `Listener`, and the client's side of `Worker.connect`.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use uct::{Connector, Handle};

use crate::closable::Closable;
use crate::error::{OrRaise, to_peer_exception};
use crate::peer::Peer;
use crate::shared::SharedWorker;
use crate::task::Task;
use crate::wait::{Seconds, parse_bootstrap_timeout};

/// How often a coroutine polls its connector, which has no descriptor to wait for.
const CONNECT_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Accepts clients for a worker until it is closed or deleted. A client becomes a peer when it first sends.
#[pyclass(frozen, module = "uctrs")]
pub struct Listener {
    listener: Closable<uct::Listener>,
    /// The `HOST:PORT` addresses on which clients can connect.
    #[pyo3(get)]
    addresses: Vec<String>,
}

impl Listener {
    pub fn bind(
        py: Python<'_>,
        shared: &SharedWorker,
        address: &str,
        secret: &str,
    ) -> PyResult<Self> {
        // Resolving a host name can block, so this releases the GIL.
        let bind = |worker: &mut uct::Worker| uct::Listener::bind(worker, address, secret);
        let listener = shared.with_worker(py, usize::MAX, bind)?.or_raise()?;
        let addresses = listener.addresses().iter().map(ToString::to_string).collect();
        Ok(Self { listener: Closable::new(listener), addresses })
    }
}

#[pymethods]
impl Listener {
    /// Stops listening. Clients that have connected stay connected.
    fn close(&self, py: Python<'_>) {
        self.listener.close_with(py, drop);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}

/// A connection attempt to a listener.
pub struct PendingConnect<'a> {
    shared: &'a Arc<SharedWorker>,
    handle: Handle,
    connector: Connector,
}

impl<'a> PendingConnect<'a> {
    pub fn start(
        py: Python<'_>,
        shared: &'a Arc<SharedWorker>,
        address: &str,
        secret: &str,
        timeout: Option<Seconds>,
    ) -> PyResult<Self> {
        let (handle, timeout) = (shared.clone_handle(py)?, parse_bootstrap_timeout(timeout)?);
        let connector = Connector::new(&shared.context, address, secret, timeout).or_raise()?;
        Ok(Self { shared, handle, connector })
    }

    pub fn wait(self, py: Python<'_>) -> PyResult<Peer> {
        let Self { shared, mut handle, mut connector } = self;
        let peer = shared.wait_until_ready(py, |interval| {
            connector.wait_for(&mut handle, interval).transpose()
        })?;
        Ok(Peer::new(shared, peer.map_err(to_peer_exception)?))
    }

    pub fn into_coroutine(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let (shared, mut handle, mut connector) =
            (self.shared.clone(), self.handle, self.connector);
        let future = poll_fn(move |_| {
            connector
                .wait_for(&mut handle, Duration::ZERO)
                .transpose()
                .map_or(Poll::Pending, Poll::Ready)
        });
        let convert = move |py: Python<'_>, peer: uct::Result<_>| {
            Peer::new(&shared, peer.map_err(to_peer_exception)?).into_py_any(py)
        };
        Task::new(future, convert).with_poll_interval(CONNECT_POLL_INTERVAL).into_coroutine(py)
    }
}
