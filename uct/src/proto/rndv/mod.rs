//! The rendezvous protocols. The sender announces a message with an RTS, and its data stays at the sender until a
//! receive matches it. The receiver then chooses how the data moves:
//!
//! - `am`: it sends an RTR, and the sender streams the data as active messages.
//! - `cooperative`: on one host, it reads the sender's memory, with or without the sender's help, and sends an ATS.
//! - `get`: its NIC or GPU reads the sender's region, and it sends an ATS.
//! - `put`: it sends an RTR for a bounce buffer on its GPU, which the sender's copy engine writes before an ATP.
//! - `pipeline`: splits GPU memory into fragments for `am` and `put`; `copy_engine` runs their GPU copies.
//! - `drain`: takes a message without a receive, when its sender flushes.
//!
//! Staged puts and gets reuse the same transfers.

pub(crate) mod am;
pub(crate) mod cooperative;
pub(crate) mod copy_engine;
pub(crate) mod drain;
pub(crate) mod get;
pub(crate) mod pipeline;
pub(crate) mod put;

use std::collections::VecDeque;

use slab::Slab;
use uct_core::{Access, Direction, OpError};

use super::selection::{self, EngineAccess, Protocol as DataProtocol};
use super::wire::{Control, RejectReason, RemoteTransfer, Rts, SourceRegion};
use crate::connection::{Connection, scheduler};
use crate::engine::{Engine, State};
use crate::memory::{Backing, LocalBuffer, Location};
use crate::request::{Kind, PendingToken, Phase, Protocol, RequestPool};
use crate::tag::matcher::{self, Arrival};
use crate::tag::stall::{self, WildcardOrigin};
use crate::tag::unexpected::{self, Payload};
use crate::tag::{MessageHeader, eager, receive};
use crate::{Failure, Peer, Region};
use cooperative::receiver::WaitingReceive;
use cooperative::{CooperativeState, SourceLocation};
use pipeline::{Pipeline, RemoteEnd};

/// What a transfer waits for from the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The peer is to request all bytes of a message or of a get that this side serves. If `is_offered`, it may
    /// instead read them with a key and send an ATS.
    Sending { is_offered: bool },
    /// The peer is to request the bytes of a staged put, and to send an ATS when they are in place.
    Putting,
    /// The peer is to make the bytes of a staged get available.
    Getting,
    /// The peer is to send the bytes that this side has requested.
    Receiving,
}

impl Role {
    fn serves_data(self) -> bool {
        matches!(self, Self::Sending { .. } | Self::Putting)
    }
}

/// An operation that waits for the peer. Messages name it by its index in the connection's table.
pub struct Transfer {
    pub token: PendingToken,
    pub role: Role,
    /// The number of bytes that have been requested or received.
    pub cursor: usize,
}

/// A connection's rendezvous state.
#[derive(Default)]
pub struct RendezvousState {
    pub transfers: Slab<Transfer>,
    /// The peer's unmatched RTS messages, and its staged puts and gets in progress.
    pub inbound_count: usize,
    /// The receives that wait to post their get.
    waiting_gets: VecDeque<get::WaitingGet>,
    active_get_count: usize,
    /// The peer's RTRs that wait for their bounce buffer to be mapped.
    waiting_puts: VecDeque<put::WaitingPut>,
    /// The pipeline for each [`Direction`].
    pipelines: [Pipeline; 2],
    drain: drain::DrainState,
    /// The receives that wait to start a cooperative rendezvous.
    waiting_receives: VecDeque<WaitingReceive>,
    cooperative: Option<Box<CooperativeState>>,
}

impl RendezvousState {
    /// Returns whether anything is in progress besides the arrival of messages that no receive waits for.
    pub fn has_expected_work(&self, requests: &RequestPool) -> bool {
        let is_expected = |(_, transfer): (usize, &Transfer)| {
            !requests[transfer.token.index()].is_unexpected_message()
        };
        !self.waiting_gets.is_empty()
            || !self.waiting_receives.is_empty()
            || self.cooperative.as_ref().is_some_and(|state| state.has_jobs())
            || self.active_get_count > 0
            || !self.waiting_puts.is_empty()
            || !self.pipelines.iter().all(Pipeline::is_idle)
            || self.transfers.iter().any(is_expected)
    }

