//! Put rendezvous, between peers that map each other's GPU memory. The receiver's RTR names one of its bounce
//! buffers, the sender's copy engine writes it, and an ATP follows.
//!
//! The buffer is in GPU memory, unless [`select_target_buffer`] finds shared host memory faster. Only the library's own buffers are mapped, so no mapping keeps the
//! program's memory alive, and none has to be closed while a transfer waits.

use std::ops::Range;

use ucs::{Error, Result};
use uct_core::provider::ResourceRequest;
use uct_core::{Direction, Features};

use super::pipeline::{
    self, GPU_FRAGMENT_LEN, HOST_FRAGMENT_LEN, MappedBuffer, PIPELINE_DEPTH, RemoteEnd,
};
use super::{am, can_send_key};
use crate::Peer;
use crate::engine::{Engine, State};
use crate::memory::{BounceBuffer, Location};
use crate::proto::wire::{Control, DataRequest, DataTarget, RemoteTransfer, SourceGpu};
use crate::request::PendingToken;
use crate::wireup::{keys, routes};

/// The longest transfer between two processes on one GPU that uses host buffers. A copy within the GPU runs in its
/// process's time slice, so GPU buffers cost two context switches, about 300 µs on an H100, whichever driver call makes
/// the copy. Copies to and from pinned memory need no switch, and take about 135 µs at this length.
const MAX_HOST_BUFFERED_LEN: usize = 4 << 20;

/// A peer's RTR that waits for its bounce buffer to be mapped.
pub struct WaitingPut {
    pub token: PendingToken,
    request: DataRequest,
    fragment: u32,
    packed_key: Vec<u8>,
}

/// Identifies the GPU of the buffer of the operation `index`, and this process.
pub(super) fn describe_gpu(state: &State, index: u32) -> Option<SourceGpu> {
    let uuid_hash = state.context.get_gpu_uuid_hash(state.requests[index].buffer.gpu()?)?;
    Some(SourceGpu { uuid_hash, pid: std::process::id() })
}

/// Returns the location and the length of the bounce buffers through which `gpu` receives `source` for the operation
/// `index`.
pub(super) fn select_target_buffer(
    Engine { interfaces, state }: &Engine,
    index: u32,
    gpu: u32,
    source: RemoteTransfer,
) -> (Location, usize) {
    let entry = &state.requests[index];
    let interface = state.connections[entry.connection].lanes.message_endpoint().interface;
    if entry.len <= MAX_HOST_BUFFERED_LEN
        && interfaces[interface].capabilities().has(Features::DIRECT)
        && let Some(remote) = source.gpu
        && let Some(local) = describe_gpu(state, index)
        && remote.uuid_hash == local.uuid_hash
        && remote.pid != local.pid
    {
        return (Location::Pinned(gpu), HOST_FRAGMENT_LEN);
    }
    (Location::Gpu(gpu), GPU_FRAGMENT_LEN)
}

/// Returns a bounce buffer that the peer can be asked to write, for the start of `range` of the buffer of the operation
/// `index`. Returns `None` if the data has to pass through the host instead.
pub(super) fn acquire_target_buffer(
    engine: &mut Engine,
    index: u32,
    gpu: u32,
    (location, len): (Location, usize),
    range: &Range<usize>,
) -> Option<BounceBuffer> {
    let peer = engine.state.requests[index].connection;
    routes::has_gpu_route(engine, peer, gpu).then_some(())?;
    pin_range(&engine.state, index, gpu, range.start, range.len().min(len))
        .inspect_err(log_fallback)
        .ok()?;
    let buffer = engine
        .state
        .bounce_pool
        .acquire_put_target(location, len)
        .inspect_err(log_fallback)
        .ok()?;
    can_send_key(engine, peer, &buffer).then_some(buffer)
}

