//! Services that have no transport knowledge, shared by the core and by every provider.
//!
//! - [`settings`]: the typed settings schema and the precedence of values. [`units`] parses and
//!   formats sizes.
//! - [`Error`]: a setup error with a subject, a cause and a hint.
//! - [`blob`]: versioned, checksummed serialization for addresses and keys.
//! - [`copy()`] and [`copy_non_temporal`]: `memcpy` variants that avoid the C library's slow cases.
//! - [`net`]: the acceptor, the framed stream, and Unix sockets that pass descriptors.
//! - [`topology`]: PCI and NUMA distances, and selection of the nearest NIC for a GPU or CPU.
//! - `sys`, re-exported here, wraps the operating system: [`Poller`], [`Reactor`], [`EventFd`],
//!   [`TimerFd`] and [`IntervalTimer`] for waiting; [`Mapping`] for memory; [`ForkGeneration`],
//!   [`CloseOnFork`] and [`ProcessBound`] for fork safety; [`Secret`] and [`HostId`] for identity;
//!   [`copy_process_memory`] for cross-memory attach.

pub mod blob;
mod copy;
mod error;
pub mod net;
pub mod settings;
mod sys;
pub mod topology;
pub mod units;

pub use copy::{NON_TEMPORAL_THRESHOLD, copy, copy_non_temporal, copy_part};
pub use error::{Context, Error, ErrorKind, Result};
pub use sys::epoll::{Interest, Poller, Ready, wait_readable};
pub use sys::eventfd::EventFd;
pub use sys::fork::{CloseOnFork, ForkGeneration, list_close_on_fork_descriptors};
pub use sys::identity::{HostId, Secret, network_namespace_id, random};
pub use sys::mapping::Mapping;
pub use sys::process::{
    ProcessAccess, can_observe_threads, copy_process_memory, is_outside_process_write, make_iovec,
};
pub use sys::process_bound::ProcessBound;
pub use sys::reactor::Reactor;
pub use sys::timer::{IntervalTimer, TimerFd};
