//! The receiver's role: it chooses how each matched message moves, and copies the messages of a connection in order.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::claims::{Fragment, RemoteSource};
use super::round::{MAX_ROUND_LEN, Round};
use super::selector::{Selection, Selector};
use super::{CooperativeState, SourceLocation, get_or_create_state, mappings};
use crate::connection::scheduler;
use crate::engine::{Engine, State};
use crate::proto::rndv::request_message;
use crate::proto::wire::{Control, RemoteTransfer, SourceRegion};
use crate::request::{PendingToken, RequestPool};
use crate::tag::stall::WildcardOrigin;
use crate::{Peer, RemoteKey};

/// How long a stream may be silent before the receiver copies the rest by itself.
const STREAM_TIMEOUT: Duration = Duration::from_micros(100);

/// A matched message whose way has not been chosen, because that needs the connection's interface.
pub struct WaitingReceive {
    pub token: PendingToken,
    pub source: RemoteTransfer,
    pub location: SourceLocation,
    pub origin: Option<WildcardOrigin>,
}

enum Method {
    /// The sender streams the data through the ring.
    Stream,
    /// Both sides copy by cross-memory attach.
    Attach,
    /// The message is at this offset of a mapped region.
    Mapping(RemoteKey, usize),
}

/// A message whose data has not all arrived.
struct Job {
    token: PendingToken,
    source: RemoteTransfer,
    address: RemoteSource,
    method: Method,
    received_len: usize,
    /// `None` unless a selector is timing the job.
    timing: Option<Timing>,
}

impl Job {
    /// Starts a copy. If the receiver `is_contended`, the wait before the copy is not timed.
    fn start_step(&mut self, is_contended: bool) {
        if let Some(timing) = self.timing.as_mut().filter(|_| is_contended) {
            timing.start = Instant::now();
        }
    }

    /// Records a copy of `len` bytes, whose time counts `copy_count` times.
    fn finish_step(&mut self, len: usize, copy_count: u32) {
        self.received_len += len;
        if let Some(timing) = &mut self.timing {
            let start = std::mem::replace(&mut timing.start, Instant::now());
            timing.busy_time += copy_count * (timing.start - start);
        }
    }
}

struct Timing {
    /// The index of the selector, and its choice.
    selector: usize,
    selection: Selection,
    /// When the job became the first one, or when its last round ended.
    start: Instant,
    /// The time that the job has taken of this side's rounds and copies.
    busy_time: Duration,
}

#[derive(Default)]
enum StreamActivity {
    /// The stream has been requested, or has delivered something, since the last progress call.
    #[default]
    Recent,
    /// One progress call has passed since. The clock is not read while every call finds a fragment.
    Idle,
    SilentSince(Instant),
}

/// The messages that a connection is receiving. A job's id is its position among all jobs so far.
#[derive(Default)]
pub struct JobQueue {
    /// A finished job is `None` until the earlier ones have finished.
    jobs: VecDeque<Option<Job>>,
    first_id: u64,
    /// The streams of the jobs below this id have been requested.
    requested_end_id: u64,
    /// The id of the job to which stream fragments belong.
    stream_id: Option<u64>,
    stream_activity: StreamActivity,
    /// The id and the sender's transfer of the last job whose stream has arrived whole.
    last_streamed: Option<(u64, u32)>,
    round: Round,
    /// Indexed by whether the source is mapped.
    selectors: [Selector; 2],
    /// Whether the connection is in the worker's list of those with jobs.
    is_polled: bool,
}

impl JobQueue {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn into_tokens(self) -> impl Iterator<Item = PendingToken> {
        self.jobs.into_iter().flatten().map(|job| job.token)
    }

    fn get_slot(&mut self, id: u64) -> Option<&mut Option<Job>> {
        self.jobs.get_mut(id.checked_sub(self.first_id)? as usize)
    }

    fn remove(&mut self, id: u64, requests: &RequestPool) -> Option<Job> {
        let job = self.get_slot(id)?.take()?;
        while self.jobs.pop_front_if(|slot| slot.is_none()).is_some() {
            self.first_id += 1;
        }
        if let Some(Timing { selector, selection, busy_time, .. }) = job.timing {
            self.selectors[selector].record(requests[job.token.index()].len, selection, busy_time);
        }
        if let Some(Some(Job { timing: Some(next), .. })) = self.jobs.front_mut() {
            next.start = Instant::now();
        }
        Some(job)
    }

    /// Returns the next stream to request. None passes a job of another method, so that each method is timed alone.
    fn pop_stream_request(&mut self) -> Option<Control> {
        let job_id = self.requested_end_id.max(self.first_id);
        let job =
            self.get_slot(job_id)?.as_ref().filter(|job| matches!(job.method, Method::Stream))?;
        let request = Control::StreamRtr { transfer: job.source.transfer, job_id };
        self.requested_end_id = job_id + 1;
        if job_id == self.first_id {
            self.stream_activity = StreamActivity::Recent;
        }
        Some(request)
    }
}

