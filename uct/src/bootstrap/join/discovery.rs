//! Finds the bootstrap server of this job and joins through it. Rank 0 becomes that server, unless the id is a created
//! one.
//!
//! A *world* is the set of ranks of one job, like an MPI communicator. A *created* id comes from `UniqueId::create`,
//! which runs the server on a thread. A *written* id is a `SECRET@HOST:PORT` that the user supplies, and on which rank
//! 0 listens.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use ucs::settings::Settings;
use ucs::{Error, Result};

use super::JoinServer;
use super::file::{self, PublishedFile};
use crate::bootstrap::launch::JobId;
use crate::bootstrap::rank_table::RankInfo;
use crate::bootstrap::rpc::{RetryTimer, RpcAttempt, RpcError};
use crate::bootstrap::wire::{self, ByteBuffer, JoinResponse, Request, WireError};
use crate::bootstrap::{GRACE_PERIOD, UniqueId, create_timeout_error};

/// How long rank 0 tries to connect to a server that occupies its file or port, before it concludes there is none.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// How often in a row rank 0 may find its file or port taken by something other than a bootstrap server, such as a
/// dangling link or another program.
const MAX_CONFLICTS: u32 = 2;

/// Where the server's address comes from.
pub enum ServerLocation {
    /// A unique id, which contains the addresses.
    Id(UniqueId),
    /// The rendezvous file. A second path depends on the job id, and is used while another job holds the first.
    Files(Vec<PathBuf>),
}

pub enum DiscoveryOutcome {
    /// This rank has become the server.
    Serving(Box<JoinServer>),
    /// The server has replied with the entries of all ranks.
    Joined(Vec<RankInfo>),
}

/// The non-blocking state machine of one rank's search for the server.
pub struct Discovery {
    location: ServerLocation,
    /// The index of the rendezvous file that is being tried.
    path_index: usize,
    local: RankInfo,
    job_id: JobId,
    settings: Settings,
    deadline: Instant,
    attempt: Option<RpcAttempt>,
    retry_timer: RetryTimer,
    /// Whether the server's latest response was [`JoinResponse::Retry`].
    is_polling: bool,
    /// Why the latest attempt failed, for the timeout error.
    last_failure: String,
    /// The id of another job whose server has been found instead of this job's.
    other_job: Option<JobId>,
    /// Why rank 0 could not bind a written id's port. It is returned unless a bootstrap server holds the port.
    bind_error: Option<Error>,
    /// The number of consecutive conflicts that count towards [`MAX_CONFLICTS`].
    conflict_count: u32,
}

impl Discovery {
    pub fn new(
        location: ServerLocation,
        local: RankInfo,
        job_id: JobId,
        settings: Settings,
        deadline: Instant,
    ) -> Self {
        Self {
            location,
            path_index: 0,
            local,
            job_id,
            settings,
            deadline,
            attempt: None,
            retry_timer: RetryTimer::new(),
            is_polling: false,
            last_failure: "the file does not exist".into(),
            other_job: None,
            bind_error: None,
            conflict_count: 0,
        }
    }

    /// Advances without blocking.
    pub fn poll(&mut self) -> Result<Option<DiscoveryOutcome>> {
        if !self.attempt.as_ref().is_some_and(RpcAttempt::is_connected)
            && self.retry_timer.poll_expired()
        {
            self.cancel_outdated_attempt()?;
            if self.attempt.is_none()
                && let Some(server) = self.start_attempt()?
            {
                return Ok(Some(DiscoveryOutcome::Serving(Box::new(server))));
            }
        }
        if let Some(ranks) = self.poll_attempt()? {
            return Ok(Some(DiscoveryOutcome::Joined(ranks)));
        }
        if Instant::now() >= self.get_effective_deadline() {
            return Err(self.create_timeout_error());
        }
        Ok(None)
    }

    /// Sleeps until [`poll`](Self::poll) may have work, or until `deadline`.
    pub fn sleep_until(&self, deadline: Instant) {
        self.retry_timer
            .sleep_until(self.attempt.as_ref(), deadline.min(self.get_effective_deadline()));
    }

