//! Get rendezvous: the RTS carries a key, the receiver's NIC or GPU reads the data, and an ATS releases the sender.
//!
//! A device's read cannot be stopped, and a dropped [`Request`](crate::Request) cannot wait for it unless a
//! [`Handle`](crate::Handle) owns the worker. The get for a receive that can be dropped in that way therefore starts and
//! ends within one progress call.

use uct_core::{Direction, OpError};

use super::{Role, fetch_message, pipeline};
use crate::connection::{Connection, scheduler};
use crate::engine::{Engine, State};
use crate::memory::LocalBuffer;
use crate::progress::{self, CompletionToken, DeferredWork};
use crate::proto::wire::{Control, RemoteTransfer, Rts, SourceRegion};
use crate::request::{Action, ChildKind, Kind, PendingToken, Protocol};
use crate::tag::stall::WildcardOrigin;
use crate::wireup::keys;
use crate::{Failure, Path, Peer, RequestId};

/// A receive that is to get its message out of the sender's region, once the key is imported.
pub struct WaitingGet {
    pub receive: PendingToken,
    pub rts: Rts,
    pub origin: Option<WildcardOrigin>,
}

/// Posts the waiting gets. Where no device can do one, the data is requested from the sender instead.
/// `is_in_progress_call` tells whether the caller goes on to wait for the gets in `State::blocking_reads`.
pub fn start_waiting_gets(engine: &mut Engine, peer: Peer, is_in_progress_call: bool) {
    while let Some(get) = engine.state.connections[peer].rendezvous.waiting_gets.pop_front() {
        let must_wait = engine.state.requests.is_droppable_without_worker(get.receive.index());
        let result = post_get(engine, peer, &get, must_wait, is_in_progress_call);
        let state = &mut engine.state;
        match result {
            Ok(child) => {
                state.blocking_reads.extend(must_wait.then_some(child));
                state.requests.complete(get.receive, Ok(()));
            }
            Err(OpError::WouldBlock) => {
                return state.connections[peer].rendezvous.waiting_gets.push_front(get);
            }
            Err(_) => {
                fetch_message(state, get.receive, get.rts.source, get.rts.location, get.origin)
            }
        }
    }
}

/// With `must_wait`, it returns `WouldBlock` rather than post the get outside a progress call, or behind anything that needs
/// the peer's progress.
fn post_get(
    engine: &mut Engine,
    peer: Peer,
    WaitingGet { receive, rts, .. }: &WaitingGet,
    must_wait: bool,
    is_in_progress_call: bool,
) -> Result<RequestId, OpError> {
    let (index, SourceRegion { packed_key, offset }) =
        (receive.index(), rts.key.as_deref().ok_or(OpError::Invalid)?);
    let entry = &engine.state.requests[index];
    // A withdrawn receive has become a message in host memory.
    (entry.kind == Kind::Receive).then_some(()).ok_or(OpError::Unsupported)?;
    let target = LocalBuffer { len: rts.len, ..entry.buffer.alias() };
    let must_map = rts.source.forbids_staging || !engine.state.connections[peer].policy.staging;
    let key = keys::open_rendezvous_key(engine, peer, packed_key, target.gpu(), must_map);
    let key = key.map_err(|_| OpError::Unsupported)?.ok_or(OpError::WouldBlock)?;
    let imported =
        key.imported().filter(|_| key.path() == Path::Native).ok_or(OpError::Unsupported)?;
    let (source, parent) = (key.at(*offset), (index, ChildKind::RendezvousGet(rts.source)));
    source.check(Direction::Get, target.len as u64)?;
    let state = &mut engine.state;
    // SAFETY: the slice is not used.
    let is_transport_get =
        target.region().is_some() && unsafe { target.to_transport_slice(imported) }.is_some();
    if !is_transport_get && (target.region().is_some() || !pipeline::is_one_copy(&target, &key)) {
        return Err(OpError::Unsupported);
    }
    if must_wait && !is_in_progress_call {
        state.deferred_work.push_back(DeferredWork::StartGets(peer));
        return Err(OpError::WouldBlock);
    }
    let child = if is_transport_get {
        if must_wait && !engine.interfaces[imported.interface].is_sent(imported.key.endpoint()) {
            return Err(OpError::WouldBlock);
        }
        let get = state.requests.start_internal(Action::Hold, peer, target);
        let token = CompletionToken::Request(get.index()).into();
        // SAFETY: the child's entry keeps the target valid until the completion.
        let memory = unsafe { state.requests[get.index()].buffer.to_transport_slice(imported) };
        let posted = memory.ok_or(OpError::Unsupported).and_then(|memory| {
            Ok(engine.interfaces[imported.interface].get_into(
                memory,
                imported.key.at(*offset),
                token,
            )?)
        });
        state.requests.attach_posted_child(get, parent, posted)?
    } else {
        pipeline::start_region_copy(state, parent, Direction::Get, target, source)
    };
    state.requests[index].protocol = Protocol::RendezvousGet { child };
    state.connections[peer].rendezvous.active_get_count += 1;
    Ok(child)
}

