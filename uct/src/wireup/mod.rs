//! Wire-up: how a worker finds and connects the lanes to a peer.
//!
//! - `resources`: which transport resources a worker opens; `config`: opens an interface on each; `address`: describes
//!   those interfaces to peers.
//! - `routes`: which pairs of interfaces reach a peer, and the report of that choice.
//! - `race`: tries routes concurrently, with no I/O; `handshake`: connects them.
//! - `keys`: imports a peer's remote keys, and opens the lanes that GPU memory needs.

mod address;
mod config;
pub(crate) mod handshake;
pub(crate) mod keys;
mod race;
pub(crate) mod resources;
pub(crate) mod routes;

pub(crate) use address::{ADDRESS_FORMAT, WorkerAddress};
pub(crate) use config::{Candidates, LocalConfig};
pub use routes::{Choice, Verdict};
