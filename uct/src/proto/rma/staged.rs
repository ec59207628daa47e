//! Puts, gets and signals (remote counter increments) on GPU memory that no transport can access directly. The data is
//! staged through pinned bounce buffers in host memory.
//!
//! If only the local side is GPU memory, the copy pipeline moves the data to or from the peer's region.
//! Otherwise the region's owner runs a rendezvous: as the receiver for a put, and as the sender for a get.

use std::borrow::Cow;

use uct_core::{Access, Direction, MemoryType, OpError, Width};

use crate::engine::{Engine, State};
use crate::memory::{Backing, LocalBuffer, Location};
use crate::proto::rndv::{self, Role, pipeline};
use crate::proto::selection::PUT_RENDEZVOUS_THRESHOLD;
use crate::proto::wire::{Control, RegionRange, RemoteTransfer};
use crate::request::{Action, ChildKind, PendingToken};
use crate::wireup::routes;
use crate::{Failure, Peer, Region, Remote};

/// How many staged operations a connection has in flight.
const MAX_STAGED_OPERATIONS: usize = 256;

/// Starts a staged put or get as a child of the operation `parent`.
pub fn start_transfer(
    engine: &mut Engine,
    parent: u32,
    direction: Direction,
    local: LocalBuffer<'static>,
    remote: Remote<'_>,
) -> Result<(), OpError> {
    let (key, len, parent) = (remote.key, local.len, (parent, ChildKind::Unordered));
    let (peer, is_remote_host) = (key.peer(), key.memory() == MemoryType::Host);
    let (is_one_copy, connection) =
        (pipeline::is_one_copy(&local, key), &mut engine.state.connections[peer]);
    if !(is_one_copy || connection.policy.staging) || local.gpu().is_none() && is_remote_host {
        return Err(OpError::Unsupported);
    }
    if connection.flush.unordered_count >= MAX_STAGED_OPERATIONS {
        return Err(OpError::WouldBlock);
    }
    connection.flush.unordered_count += 1;
    connection.counters.staged_bytes += if local.gpu().is_none() { len as u64 } else { 0 };
    // The owner's copy engine reaches a heap that only the owner can access.
    let is_served_faster = len >= PUT_RENDEZVOUS_THRESHOLD
        && key.is_served_by_owner()
        && local.gpu().is_some_and(|gpu| routes::has_gpu_route(engine, peer, gpu));
    let state = &mut engine.state;
    if is_one_copy || is_remote_host && !is_served_faster {
        pipeline::start_region_copy(state, parent, direction, local, remote);
        return Ok(());
    }
    let child = state.requests.start_child(parent, peer, local);
    let range = RegionRange { region_id: key.region_id(), offset: remote.offset, len };
    let request = match direction {
        Direction::Put => {
            let transfer = rndv::start_transfer(state, child.index(), Role::Putting);
            Control::PutRequest {
                source: rndv::describe_source(state, child.index(), transfer),
                range,
            }
        }
        Direction::Get => Control::GetRequest {
            transfer: rndv::start_transfer(state, child.index(), Role::Getting),
            range,
        },
    };
    state.connections.send_reply(peer, request);
    state.requests.complete(child, Ok(()));
    Ok(())
}

/// Asks the owner of a GPU region to increment a signal, as a child of the operation `parent`.
pub fn start_signal(state: &mut State, parent: u32, counter: Remote<'_>) -> Result<(), OpError> {
    let peer = counter.key.peer();
    if !state.connections[peer].policy.staging {
        return Err(OpError::Unsupported);
    }
    state.connections[peer].flush.unordered_count += 1;
    let child =
        state.requests.start_child((parent, ChildKind::Unordered), peer, LocalBuffer::default());
    let range = RegionRange {
        region_id: counter.key.region_id(),
        offset: counter.offset,
        len: Width::U64 as usize,
    };
    let transfer = rndv::start_transfer(state, child.index(), Role::Putting);
    state.connections.send_reply(peer, Control::SignalRequest { transfer, range });
    state.requests.complete(child, Ok(()));
    Ok(())
}

