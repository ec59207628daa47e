//! The pipeline, by which GPU memory that no transport reaches moves in fragments through bounce buffers.
//!
//! Each connection has one pipeline per direction, so that copies and transmissions overlap and a slow peer delays no
//! other. An outgoing fragment is copied and then transmitted; an incoming one is transmitted and then copied.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;
use ucs::Result;
use uct_core::{Direction, MemoryType, OpError};

use super::copy_engine::{self, CopyEngine};
use super::{am, put};
use crate::connection::{Reply, scheduler};
use crate::deferred_free::NonBlockingScope;
use crate::engine::{Engine, State};
use crate::memory::{BounceBuffer, LocalBuffer, Location};
use crate::progress::CompletionToken;
use crate::proto::wire::{Control, DataRequest, DataTarget, RemoteTransfer};
use crate::request::{ChildKind, PendingToken, RequestId};
use crate::{Failure, Peer, Remote, RemoteKey};

/// How many fragments a pipeline has in flight.
pub const PIPELINE_DEPTH: usize = 4;
/// The length of a fragment in host memory. It is part of the wire format: one RTR for it is answered by one message.
pub const HOST_FRAGMENT_LEN: usize = 1 << 20;
/// The length of a fragment in GPU memory. Two processes on one GPU switch contexts in about 140 µs for each copy.
pub const GPU_FRAGMENT_LEN: usize = 8 << 20;

/// The peer's end of a job.
#[derive(Clone)]
pub enum RemoteEnd {
    /// The peer has asked for the data as active messages.
    AmTarget(DataTarget),
    /// The peer has asked to have this bounce buffer written, for its fragment with this index.
    PutTarget(MappedBuffer, u32),
    /// The data comes as active messages from the peer's transfer with this index.
    AmSource(u32),
    /// As `AmSource`, but by put rendezvous where that is possible.
    PutSource(RemoteTransfer),
    /// A peer's region, in which the operation's first byte has this offset.
    Region(RemoteKey, u64),
}

/// A peer's bounce buffer, and the address at which a local GPU reaches it.
#[derive(Clone)]
pub struct MappedBuffer {
    pub _key: RemoteKey,
    pub gpu: u32,
    pub address: usize,
}

/// A range of an operation's buffer that is to be sent or filled.
pub(super) struct Job {
    pub token: PendingToken,
    pub range: Range<usize>,
    pub remote: RemoteEnd,
}

/// The staged work of one connection in one [`Direction`].
#[derive(Default)]
pub struct Pipeline {
    jobs: VecDeque<Job>,
    in_flight_count: usize,
}

impl Pipeline {
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.in_flight_count == 0
    }

    pub fn into_tokens(self) -> impl Iterator<Item = PendingToken> {
        self.jobs.into_iter().map(|job| job.token)
    }
}

/// Where a fragment's bytes are between the operation's buffer and the peer.
pub(super) enum Staging {
    HostBuffer(BounceBuffer),
    /// In a buffer that the peer's copy engine writes.
    PutBuffer(BounceBuffer),
    /// At this address of the peer's memory, which a copy engine reaches by itself.
    Mapped(usize),
    /// In the operation's own host buffer, so that no copy is needed.
    InPlace,
}

/// The part of a job that is in flight.
pub(super) struct Fragment {
    pub job: Job,
    pub peer: Peer,
    pub direction: Direction,
    pub staging: Staging,
    /// The GPU that copies the fragment.
    pub gpu: u32,
    /// Whether the GPU or a transport has the fragment, and will report its completion.
    pub is_busy: bool,
    /// Whether the RTR for the fragment has been sent.
    is_requested: bool,
}

impl Fragment {
    pub fn get_staging_address(&self, buffer: &LocalBuffer<'_>) -> usize {
        match &self.staging {
            Staging::HostBuffer(bounce) | Staging::PutBuffer(bounce) => bounce.as_ptr() as usize,
            Staging::Mapped(address) => *address,
            Staging::InPlace => buffer.address + self.job.range.start,
        }
    }
}

/// The fragments that a worker has in flight, on all connections.
#[derive(Default)]
pub struct Fragments {
    pub(super) copy_engine: CopyEngine,
    pub(super) table: Slab<Fragment>,
    /// How many of them have a [`Staging::PutBuffer`].
    put_buffer_count: usize,
}

impl Fragments {
    #[inline]
    pub fn has_running_copies(&self) -> bool {
        self.copy_engine.is_running()
    }

    /// Returns a fragment for which `peer` has been sent an RTR and has not answered.
    fn get_requested(&self, peer: Peer, fragment: u32) -> Option<&Fragment> {
        self.table
            .get(fragment as usize)
            .filter(|fragment| fragment.is_requested && !fragment.is_busy && fragment.peer == peer)
    }