fn get_state(state: &mut State, peer: Peer) -> Option<&mut CooperativeState> {
    state.connections.get_open(peer)?.rendezvous.cooperative.as_deref_mut()
}

/// Returns whether several connections have jobs. A job's cost is then the time that it takes of this side's CPU, and
/// otherwise the time until its end.
fn is_receiver_contended(state: &State) -> bool {
    state.copying_connections.len() > 1
}

/// Chooses the method of each waiting receive of the open connection `peer`.
pub fn start_waiting_receives(engine: &mut Engine, peer: Peer) {
    while let Some(receive) = engine.state.connections[peer].rendezvous.waiting_receives.pop_front()
    {
        let WaitingReceive { token, source, location, origin } = receive;
        let len = engine.state.requests[token.index()].len;
        let Some((method, timing)) = select_method(engine, peer, &location, len) else {
            request_message(&mut engine.state, token, source, origin);
            continue;
        };
        let queue = &mut get_state(&mut engine.state, peer).expect("a method needs the state").jobs;
        let job = Job { token, source, address: location.source, method, received_len: 0, timing };
        queue.jobs.push_back(Some(job));
        if !std::mem::replace(&mut queue.is_polled, true) {
            engine.state.copying_connections.push(peer);
        }
    }
    request_streams(&mut engine.state, peer);
}

/// Returns `None` if this side cannot read the message by itself.
fn select_method(
    engine: &mut Engine,
    peer: Peer,
    location: &SourceLocation,
    len: usize,
) -> Option<(Method, Option<Timing>)> {
    let memory = &mut get_or_create_state(engine, peer)?.memory;
    let can_read = memory.is_source_valid(location.source).then(|| memory.can_read())?;
    let mapping =
        location.region.as_deref().and_then(|&SourceRegion { ref packed_key, offset }| {
            let key = mappings::map_region(engine, peer, packed_key)?;
            (offset.checked_add(len as u64)? <= key.len())
                .then(|| Method::Mapping(key, offset as usize))
        });
    if !can_read {
        return Some((mapping?, None));
    }
    let selector = usize::from(mapping.is_some());
    let selection = get_state(&mut engine.state, peer)?.jobs.selectors[selector].select(len);
    let method =
        if selection.is_cooperative { Method::Attach } else { mapping.unwrap_or(Method::Stream) };
    Some((
        method,
        selection.is_timed.then(|| Timing {
            selector,
            selection,
            start: Instant::now(),
            busy_time: Duration::ZERO,
        }),
    ))
}

fn request_streams(state: &mut State, peer: Peer) {
    while let Some(request) = get_state(state, peer).and_then(|it| it.jobs.pop_stream_request()) {
        state.connections.send_reply(peer, request);
    }
}

/// Ends the job `id`, which has all bytes of its message if `is_complete`.
fn finish_job(state: &mut State, peer: Peer, id: u64, is_complete: bool) {
    let cooperative = state.connections[peer].rendezvous.cooperative.as_mut();
    let Some(job) = cooperative.and_then(|it| it.jobs.remove(id, &state.requests)) else { return };
    if is_complete {
        if !matches!(job.method, Method::Stream) {
            state.connections.send_reply(peer, Control::Ats { transfer: job.source.transfer });
        }
        state.requests.complete(job.token, Ok(()));
    } else {
        // The target has been written, so a wildcard receive can no longer leave this message.
        request_message(state, job.token, job.source, None);
    }
    request_streams(state, peer);
}

pub fn handle_stream_start(state: &mut State, peer: Peer, job_id: u64) -> Option<()> {
    let queue = &mut get_state(state, peer)?.jobs;
    (queue.stream_id, queue.stream_activity) = (Some(job_id), StreamActivity::Recent);
    (job_id < queue.requested_end_id).then_some(())
}

/// Appends `fragment` to the message of the current stream, unless this side has taken that over.
pub fn handle_fragment(state: &mut State, peer: Peer, fragment: &[u8]) -> Option<()> {
    let is_contended = is_receiver_contended(state);
    let rendezvous = &mut state.connections.get_open(peer)?.rendezvous;
    let queue = &mut rendezvous.cooperative.as_mut()?.jobs;
    let id = queue.stream_id?;
    queue.stream_activity = StreamActivity::Recent;
    let Some(Some(job @ Job { method: Method::Stream, .. })) = queue.get_slot(id) else {
        return Some(());
    };
    let entry = &mut state.requests[job.token.index()];
    let (len, remaining_len) = (entry.len, entry.len - job.received_len);
    (fragment.len() <= remaining_len).then_some(())?;
    job.start_step(is_contended);
    if let Err(failure) = entry.buffer.ensure_allocated() {
        // The send may have completed, so the message cannot be rejected. Its fragments are discarded.
        entry.fail(failure);
    } else {
        let target = (entry.buffer.address + job.received_len) as *mut u8;
        // SAFETY: the entry keeps `len` bytes of writable host memory valid, and the fragment ends within them.
        unsafe { ucs::copy_part(fragment.as_ptr(), target, fragment.len(), remaining_len) };
    }
    // A side that sends as much as it receives pays for both copies of a stream.
    let copy_count = if is_contended && !rendezvous.transfers.is_empty() { 2 } else { 1 };
    job.finish_step(fragment.len(), copy_count);
    if job.received_len == len {
        let transfer = job.source.transfer;
        queue.last_streamed = Some((id, transfer));
        finish_job(state, peer, id, true);
    }
    Some(())
}

