//! Cooperative rendezvous, for host memory on one host. The RTS carries the address of the message, so the receiver
//! can finish without the sender, which an ATS then releases. The data moves in one of three ways:
//!
//! - Both sides copy parts of it by cross-memory attach (CMA).
//! - The sender streams it through the transport's ring. If the stream stops, the receiver copies the rest by CMA.
//! - The receiver copies it from a mapping of the sender's region.
//!
//! If the receiver cannot read the sender, or the sender has withdrawn its memory, active-message rendezvous takes over.
//!
//! - `sender`, `receiver`: the two roles.
//! - `round`: the plan of one step of a copy by CMA; `claims`: its shared state and its system calls.
//! - `selector`: the choice between CMA and the other way that applies; `mappings`: the mappings of the sender's regions.

mod claims;
pub(crate) mod mappings;
pub(crate) mod receiver;
mod round;
mod selector;
pub(crate) mod sender;

use claims::{PeerMemory, RemoteSource};
use serde::{Deserialize, Serialize};

use crate::Peer;
use crate::engine::Engine;
use crate::proto::wire::SourceRegion;
use crate::request::PendingToken;

/// Where a receiver on the same host finds the message of an RTS.
#[derive(Debug, Serialize, Deserialize)]
pub struct SourceLocation {
    source: RemoteSource,
    /// The region of the message, if the receiver may be able to map it.
    pub region: Option<Box<SourceRegion>>,
}

/// A connection's state in both roles. It is created for the first long message.
pub struct CooperativeState {
    /// Dropping it withdraws the sources of this side's sends.
    memory: PeerMemory,
    streams: sender::StreamQueue,
    jobs: receiver::JobQueue,
    mappings: mappings::Mappings,
}

impl CooperativeState {
    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    pub fn into_tokens(self) -> impl Iterator<Item = PendingToken> {
        self.jobs.into_tokens()
    }
}

/// Returns the state of the open connection `peer`, unless its transport gives no access to the peer process.
fn get_or_create_state(engine: &mut Engine, peer: Peer) -> Option<&mut CooperativeState> {
    let connection = &mut engine.state.connections[peer];
    let (lane, state) =
        (connection.lanes.message_endpoint(), &mut connection.rendezvous.cooperative);
    if state.is_none() {
        let attachment = engine.interfaces[lane.interface].attach(lane.endpoint)?;
        *state = Some(Box::new(CooperativeState {
            memory: PeerMemory::new(attachment),
            streams: Default::default(),
            jobs: Default::default(),
            mappings: Default::default(),
        }));
    }
    state.as_deref_mut()
}

/// Starts the receives and continues the streams that wait on a connection.
#[inline]
pub fn start_waiting_transfers(engine: &mut Engine, peer: Peer) {
    let rendezvous = &engine.state.connections[peer].rendezvous;
    if !rendezvous.waiting_receives.is_empty() {
        receiver::start_waiting_receives(engine, peer);
    }
    sender::send_streams(engine, peer);
}
