//! The state behind a [`Worker`](crate::Worker). Each field belongs to the module that defines its type.

use std::collections::VecDeque;
use std::fmt::Display;

use uct_core::OpError;

use crate::connection::close::CloseState;
use crate::connection::{Connections, EndedPeers};
use crate::memory::BouncePool;
use crate::progress::{DeferredWork, PollSet, Timers};
use crate::proto::rndv::pipeline::Fragments;
use crate::request::RequestPool;
use crate::tag::budget::UnexpectedBudget;
use crate::tag::matcher::Matcher;
use crate::tag::stall::StallMonitor;
use crate::wireup::LocalConfig;
use crate::{Context, Failure, Peer, RequestId};

/// A worker's interfaces and protocol state. Code that posts on any interface takes the whole engine.
pub(crate) struct Engine {
    /// Declared first, so that the transports stop accessing buffers before the requests free them.
    pub interfaces: PollSet,
    pub state: State,
}

/// Everything that an interface's events can change. An event handler has no access to the other interfaces, so it
/// leaves work that needs them in `deferred_work`.
pub(crate) struct State {
    pub context: Context,
    pub config: LocalConfig,
    pub connections: Connections,
    /// The rendezvous fragments in flight. Declared before `requests`, because their GPU copies access request buffers.
    pub fragments: Fragments,
    pub requests: RequestPool,
    pub bounce_pool: BouncePool,
    pub matcher: Matcher,
    pub budget: UnexpectedBudget,
    pub stall_monitor: StallMonitor,
    pub close: CloseState,
    pub ended_peers: EndedPeers,
    /// The device reads that can still write the targets of withdrawn receives.
    pub withdrawn_reads: Vec<RequestId>,
    /// The device reads that must end before the current progress call returns.
    pub blocking_reads: Vec<RequestId>,
    /// The connections whose cooperative rendezvous receives each progress call has to poll.
    pub copying_connections: Vec<Peer>,
    pub timers: Timers,
    /// The work that is deferred until the end of the progress call.
    pub deferred_work: VecDeque<DeferredWork>,
    /// Whether the interfaces are corked until the current `Worker::group` returns.
    pub is_grouping: bool,
    /// Whether a post may have completed other requests, which the caller must check before it sleeps.
    pub has_unreported_completions: bool,
}

impl State {
    /// Ends the connection `peer`, whose peer has violated the protocol.
    #[cold]
    pub fn report_protocol_error(&mut self, peer: Peer, reason: impl Display) {
        let failure = self.connections[peer].create_failure(OpError::Protocol, reason);
        self.fail_connection(peer, failure);
    }

    /// Ends the connection `peer` at the end of the progress call. No later signal or flush succeeds on it.
    #[cold]
    pub fn fail_connection(&mut self, peer: Peer, failure: Failure) {
        if let Ok(connection) = self.connections.get_live(peer) {
            connection.is_failed = true;
            self.deferred_work.push_back(DeferredWork::EndConnection(peer, failure));
        }
    }

    /// Flags a state change, so that async tasks and blocked callers check their conditions again.
    pub fn record_change(&mut self) {
        self.requests.notifier.mailbox.record_change();
        self.has_unreported_completions = true;
    }
}
