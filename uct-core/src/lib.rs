//! The core of uct: a safe, validated API over the providers that move data between processes and GPUs.
//!
//! A [`Registry`] loads the providers and lists their [`Resource`]s, one for each (transport, device) pair. A resource
//! opens a memory [`Domain`], which registers memory ([`Region`], [`Buffer`]), and an [`Interface`], which connects
//! [`Endpoint`]s, posts operations through its [`Poster`], and reports [`Event`]s. A [`Worker`] polls several interfaces.
//!
//! - [`provider`]: the traits that a transport implements; [`abi`]: the same contract as C function tables.
//! - `registry`: finding and loading providers, and listing their devices.
//! - `memory`: memory domains, regions, buffers and remote keys.
//! - `interface`: endpoints, validated posts, batches, and each endpoint's pending queue.
//! - `emulation`: put, get, atomics, signals, flush and large messages, implemented with active messages.
//! - `capabilities`, `atomic`, `error`: the value types that providers and callers share.
//! - `rejection`: the argument values that [`OpError::describe`] adds to an error code.
//! - [`handle_table`]: a slab with generation-checked keys; `worker`: polling and sleeping on several interfaces.

pub mod abi;
mod atomic;
mod capabilities;
#[cfg(doctest)]
mod compile_fail;
mod emulation;
mod error;
pub mod handle_table;
mod interface;
mod memory;
pub mod provider;
mod registry;
mod rejection;
#[cfg(test)]
mod test_provider;
mod worker;

pub use atomic::{Atomic, AtomicKind, Width};
pub use capabilities::{
    Atomics, Capabilities, Features, MemoryType, MemoryTypes, Operation, Support,
};
pub use error::OpError;
pub use interface::{
    Batch, BlockTable, Completion, Endpoint, Event, Handler, Interface, MAX_COPY, MAX_GATHER,
    MAX_HANDLER_ID, MAX_HEADER, MAX_OUTSTANDING, Messages, PostError, Poster, Strides,
};
pub use memory::{
    Access, Attachment, Buffer, CONTROL_BLOCK_LEN, Domain, Memory, Region, Remote, RemoteKey, Slice,
};
pub use provider::{ArmStatus, Direction, Route};
pub use registry::{ProviderInfo, Registry, Resource, settings};
pub use ucs::settings::Settings;
pub use ucs::{Error, ErrorKind, Result};
pub use worker::{Waker, Worker};
