//! Runs a connection's send queue when its transport has room: first the replies, then the program's operations.
//!
//! A *reply* is a protocol message that the peer waits for, such as an RTR or rendezvous data. The *message lane* is
//! the connection's transport endpoint for messages. A connection is *scheduled* if the next progress call must run its
//! queue.

use uct_core::{OpError, Poster};

use super::send_queue::QueuedOperation;
use super::{EndpointRef, Operation, Peer, Reply, Stage, close};
use crate::deferred_free::NonBlockingScope;
use crate::engine::{Engine, State};
use crate::memory::LocalBuffer;
use crate::proto::rndv::{self, pipeline};
use crate::proto::wire::{self, Control};
use crate::proto::{flush, rma};
use crate::request::{Kind, PendingToken, Phase, Protocol};
use crate::tag::{MessageHeader, TagContext, send};
use crate::wireup::handshake;
use crate::{Failure, Request, progress};

/// Why a connection's queue is being run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The program has posted an operation.
    Post,
    /// The connection was scheduled, so the latest events have been handled.
    Progress,
}

/// Accepts an operation on `byte_count` bytes, and starts it if nothing waits ahead of it.
#[inline(never)]
pub fn submit(
    engine: &mut Engine,
    peer: Peer,
    (kind, byte_count): (Kind, usize),
    buffer: LocalBuffer<'_>,
    operation: Operation,
) -> Result<Request, Failure> {
    let (state, buffer) = (&mut engine.state, buffer.validate()?);
    let connection = match state.connections.get_usable(peer) {
        Ok(connection) if connection.has_room() => connection,
        Ok(connection) => {
            let reason = format_args!(
                "UCT_MAX_PENDING={} operations are waiting",
                connection.policy.max_pending
            );
            return Err(buffer.into_failure(connection.create_failure(OpError::WouldBlock, reason)));
        }
        Err(failure) => return Err(buffer.into_failure(failure)),
    };
    if !matches!(operation, Operation::Fence | Operation::Flush { .. } | Operation::Connect) {
        connection.count_operation(byte_count);
    }
    let (token, entry) = state.requests.acquire((Phase::Queued, kind), peer, buffer);
    let index = token.index();
    entry.sequence = connection.send_queue.push_back(QueuedOperation { token, operation });
    match connection.stage {
        Stage::Idle => handshake::start_connecting(engine, peer),
        _ if connection.ready_lane.is_some() || connection.send_queue.is_credit_blocked => {
            run_connection(engine, peer, Origin::Post);
        }
        _ => {}
    }
    let state = &mut engine.state;
    state.record_change();
    if state.requests[index].phase == Phase::Queued {
        state.connections[peer].counters.stalls += 1;
        if state.connections.has_scheduled() && !state.is_grouping {
            // The credits that the operation lacks have most likely arrived.
            progress::run_progress(engine, false);
        }
    }
    Ok(engine.state.requests.create_request(index, false))
}

/// Queues a step of an operation that the library has started. The connection has not ended.
pub fn enqueue_internal(state: &mut State, peer: Peer, token: PendingToken, operation: Operation) {
    state.connections[peer].send_queue.push_back(QueuedOperation { token, operation });
    state.connections[peer].ready_lane = None;
    state.connections.schedule(peer);
}

/// Returns the request of an operation whose bytes the transport has copied, and may still buffer in user space.
#[inline(always)]
pub fn complete_immediately(
    state: &mut State,
    peer: Peer,
    kind: Kind,
    buffer: LocalBuffer<'_>,
    is_buffered: bool,
) -> Request {
    match buffer.into_vec() {
        None if !is_buffered => Request::DONE,
        vector => create_copied_request(state, peer, kind, vector.unwrap_or_default(), is_buffered),
    }
}

