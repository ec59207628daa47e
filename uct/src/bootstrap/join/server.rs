//! The bootstrap server. It collects one request from each rank, and then sends each the whole rank table.
//!
//! A rank that disconnects is removed, so that it can join again. The join fails for all ranks when the first rank's
//! timeout expires, so that every rank learns which ones are missing.
//!
//! The server holds as many connections as its descriptor budget allows. The other ranks poll for the outcome.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ucs::{Error, ErrorKind, Interest, Poller, Result};
use uct_tcp::bootstrap::{Connection, DescriptorBudget, Server};

use super::file::PublishedFile;
use super::polling_ranks::PollingRanks;
use crate::bootstrap::launch::JobId;
use crate::bootstrap::rank_table::{RankInfo, RankTable, format_ranks};
use crate::bootstrap::wire::{self, JoinResponse, Request, WireError};
use crate::bootstrap::{GRACE_PERIOD, create_timeout_error, deadline_after};

/// Held connections leave one in this many free descriptors for handshakes and for the rest of the process.
const RESERVE_DIVISOR: u64 = 4;

/// After a duplicate rank or a size mismatch, the server waits this long for each further rank, to send it the error.
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a client may take to read its response.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

/// The maximum number of responses that are being sent at once. Each holds a copy of the rank table.
const MAX_ACTIVE_RESPONSES: usize = 32;

/// How often a response that has filled the socket's send buffer is continued.
const FLUSH_INTERVAL: Duration = Duration::from_millis(1);

/// The poller token of the listener. The token of a client is its rank.
const LISTENER_TOKEN: u64 = u64::MAX;

/// The connection of a rank that waits for its response.
struct Client {
    connection: Connection,
    deadline: Instant,
    /// Whether the client is in this process, which it may terminate as soon as it has its response.
    is_in_process: bool,
}

enum State {
    /// Some ranks have not sent their request yet.
    Collecting,
    /// The join has failed, and ranks that connect until `deadline` get the error.
    Rejecting { error: Error, remaining_count: usize, deadline: Instant },
    /// The responses are being sent, and polling ranks can fetch theirs until `deadline`.
    Responding { outcome: Result<Vec<RankInfo>>, deadline: Instant },
}

pub struct JoinServer {
    state: State,
    /// `None` once no rank needs to connect, so that a rank's next join does not find this server.
    listener: Option<Server>,
    file: Option<PublishedFile>,
    poller: Poller,
    job_id: JobId,
    table: RankTable,
    clients: BTreeMap<usize, Client>,
    budget: DescriptorBudget,
    polling_ranks: PollingRanks,
    /// The deadline of the local rank. `None` for a standalone server, which is not a rank.
    local_deadline: Option<Instant>,
    /// The encoded outcome, which `queued_clients` are waiting to be sent.
    response: Vec<u8>,
    queued_clients: VecDeque<Client>,
    active_responses: Vec<(Connection, Instant)>,
}