/// Copies one round for each connection whose first job does not wait for a stream. Returns whether there was any.
pub fn poll_jobs(engine: &mut Engine) -> bool {
    let (mut has_copied, mut position) = (false, 0);
    while let Some(&peer) = engine.state.copying_connections.get(position) {
        cancel_silent_stream(&mut engine.state, peer);
        has_copied |= copy_round(engine, peer).is_some();
        let queue = get_state(&mut engine.state, peer).map(|it| &mut it.jobs);
        if queue.is_some_and(|queue| {
            queue.is_polled = !queue.is_empty();
            queue.is_polled
        }) {
            position += 1;
        } else {
            engine.state.copying_connections.swap_remove(position);
        }
    }
    has_copied
}

/// Switches the first job of the connection `peer` to cross-memory attach, if its stream has timed out.
fn cancel_silent_stream(state: &mut State, peer: Peer) {
    let Some(CooperativeState { memory, jobs: queue, .. }) = get_state(state, peer) else { return };
    let Some(Some(job @ Job { method: Method::Stream, .. })) = queue.jobs.front_mut() else {
        return;
    };
    match queue.stream_activity {
        StreamActivity::Recent => return queue.stream_activity = StreamActivity::Idle,
        StreamActivity::Idle => {
            return queue.stream_activity = StreamActivity::SilentSince(Instant::now());
        }
        StreamActivity::SilentSince(start) if start.elapsed() < STREAM_TIMEOUT => return,
        StreamActivity::SilentSince(_) => {}
    }
    let first_open_id = memory.cancel_streams(queue.first_id);
    if first_open_id > queue.first_id {
        // The sender has just finished, so the rest is in the ring.
        return;
    }
    job.method = Method::Attach;
    // A sender that has halted after its last fragment finds that stream cancelled too.
    if let Some((_, transfer)) = queue.last_streamed.take().filter(|&(id, _)| id >= first_open_id) {
        state.connections.send_reply(peer, Control::Ats { transfer });
    }
}

/// Copies the next range of the first job of the connection `peer`. Returns `None` if there is nothing to copy.
fn copy_round(Engine { interfaces, state }: &mut Engine, peer: Peer) -> Option<()> {
    let is_contended = is_receiver_contended(state);
    let connection = state.connections.get_open(peer)?;
    let lane = connection.lanes.message_endpoint();
    let CooperativeState { memory, jobs: queue, .. } =
        connection.rendezvous.cooperative.as_deref_mut()?;
    let id = queue.first_id;
    let job =
        queue.jobs.front_mut()?.as_mut().filter(|job| !matches!(job.method, Method::Stream))?;
    let entry = &mut state.requests[job.token.index()];
    if entry.buffer.ensure_allocated().is_err() {
        // The fallback protocol rejects the message if its allocation fails too.
        finish_job(state, peer, id, false);
        return Some(());
    }
    // A withdrawal replaces the buffer, so its address is read again for each round.
    let remaining_len = entry.len - job.received_len;
    let range = Fragment {
        transfer: job.source.transfer,
        source: job.address,
        offset: job.received_len,
        len: remaining_len.min(MAX_ROUND_LEN),
        target_address: entry.buffer.address + job.received_len,
    };
    job.start_step(is_contended);
    let is_copied = if let Method::Mapping(key, offset) = &job.method {
        let source = key.direct()?.as_ptr().wrapping_add(offset + range.offset);
        // SAFETY: `select_method` has checked that the message is within the mapping, which `key` keeps. The entry keeps the
        // target writable.
        unsafe { ucs::copy_part(source, range.target_address as _, range.len, remaining_len) };
        true
    } else {
        // If the invitation finds no room, the sender is not polling, and this side copies alone.
        let poster = &mut interfaces[lane.interface];
        let invite_sender = || _ = scheduler::post_control(poster, lane, &Control::CopyInvitation);
        // SAFETY: the entry keeps the target writable.
        unsafe { queue.round.copy(memory, range, invite_sender) }.is_some()
    };
    job.finish_step(range.len, 1);
    let is_valid = is_copied && memory.confirm_read(job.address);
    if !is_valid || range.len == remaining_len {
        finish_job(state, peer, id, is_valid);
    }
    Some(())
}
