//! Operations in the order of a GPU stream, or of the calling thread.
//!
//! - `proxy` has the host thread that performs transfers on behalf of CUDA streams.
//! - `queue` enqueues operations on a stream, and `external` reads other libraries' streams.
//! - `mailbox` has the two ends of a put-with-signal.
//! - `exchange` has the persistent exchanges, and `part` converts array views to their messages.

mod exchange;
mod external;
mod mailbox;
mod part;
mod proxy;
mod queue;

use std::time::Duration;

pub use exchange::{Exchange, schedule_exchanges, schedule_waits};
pub use external::ExternalStream;
pub use mailbox::{Inbox, Outbox};
pub use proxy::{Proxy, ProxyPeer};
use pyo3::prelude::*;
pub use queue::{Receipt, Stream};
use uct::ErrorKind;

use crate::error::to_peer_exception;
use crate::wait::wait_without_gil;

/// Waits interruptibly, by repeating a `wait` that can be resumed after it has timed out.
fn retry_until_timeout<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut wait: impl FnMut(Duration) -> uct::Result<T> + Send,
) -> PyResult<T> {
    let mut timeout_error = None;
    let result = wait_without_gil(py, timeout, |interval| match wait(interval) {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            timeout_error = Some(error);
            None
        }
        result => Some(result),
    })?;
    let result = result.or(timeout_error.map(Err)).expect("`wait` runs at least once");
    result.map_err(to_peer_exception)
}
