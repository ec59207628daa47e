//! The `ib_mlx5` provider: `rc_mlx5` and `dc_mlx5`, which write a ConnectX HCA's WQEs and read its
//! CQEs directly. Device selection, memory registration, connections, flow control and keepalive
//! come from `uct-ib`, and this crate supplies the backends below them. The crate has run only on a
//! software model of the HCA: see `docs/mlx5.md`.
//!
//! - `provider`: lists ports and opens interfaces; `config`: the configuration of one interface.
//! - `adaptive_routing`: selection of the service level and the `dp_ordering` bits.
//! - `backend`: the RC and DC implementations of `uct_ib::rc::Backend`.
//! - `ring`: the data path, with WQEs, CQEs, doorbells and memory barriers.
//! - `hca`: the control path, through DEVX or direct verbs; `sys`: generated libmlx5 declarations.
//! - `settings`: the schema.

mod adaptive_routing;
mod backend;
mod config;
mod hca;
mod provider;
mod ring;
mod settings;
mod sys;

pub use provider::Mlx5;
