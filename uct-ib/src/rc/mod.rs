//! The reliable-connection transport, generic over a [`Backend`] that drives the device. With
//! libibverbs as the backend it is `rc_verbs`; `uct-ib-mlx5` adds `rc_mlx5` and `dc_mlx5`.
//!
//! [`RcInterface`] (`interface`, `progress`, `close`) dispatches to the parts that own the state:
//!
//! - `connect`: connection establishment, and the local port's attributes.
//! - `tx`: the send path, with its resource limits, doorbells and ordering.
//! - `receive`: the SRQ's buffers, and the handling of received messages.
//! - `endpoint_table`: the endpoints, their QPs and their teardown. The table owns `deferred`, the events
//!   that wait for earlier CQEs, and `timers`.
//!
//! Data types:
//!
//! - `config`: queue sizes and modes; `wire`: the wire formats.
//! - `endpoint`, `send_queue`, `signal_slots`: per-connection state; `buffers`: registered buffers.
//! - `backend`, `work_request`: the device abstraction; `verbs_backend`: its libibverbs version.

mod backend;
mod buffers;
mod close;
mod config;
mod connect;
mod deferred;
mod endpoint;
mod endpoint_table;
mod interface;
mod progress;
mod receive;
mod send_queue;
mod signal_slots;
mod timers;
mod tx;
mod verbs_backend;
mod wire;
mod work_request;

pub use backend::{Backend, DctAddress, MAX_POLL_BATCH, QpConnection};
pub use config::{InterfaceConfig, SignalMode};
pub use endpoint_table::QpMap;
pub use interface::RcInterface;
pub(crate) use verbs_backend::VerbsBackend;
pub use wire::{DISCONNECT_IMM_DATA, INVALID_IMM_DATA};
pub use work_request::{Opcode, Payload, RemoteAddress, WorkCompletion, WorkRequest};