    /// Returns the tokens of everything that waits, for a connection that has ended.
    pub fn into_tokens(self) -> impl Iterator<Item = PendingToken> {
        // This withdraws the sources of the sends before any of those completes.
        let jobs = self.cooperative.map(|state| state.into_tokens());
        (self.transfers.into_iter().map(|(_, transfer)| transfer.token))
            .chain(jobs.into_iter().flatten())
            .chain(self.waiting_receives.into_iter().map(|receive| receive.token))
            .chain(self.waiting_gets.into_iter().map(|get| get.receive))
            .chain(self.waiting_puts.into_iter().map(|put| put.token))
            .chain(self.pipelines.into_iter().flat_map(Pipeline::into_tokens))
    }
}

/// Makes the operation `index` wait for its peer, and returns the index of the transfer.
pub fn start_transfer(state: &mut State, index: u32, role: Role) -> u32 {
    let (token, peer) = (state.requests.retain(index), state.requests[index].connection);
    state.connections[peer].rendezvous.transfers.insert(Transfer { token, role, cursor: 0 }) as u32
}

/// Removes a transfer that `is_valid` accepts, and returns its token.
pub fn take_transfer(
    state: &mut State,
    peer: Peer,
    transfer: u32,
    is_valid: impl Fn(Role) -> bool,
) -> Option<PendingToken> {
    let connection = &mut state.connections[peer];
    let transfers = &mut connection.rendezvous.transfers;
    transfers.get(transfer as usize).filter(|transfer| is_valid(transfer.role))?;
    let token = transfers.remove(transfer as usize).token;
    if connection.closing.is_some() {
        state.connections.schedule(peer);
    }
    Some(token)
}

/// Starts the gets, puts and fragments that wait on a connection.
#[inline]
pub fn start_waiting_transfers(engine: &mut Engine, peer: Peer) {
    get::start_waiting_gets(engine, peer, false);
    cooperative::start_waiting_transfers(engine, peer);
    put::start_waiting_puts(engine, peer);
    pipeline::start_fragments(engine, peer);
}

/// Returns whether a control message on the connection has room for the key of `region`.
fn can_send_key(engine: &Engine, peer: Peer, region: &Region) -> bool {
    let interface = engine.state.connections[peer].lanes.message_endpoint().interface;
    region.key().len() + Control::MAX_FIXED_LEN
        <= engine.interfaces[interface].capabilities().max_message
}

/// Describes the region of `buffer` for an RTS, if there is one that the peer may read.
fn describe_region(
    engine: &Engine,
    peer: Peer,
    buffer: &LocalBuffer<'_>,
) -> Option<Box<SourceRegion>> {
    let (region, offset) = buffer.region()?;
    (region.access().contains(Access::REMOTE_READ) && can_send_key(engine, peer, region))
        .then(|| Box::new(SourceRegion { packed_key: region.key().into(), offset: offset as u64 }))
}

/// Returns whether this process may drive a GPU for a host buffer. A host-only process must not: that would give it a
/// CUDA context, and make CUDA unusable in its forked children.
pub fn uses_gpu(state: &State, buffer: &LocalBuffer<'_>) -> bool {
    buffer.location != Location::Host
        || state.context.last_used_gpu().is_some()
        || buffer.region().is_some() && state.context.selected_gpu().is_some()
}

/// Returns what a copy engine can do for the transfer of the operation `index`.
fn get_engine_access(state: &State, index: u32) -> EngineAccess {
    let entry = &state.requests[index];
    if !state.connections[entry.connection].policy.staging {
        return EngineAccess::None;
    }
    EngineAccess::select(entry.buffer.memory_type(), entry.len, || uses_gpu(state, &entry.buffer))
}

