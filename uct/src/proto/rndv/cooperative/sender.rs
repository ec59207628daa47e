//! The sender's role: it offers its source in the RTS, and then streams or writes what the receiver asks for.

use std::collections::VecDeque;

use slab::Slab;

use super::{CooperativeState, SourceLocation, get_or_create_state};
use crate::Peer;
use crate::connection::{Connections, scheduler};
use crate::engine::{Engine, State};
use crate::proto::rndv::{RendezvousState, Transfer, describe_region, handle_ats};
use crate::proto::wire::{AM_STREAM, Control};
use crate::request::RequestPool;

/// A message that the receiver has asked to get through the ring.
struct Stream {
    transfer: u32,
    job_id: u64,
    /// The number of bytes that have been sent, or `None` before the `StreamStart` message.
    sent_len: Option<usize>,
}

#[derive(Default)]
pub struct StreamQueue(VecDeque<Stream>);

/// Returns the location of the source of the send `index`, if its receiver may be able to read it there.
pub fn offer_source(engine: &mut Engine, peer: Peer, index: u32) -> Option<SourceLocation> {
    let buffer = &engine.state.requests[index].buffer;
    let address = buffer.host_bytes().filter(|bytes| !bytes.is_empty())?.as_ptr() as usize;
    let source = get_or_create_state(engine, peer)?.memory.offer_source(address);
    let buffer = &engine.state.requests[index].buffer;
    let is_allocated = buffer.region().is_some_and(|(region, _)| region.is_allocated());
    let region = is_allocated.then(|| describe_region(engine, peer, buffer)).flatten();
    Some(SourceLocation { source, region })
}

/// Makes the peer discard what it reads from the sources that have been offered, and request those messages instead.
pub fn revoke_sources(connections: &Connections, peer: Peer) {
    let connection = connections.get(peer);
    if let Some(cooperative) = connection.and_then(|it| it.rendezvous.cooperative.as_ref()) {
        cooperative.memory.revoke_sources();
    }
}

/// Returns the bytes of the transfer with the index `transfer`, if that sends host memory.
fn get_message<'a>(
    transfers: &Slab<Transfer>,
    requests: &'a RequestPool,
    transfer: u32,
) -> Option<&'a [u8]> {
    let transfer = transfers.get(transfer as usize).filter(|entry| entry.role.serves_data())?;
    requests[transfer.token.index()].buffer.host_bytes()
}

pub fn handle_stream_rtr(state: &mut State, peer: Peer, transfer: u32, job_id: u64) -> Option<()> {
    let RendezvousState { transfers, cooperative, .. } = &mut state.connections[peer].rendezvous;
    let CooperativeState { memory, streams: StreamQueue(streams), .. } =
        cooperative.as_deref_mut()?;
    while streams.pop_front_if(|stream| memory.is_stream_cancelled(stream.job_id)).is_some() {}
    get_message(transfers, &state.requests, transfer)
        .filter(|_| streams.len() < transfers.len())?;
    streams.push_back(Stream { transfer, job_id, sent_len: None });
    state.connections.schedule(peer);
    Some(())
}

/// Helps with the receiver's current round of a copy by cross-memory attach.
pub fn handle_invitation(state: &mut State, peer: Peer) -> Option<()> {
    let RendezvousState { transfers, cooperative, .. } = &mut state.connections[peer].rendezvous;
    let memory = &mut cooperative.as_mut()?.memory;
    memory.write_fragments(|transfer| get_message(transfers, &state.requests, transfer));
    Some(())
}

/// Sends the queued streams, until the transport has no room.
pub fn send_streams(engine: &mut Engine, peer: Peer) {
    while let Some(transfer) = send_until_finished(engine, peer) {
        // The whole message is in memory that the receiver has mapped, so the send needs no ATS.
        handle_ats(&mut engine.state, peer, transfer);
    }
}

/// Sends fragments until a stream is finished, and returns the index of its transfer.
fn send_until_finished(engine: &mut Engine, peer: Peer) -> Option<u32> {
    let connection = &mut engine.state.connections[peer];
    let RendezvousState { transfers, cooperative, .. } = &mut connection.rendezvous;
    let CooperativeState { memory, streams: StreamQueue(streams), .. } =
        cooperative.as_deref_mut()?;
    loop {
        let stream = streams.front_mut()?;
        let Stream { transfer, job_id, sent_len } = *stream;
        let remaining = get_message(transfers, &engine.state.requests, transfer)
            .and_then(|message| message.get(sent_len.unwrap_or(0)..))
            .filter(|_| !memory.is_stream_cancelled(job_id));
        let Some(remaining) = remaining.filter(|bytes| !bytes.is_empty()) else {
            streams.pop_front();
            if remaining.is_some() && memory.finish_stream(job_id) {
                return Some(transfer);
            }
            continue;
        };
        let lane = connection.lanes.message_endpoint();
        let interface = &mut engine.interfaces[lane.interface];
        let fragment =
            &remaining[..interface.capabilities().get_fragment_len(remaining.len() as u64)];
        // A writable event or the end of the connection follows a refusal.
        stream.sent_len = Some(
            match sent_len {
                None => scheduler::post_control(interface, lane, &Control::StreamStart(job_id))
                    .map(|()| 0),
                Some(len) => interface
                    .send(lane.endpoint, AM_STREAM, fragment)
                    .map(|()| len + fragment.len()),
            }
            .ok()?,
        );
    }
}