#[inline(never)]
fn create_copied_request(
    state: &mut State,
    peer: Peer,
    kind: Kind,
    vector: Vec<u8>,
    is_buffered: bool,
) -> Request {
    let (token, _) =
        state.requests.acquire((Phase::Active, kind), peer, LocalBuffer::from_vec(vector));
    let request = state.requests.create_request(token.index(), false);
    if is_buffered {
        state.connections[peer].send_queue.buffered.push(token);
    } else {
        state.requests.complete(token, Ok(()));
    }
    request
}

/// Sends the replies that a posting call has caused.
#[inline(always)]
pub fn send_scheduled_from_post(engine: &mut Engine) {
    if engine.state.connections.has_scheduled() {
        run_scheduled(engine);
        engine.state.record_change();
    }
}

/// Runs every scheduled connection.
#[inline(never)]
pub fn run_scheduled(engine: &mut Engine) {
    while let Some(peer) = engine.state.connections.pop_scheduled() {
        if engine.state.connections.get_open(peer).is_some() {
            run_connection(engine, peer, Origin::Progress);
        }
        close::advance_closing(&mut engine.state, peer);
    }
}

fn run_connection(engine: &mut Engine, peer: Peer, origin: Origin) {
    // Operations can hold the last reference to a region or key.
    let _scope = NonBlockingScope::enter();
    engine.state.connections[peer].send_queue.is_credit_blocked = false;
    rndv::start_waiting_transfers(engine, peer);
    if send_replies(engine, peer) {
        run_operations(engine, peer, origin);
    }
    let State { connections, requests, is_grouping, .. } = &mut engine.state;
    let connection = &mut connections[peer];
    let (lane, queue) = (connection.lanes.message_endpoint(), &mut connection.send_queue);
    let interface = &mut engine.interfaces[lane.interface];
    if origin == Origin::Progress && connection.coalesces && !*is_grouping {
        interface.uncork();
    }
    if !queue.buffered.is_empty() && interface.is_sent(lane.endpoint) {
        queue.buffered.drain(..).for_each(|token| requests.complete(token, Ok(())));
    }
    connection.ready_lane = (queue.is_idle() && connection.closing.is_none()).then_some(lane);
}

/// Returns whether all replies have been sent.
fn send_replies(engine: &mut Engine, peer: Peer) -> bool {
    while let Some(reply) = engine.state.connections[peer].send_queue.replies.pop_front() {
        let result = match reply {
            Reply::Control(ref control) => send_control(engine, peer, control),
            Reply::Data { ref token, offset, len, target } => {
                rndv::am::send_data(engine, peer, token.index(), offset..offset + len, target)
            }
            Reply::Fragment(fragment) => pipeline::transmit_fragment(engine, peer, fragment),
        };
        let state = &mut engine.state;
        match (result, reply) {
            (Ok(()), Reply::Data { token, .. }) => state.requests.complete(token, Ok(())),
            (Ok(()), _) => {}
            (Err(code), reply) => {
                state.connections[peer].send_queue.replies.push_front(reply);
                if !is_transient(code) {
                    let failure =
                        state.connections[peer].create_failure(code, "sending a protocol reply");
                    state.fail_connection(peer, failure);
                }
                return false;
            }
        }
    }
    true
}

fn run_operations(engine: &mut Engine, peer: Peer, origin: Origin) {
    while let Some((sequence, mut queued)) = engine.state.connections[peer].send_queue.pop_front() {
        let index = queued.token.index();
        let failure = &engine.state.requests[index].failure;
        let pending_count = engine.state.requests[index].pending_count();
        // No signal or message may follow a step that has failed.
        let result = match failure {
            Some(_) => Ok(None),
            None => run_step(engine, peer, index, &mut queued.operation, origin),
        };
        let state = &mut engine.state;
        if !result.as_ref().is_err_and(|&code| is_transient(code)) {
            state.requests[index].mark_started();
        }
        match result {
            Err(code) if is_transient(code) => {
                return state.connections[peer].send_queue.push_front(sequence, queued);
            }
            Ok(Some(operation)) => {
                state.connections[peer]
                    .send_queue
                    .push_front(sequence, QueuedOperation { operation, ..queued });
            }
            result => {
                let result = result.map(drop).map_err(|code| describe_refusal(state, peer, code));
                let entry = &state.requests[index];
                if !matches!(entry.protocol, Protocol::RendezvousSend { .. }) {
                    let has_completion = entry.pending_count() > pending_count;
                    wait_until_sent(engine, peer, index, has_completion);
                }
                engine.state.requests.complete(queued.token, result);
            }
        }
    }
}