/// Describes the sending end of `transfer`, which belongs to the operation `index`, for its receiver.
pub fn describe_source(state: &State, index: u32, transfer: u32) -> RemoteTransfer {
    let entry = &state.requests[index];
    let forbids_staging =
        entry.buffer.gpu().is_some() && !state.connections[entry.connection].policy.staging;
    let engine_access = get_engine_access(state, index);
    let gpu =
        (engine_access == EngineAccess::Gpu).then(|| put::describe_gpu(state, index)).flatten();
    RemoteTransfer { transfer, engine_access, forbids_staging, gpu }
}

/// Announces the send `index`.
pub fn send_rts(
    engine: &mut Engine,
    peer: Peer,
    index: u32,
    header: MessageHeader,
    is_synchronous: bool,
) -> Result<(), OpError> {
    let entry = &mut engine.state.requests[index];
    entry.len = entry.buffer.len;
    let location = cooperative::sender::offer_source(engine, peer, index);
    let (connection, buffer) =
        (&engine.state.connections[peer], &engine.state.requests[index].buffer);
    let capabilities =
        engine.interfaces[connection.lanes.message_endpoint().interface].capabilities();
    let offers_key = selection::offers_key(buffer.memory_type(), capabilities) && buffer.len > 0;
    let key = offers_key.then(|| describe_region(engine, peer, buffer)).flatten();
    let source =
        describe_source(&engine.state, index, connection.rendezvous.transfers.vacant_key() as u32);
    let is_offered = key.is_some();
    if source.forbids_staging && !is_offered {
        return Err(OpError::Unsupported);
    }
    let rts = Rts { source, len: buffer.len, key, location, is_synchronous };
    scheduler::send_control(engine, peer, &Control::Rts(header, rts))?;
    let state = &mut engine.state;
    state.connections[peer].delivery.record_rts();
    start_transfer(state, index, Role::Sending { is_offered });
    let sequence = state.connections[peer].flush.add_send(state.requests.get_id(index));
    state.requests[index].protocol = Protocol::RendezvousSend { sequence, is_offered };
    Ok(())
}

/// Returns whether the peer stays within the number of transfers that it may have in progress, with one more.
pub fn admit_inbound(connection: &mut Connection) -> bool {
    connection.rendezvous.inbound_count += 1;
    connection.rendezvous.inbound_count
        <= connection.wireup.address.max_pending.saturating_mul(2).max(1024)
}

pub fn handle_rts(state: &mut State, peer: Peer, header: MessageHeader, rts: Rts) -> Option<()> {
    let sender = state.connections[peer].primary;
    if state.connections[sender].is_removed() {
        send_reject(state, peer, rts.source, RejectReason::Closing);
        return Some(());
    }
    let mut arrival =
        eager::record_arrival(&mut state.connections[sender].counters, sender, header, rts.len);
    if let Some((receive, origin)) = receive::match_arrival(state, &mut arrival) {
        accept_rts(state, peer, receive, rts, origin);
        return Some(());
    }
    let is_drainable = !rts.is_synchronous && !rts.source.forbids_staging;
    let message = unexpected::create_message(
        state,
        peer,
        arrival,
        Payload::Rendezvous(Box::new(rts)),
        LocalBuffer::default(),
    );
    matcher::insert_unexpected(state, message);
    let connection = &mut state.connections[peer];
    let is_admitted = admit_inbound(connection);
    if connection.closing.is_some() {
        reject_unexpected(state, message);
    } else if is_drainable {
        connection.rendezvous.drain.add_message(arrival.sequence, message);
    }
    is_admitted.then_some(())
}