    /// A rank that has reached the server waits a little longer, since the server's response names the missing ranks.
    fn get_effective_deadline(&self) -> Instant {
        let is_connected = self.attempt.as_ref().is_some_and(RpcAttempt::is_connected);
        if is_connected || self.is_polling { self.deadline + GRACE_PERIOD } else { self.deadline }
    }

    /// Returns whether this rank is meant to be the server.
    fn is_server_rank(&self) -> bool {
        self.local.rank == 0 && !matches!(&self.location, ServerLocation::Id(id) if id.is_created())
    }

    /// Cancels an attempt that is still connecting if its file has been replaced, or if it is rank 0's expired probe.
    fn cancel_outdated_attempt(&mut self) -> Result<()> {
        let Some(attempt) = &self.attempt else { return Ok(()) };
        if self.is_server_rank() && attempt.start_time.elapsed() >= PROBE_TIMEOUT {
            let id = attempt.id.clone();
            self.handle_failure(&id, RpcError::Unreachable("no response".into()))?;
        } else if let ServerLocation::Files(paths) = &self.location
            && file::read_id(&paths[self.path_index])?.as_ref() != Some(&attempt.id)
        {
            self.attempt = None;
        }
        Ok(())
    }

    /// Becomes the server, or else starts to connect to the server that the location names, if any.
    fn start_attempt(&mut self) -> Result<Option<JoinServer>> {
        if self.is_server_rank()
            && let Some(server) = self.try_start_server()?
        {
            return Ok(Some(server));
        }
        if let Some(id) = self.find_server_id()? {
            match RpcAttempt::start(id.clone(), &self.settings)? {
                Ok(attempt) => {
                    (self.attempt, self.last_failure) = (Some(attempt), "no response".into())
                }
                Err(error) => self.handle_failure(&id, error)?,
            }
        }
        Ok(None)
    }

    /// Returns `None` if the port or the file is taken. If a second rank 0 of this job holds it, joining that server
    /// as a client reports the duplicate to all ranks.
    fn try_start_server(&mut self) -> Result<Option<JoinServer>> {
        let (listener, file) = match &self.location {
            ServerLocation::Id(id) => match id.bind(&self.settings) {
                Ok(listener) => (listener, None),
                Err(error) => {
                    self.bind_error = Some(error);
                    return Ok(None);
                }
            },
            ServerLocation::Files(paths) => {
                let (id, listener) = UniqueId::bind_random(&self.settings)?;
                let Some(file) = PublishedFile::create(&paths[self.path_index], &id)? else {
                    return Ok(None);
                };
                (listener, Some(file))
            }
        };
        JoinServer::with_local_rank(listener, file, &self.local, self.job_id.clone(), self.deadline)
            .map(Some)
    }

