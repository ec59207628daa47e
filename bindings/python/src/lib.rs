//! `uctrs._native`: the Python binding of the `uct` crate. `docs/python.md` is its manual, and `python/uctrs` has the
//! package's Python modules and type stubs.
//!
//! - Classes: `context`, `worker`, `peer`, `listener`, `region`, `remote`, `batch`, `table` and `world`. `stream` has
//!   the classes for stream-ordered operations.
//! - Arguments: `buffer` for memory and its GPU ordering, `indices` for index arrays, `integer` and `settings`.
//! - Operations: `receive`, `operation`, `request` and `completion` post and complete them;
//!   `message`, `record` and `error` convert their results.
//! - Threads: `shared` locks a worker, `wait` blocks interruptibly, and `task` serves asyncio.
//! - Lifetimes: `closable` for explicit `close`, `deferred` for work that needs the GIL, and `exit` for the end of the
//!   process. `log` feeds `logging`.
//!
//! No Python code runs while a worker is locked, and no thread takes the GIL while it holds a worker's lock, so the two
//! locks cannot deadlock.

mod batch;
mod buffer;
mod closable;
mod completion;
mod context;
mod deferred;
mod error;
mod exit;
mod gil_cell;
mod indices;
mod integer;
mod listener;
mod log;
mod message;
mod operation;
mod peer;
mod receive;
mod record;
mod region;
mod remote;
mod request;
mod settings;
mod shared;
mod stream;
mod table;
mod task;
mod wait;
mod worker;
mod world;

// `closable` relies on the GIL.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        batch::Batch,
        buffer::NoSync,
        context::Context,
        exit::close_all,
        listener::Listener,
        message::Message,
        peer::Peer,
        receive::ClaimedMessage,
        region::{Region, Slice},
        remote::RemoteRegion,
        request::Request,
        stream::{
            Exchange, Inbox, Outbox, Proxy, ProxyPeer, Receipt, Stream, schedule_exchanges,
            schedule_waits,
        },
        table::{LocalTable, RemoteTable},
        task::{Task, WakeQueue},
        worker::Worker,
        world::{World, create_unique_id, launch},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn initialize(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::log::install_handler()?;
        module.add("NO_SYNC", NoSync)
    }
}