    pub fn is_awaiting_put(&self, peer: Peer, fragment: u32) -> bool {
        self.get_requested(peer, fragment)
            .is_some_and(|fragment| matches!(fragment.staging, Staging::PutBuffer(_)))
    }

    /// Returns the fragments of the operation `index` that the GPU or a transport has.
    pub fn find_busy(&self, index: u32) -> impl Iterator<Item = u32> {
        let busy = self
            .table
            .iter()
            .filter(move |(_, fragment)| fragment.is_busy && fragment.job.token.index() == index);
        busy.map(|(fragment, _)| fragment as u32)
    }

    /// Records that a transport has taken a fragment.
    pub fn mark_busy(&mut self, fragment: u32) {
        self.table[fragment as usize].is_busy = true;
    }
}

/// Returns the host address for `len` bytes that `peer` sends for `fragment`, if they have been requested.
pub fn get_receive_address(state: &State, peer: Peer, fragment: u32, len: usize) -> Option<usize> {
    let fragment = state.fragments.get_requested(peer, fragment)?;
    let is_expected =
        fragment.job.range.len() == len && !matches!(fragment.staging, Staging::PutBuffer(_));
    is_expected
        .then(|| fragment.get_staging_address(&state.requests[fragment.job.token.index()].buffer))
}

/// Makes the operation `index` send (`Put`) or fill (`Get`) `range` of its buffer through the pipeline.
pub fn add_job(
    state: &mut State,
    index: u32,
    direction: Direction,
    range: Range<usize>,
    remote: RemoteEnd,
) {
    let (token, entry) = (state.requests.retain(index), &state.requests[index]);
    let is_one_copy =
        matches!(&remote, RemoteEnd::Region(key, _) if key.memory() == MemoryType::Gpu);
    let connection = &mut state.connections[entry.connection];
    if entry.buffer.gpu().is_some() && !is_one_copy {
        connection.counters.staged_bytes += range.len() as u64;
    }
    connection.rendezvous.pipelines[direction as usize].jobs.push_back(Job {
        token,
        range,
        remote,
    });
    state.connections.schedule(entry.connection);
}

/// Returns whether one GPU copy moves bytes between the GPU buffer `local` and a peer's GPU region.
pub fn is_one_copy(local: &LocalBuffer<'_>, key: &RemoteKey) -> bool {
    key.memory() == MemoryType::Gpu
        && local.gpu().is_some_and(|gpu| key.get_copy_engine_address(gpu).is_some())
}

/// Starts a child of `parent` that moves the GPU buffer `local` to or from a validated remote range. That range is host
/// memory, unless [one copy](is_one_copy) reaches it.
pub fn start_region_copy(
    state: &mut State,
    parent: (u32, ChildKind),
    direction: Direction,
    local: LocalBuffer<'static>,
    remote: Remote<'_>,
) -> RequestId {
    let (len, region) = (local.len, RemoteEnd::Region(remote.key.clone(), remote.offset));
    let child = state.requests.start_child(parent, remote.key.peer(), local);
    let id = state.requests.get_id(child.index());
    add_job(state, child.index(), direction, 0..len, region);
    state.requests.complete(child, Ok(()));
    id
}

/// Returns the GPU that copies the buffer of the operation `index`.
pub fn select_gpu(state: &State, index: u32) -> u32 {
    match state.requests[index].buffer.location {
        Location::Gpu(gpu) | Location::Pinned(gpu) => gpu,
        Location::Host => state.context.current_gpu(),
    }
}

/// Fills the pipelines of the connection `peer`.
#[inline]
pub fn start_fragments(engine: &mut Engine, peer: Peer) {
    for direction in [Direction::Put, Direction::Get] {
        while let pipeline =
            &mut engine.state.connections[peer].rendezvous.pipelines[direction as usize]
            && pipeline.in_flight_count < PIPELINE_DEPTH
            && let Some(mut job) = pipeline.jobs.pop_front()
        {
            let is_first = pipeline.in_flight_count == 0;
            let staging = select_staging(engine, &mut job, direction, is_first);
            let state = &mut engine.state;
            if let Ok(Some((staging, gpu))) = staging {
                start_fragment(state, peer, job, direction, staging, gpu);
                continue;
            }
            state.connections[peer].rendezvous.pipelines[direction as usize].jobs.push_front(job);
            if let Err(error) = staging {
                let failure = create_gpu_failure(state, peer, &error);
                return state.fail_connection(peer, failure);
            }
            break;
        }
    }
}