impl JoinServer {
    /// Creates the server of a created unique id, which is not a rank itself.
    pub fn standalone(listener: Server) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&listener, LISTENER_TOKEN, Interest::Read)?;
        Ok(Self {
            state: State::Collecting,
            listener: Some(listener),
            file: None,
            poller,
            job_id: JobId::default(),
            table: RankTable::default(),
            clients: BTreeMap::new(),
            budget: DescriptorBudget::measure(RESERVE_DIVISOR),
            polling_ranks: PollingRanks::default(),
            local_deadline: None,
            response: Vec::new(),
            queued_clients: VecDeque::new(),
            active_responses: Vec::new(),
        })
    }

    /// Creates the server of rank 0, which `local` describes. `file` is removed when the listener closes.
    pub fn with_local_rank(
        listener: Server,
        file: Option<PublishedFile>,
        local: &RankInfo,
        job_id: JobId,
        deadline: Instant,
    ) -> Result<Self> {
        let mut server =
            Self { file, job_id, local_deadline: Some(deadline), ..Self::standalone(listener)? };
        if let Err(error) = server.table.insert(local.clone()) {
            server.start_rejecting(error, 0);
        }
        Ok(server)
    }

    /// Serves until a join succeeds or fails for good, or until no rank has been connected for `idle_timeout`.
    pub fn run_standalone(mut self, idle_timeout: Duration) {
        let (mut idle_deadline, mut has_had_client) = (deadline_after(idle_timeout), false);
        loop {
            let was_idle = self.is_idle();
            // The ranks report the outcome. After a timeout the listener stays open, so that they can try again.
            let is_finished = !matches!(self.poll(), Ok(None));
            if is_finished && self.listener.is_none() {
                return;
            }
            if is_finished || !was_idle || !self.is_idle() {
                (idle_deadline, has_had_client) = (deadline_after(idle_timeout), true);
            } else if Instant::now() >= idle_deadline {
                break;
            }
            self.sleep_until(if self.is_idle() {
                idle_deadline
            } else {
                deadline_after(Duration::MAX)
            });
        }
        if !has_had_client {
            tracing::warn!(
                "a created unique id has expired, because no rank used it within UCT_BOOTSTRAP_TIMEOUT ({idle_timeout:?})"
            );
        }
    }

    fn is_idle(&self) -> bool {
        matches!(self.state, State::Collecting)
            && self.clients.is_empty()
            && self.polling_ranks.is_empty()
    }

    /// Advances without blocking. Returns the outcome once every client has been sent it.
    pub fn poll(&mut self) -> Result<Option<Vec<RankInfo>>> {
        while !matches!(self.state, State::Responding { .. }) || !self.polling_ranks.is_empty() {
            let request =
                self.listener.as_mut().and_then(|listener| listener.accept(Instant::now()));
            // A rank that tries again has closed its earlier connection before it opened the new one.
            self.remove_disconnected_clients();
            let is_drained = request.is_none();
            if let Some((connection, request)) = request {
                self.handle_request(connection, &request);
            }
            self.check_completion(is_drained);
            // Each response that is sent frees a descriptor for the next request.
            self.flush_responses();
            if is_drained {
                break;
            }
        }
        if !self.flush_responses() || !self.polling_ranks.is_empty() {
            return Ok(None);
        }
        match std::mem::replace(&mut self.state, State::Collecting) {
            State::Responding { outcome, .. } => outcome.map(Some),
            state => {
                self.state = state;
                Ok(None)
            }
        }
    }

    /// Sleeps until [`poll`](Self::poll) may have work, or until `deadline`.
    pub fn sleep_until(&self, deadline: Instant) {
        let deadline = self.next_deadline().map_or(deadline, |next| next.min(deadline));
        let timeout = deadline.saturating_duration_since(Instant::now());
        if self.active_responses.is_empty() {
            ucs::wait_readable(&self.poller, Some(timeout));
        } else {
            std::thread::sleep(timeout.min(FLUSH_INTERVAL));
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        match self.state {
            State::Collecting => {
                let deadlines = self.clients.values().map(|client| client.deadline);
                deadlines
                    .chain(self.polling_ranks.first_deadline())
                    .chain(self.local_deadline)
                    .min()
            }
            State::Rejecting { deadline, .. } => Some(deadline),
            State::Responding { deadline, .. } => {
                (!self.polling_ranks.is_empty()).then_some(deadline)
            }
        }
    }

    /// A client sends nothing after its request, so a readable connection has been closed.
    fn remove_disconnected_clients(&mut self) {
        let mut events = Vec::new();
        loop {
            self.poller.poll(&mut events);
            events.retain(|event| event.token != LISTENER_TOKEN);
            if events.is_empty() {
                return;
            }
            events.iter().for_each(|event| self.remove_client(event.token as usize));
        }
    }

    fn remove_client(&mut self, rank: usize) {
        if let Some(client) = self.clients.remove(&rank) {
            self.poller.remove(&client.connection);
            self.table.remove(rank);
        }
    }

    fn handle_request(&mut self, connection: Connection, request: &[u8]) {
        let (info, timeout) = match wire::decode(request) {
            Ok(Request::Join { job_id, .. }) if job_id.conflicts_with(&self.job_id) => {
                let response = Ok::<_, WireError>(JoinResponse::OtherJob(self.job_id.clone()));
                return self.start_response(connection, &wire::encode(&response));
            }
            Ok(Request::Join { rank_info, timeout, .. }) => {
                (RankInfo::decode(&rank_info.0), timeout)
            }
            Ok(Request::WorkerAddress) => {
                let error = Error::invalid("server", "a bootstrap server is not a listener");
                return self.start_response(connection, &wire::encode_error(error));
            }
            Err(error) => (Err(error), Duration::ZERO),
        };
        if let State::Rejecting { error, remaining_count, deadline } = &mut self.state {
            (*remaining_count, *deadline) =
                (remaining_count.saturating_sub(1), Instant::now() + LINGER_TIMEOUT);
            let response = wire::encode_error(error.clone());
            return self.start_response(connection, &response);
        }
        if let State::Responding { .. } = self.state {
            return self.handle_late_request(connection, info);
        }
        let admitted =
            info.and_then(|info| self.admit_rank(&connection, info, deadline_after(timeout)));
        match admitted {
            Ok(Some((rank, is_in_process))) => {
                self.clients.insert(
                    rank,
                    Client { connection, deadline: deadline_after(timeout), is_in_process },
                );
            }
            Ok(None) => self.request_retry(connection),
            Err(error) => {
                self.start_response(connection, &wire::encode_error(error.clone()));
                self.start_rejecting(error, 1);
            }
        }
    }

    /// Adds `info` to the table. Returns its rank and whether it is in this process, or `None` if it must poll.
    fn admit_rank(
        &mut self,
        connection: &Connection,
        info: RankInfo,
        deadline: Instant,
    ) -> Result<Option<(usize, bool)>> {
        let (rank, is_in_process) = (info.rank, info.pid == std::process::id());
        if self.polling_ranks.release_rank(&info) {
            self.table.remove(rank);
        }
        // The close of this worker's earlier connection may still be in transit.
        if self.table.get(rank).is_some_and(|other| other.worker_address == info.worker_address) {
            self.remove_client(rank);
        }
        let worker_address = info.worker_address.0.clone();
        self.table.insert(info)?;
        if !is_in_process && !self.budget.contains(connection) {
            self.polling_ranks.insert(rank, worker_address, deadline);
            return Ok(None);
        }
        self.poller.add(connection, rank as u64, Interest::Read)?;
        Ok(Some((rank, is_in_process)))
    }

    /// Handles a request that arrives after the outcome is decided. Only a polling rank of this join gets the outcome.
    fn handle_late_request(&mut self, connection: Connection, info: Result<RankInfo>) {
        if !info.is_ok_and(|info| self.polling_ranks.remove_worker(&info)) {
            return self.request_retry(connection);
        }
        self.queued_clients.push_front(Client {
            connection,
            deadline: Instant::now(),
            is_in_process: false,
        });
        if self.polling_ranks.is_empty() {
            self.stop_listening();
        }
    }

    fn request_retry(&mut self, connection: Connection) {
        self.start_response(connection, &wire::encode(&Ok::<_, WireError>(JoinResponse::Retry)));
    }

    /// Fails the join, but keeps listening so that late ranks get `error` and not a timeout. `rejected_count` clients
    /// have been sent it already.
    fn start_rejecting(&mut self, error: Error, rejected_count: usize) {
        let known_count =
            self.clients.len() + rejected_count + usize::from(self.local_deadline.is_some());
        let remaining_count = self.table.size().saturating_sub(known_count);
        // The polling ranks get the error as late ranks do.
        self.polling_ranks = PollingRanks::default();
        self.queue_response(wire::encode_error(error.clone()));
        self.state =
            State::Rejecting { error, remaining_count, deadline: Instant::now() + LINGER_TIMEOUT };
    }

    /// Decides the outcome if all ranks have joined or, once no request is left to accept, a deadline has passed.
    fn check_completion(&mut self, is_drained: bool) {
        let is_past_deadline = |server: &Self| {
            is_drained && server.next_deadline().is_some_and(|deadline| Instant::now() >= deadline)
        };
        if matches!(self.state, State::Collecting)
            && (self.table.is_complete() || is_past_deadline(self))
        {
            self.polling_ranks
                .remove_expired()
                .into_iter()
                .for_each(|rank| self.table.remove(rank));
        }
        let has_expired = is_past_deadline(self);
        let outcome = match &self.state {
            State::Collecting if self.table.is_complete() => {
                Ok(std::mem::take(&mut self.table).into_entries())
            }
            State::Collecting if has_expired => {
                let missing = format_ranks(std::mem::take(&mut self.table).missing_ranks());
                Err(create_timeout_error(format_args!("{missing} did not join")))
            }
            State::Rejecting { error, remaining_count, .. }
                if has_expired || *remaining_count == 0 =>
            {
                Err(error.clone())
            }
            State::Responding { .. } if has_expired => return self.stop_listening(),
            _ => return,
        };
        let response = outcome.clone().map(JoinResponse::Complete).map_err(WireError::from);
        self.queue_response(wire::encode(&response));
        let now = Instant::now();
        let limit = if outcome.is_ok() {
            self.local_deadline.map(|deadline| deadline + GRACE_PERIOD)
        } else {
            Some(now + RESPONSE_TIMEOUT)
        };
        let deadline =
            self.polling_ranks.last_deadline().into_iter().chain(limit).min().unwrap_or(now);
        self.state = State::Responding { outcome, deadline };
        if self.polling_ranks.is_empty() {
            self.stop_listening();
        }
    }

    /// Ends the wait for polling ranks, and closes the listener unless the ranks can use it to join again.
    fn stop_listening(&mut self) {
        let is_timeout = matches!(&self.state, State::Responding { outcome: Err(error), .. } if error.kind() == ErrorKind::TimedOut);
        (self.file, self.polling_ranks) = (None, PollingRanks::default());
        if self.local_deadline.is_some() || !is_timeout {
            self.listener.take().inspect(|listener| self.poller.remove(listener));
        }
    }

    /// Queues `response` for all clients, those in this process last.
    fn queue_response(&mut self, response: Vec<u8>) {
        let mut clients: Vec<_> = std::mem::take(&mut self.clients).into_values().collect();
        clients.iter().for_each(|client| self.poller.remove(&client.connection));
        clients.sort_by_key(|client| client.is_in_process);
        self.queued_clients.extend(clients);
        self.response = response;
    }

    /// A client that has disconnected is not an error here. The other ranks detect it when they first use it.
    fn start_response(&mut self, mut connection: Connection, response: &[u8]) {
        if connection.enqueue(response).and_then(|()| connection.try_flush()) == Ok(false) {
            self.active_responses.push((connection, Instant::now() + RESPONSE_TIMEOUT));
        }
    }

    /// Continues the responses without blocking. Returns whether all have been sent.
    fn flush_responses(&mut self) -> bool {
        let now = Instant::now();
        self.active_responses.retain_mut(|(connection, deadline)| {
            connection.try_flush() == Ok(false) && now < *deadline
        });
        let response = std::mem::take(&mut self.response);
        while let Some(client) = self.queued_clients.pop_front_if(|client| {
            if client.is_in_process {
                self.active_responses.is_empty() && self.polling_ranks.is_empty()
            } else {
                self.active_responses.len() < MAX_ACTIVE_RESPONSES
            }
        }) {
            self.start_response(client.connection, &response);
        }
        self.response = response;
        self.active_responses.is_empty()
    }
}
