//! The worker: the facade through which one thread uses connections and operations. Each method delegates to the module
//! that owns the state.
//!
//! - This file: creating and closing a worker, and its peers.
//! - `operations`: posting messages, puts, gets, atomics and flushes.
//! - `completion`: progress, waits, cancellation and the completion queue.

mod completion;
#[cfg(all(test, feature = "shm", feature = "tcp"))]
mod cost_tests;
mod operations;
#[cfg(all(test, feature = "shm", feature = "tcp"))]
mod tests;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ucs::settings::Settings;
use ucs::{Error, ErrorKind, Result};
use uct_core::{Features, MemoryType, MemoryTypes};

use crate::connection::{Connection, Operation, Ownership, Stage, close, scheduler, teardown};
use crate::engine::{Engine, State};
use crate::memory::{BouncePool, LocalBuffer};
use crate::progress::{self, PollSet};
use crate::proto::selection;
use crate::request::{Kind, Mailbox, RequestPool, withdraw};
use crate::tag::active::HandlerTable;
use crate::tag::budget::UnexpectedBudget;
use crate::wireup::{ADDRESS_FORMAT, LocalConfig, WorkerAddress, handshake, keys, routes};
use crate::{Choice, Context, Counters, Driver, Failure, Peer, ProtocolRange, RemoteKey, Request};

/// Sends and receives for one thread at a time. Data moves only inside its calls: see [`progress`](Self::progress), and
/// [`Handle`](crate::Handle) for a thread that makes them.
///
/// Dropping it [closes](Self::close) it, within `UCT_CLOSE_TIMEOUT`.
pub struct Worker {
    pub(crate) engine: Engine,
    pub(crate) handlers: HandlerTable,
}