/// Lets `gpu` copy `len` bytes at `offset` of the buffer of the operation `index`. CUDA refuses to copy a range that is
/// only partly pinned.
fn pin_range(state: &State, index: u32, gpu: u32, offset: usize, len: usize) -> Result<()> {
    let (buffer, accelerator) =
        (&state.requests[index].buffer, state.context.require_accelerator()?);
    let ends @ [address, _] = [0, len - 1].map(|byte| buffer.address + offset + byte);
    match buffer.region() {
        _ if buffer.gpu().is_some() => Ok(()),
        Some((region, _)) => region.pin(gpu),
        None if !ends.iter().any(|&end| accelerator.query_pointer(end).pinned) => Ok(()),
        // SAFETY: the entry keeps the range valid. One end is pinned already, so the request only checks the rest.
        None => unsafe { accelerator.create_resource(gpu, ResourceRequest::Pin { address, len }) }
            .map(drop),
    }
}

pub fn handle_rtr(
    state: &mut State,
    peer: Peer,
    request: DataRequest,
    packed_key: Vec<u8>,
) -> Option<()> {
    let (rendezvous, DataTarget::Fragment(fragment)) =
        (&mut state.connections[peer].rendezvous, request.target)
    else {
        return None;
    };
    let transfer = rendezvous
        .transfers
        .get(request.transfer as usize)
        .filter(|transfer| transfer.role.serves_data())?;
    let (index, end) = (transfer.token.index(), request.offset.checked_add(request.len)?);
    (rendezvous.waiting_puts.len() < PIPELINE_DEPTH
        && request.len > 0
        && end <= state.requests[index].len)
        .then_some(())?;
    rendezvous.waiting_puts.push_back(WaitingPut {
        token: state.requests.retain(index),
        request,
        fragment,
        packed_key,
    });
    state.connections.schedule(peer);
    Some(())
}

/// Starts the copies that the peer has asked for, as their bounce buffers are mapped.
pub fn start_waiting_puts(engine: &mut Engine, peer: Peer) {
    while let Some(put) = engine.state.connections[peer].rendezvous.waiting_puts.pop_front() {
        let mapped = map_target_buffer(engine, peer, &put);
        let state = &mut engine.state;
        match mapped {
            Ok(None) => return state.connections[peer].rendezvous.waiting_puts.push_front(put),
            Ok(Some(buffer)) => {
                let served = am::serve_range(state, peer, put.request, |state, index, range| {
                    pipeline::add_job(
                        state,
                        index,
                        Direction::Put,
                        range,
                        RemoteEnd::PutTarget(buffer, put.fragment),
                    );
                });
                if served.is_none() {
                    state.report_protocol_error(
                        peer,
                        format_args!("RTR out of bounds: {:?}", put.request),
                    );
                }
            }
            Err(error) => {
                log_fallback(&error);
                state
                    .connections
                    .send_reply(peer, Control::Atp { fragment: put.fragment, is_written: false });
            }
        }
        state.requests.complete(put.token, Ok(()));
    }
}

/// Maps the peer's bounce buffer on the GPU that is to write it. Returns `None` if the peer has yet to hand it over.
fn map_target_buffer(
    engine: &mut Engine,
    peer: Peer,
    put: &WaitingPut,
) -> Result<Option<MappedBuffer>> {
    let (index, DataRequest { offset, len, .. }) = (put.token.index(), put.request);
    let gpu = pipeline::select_gpu(&engine.state, index);
    let Some(key) = keys::open_bounce_buffer_key(engine, peer, &put.packed_key, gpu)? else {
        return Ok(None);
    };
    key.at(0).check(Direction::Put, len as u64)?;
    let address = key.get_copy_engine_address(gpu);
    let reason = key.why_staged().unwrap_or("it is not mapped");
    let address = address.ok_or_else(|| Error::unavailable("the peer's bounce buffer", reason))?;
    pin_range(&engine.state, index, gpu, offset, len)?;
    Ok(Some(MappedBuffer { _key: key, gpu, address }))
}

pub fn handle_atp(state: &mut State, peer: Peer, fragment: u32, is_written: bool) -> Option<()> {
    state.fragments.is_awaiting_put(peer, fragment).then_some(())?;
    if is_written {
        pipeline::handle_transmitted(state, fragment, Ok(()));
    } else {
        pipeline::retry_through_host(state, fragment);
    }
    Some(())
}

fn log_fallback(error: &Error) {
    tracing::info!("a fragment is staged through the host: {error}");
}