/// Completes the receive `parent`, whose get on the connection `peer` has ended with `result`.
pub fn handle_get_done(
    engine: &mut Engine,
    peer: Peer,
    parent: PendingToken,
    source: RemoteTransfer,
    result: Result<(), Failure>,
) {
    let result = result.and_then(|()| check_sender_alive(engine, peer));
    let state = &mut engine.state;
    if let Some(connection) = state.connections.get_open(peer) {
        connection.rendezvous.active_get_count -= 1;
    }
    match &result {
        Err(failure) => state.fail_connection(peer, failure.clone()),
        // The receive has been withdrawn, so the data has gone to memory that the program has taken back.
        Ok(()) if state.requests[parent.index()].kind == Kind::Message => {
            return fetch_message(state, parent, source, None, None);
        }
        Ok(()) => state.connections.send_reply(peer, Control::Ats { transfer: source.transfer }),
    }
    state.requests.complete(parent, result);
}

/// Fails if the sender has ended the connection, and so may have reused its memory before the get has read it.
fn check_sender_alive(engine: &mut Engine, peer: Peer) -> Result<(), Failure> {
    let lane = engine.state.connections.get_live(peer)?.lanes.message_endpoint();
    progress::poll_until_idle(engine, Some(lane.interface));
    let (connections, connection) = (&engine.state.connections, &engine.state.connections[peer]);
    let is_alive = !connection.is_failed && connections.get_bound_peer(lane).is_some();
    is_alive.then_some(()).ok_or_else(|| create_withdrawn_failure(connection))
}

pub fn create_withdrawn_failure(connection: &Connection) -> Failure {
    connection.create_failure(OpError::PeerClosed, "it has aborted with messages in flight")
}

/// Warns a peer whose connection is about to end with `failure`, if it could still get messages. If the transport has
/// no room for the warning, the memory of those messages is quarantined.
pub fn withdraw_offers(engine: &mut Engine, peer: Peer, failure: &Failure) {
    let connection = &engine.state.connections[peer];
    let offered = connection
        .rendezvous
        .transfers
        .iter()
        .filter(|(_, transfer)| transfer.role == Role::Sending { is_offered: true });
    let sends: Vec<_> = offered.map(|(_, transfer)| transfer.token.index()).collect();
    if sends.is_empty() || matches!(failure.code(), OpError::PeerClosed | OpError::PeerLost) {
        return;
    }
    let lane = connection.lanes.message_endpoint();
    let is_posted = scheduler::send_control(engine, peer, &Control::OffersWithdrawn).is_ok();
    let (interface, state) = (&mut engine.interfaces[lane.interface], &mut engine.state);
    interface.uncork();
    if state.connections.get_bound_peer(lane).is_some()
        && !(is_posted && interface.is_sent(lane.endpoint))
    {
        quarantine_sends(state, &sends, failure.clone());
    }
}

fn quarantine_sends(state: &mut State, sends: &[u32], mut failure: Failure) {
    failure.mark_quarantined();
    for &index in sends {
        state.requests[index].fail(failure.clone());
    }
}