pub fn handle_get_ready(
    state: &mut State,
    peer: Peer,
    transfer: u32,
    source: RemoteTransfer,
) -> Option<()> {
    let token = rndv::take_transfer(state, peer, transfer, |role| role == Role::Getting)?;
    rndv::fetch_data(state, token.index(), source);
    state.requests.complete(token, Ok(()));
    Some(())
}

pub fn serve_put(
    state: &mut State,
    peer: Peer,
    source: RemoteTransfer,
    range: RegionRange,
) -> Option<()> {
    if let Some(token) =
        start_serving(state, peer, range, Access::REMOTE_WRITE, Some(source.transfer))
    {
        rndv::fetch_data(state, token.index(), source);
        state.requests.complete(token, Ok(()));
    }
    Some(())
}

pub fn serve_get(
    state: &mut State,
    peer: Peer,
    remote_transfer: u32,
    range: RegionRange,
) -> Option<()> {
    if let Some(token) = start_serving(state, peer, range, Access::REMOTE_READ, None) {
        let transfer =
            rndv::start_transfer(state, token.index(), Role::Sending { is_offered: false });
        let source = rndv::describe_source(state, token.index(), transfer);
        state.connections.send_reply(peer, Control::GetReady { transfer: remote_transfer, source });
        state.requests.complete(token, Ok(()));
    }
    Some(())
}

pub fn serve_signal(
    state: &mut State,
    peer: Peer,
    transfer: u32,
    range: RegionRange,
) -> Option<()> {
    let incremented = find_region(state, peer, range, Access::REMOTE_ATOMIC).and_then(|region| {
        let count = region.signal(range.offset as usize).ok()?.wrapping_add(1);
        region.write(range.offset as usize, &count.to_ne_bytes()).ok()
    });
    state.connections.send_reply(
        peer,
        incremented.map_or(Control::AccessRefused, |()| Control::Ats { transfer }),
    );
    Some(())
}

/// Starts an operation on the memory that a peer's put or get names, or refuses the access.
fn start_serving(
    state: &mut State,
    peer: Peer,
    range: RegionRange,
    access: Access,
    put_transfer: Option<u32>,
) -> Option<PendingToken> {
    let region = find_region(state, peer, range, access)
        .filter(|_| rndv::admit_inbound(&mut state.connections[peer]));
    let Some(region) = region else {
        state.connections.send_reply(peer, Control::AccessRefused);
        return None;
    };
    let address = region.as_ptr() as usize + range.offset as usize;
    // Transports access host memory in place, and so for longer than one copy.
    let (location, backing) = match region.gpu() {
        Some(gpu) => (Location::Gpu(gpu), Backing::Exposed(region.downgrade())),
        None => (Location::Host, Backing::Region(Cow::Owned(region))),
    };
    let buffer = LocalBuffer { address, len: range.len, location, backing };
    Some(state.requests.start_internal(Action::Served(put_transfer), peer, buffer))
}

fn find_region(state: &State, peer: Peer, range: RegionRange, access: Access) -> Option<Region> {
    let end = range.offset.checked_add(range.len as u64)?;
    state.context.find_exposed_region(range.region_id).filter(|region| {
        (state.connections[peer].policy.staging || region.gpu().is_none())
            && range.len > 0
            && end <= region.len() as u64
            && region.access().contains(access)
    })
}

/// Handles the completion of an operation that has served a peer's get, or its put with `put_transfer`.
pub fn handle_served(
    state: &mut State,
    peer: Peer,
    put_transfer: Option<u32>,
    result: Result<(), Failure>,
) {
    let Some(connection) = state.connections.get_open(peer) else { return };
    connection.rendezvous.inbound_count -= 1;
    match (result, put_transfer) {
        (Err(failure), _) => state.fail_connection(peer, failure),
        (Ok(()), Some(transfer)) => state.connections.send_reply(peer, Control::Ats { transfer }),
        (Ok(()), None) => state.connections.schedule(peer),
    }
}
