//! Posting tagged sends.

use std::mem::ManuallyDrop;

use uct_core::OpError;

use super::{MessageHeader, eager};
use crate::connection::Operation;
use crate::connection::scheduler::{self, Origin};
use crate::engine::Engine;
use crate::memory::LocalBuffer;
use crate::proto::{rndv, selection};
use crate::request::Kind;
use crate::{Failure, Peer, Request};

/// Sends a message: at once by the eager protocol if it can, and otherwise through the connection's send queue.
#[inline(always)]
pub fn post_send(
    engine: &mut Engine,
    peer: Peer,
    header: MessageHeader,
    is_synchronous: bool,
    source: LocalBuffer<'_>,
) -> Result<Request, Failure> {
    // With no destructor to run on a panic, the descriptor stays in registers.
    let source = ManuallyDrop::new(source);
    let kind = if header.context.is_user() { Kind::Send } else { Kind::Other };
    if let Some((lane, connection)) = engine.state.connections.get_ready(peer)
        && let Some(payload) = source.host_bytes()
        && selection::is_eager(payload.len(), is_synchronous, connection.eager_limit)
        && connection.tx_credits.covers(payload.len())
        && eager::post_eager(&mut engine.interfaces[lane.interface], lane, header, payload).is_ok()
    {
        connection.tx_credits.spend(payload.len());
        connection.delivery.record_eager(header);
        connection.count_operation(payload.len());
        let is_buffered =
            connection.coalesces && !engine.interfaces[lane.interface].is_sent(lane.endpoint);
        let source = ManuallyDrop::into_inner(source);
        return Ok(scheduler::complete_immediately(
            &mut engine.state,
            peer,
            kind,
            source,
            is_buffered,
        ));
    }
    let operation = Operation::Send { header, is_synchronous };
    let source = ManuallyDrop::into_inner(source).reassemble();
    scheduler::submit(engine, peer, (kind, source.len), source, operation)
}

/// Starts the queued send `index`, by the eager or the rendezvous protocol.
pub fn start_send(
    engine: &mut Engine,
    peer: Peer,
    index: u32,
    (header, is_synchronous): (MessageHeader, bool),
    origin: Origin,
) -> Result<(), OpError> {
    let (connection, source) =
        (&mut engine.state.connections[peer], &engine.state.requests[index].buffer);
    let is_eager = selection::is_eager(source.len, is_synchronous, connection.eager_limit);
    if let Some(payload) = source.host_bytes().filter(|_| is_eager) {
        if connection.tx_credits.covers(payload.len()) {
            let lane = connection.lanes.message_endpoint();
            eager::post_eager(&mut engine.interfaces[lane.interface], lane, header, payload)?;
            connection.tx_credits.spend(payload.len());
            connection.delivery.record_eager(header);
            return Ok(());
        }
        // Waiting for credits is faster than rendezvous. It is safe unless unexpected messages hold the credits, or an
        // operation behind this one must not depend on the peer's progress.
        let queue = &mut connection.send_queue;
        queue.is_credit_blocked =
            !queue.has_one_sided_operations() && !connection.tx_credits.peer_has_backlog;
        if origin == Origin::Post {
            // Credits return in progress calls, which a sender that never waits does not make.
            engine.state.connections.schedule(peer);
            return Err(OpError::WouldBlock);
        } else if queue.is_credit_blocked {
            return Err(OpError::WouldBlock);
        }
    }
    rndv::send_rts(engine, peer, index, header, is_synchronous)
}