/// Selects the staging memory and the GPU for the first fragment of `job`. It falls back from put to active-message
/// rendezvous if no put buffer is available. Returns `None` if a fragment in flight has to complete first.
fn select_staging(
    engine: &mut Engine,
    job: &mut Job,
    direction: Direction,
    is_first: bool,
) -> Result<Option<(Staging, u32)>> {
    let (index, state) = (job.token.index(), &engine.state);
    let gpu = if let RemoteEnd::PutTarget(buffer, _) = &job.remote {
        buffer.gpu
    } else {
        select_gpu(state, index)
    };
    if let RemoteEnd::PutSource(source) = job.remote {
        let (location, len) = put::select_target_buffer(engine, index, gpu, source);
        // Past one pipeline's worth of put buffers, only a connection that has none gets a new one.
        if !is_first
            && state.fragments.put_buffer_count >= PIPELINE_DEPTH
            && !state.bounce_pool.has_free_put_target(location, len)
        {
            return Ok(None);
        }
        match put::acquire_target_buffer(engine, index, gpu, (location, len), &job.range) {
            Some(buffer) => return Ok(Some((Staging::PutBuffer(buffer), gpu))),
            None => job.remote = RemoteEnd::AmSource(source.transfer),
        }
    }
    let state = &engine.state;
    let staging = match &job.remote {
        RemoteEnd::PutTarget(buffer, _) => Staging::Mapped(buffer.address),
        RemoteEnd::Region(key, offset) if let Some(address) = key.get_copy_engine_address(gpu) => {
            Staging::Mapped(address + *offset as usize + job.range.start)
        }
        _ if direction == Direction::Get && state.requests[index].buffer.gpu().is_none() => {
            Staging::InPlace
        }
        _ => Staging::HostBuffer(
            state.bounce_pool.acquire(Location::Pinned(gpu), HOST_FRAGMENT_LEN)?,
        ),
    };
    Ok(Some((staging, gpu)))
}

fn start_fragment(
    state: &mut State,
    peer: Peer,
    mut job: Job,
    direction: Direction,
    staging: Staging,
    gpu: u32,
) {
    let pipeline = &mut state.connections[peer].rendezvous.pipelines[direction as usize];
    pipeline.in_flight_count += 1;
    let max_len = match &staging {
        Staging::HostBuffer(_) | Staging::InPlace => HOST_FRAGMENT_LEN,
        Staging::PutBuffer(buffer) => buffer.len(),
        Staging::Mapped(_) => usize::MAX,
    };
    if job.range.len() > max_len {
        let (token, end) = (state.requests.retain(job.token.index()), job.range.start + max_len);
        pipeline.jobs.push_front(Job {
            token,
            range: end..job.range.end,
            remote: job.remote.clone(),
        });
        job.range.end = end;
    }
    state.fragments.put_buffer_count += usize::from(matches!(staging, Staging::PutBuffer(_)));
    let is_copied_first = direction == Direction::Put || matches!(staging, Staging::Mapped(_));
    let fragment =
        Fragment { job, peer, direction, staging, gpu, is_busy: false, is_requested: false };
    let fragment = state.fragments.table.insert(fragment) as u32;
    if is_copied_first {
        copy_engine::start_copy(state, fragment);
    } else {
        state.connections.send_reply(peer, Reply::Fragment(fragment));
    }
}

/// Does a fragment's step on the connection: sends its RTR, its ATP or its data, or posts its put or get.
pub fn transmit_fragment(engine: &mut Engine, peer: Peer, index: u32) -> Result<(), OpError> {
    let fragment = &engine.state.fragments.table[index as usize];
    let (Job { token, range, remote }, completion) =
        (&fragment.job, CompletionToken::Fragment(index));
    let (operation, offset, len) = (token.index(), range.start, range.len());
    match (remote, &fragment.staging) {
        (
            &(RemoteEnd::AmSource(transfer)
            | RemoteEnd::PutSource(RemoteTransfer { transfer, .. })),
            staging,
        ) => {
            let request =
                DataRequest { transfer, target: DataTarget::Fragment(index), offset, len };
            let rtr = match staging {
                Staging::PutBuffer(buffer) => Control::PutRtr(request, buffer.key().into()),
                _ => Control::Rtr(request),
            };
            scheduler::send_control(engine, peer, &rtr)?;
            engine.state.fragments.table[index as usize].is_requested = true;
            return Ok(());
        }
        (&RemoteEnd::PutTarget(_, remote_fragment), _) => {
            scheduler::send_control(
                engine,
                peer,
                &Control::Atp { fragment: remote_fragment, is_written: true },
            )?;
            scheduler::wait_until_sent(engine, peer, operation, false);
            finish_fragment(&mut engine.state, index, Ok(()));
            return Ok(());
        }
        (&RemoteEnd::AmTarget(target), _) => {
            let address = fragment.get_staging_address(&engine.state.requests[operation].buffer);
            // SAFETY: the fragment keeps its bounce buffer until the completion.
            unsafe { am::post_data(engine, peer, (address, len), target, completion) }?;
        }
        (RemoteEnd::Region(key, start), Staging::HostBuffer(buffer)) => {
            let (imported, local) = (
                key.imported().ok_or(OpError::Unsupported)?,
                LocalBuffer::from_slice(buffer.slice(..len), true),
            );
            // SAFETY: the fragment keeps its bounce buffer until the completion.
            let memory =
                unsafe { local.to_transport_slice(imported) }.ok_or(OpError::Unsupported)?;
            let (interface, remote) = (
                &mut engine.interfaces[imported.interface],
                imported.key.at(start + offset as u64),
            );
            match fragment.direction {
                Direction::Put => interface.put_from(memory, remote, completion.into()),
                Direction::Get => interface.get_into(memory, remote, completion.into()),
            }?;
            engine.state.connections[peer].lanes[imported.lane].needs_flush = true;
        }
        (RemoteEnd::Region(..), _) => {
            unreachable!("a fragment of mapped memory completes with its copy")
        }
    }
    engine.state.fragments.mark_busy(index);
    Ok(())
}

