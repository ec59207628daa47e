//! The table of a worker's connections.
//!
//! A connection has *ended* once it has been closed or aborted, or has failed. A worker has one *primary* connection to
//! each peer. Any further one, such as `add_peer_with` opens, is *secondary*: its messages are matched as the
//! primary's, and it ends with the primary.
//!
//! A *removed* connection is one that the program has released, and that is *draining* while it still delivers sends.
//! To *reap* is to free the ended connections that peers opened and the program never added.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use uct_core::handle_table::HandleTable;
use uct_core::{Endpoint, OpError};

use super::{Connection, EndpointRef, Ownership, Peer, Reply, Stage, WireupState};
use crate::Failure;
use crate::request::{Entry, Phase};
use crate::settings::Policy;
use crate::wireup::{Candidates, WorkerAddress};

/// Reaping scans the request pool, so it waits for one candidate per this many entries.
const ENTRIES_PER_REAP_CANDIDATE: usize = 64;

/// How many freed connections keep the reason why they ended.
const MAX_REAPED_FAILURES: usize = 4096;

#[derive(Default)]
pub(crate) struct Connections {
    table: HandleTable<Connection>,
    /// The newest primary connection to each worker, by worker id.
    by_worker_id: HashMap<u64, Peer>,
    /// The primary connections that have been removed and have not ended, by worker id, oldest first.
    draining: HashMap<u64, Vec<Peer>>,
    /// The connection of each endpoint, by interface and endpoint index.
    by_endpoint: Vec<Vec<Option<(Endpoint, Peer)>>>,
    /// The connections that have something to send.
    scheduled: Vec<Peer>,
    /// The ended connections that the program has not added, and that have no unexpected message.
    reap_candidates: HashSet<Peer>,
    new_reap_candidate_count: usize,
    /// Why the most recently reaped connections ended, oldest first. The program can still hold their handles.
    reaped_failures: VecDeque<(Peer, Failure)>,
}

impl Connections {
    /// Inserts an idle connection, which is a secondary one if there is a `primary`.
    pub fn insert(
        &mut self,
        address: Arc<WorkerAddress>,
        primary: Option<Peer>,
        policy: Policy,
        candidates: Arc<Candidates>,
    ) -> Peer {
        let name = primary
            .map_or_else(|| format!("peer {}", address.name), |primary| self[primary].name.clone());
        let worker_id = address.worker_id;
        let wireup = WireupState { address, candidates, ..WireupState::default() };
        let handle =
            Peer(self.table.insert(Connection { name, policy, wireup, ..Connection::default() }));
        (self[handle].handle, self[handle].primary) = (handle, primary.unwrap_or(handle));
        match primary {
            Some(primary) => self[primary].secondaries.push(handle),
            None => _ = self.by_worker_id.insert(worker_id, handle),
        }
        handle
    }

    /// Returns the newest primary connection to the worker with `worker_id`.
    pub fn find_worker(&self, worker_id: u64) -> Option<&Connection> {
        self.get(*self.by_worker_id.get(&worker_id)?)
    }

    /// Returns the oldest primary connection to the worker with `worker_id` that has been removed and has not ended.
    pub fn find_draining(&self, worker_id: u64) -> Option<Peer> {
        self.draining.get(&worker_id)?.first().copied()
    }

    /// Marks a live connection as removed.
    pub fn mark_removed(&mut self, peer: Peer) {
        self[peer].ownership = Ownership::Removed;
        if self[peer].primary == peer {
            self.draining.entry(self[peer].wireup.address.worker_id).or_default().push(peer);
        }
    }

    /// Frees a connection that has ended.
    pub fn remove(&mut self, peer: Peer) {
        let Some(connection) = self.table.remove(peer.0) else { return };
        let worker_id = connection.wireup.address.worker_id;
        if self.by_worker_id.get(&worker_id) == Some(&peer) {
            self.by_worker_id.remove(&worker_id);
        }
        if let Some(draining) = self.draining.get_mut(&worker_id) {
            draining.retain(|&other| other != peer);
            if draining.is_empty() {
                self.draining.remove(&worker_id);
            }
        }
    }

    /// Lists a connection for [`reap`](Self::reap), if it has ended and the program can no longer ask for it.
    #[inline]
    pub fn mark_reapable(&mut self, peer: Peer) {
        if self.get(peer).is_some_and(is_reapable) && self.reap_candidates.insert(peer) {
            self.new_reap_candidate_count += 1;
        }
    }

    /// Frees the listed connections, except those whose message a receive holds and could still put back.
    pub fn reap(&mut self, entries: &[Entry]) {
        if self.new_reap_candidate_count * ENTRIES_PER_REAP_CANDIDATE <= entries.len() {
            return;
        }
        self.new_reap_candidate_count = 0;
        let in_use = entries.iter().filter(|entry| entry.phase != Phase::Free);
        let senders: HashSet<_> = in_use.map(|entry| entry.sender).collect();
        for peer in Vec::from_iter(self.reap_candidates.extract_if(|peer| !senders.contains(peer)))
        {
            if let Some(Connection { stage: Stage::Ended(failure), .. }) =
                self.get(peer).filter(|connection| is_reapable(connection))
            {
                self.reaped_failures.push_back((peer, failure.clone()));
                self.remove(peer);
            }
        }
        self.reaped_failures
            .drain(..self.reaped_failures.len().saturating_sub(MAX_REAPED_FAILURES));
    }