/// Runs one step of the operation `index`, and returns the next one if there is any.
fn run_step(
    engine: &mut Engine,
    peer: Peer,
    index: u32,
    operation: &mut Operation,
    origin: Origin,
) -> Result<Option<Operation>, OpError> {
    match operation {
        Operation::Send { header, is_synchronous } => {
            send::start_send(engine, peer, index, (*header, *is_synchronous), origin)?;
        }
        Operation::Transfer { direction, remote: (key, offset), signal } => {
            rma::start_transfer(engine, index, *direction, key.at(*offset))?;
            return Ok(signal.take().map(Operation::Signal));
        }
        Operation::Batch { batch, step } => {
            while let Some(next_step) = rma::run_batch_step(engine, index, batch, step)? {
                engine.state.requests[index].mark_started();
                *step = next_step;
            }
            let notification = batch.0.notification.as_ref();
            let header = notification.map(|&(tag, _)| MessageHeader::new(TagContext::DEFAULT, tag));
            return Ok(header.map(|header| Operation::Send { header, is_synchronous: false }));
        }
        Operation::Atomic { remote: (key, offset), atomic, is_fetching } => {
            rma::start_atomic(engine, key.at(*offset), *atomic, is_fetching.then_some(index))?;
        }
        Operation::Signal((key, offset)) => rma::start_signal(engine, index, key.at(*offset))?,
        Operation::Fence => flush::start_fence(engine, peer, index, flush::FenceScope::AllLanes)?,
        Operation::Flush { covers_sends } => {
            flush::start_flush(engine, peer, index, *covers_sends)?
        }
        Operation::Connect => {}
    }
    Ok(None)
}

#[cold]
fn describe_refusal(state: &State, peer: Peer, code: OpError) -> Failure {
    match &state.connections[peer] {
        connection if code == OpError::Unsupported && !connection.policy.staging => connection
            .create_failure(code, "no transport reaches this GPU memory, and UCT_STAGING is `no`"),
        connection => Failure::from_code(&connection.name, code),
    }
}

/// Keeps the operation `index` pending while its last post is accepted and not yet sent. If that post has a transport
/// completion of its own, only a coalescing transport can still be buffering it then.
pub fn wait_until_sent(engine: &mut Engine, peer: Peer, index: u32, has_completion: bool) {
    let connection = &mut engine.state.connections[peer];
    let lane = connection.lanes.message_endpoint();
    if (connection.coalesces || !has_completion)
        && !engine.interfaces[lane.interface].is_sent(lane.endpoint)
    {
        connection.send_queue.buffered.push(engine.state.requests.retain(index));
    }
}

/// Posts a control message on the message lane of an open connection.
pub fn send_control(engine: &mut Engine, peer: Peer, control: &Control) -> Result<(), OpError> {
    let lane = engine.state.connections[peer].lanes.message_endpoint();
    post_control(&mut engine.interfaces[lane.interface], lane, control)
}

/// Posts a control message on `lane`, which belongs to `poster`.
pub fn post_control(
    poster: &mut Poster,
    lane: EndpointRef,
    control: &Control,
) -> Result<(), OpError> {
    poster.send_packed(lane.endpoint, wire::AM_CONTROL, control.max_encoded_len(), |buffer| {
        postcard::to_slice(control, buffer).expect("`max_encoded_len` is an upper bound").len()
    })
}

/// Returns whether an event follows that deals with the refused post: room for it, or the end of its connection.
fn is_transient(code: OpError) -> bool {
    matches!(code, OpError::WouldBlock | OpError::Disconnected)
}
