//! Turns the processes of a job into the ranks of a [`World`], and connects clients to a [`Listener`].
//! `docs/bootstrap.md` is the manual.
//!
//! ```no_run
//! let mut worker = uct::Context::from_env()?.worker()?;
//! let mut world = uct::World::from_env(&mut worker)?;
//! let right = world.peer((world.rank() + 1) % world.size());
//! # Ok::<(), uct::Error>(())
//! ```
//!
//! - `launch` reads the rank, the size and the job id from the launcher; [`settings`] can override them.
//! - `join` exchanges the `rank_table`, through the server that a `unique_id` or a rendezvous file names, or through the
//!   application's all-gather. No bootstrap socket stays open afterwards.
//! - `world` and `collective` communicate over the worker, through `channel`; `partition` groups the ranks.
//! - `listener` serves one worker's address to clients.
//! - `rpc` is the client side of a bootstrap connection, and `wire` encodes the messages.

mod channel;
mod collective;
mod join;
mod launch;
mod listener;
mod partition;
mod rank_table;
mod rpc;
pub mod settings;
mod unique_id;
mod wire;
mod world;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use collective::Collective;
pub use join::PendingJoin;
pub use launch::Launch;
pub use listener::{Connector, Listener};
pub use partition::Partition;
use ucs::settings::Settings;
use ucs::{Error, ErrorKind, HostId, Result};
use uct_core::provider::Fabric;
pub use unique_id::UniqueId;
pub use world::World;

use self::join::BootstrapMethod;
use self::rank_table::RankInfo;
use self::wire::ByteBuffer;
use crate::{Context, Driver};

/// How long a rank keeps waiting, past its own timeout, for an error message to be sent or received.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// A builder for joining a [`World`]. Values that are not set here come from the settings, and then from the launcher.
#[derive(Default)]
#[must_use = "nothing happens until `join` or `start`"]
pub struct Bootstrap<'a> {
    launch: Option<Launch>,
    method: Option<BootstrapMethod<'a>>,
    timeout: Option<Duration>,
    gpu: Option<u32>,
}

impl<'a> Bootstrap<'a> {
    /// Returns a builder with no value set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Joins as `rank` in a world of `size` ranks. The launcher's variables, including its job id, are then ignored.
    pub fn rank(self, rank: usize, size: usize) -> Self {
        Self { launch: Some(Launch::explicit(rank, size)), ..self }
    }

    /// Joins through the bootstrap server that `id` names.
    pub fn unique_id(self, id: UniqueId) -> Self {
        Self { method: Some(BootstrapMethod::Id(id)), ..self }
    }

    /// Joins through a rendezvous file that rank 0 creates and removes. All ranks must share its directory and run as
    /// the same user.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { method: Some(BootstrapMethod::File(path.into())), ..self }
    }

    /// Joins through the application's own all-gather, such as `MPI_Allgather`, to which no timeout applies.
    ///
    /// Every rank calls `all_gather(own, all)` twice, with parts of equal length. The callback must fill `all` with the
    /// part of every rank, in the same order both times.
    pub fn all_gather(self, all_gather: impl FnMut(&[u8], &mut [u8]) -> Result<()> + 'a) -> Self {
        Self { method: Some(BootstrapMethod::Callback(Box::new(all_gather))), ..self }
    }

    /// Sets how long the join, and each later call of the world, waits for other ranks.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Uses the IPC domain (the GPUs that can map each other's memory) of the GPU with this `ordinal`, instead of that
    /// of the thread's current GPU.
    pub fn gpu(self, ordinal: u32) -> Self {
        Self { gpu: Some(ordinal), ..self }
    }

    /// Blocks until all ranks have joined, and adds them as peers of `worker`, which connects to each on first use.
    /// After a timeout, the ranks can join again.
    pub fn join(self, worker: &mut impl Driver) -> Result<World> {
        self.start(worker)?.wait(worker)
    }

    /// Starts to [`join`](Self::join) without blocking. An [`all_gather`](Self::all_gather) callback runs in this call.
    pub fn start(self, worker: &mut impl Driver) -> Result<PendingJoin> {
        let (context, address) =
            worker.with(|worker| (worker.context().clone(), worker.address().into()));
        self.create_pending_join(&context, address).map_err(|error| error.with_context("bootstrap"))
    }

    fn create_pending_join(
        self,
        context: &Context,
        worker_address: Vec<u8>,
    ) -> Result<PendingJoin> {
        let settings = context.registry().settings();
        let timeout = self.timeout.map_or_else(|| read_timeout(settings), Ok)?;
        let launch = self.launch.map_or_else(|| Launch::detect(settings), Ok)?;
        rank_table::check_rank(launch.rank, launch.size)?;
        let fabric = query_fabric(context, self.gpu)?;
        let local = RankInfo {
            rank: launch.rank,
            size: launch.size,
            host_id: HostId::current()?,
            host_name: rustix::system::uname().nodename().to_string_lossy().into(),
            pid: std::process::id(),
            fabric: fabric.as_ref().ok().copied(),
            nonce: u32::from_le_bytes(ucs::random()),
            worker_address: ByteBuffer(worker_address),
        };
        let method =
            self.method.map_or_else(|| BootstrapMethod::from_settings(settings, &launch), Ok)?;
        PendingJoin::start(method, local, launch.job_id, fabric, settings, timeout)
    }
}

impl std::fmt::Debug for Bootstrap<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Bootstrap").field("launch", &self.launch).finish_non_exhaustive()
    }
}

/// Returns the fabric of this rank's GPU. The inner error explains why there is none, and the outer error means that
/// `requested_gpu` does not exist.
fn query_fabric(context: &Context, requested_gpu: Option<u32>) -> Result<Result<Fabric>> {
    let accelerator =
        context.accelerator().ok_or_else(|| Error::unavailable("GPUs", "no provider has any"));
    if let Some(gpu) = requested_gpu {
        accelerator.clone()?.identity(gpu)?;
    }
    Ok(accelerator.and_then(|accelerator| {
        accelerator.fabric(requested_gpu.unwrap_or_else(|| context.current_gpu()))
    }))
}

fn read_timeout(settings: &Settings) -> Result<Duration> {
    Ok(settings.duration(&settings::TIMEOUT)?.unwrap_or_default())
}

/// Returns the time `timeout` from now. The timeout is capped at 136 years, so that adding to the result cannot overflow.
fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(u32::MAX.into()))
}

fn create_timeout_error(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::TimedOut, "timed out", reason)
}
