//! The `ib` provider: RDMA over InfiniBand and RoCE, through a libibverbs that is loaded at run
//! time. Vendor-specific providers, such as `uct-ib-mlx5`, build on the public modules.
//!
//! - [`sys`]: generated libibverbs declarations; [`verbs`]: RAII wrappers for verbs objects.
//! - [`fabric`]: selection of the port, GID, P_Key and path, with no I/O.
//! - [`registration`]: registration of host and GPU memory, and the relaxed-ordering policy.
//! - [`domain`]: a device as a memory domain, its remote keys, and port enumeration.
//! - [`rc`]: the reliable-connection transport, which [`Ib`] exposes as `rc_verbs`.
//! - [`settings`]: the `UCT_IB_*` schema.

pub mod domain;
pub mod fabric;
mod provider;
pub mod rc;
pub mod registration;
pub mod settings;
pub mod sys;
pub mod verbs;

pub use provider::Ib;