impl Worker {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        let mut interfaces = PollSet::new()?;
        let state = State {
            context: context.clone(),
            config: LocalConfig::open(context, &mut interfaces)?,
            connections: Default::default(),
            fragments: Default::default(),
            requests: RequestPool::new(Mailbox::new(context, interfaces.waker())),
            bounce_pool: BouncePool::new(context),
            matcher: Default::default(),
            budget: UnexpectedBudget::new(context.0.policy.unexpected_limit),
            stall_monitor: Default::default(),
            close: Default::default(),
            ended_peers: Default::default(),
            withdrawn_reads: Vec::new(),
            blocking_reads: Vec::new(),
            copying_connections: Vec::new(),
            timers: Default::default(),
            deferred_work: VecDeque::new(),
            is_grouping: false,
            has_unreported_completions: false,
        };
        Ok(Self { engine: Engine { interfaces, state }, handlers: HandlerTable::default() })
    }

    /// Returns what a peer needs to reach this worker over any transport. Whoever has it can connect, so give it only
    /// to the peers.
    pub fn address(&self) -> &[u8] {
        &self.engine.state.config.address
    }

    /// Returns the context that the worker belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.engine.state.context
    }

    /// Returns the peer with this [address](Self::address). It connects on first use, and the other side need not add
    /// this one. Adding an address again returns the same peer, or a new one once that has ended or been removed.
    #[doc(alias = "ep_create")]
    pub fn add_peer(&mut self, address: &[u8]) -> Result<Peer> {
        let (state, address) =
            (&mut self.engine.state, Arc::<WorkerAddress>::new(ADDRESS_FORMAT.decode(address)?));
        // A peer that has connected and ended unnoticed may have left messages.
        let known =
            state.connections.find_worker(address.worker_id).filter(|connection| match connection
                .ownership
            {
                Ownership::Implicit => {
                    !connection.is_ended() || connection.matching.unexpected_count > 0
                }
                Ownership::Added => !connection.is_ended(),
                Ownership::Removed => false,
            });
        let peer = known
            .map(|connection| connection.handle)
            .unwrap_or_else(|| handshake::insert_connection(state, address, None));
        state.connections[peer].ownership = Ownership::Added;
        Ok(peer)
    }

    /// Returns a secondary connection to the peer with this address, such as a QP for one channel. `settings`, which can
    /// choose its transport, device, port or GID, override the context's.
    ///
    /// It has its own order and counters. At both ends its messages match as those of [`add_peer`](Self::add_peer)'s
    /// peer do, and it ends when that one does.
    pub fn add_peer_with(&mut self, address: &[u8], settings: &Settings) -> Result<Peer> {
        let (Engine { interfaces, state }, address) =
            (&mut self.engine, Arc::<WorkerAddress>::new(ADDRESS_FORMAT.decode(address)?));
        let (policy, candidates) =
            state.config.apply_overrides(&state.context, interfaces, settings)?;
        let known = state
            .connections
            .find_worker(address.worker_id)
            .filter(|primary| !primary.is_ended() && !primary.is_removed());
        let primary = known
            .map(|primary| primary.handle)
            .unwrap_or_else(|| handshake::insert_connection(state, address.clone(), None));
        let peer = state.connections.insert(address, Some(primary), policy, candidates);
        state.connections[peer].ownership = Ownership::Added;
        Ok(peer)
    }

    /// Sets what errors call a peer, such as `rank 3`.
    pub fn name_peer(&mut self, peer: Peer, name: impl Into<String>) {
        if let Some(connection) = self.engine.state.connections.get_mut(peer) {
            connection.name = name.into();
        }
    }

    /// Returns the name of `peer` in error messages, which [`Self::name_peer`] sets.
    pub fn get_peer_name(&self, peer: Peer) -> String {
        self.engine.state.connections.get_name(peer)
    }

    /// Returns every peer that has been added or has connected by itself, and has neither ended nor been removed.
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        let is_listed = |connection: &&Connection| match connection.ownership {
            Ownership::Implicit => {
                connection.primary == connection.handle && !connection.is_ended()
            }
            Ownership::Added => !connection.is_ended(),
            Ownership::Removed => false,
        };
        self.engine.state.connections.iter().filter(is_listed).map(|connection| connection.handle)
    }

    /// Starts to connect now rather than on first use. Only a connected peer's death is noticed.
    pub fn connect(&mut self, peer: Peer) -> Result<(), Failure> {
        handshake::connect(&mut self.engine, peer)
    }

    /// As [`connect`](Self::connect), with a request that completes when the connection is open.
    pub fn start_connect(&mut self, peer: Peer) -> Result<Request, Failure> {
        scheduler::submit(
            &mut self.engine,
            peer,
            (Kind::Other, 0),
            LocalBuffer::default(),
            Operation::Connect,
        )
    }

    /// Returns whether the connection to `peer` is open.
    pub fn is_connected(&self, peer: Peer) -> bool {
        self.engine.state.connections.get_visible(peer).is_some_and(Connection::is_open)
    }

    /// Fails with the reason if the connection to `peer` has ended. The code is `PeerClosed` if the peer has ended it
    /// on purpose, and `PeerLost` if the peer has died or been cut off.
    #[inline]
    pub fn check(&self, peer: Peer) -> Result<(), Failure> {
        match self.engine.state.connections.get_visible(peer).map(|connection| &connection.stage) {
            Some(Stage::Ended(failure)) => Err(failure.clone()),
            Some(_) => Ok(()),
            None => Err(self.engine.state.connections.create_unknown_peer_failure(peer)),
        }
    }

    /// Returns the next peer that has ended since the last call, with the reason. The latest 4,096 are kept.
    #[doc(alias = "err_handler")]
    pub fn next_ended(&mut self) -> Option<(Peer, Failure)> {
        self.engine.state.ended_peers.pop()
    }

    /// Returns the traffic between this worker and `peer`.
    pub fn counters(&self, peer: Peer) -> Option<Counters> {
        let Connection { lanes, counters, .. } = self.engine.state.connections.get_visible(peer)?;
        let emulated = lanes.iter().map(|lane| {
            self.engine.interfaces[lane.endpoint.interface].emulated_bytes(lane.endpoint.endpoint)
        });
        Some(Counters {
            emulated_bytes: counters.emulated_bytes + emulated.sum::<u64>(),
            ..*counters
        })
    }

    /// Returns the transport for the peer's memory of type `memory`; messages use that of host memory. It does not
    /// connect, so until the peer has been used the result is the transport that is tried first.
    pub fn choice(&self, peer: Peer, memory: MemoryType) -> Result<Choice> {
        let connection = self
            .engine
            .state
            .connections
            .get_visible(peer)
            .ok_or_else(|| self.engine.state.connections.create_unknown_peer_failure(peer))?;
        Ok(routes::describe_choice(&self.engine, connection, memory))
    }

    /// Lists which protocol runs for which operation, memory and length, on each transport that carries messages. GPU
    /// memory is taken to be mappable over the transports that stay on one host.
    pub fn protocol_table(&self) -> Vec<ProtocolRange> {
        let interfaces = || {
            self.engine
                .state
                .config
                .candidates
                .data
                .iter()
                .map(|&index| &self.engine.interfaces[index])
        };
        let has_gpu =
            interfaces().any(|interface| interface.capabilities().memory == MemoryTypes::GPU);
        let mut rows = Vec::<ProtocolRange>::new();
        for interface in
            interfaces().filter(|interface| interface.capabilities().has(Features::MESSAGES))
        {
            let resource = interface.resource();
            if rows.iter().all(|row| row.transport != resource.transport) {
                rows.extend(selection::list_protocols(
                    &resource.transport,
                    interface.capabilities(),
                    has_gpu,
                    has_gpu && !resource.network,
                ));
            }
        }
        rows
    }

    /// Opens the [key](crate::Region::key) of one of `peer`'s regions. It makes progress until the peer is connected
    /// and has handed over what the transport needs, for which the peer must make progress too.
    #[doc(alias = "rkey_unpack")]
    pub fn unpack(
        &mut self,
        peer: Peer,
        key: &[u8],
        timeout: Option<Duration>,
    ) -> Result<RemoteKey> {
        self.wait_until(timeout, |worker| worker.try_unpack(peer, key).transpose()).unwrap_or_else(
            || {
                let cause = format_args!(
                    "unpacking its key needs it to make progress: timeout={:?}",
                    timeout.unwrap_or_default()
                );
                Err(Error::new(ErrorKind::TimedOut, self.get_peer_name(peer), cause))
            },
        )
    }

    /// As [`unpack`](Self::unpack), without waiting. `None` means not yet: make progress, and call it again.
    pub fn try_unpack(&mut self, peer: Peer, key: &[u8]) -> Result<Option<RemoteKey>> {
        keys::try_unpack(&mut self.engine, peer, key)
    }

    /// Ends the connection to `peer` at once: its operations fail, and the peer sees the connection close. Messages
    /// that have arrived can still be received. To lose nothing, use [`remove_peer`](Self::remove_peer) instead.
    pub fn abort(&mut self, peer: Peer) {
        // The teardown polls the interfaces, which must not write the target of a dropped receive.
        withdraw::deliver_mail(&mut self.engine);
        teardown::abort(&mut self.engine, peer);
        // A transport closes an aborted endpoint in its next poll.
        progress::run_progress(&mut self.engine, false);
    }

    /// Forgets `peer`, and returns at once. The receives that name it fail, and its unreceived messages are dropped.
    ///
    /// What was posted to it is still delivered, in later progress calls and within `UCT_CLOSE_TIMEOUT`. It also
    /// [releases idle GPU memory](Context::release_idle_memory), such as that of a dead peer.
    pub fn remove_peer(&mut self, peer: Peer) {
        close::remove_peer(&mut self.engine, peer);
        self.context().release_idle_memory();
    }

    /// Waits until the peers have all that was sent to them, for at most `timeout`, and ends every connection. A
    /// rendezvous message has been delivered once it has been received.
    ///
    /// It fails if a send could not be delivered, and no request has reported that. The error names the peers and the
    /// counts. [`Driver::close_peers`] does the same for a worker that is shared or is to be used again.
    pub fn close(mut self, timeout: Duration) -> Result<()> {
        self.close_peers(timeout)
    }

    /// As [`close`](Self::close), without blocking. The worker can be used again once the request is done.
    pub fn start_close(&mut self, timeout: Duration) -> Request {
        close::start_worker_close(&mut self.engine, timeout)
    }

    /// Returns `false` in a forked child, which must leave its parent's connections alone.
    pub(crate) fn is_in_owner_process(&self) -> bool {
        self.engine.state.requests.notifier.mailbox.is_in_owner_process()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A handler must not run while its worker is being dropped.
        drop(std::mem::take(&mut self.handlers));
        if self.is_in_owner_process()
            && let Err(error) = self.close_peers(self.context().0.policy.close_timeout)
        {
            tracing::warn!("{error}");
        }
    }
}

/// The descriptor is readable when there may be work, after [`Worker::arm`].
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.engine.interfaces.as_fd()
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker").field("peers", &self.peers().count()).finish_non_exhaustive()
    }
}