/// Continues a fragment with which a transport, or the peer's copy engine, is done.
pub fn handle_transmitted(state: &mut State, index: u32, result: Result<(), Failure>) {
    let Fragment { direction, staging, .. } = &state.fragments.table[index as usize];
    match (direction, staging) {
        (Direction::Get, Staging::HostBuffer(_) | Staging::PutBuffer(_)) if result.is_ok() => {
            copy_engine::start_copy(state, index)
        }
        _ => finish_fragment(state, index, result),
    }
}

/// Continues a fragment whose GPU copy has ended.
pub(super) fn handle_copied(state: &mut State, index: u32, result: Result<()>) {
    let fragment = &mut state.fragments.table[index as usize];
    fragment.is_busy = false;
    let has_arrived = fragment.direction == Direction::Get
        || matches!(
            (&fragment.job.remote, &fragment.staging),
            (RemoteEnd::Region(..), Staging::Mapped(_))
        );
    let peer = fragment.peer;
    match result.map_err(|error| create_gpu_failure(state, peer, &error)) {
        Ok(()) if !has_arrived => match state.connections.get_live(peer) {
            Ok(_) => state.connections.send_reply(peer, Reply::Fragment(index)),
            Err(failure) => finish_fragment(state, index, Err(failure)),
        },
        result => finish_fragment(state, index, result),
    }
}

/// Requests the range of a put-rendezvous fragment as active messages, because the sender cannot write its buffer.
pub(super) fn retry_through_host(state: &mut State, index: u32) {
    let Fragment { job: Job { token, range, remote }, peer, .. } =
        &state.fragments.table[index as usize];
    if let RemoteEnd::PutSource(RemoteTransfer { transfer, .. }) = *remote {
        let job = Job {
            token: state.requests.retain(token.index()),
            range: range.clone(),
            remote: RemoteEnd::AmSource(transfer),
        };
        state.connections[*peer].rendezvous.pipelines[Direction::Get as usize].jobs.push_back(job);
    }
    finish_fragment(state, index, Ok(()));
}

fn finish_fragment(state: &mut State, index: u32, result: Result<(), Failure>) {
    // The job can hold the last reference to a key whose mapping is pinned.
    let _scope = NonBlockingScope::enter();
    let Fragment { job, peer, direction, staging, .. } =
        state.fragments.table.remove(index as usize);
    state.fragments.put_buffer_count -= usize::from(matches!(staging, Staging::PutBuffer(_)));
    match (staging, &result) {
        (Staging::HostBuffer(buffer), Err(failure)) if failure.is_quarantined() => {
            std::mem::forget(buffer)
        }
        // The peer can still write a buffer for which it has sent no ATP.
        (Staging::PutBuffer(buffer), Err(_)) => buffer.discard(),
        _ => {}
    }
    if let Some(connection) = state.connections.get_open(peer) {
        connection.rendezvous.pipelines[direction as usize].in_flight_count -= 1;
        match &result {
            Ok(()) => state.connections.schedule(peer),
            Err(failure) => state.fail_connection(peer, failure.clone()),
        }
    }
    state.requests.complete(job.token, result);
}

/// Fails the fragments of an ended connection that neither the GPU nor a transport has.
pub fn fail_idle_fragments(state: &mut State, peer: Peer, failure: &Failure) {
    let idle = state
        .fragments
        .table
        .iter()
        .filter(|(_, fragment)| fragment.peer == peer && !fragment.is_busy);
    for index in Vec::from_iter(idle.map(|(index, _)| index as u32)) {
        finish_fragment(state, index, Err(failure.clone()));
    }
}

fn create_gpu_failure(state: &State, peer: Peer, error: &ucs::Error) -> Failure {
    let (name, code) = (state.connections.get_name(peer), OpError::Device);
    Failure::new(code, format_args!("{name}: {code}: staging: {error}"))
}
