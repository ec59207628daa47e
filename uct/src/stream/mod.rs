//! Puts, signals and tagged messages that are queued on a GPU stream, with no wait on the host. `docs/streams.md` is the
//! manual.
//!
//! ```no_run
//! # fn main() -> uct::Result<()> {
//! let mut worker = uct::Context::from_env()?.worker()?;
//! let world = uct::World::from_env(&mut worker)?;
//! let peer = world.peer(1 - world.rank());
//! let data = worker.context().allocate_on_gpu(0, 1 << 20, uct::Access::all())?;
//!
//! let proxy = uct::Proxy::start(worker)?;
//! let mut stream = proxy.new_stream(0)?;
//! match world.rank() {
//!     0 => stream.send(peer, 7, data.slice(..))?,
//!     _ => drop(stream.receive(peer, 7, data.slice(..))?),
//! }
//! stream.synchronize(None)
//! # }
//! ```
//!
//! A stream copies to mapped peer memory by itself. For everything else it writes a doorbell in pinned memory and
//! waits on a completion counter, and the [`Proxy`] thread does the transfer in between. Every word that a stream waits
//! on is in host memory, so the proxy thread can unblock any stream with a plain store.
//!
//! | Module | Job |
//! |---|---|
//! | `submission` | [`Stream`]: submits recorded commands, synchronizes and reports failures |
//! | `ops`, `group` | the public operations and their validation; the translation of a group into commands and tasks |
//! | `recorder` | collects the stream commands and proxy tasks of one call |
//! | `in_flight`, `release_thread` | keeps memory alive until the stream has passed it, and then releases it |
//! | `mailbox`, `signal` | a put-with-signal's target (`Inbox`) and initiator (`Outbox`); its counter |
//! | `proxy`, `proxy_queue` | the proxy thread; the state that one stream shares with that thread |
//! | `host`, `polling` | executes commands on the calling thread; waits for a word with backoff |
//! | `ordering` | orders a worker's transfers after a stream's queued work |

mod group;
mod host;
mod in_flight;
mod mailbox;
mod ops;
mod ordering;
mod polling;
mod proxy;
mod proxy_queue;
mod recorder;
mod release_thread;
mod signal;
mod submission;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use mailbox::{Inbox, Outbox};
pub use ops::{Receipt, StreamOp};
pub use ordering::StreamEvent;
pub use proxy::Proxy;
pub(crate) use proxy::{OwnedSlice, PeerCheckCache, ProxyTag, Task};
pub(crate) use recorder::Recorder;
pub(crate) use signal::{RemoteSignal, SignalCounter};
pub use submission::Stream;
use uct_core::{Capabilities, Features};

/// Who moves the data of a stream operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamOrder {
    /// The stream writes the peer's mapped memory directly.
    Native,
    /// The proxy thread moves the data through host memory.
    Proxy,
    /// Stream operations are not possible.
    Unsupported,
}

impl StreamOrder {
    /// Returns the best mode that a transport with these capabilities supports.
    pub fn of(capabilities: &Capabilities) -> Self {
        if capabilities.has(Features::DIRECT) {
            Self::Native
        } else if capabilities.has(Features::MESSAGES) {
            Self::Proxy
        } else {
            Self::Unsupported
        }
    }
}

/// Locks `mutex`, ignoring poisoning: every critical section in this module leaves its data consistent.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
