//! Wrappers around Linux system calls. The crate root re-exports their public items.
//!
//! - `epoll`, `eventfd`, `timer`: descriptors to wait on. `reactor` combines an epoll set and a timer.
//! - `mapping`: anonymous and shared memory.
//! - `fork`, `process_bound`: fork detection, and keeping a parent's resources out of its children.
//! - `process`: cross-memory attach, and the state of another process's threads.
//! - `identity`: random secrets, and the identifiers of the host and the network namespace.

pub mod epoll;
pub mod eventfd;
pub mod fork;
pub mod identity;
pub mod mapping;
pub mod process;
pub mod process_bound;
pub mod reactor;
pub mod timer;