/// Records that an unexpected RTS from the connection `peer` has been accepted or rejected.
pub fn forget_unexpected_rts(state: &mut State, peer: Peer, sequence: u64) {
    if let Some(connection) = state.connections.get_open(peer) {
        connection.rendezvous.inbound_count -= 1;
        if connection.rendezvous.drain.remove_message(sequence) {
            // The message may have been the one that did not fit.
            state.budget.drain_waiters.insert(peer);
            state.budget.should_resume = true;
        }
    }
}

/// Tells the sender of the unexpected message `index` that it will not be received, if the message is an RTS.
pub fn reject_unexpected(state: &mut State, index: u32) {
    let peer = state.requests[index].connection;
    let name = state.connections.get_name(peer);
    let failure = Failure::new(
        OpError::Aborted,
        format_args!("{name}: the message was rejected while closing"),
    );
    if let Some(rts) = unexpected::fail_rts(state, index, &failure) {
        send_reject(state, peer, rts.source, RejectReason::Closing);
    }
}

fn send_reject(state: &mut State, peer: Peer, source: RemoteTransfer, reason: RejectReason) {
    if state.connections.get_open(peer).is_some() {
        state.connections.send_reply(peer, Control::Reject { transfer: source.transfer, reason });
    }
}

/// Starts to move the data of a message that `receive` has matched, and that was announced on the connection `peer`.
pub fn accept_rts(
    state: &mut State,
    peer: Peer,
    receive: PendingToken,
    rts: Rts,
    origin: Option<WildcardOrigin>,
) {
    let index = receive.index();
    let entry = &mut state.requests[index];
    entry.connection = peer;
    let connection = match state.connections.get_live(peer) {
        Ok(connection) => connection,
        Err(failure) => return state.requests.complete(receive, Err(failure)),
    };
    if rts.key.is_some() && (entry.buffer.region().is_some() || entry.buffer.gpu().is_some()) {
        connection.rendezvous.waiting_gets.push_back(get::WaitingGet { receive, rts, origin });
        return state.connections.schedule(peer);
    }
    if !matches!(entry.buffer.backing, Backing::Unsized) {
        return fetch_message(state, receive, rts.source, rts.location, origin);
    }
    match LocalBuffer::allocate_for_caller(rts.len) {
        Ok(buffer) => {
            let message = interpose_message(state, receive, buffer, origin);
            fetch_message(state, message, rts.source, rts.location, None);
        }
        Err(cause) => reject_unallocated(state, receive, rts.source, cause),
    }
}

/// Fails the operation `token` and the send of its message, for which no buffer could be allocated.
fn reject_unallocated(
    state: &mut State,
    token: PendingToken,
    source: RemoteTransfer,
    cause: Failure,
) {
    let peer = state.requests[token.index()].connection;
    let failure = state.connections[peer].create_failure(OpError::TooLarge, cause);
    send_reject(state, peer, source, RejectReason::OutOfMemory);
    state.requests.complete(token, Err(failure));
}

/// Creates an entry that takes the data of the message of `receive` into `buffer`, and then hands it to that receive. The
/// entry stays a message if the receive is withdrawn or posted again.
fn interpose_message(
    state: &mut State,
    receive: PendingToken,
    buffer: LocalBuffer<'_>,
    origin: Option<WildcardOrigin>,
) -> PendingToken {
    let entry = &state.requests[receive.index()];
    let (arrival, peer) = (Arrival::from_entry(entry), entry.connection);
    let (token, message) = state.requests.acquire((Phase::Active, Kind::Message), peer, buffer);
    arrival.store_in(message);
    unexpected::forward(state, token.index(), receive, origin);
    token
}