    /// Returns the failure of an operation on a `peer` that has no visible connection.
    #[cold]
    pub fn create_unknown_peer_failure(&self, peer: Peer) -> Failure {
        match self.reaped_failures.iter().rfind(|(reaped, _)| *reaped == peer) {
            Some((_, failure)) => failure.clone(),
            None => Failure::new(
                OpError::Disconnected,
                format_args!(
                    "peer={:#x} has been removed, or belongs to another worker",
                    peer.to_bits()
                ),
            ),
        }
    }

    #[inline]
    pub fn get(&self, peer: Peer) -> Option<&Connection> {
        self.table.get(peer.0)
    }

    #[inline]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.table.get_mut(peer.0)
    }

    /// Returns a connection unless the program has removed it.
    pub fn get_visible(&self, peer: Peer) -> Option<&Connection> {
        self.get(peer).filter(|connection| !connection.is_removed())
    }

    #[inline]
    pub fn get_open(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.get_mut(peer).filter(|connection| connection.is_open())
    }

    /// Returns a connection that has not ended, or the reason why it has.
    pub fn get_live(&mut self, peer: Peer) -> Result<&mut Connection, Failure> {
        match self.get(peer) {
            Some(Connection { stage: Stage::Ended(failure), .. }) => Err(failure.clone()),
            Some(_) => Ok(&mut self[peer]),
            None => Err(self.create_unknown_peer_failure(peer)),
        }
    }

    /// Returns a connection that accepts the program's operations: it is live, and not closing.
    pub fn get_usable(&mut self, peer: Peer) -> Result<&mut Connection, Failure> {
        if self.get_live(peer)?.is_removed() {
            return Err(self.create_unknown_peer_failure(peer));
        }
        match &mut self[peer] {
            connection if connection.closing.is_some() => Err(connection
                .create_failure(OpError::Aborted, "the worker is closing")
                .with_closed_worker()),
            connection => Ok(connection),
        }
    }

    /// Returns a connection on which an operation can go straight to the transport, with its message lane.
    #[inline(always)]
    pub fn get_ready(&mut self, peer: Peer) -> Option<(EndpointRef, &mut Connection)> {
        let connection = self.get_mut(peer)?;
        Some((connection.ready_lane?, connection))
    }

    /// Counts the failure of an operation on the connection `peer`.
    #[cold]
    pub fn count_failure(&mut self, peer: Peer, failure: &Failure) {
        if let Some(connection) = self.get_mut(peer) {
            connection.counters.errors += u64::from(failure.code() != OpError::Cancelled);
        }
    }

    /// Returns what errors call a peer.
    pub fn get_name(&self, peer: Peer) -> String {
        self.get(peer).map_or_else(|| format!("{peer:?}"), |connection| connection.name.clone())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.table.iter().map(|(_, connection)| connection)
    }

    /// Makes the current or next progress call run the connection's queues.
    pub fn schedule(&mut self, peer: Peer) {
        if self
            .get_mut(peer)
            .is_some_and(|connection| !std::mem::replace(&mut connection.is_scheduled, true))
        {
            self.scheduled.push(peer);
        }
    }

    #[inline]
    pub fn has_scheduled(&self) -> bool {
        !self.scheduled.is_empty()
    }

    pub fn pop_scheduled(&mut self) -> Option<Peer> {
        let peer = self.scheduled.pop()?;
        if let Some(connection) = self.get_mut(peer) {
            connection.is_scheduled = false;
        }
        Some(peer)
    }

    /// Queues a protocol message on an open connection. It goes ahead of the program's operations.
    pub fn send_reply(&mut self, peer: Peer, reply: impl Into<Reply>) {
        self[peer].send_queue.replies.push_back(reply.into());
        self[peer].ready_lane = None;
        self.schedule(peer);
    }

    /// Routes the events of `endpoint` to `peer`.
    pub fn bind(&mut self, EndpointRef { interface, endpoint }: EndpointRef, peer: Peer) {
        if self.by_endpoint.len() <= interface {
            self.by_endpoint.resize(interface + 1, Vec::new());
        }
        let bindings = &mut self.by_endpoint[interface];
        if bindings.len() <= endpoint.index() {
            bindings.resize(endpoint.index() + 1, None);
        }
        bindings[endpoint.index()] = Some((endpoint, peer));
    }

    pub fn unbind(&mut self, endpoint: EndpointRef) -> Option<Peer> {
        let peer = self.get_bound_peer(endpoint)?;
        self.by_endpoint[endpoint.interface][endpoint.endpoint.index()] = None;
        Some(peer)
    }

    /// Returns the connection that `endpoint` belongs to, which has not ended.
    #[inline]
    pub fn get_bound_peer(&self, EndpointRef { interface, endpoint }: EndpointRef) -> Option<Peer> {
        let (bound, peer) = (*self.by_endpoint.get(interface)?.get(endpoint.index())?)?;
        (bound == endpoint).then_some(peer)
    }
}

#[inline]
fn is_reapable(connection: &Connection) -> bool {
    connection.is_ended()
        && connection.ownership == Ownership::Implicit
        && connection.matching.unexpected_count == 0
}

/// Accesses a connection whose handle is known to be live.
impl std::ops::Index<Peer> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, peer: Peer) -> &Connection {
        debug_assert!(self.get(peer).is_some(), "stale connection handle: {peer:?}");
        &self.table[peer.index()]
    }
}

impl std::ops::IndexMut<Peer> for Connections {
    #[inline]
    fn index_mut(&mut self, peer: Peer) -> &mut Connection {
        debug_assert!(self.get(peer).is_some(), "stale connection handle: {peer:?}");
        &mut self.table[peer.index()]
    }
}
