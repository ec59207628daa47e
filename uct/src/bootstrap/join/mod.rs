//! Joining a world: every rank publishes its `RankInfo`, and receives that of all ranks.
//!
//! - `discovery` finds the bootstrap server through a unique id or a rendezvous `file`, and is the client side.
//! - `server` is the server side, which runs in rank 0 or on the thread of a created id. `polling_ranks` tracks the
//!   clients for which it has no descriptor.
//! - `callback` uses the application's all-gather instead of a server.
//!
//! A *world* is the set of ranks of one job, like an MPI communicator. A *created* id comes from `UniqueId::create`,
//! which runs the server on a thread. A *written* id is a `SECRET@HOST:PORT` that the user supplies, and on which rank
//! 0 listens.

mod callback;
mod discovery;
mod file;
mod polling_ranks;
mod server;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use callback::AllGather;
use discovery::{Discovery, DiscoveryOutcome, ServerLocation};
pub(super) use server::JoinServer;
use ucs::settings::Settings;
use ucs::{Error, Result};
use uct_core::provider::Fabric;

use super::channel::check_worker_address;
use super::launch::JobId;
use super::rank_table::RankInfo;
use super::settings::{FILE, ID};
use super::{Launch, UniqueId, World, deadline_after};
use crate::Driver;

/// How the ranks find each other.
pub(super) enum BootstrapMethod<'a> {
    /// The world has one rank.
    SingleRank,
    /// Through the server that this id names.
    Id(UniqueId),
    /// Through the server whose id rank 0 writes to this rendezvous file.
    File(PathBuf),
    /// Through the application's all-gather.
    Callback(Box<AllGather<'a>>),
}

impl BootstrapMethod<'_> {
    /// Selects the method that the settings name, or else the default rendezvous file of the launcher's job.
    pub fn from_settings(settings: &Settings, launch: &Launch) -> Result<Self> {
        let (id_origin, file_origin) = (settings.raw(&ID).1, settings.raw(&FILE).1);
        match (settings.text(&ID)?, settings.text(&FILE)?) {
            (Some(_), Some(_)) if id_origin == file_origin => {
                Err(settings.reject(&ID, "UCT_BOOTSTRAP_FILE is set too; set only one"))
            }
            (Some(id), _) if id_origin > file_origin => {
                id.parse().map(Self::Id).map_err(|error| settings.reject(&ID, error))
            }
            (_, Some(path)) => Ok(Self::File(path.into())),
            _ if launch.size == 1 => Ok(Self::SingleRank),
            _ => file::get_default_path(launch).map(Self::File),
        }
    }
}

/// A join that [`Bootstrap::start`](super::Bootstrap::start) has begun. It advances only while it is waited for.
///
/// Dropping it withdraws the rank: the other ranks keep waiting, and this process can start to join again.
#[must_use = "a join advances only while it is waited for"]
pub struct PendingJoin {
    state: State,
    local: RankInfo,
    fabric: Result<Fabric>,
    timeout: Duration,
}

enum State {
    /// This rank is looking for the server, or waits for its response.
    Discovering(Box<Discovery>),
    /// This rank is the server.
    Serving(Box<JoinServer>),
    /// The entries of all ranks are known.
    Joined(Vec<RankInfo>),
    /// The world or an error has been returned.
    Finished,
}

impl PendingJoin {
    pub(super) fn start(
        method: BootstrapMethod<'_>,
        local: RankInfo,
        job_id: JobId,
        fabric: Result<Fabric>,
        settings: &Settings,
        timeout: Duration,
    ) -> Result<Self> {
        let discover = |location, job_id| {
            let discovery = Discovery::new(
                location,
                local.clone(),
                job_id,
                settings.clone(),
                deadline_after(timeout),
            );
            State::Discovering(Box::new(discovery))
        };
        let state = match method {
            BootstrapMethod::SingleRank => State::Joined(vec![local.clone()]),
            BootstrapMethod::Callback(mut all_gather) => {
                State::Joined(callback::gather_ranks(&local, &mut all_gather)?)
            }
            BootstrapMethod::Id(id) => discover(ServerLocation::Id(id), job_id),
            BootstrapMethod::File(path) => {
                let alternative = job_id.file_suffix().map(|suffix| {
                    let mut alternative = path.clone();
                    alternative.as_mut_os_string().push(suffix);
                    alternative
                });
                discover(
                    ServerLocation::Files([path].into_iter().chain(alternative).collect()),
                    job_id,
                )
            }
        };
        Ok(Self { state, local, fabric, timeout })
    }

    /// Blocks until all ranks have joined, and adds them as peers of `worker`, which must be the one that started.
    pub fn wait(mut self, worker: &mut impl Driver) -> Result<World> {
        loop {
            if let Some(world) = self.wait_for(worker, Duration::MAX)? {
                return Ok(world);
            }
        }
    }

    /// Like [`wait`](Self::wait), but returns `None` after `timeout`, and can then be called again. With a zero
    /// `timeout` it never blocks, except to resolve a host name or to read the rendezvous file.
    pub fn wait_for(
        &mut self,
        worker: &mut impl Driver,
        timeout: Duration,
    ) -> Result<Option<World>> {
        worker.with(|worker| check_worker_address(worker, &self.local.worker_address.0))?;
        let world = self.wait_for_ranks(deadline_after(timeout)).and_then(|ranks| {
            let Some(ranks) = ranks else { return Ok(None) };
            let (rank, fabric) = (self.local.rank, self.fabric.clone());
            worker.with(|worker| World::new(worker, rank, &ranks, fabric, self.timeout)).map(Some)
        });
        world.map_err(|error| error.with_context("bootstrap"))
    }

    fn wait_for_ranks(&mut self, deadline: Instant) -> Result<Option<Vec<RankInfo>>> {
        loop {
            // An error leaves the state at `Finished`, which closes the sockets and removes the file.
            self.state = match std::mem::replace(&mut self.state, State::Finished) {
                State::Discovering(mut discovery) => match discovery.poll()? {
                    Some(DiscoveryOutcome::Serving(server)) => {
                        self.state = State::Serving(server);
                        continue;
                    }
                    Some(DiscoveryOutcome::Joined(ranks)) => return Ok(Some(ranks)),
                    None => State::Discovering(discovery),
                },
                State::Serving(mut server) => match server.poll()? {
                    Some(ranks) => return Ok(Some(ranks)),
                    None => State::Serving(server),
                },
                State::Joined(ranks) => return Ok(Some(ranks)),
                State::Finished => {
                    return Err(Error::invalid(
                        "pending join",
                        "its result has already been returned",
                    ));
                }
            };
            match &self.state {
                _ if Instant::now() >= deadline => return Ok(None),
                State::Discovering(discovery) => discovery.sleep_until(deadline),
                State::Serving(server) => server.sleep_until(deadline),
                State::Joined(_) | State::Finished => {}
            }
        }
    }
}

impl std::fmt::Debug for PendingJoin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingJoin").field("rank", &self.local.rank).finish_non_exhaustive()
    }
}