    fn find_server_id(&mut self) -> Result<Option<UniqueId>> {
        let paths = match &self.location {
            ServerLocation::Id(id) => return Ok(Some(id.clone())),
            ServerLocation::Files(paths) => paths,
        };
        if self.is_server_rank() {
            let path = &paths[self.path_index];
            let id = file::read_id(path)?;
            self.conflict_count = if id.is_some() { 0 } else { self.conflict_count + 1 };
            if self.conflict_count == MAX_CONFLICTS {
                return Err(Error::invalid(
                    file::describe_path(path),
                    "the path exists but cannot be opened",
                ));
            }
            return Ok(id);
        }
        // Either file may be stale or another job's, so they are tried in turn.
        for _ in paths {
            self.path_index = (self.path_index + 1) % paths.len();
            if let Some(id) = file::read_id(&paths[self.path_index])? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    fn poll_attempt(&mut self) -> Result<Option<Vec<RankInfo>>> {
        let Some(attempt) = &mut self.attempt else { return Ok(None) };
        let create_request = || {
            wire::encode(&Request::Join {
                rank_info: ByteBuffer(self.local.encode()),
                job_id: self.job_id.clone(),
                timeout: self.deadline.saturating_duration_since(Instant::now()),
            })
        };
        match attempt.poll(create_request) {
            Ok(Some(response)) => self.handle_response(&response),
            Ok(None) => Ok(None),
            Err(error) => {
                let id = attempt.id.clone();
                self.handle_failure(&id, error).map(|()| None)
            }
        }
    }

    fn handle_response(&mut self, response: &[u8]) -> Result<Option<Vec<RankInfo>>> {
        self.attempt = None;
        let response = wire::decode::<Result<JoinResponse, WireError>>(response)??;
        self.is_polling = matches!(response, JoinResponse::Retry);
        match response {
            JoinResponse::Retry => {
                self.last_failure = "the server has not sent the outcome".into();
                Ok(None)
            }
            JoinResponse::Complete(ranks)
                if ranks.iter().map(|info| info.rank).eq(0..self.local.size) =>
            {
                Ok(Some(ranks))
            }
            JoinResponse::Complete(ranks) => {
                let reason = format!(
                    "it has {} entries, expected ranks 0 to {}",
                    ranks.len(),
                    self.local.size - 1
                );
                Err(Error::invalid("malformed rank table", reason))
            }
            JoinResponse::OtherJob(job_id) => {
                (self.other_job, self.conflict_count) = (Some(job_id), 0);
                if self.is_server_rank()
                    && let ServerLocation::Files(paths) = &self.location
                {
                    self.path_index = (self.path_index + 1) % paths.len();
                }
                Ok(None)
            }
        }
    }

    /// Ends the attempt to reach `id`. Returns an error if a retry cannot succeed.
    fn handle_failure(&mut self, id: &UniqueId, error: RpcError) -> Result<()> {
        self.attempt = None;
        self.last_failure = match (error, &self.location) {
            // The server was interrupted, and may be started again.
            (RpcError::Disconnected(reason), _) => reason,
            (
                RpcError::Unreachable(reason) | RpcError::Refused(reason),
                ServerLocation::Files(paths),
            ) => {
                if self.is_server_rank() {
                    // The file is left over from a rank 0 that was killed.
                    file::remove_if_unchanged(&paths[self.path_index], id)?;
                }
                reason
            }
            (RpcError::Unreachable(reason) | RpcError::Refused(reason), _)
                if let Some(error) = self.bind_error.take() =>
            {
                // Another job's server may have exited between the bind and the probe, so the bind is tried again.
                self.conflict_count += 1;
                if self.conflict_count == MAX_CONFLICTS {
                    return Err(error);
                }
                reason
            }
            (RpcError::Refused(reason), _) => {
                return Err(Error::invalid(self.describe_location(), reason));
            }
            (RpcError::Unreachable(reason), _) if id.is_created() => {
                let hint = "a created id serves one world, and only while the process that created it runs";
                return Err(Error::unavailable(self.describe_location(), reason).with_hint(hint));
            }
            (RpcError::Unreachable(reason), _) => reason,
        };
        Ok(())
    }

    fn describe_location(&self) -> String {
        match &self.location {
            ServerLocation::Id(id) => format!("bootstrap server at {}", id.format_endpoints()),
            ServerLocation::Files(paths) => file::describe_path(&paths[0]),
        }
    }

    fn create_timeout_error(&self) -> Error {
        let location = self.describe_location();
        if let Some(other_job) = &self.other_job {
            let reason = format!(
                "the {location} was in use by the job with {other_job}, but this rank has {}",
                self.job_id
            );
            return create_timeout_error(reason)
                .with_hint("to join processes of different jobs, set UCT_RANK and UCT_SIZE");
        }
        let is_created = matches!(&self.location, ServerLocation::Id(id) if id.is_created());
        let subject = if is_created {
            "the creator of the id did not respond"
        } else {
            "rank 0 did not join"
        };
        let error =
            create_timeout_error(format_args!("{subject} ({location}: {})", self.last_failure));
        match self.location {
            ServerLocation::Files(_) => {
                error.with_hint("if the nodes share no directory, set UCT_BOOTSTRAP_ID")
            }
            ServerLocation::Id(_) => error,
        }
    }
}