/// Moves the data of a message into the buffer of the operation `token`, unless it would have to be staged and one side
/// forbids that. `origin` is that of a wildcard receive.
fn fetch_message(
    state: &mut State,
    token: PendingToken,
    source: RemoteTransfer,
    location: Option<SourceLocation>,
    origin: Option<WildcardOrigin>,
) {
    let entry = &state.requests[token.index()];
    let (peer, connection) = (entry.connection, &state.connections[entry.connection]);
    if source.forbids_staging || entry.buffer.gpu().is_some() && !connection.policy.staging {
        let failure = create_reject_failure(connection, RejectReason::StagingForbidden);
        send_reject(state, peer, source, RejectReason::StagingForbidden);
        return state.requests.complete(token, Err(failure));
    }
    let Some(location) = location.filter(|_| entry.buffer.gpu().is_none()) else {
        return request_message(state, token, source, origin);
    };
    // A drained message is kept for long, so it would share its memory with no other.
    if !entry.is_unexpected_message() {
        state.requests[token.index()].buffer.defer_allocation();
    }
    let receive = WaitingReceive { token, source, location, origin };
    state.connections[peer].rendezvous.waiting_receives.push_back(receive);
    state.connections.schedule(peer);
}

/// Asks the sender for the data of the message of the operation `token`, which then depends on the sender's progress.
fn request_message(
    state: &mut State,
    mut token: PendingToken,
    source: RemoteTransfer,
    origin: Option<WildcardOrigin>,
) {
    if let Err(cause) = state.requests[token.index()].buffer.ensure_allocated() {
        return reject_unallocated(state, token, source, cause);
    }
    // A dropped receive has become a message since it matched.
    let origin = origin.filter(|_| state.requests[token.index()].kind == Kind::Receive);
    let needs_copy = origin.is_some()
        && source.engine_access != EngineAccess::Gpu
        && stall::must_keep_target_unwritten(state, token.index());
    match needs_copy.then(|| LocalBuffer::allocate(state.requests[token.index()].len)) {
        Some(Ok(buffer)) => token = interpose_message(state, token, buffer, origin),
        _ => stall::watch_receive(state, token.index(), origin),
    }
    fetch_data(state, token.index(), source);
    state.requests.complete(token, Ok(()));
}

/// Requests all bytes of the peer's transfer `source` into the buffer of the operation `index`.
pub fn fetch_data(state: &mut State, index: u32, source: RemoteTransfer) {
    let (memory, len) = (state.requests[index].buffer.memory_type(), state.requests[index].len);
    let target_access = if source.engine_access == EngineAccess::None {
        EngineAccess::None
    } else {
        get_engine_access(state, index)
    };
    match selection::select_fetch(source.engine_access, target_access, memory, len) {
        DataProtocol::PutRendezvous => {
            pipeline::add_job(state, index, Direction::Get, 0..len, RemoteEnd::PutSource(source))
        }
        DataProtocol::Pipeline => pipeline::add_job(
            state,
            index,
            Direction::Get,
            0..len,
            RemoteEnd::AmSource(source.transfer),
        ),
        _ => am::request_data(state, index, source.transfer),
    }
}

pub fn handle_ats(state: &mut State, peer: Peer, transfer: u32) -> Option<()> {
    let token = take_transfer(state, peer, transfer, Role::serves_data)?;
    state.requests.complete(token, Ok(()));
    Some(())
}

pub fn handle_reject(
    state: &mut State,
    peer: Peer,
    transfer: u32,
    reason: RejectReason,
) -> Option<()> {
    let token = take_transfer(state, peer, transfer, |role| matches!(role, Role::Sending { .. }))?;
    let failure = create_reject_failure(&state.connections[peer], reason);
    if state.requests[token.index()].kind == Kind::Send {
        state.close.record_lost_sends(peer, 1, &failure);
    }
    state.requests.complete(token, Err(failure));
    Some(())
}

fn create_reject_failure(connection: &Connection, reason: RejectReason) -> Failure {
    let (code, reason) = match reason {
        RejectReason::StagingForbidden => (
            OpError::Unsupported,
            "no transport reaches this GPU memory, and UCT_STAGING is `no` at one end",
        ),
        RejectReason::Closing => (OpError::PeerClosed, "it had not received the message"),
        RejectReason::OutOfMemory => {
            (OpError::TooLarge, "the receiver cannot allocate a buffer for the message")
        }
    };
    connection.create_failure(code, reason)
}
