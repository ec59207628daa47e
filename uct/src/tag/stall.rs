//! Keeps a stopped or busy sender from holding a wildcard receive.
//!
//! A wildcard receive that has matched an RTS waits for the sender to deliver the data. If that takes long while
//! another peer's message waits, the first message returns to the unexpected queue and the receive is posted again.
//! That is done only if no byte of its buffer has been written, and if the program still gets each sender's messages in
//! order: no later message of that sender has been matched, and the program has collected every message of another
//! sender that the receive could have taken. Where other peers can send, the data therefore arrives in a buffer of the
//! library first.

use std::collections::HashMap;
use std::time::Duration;

use super::matcher::{self, Arrival};
use super::{Tags, receive, unexpected};
use crate::Peer;
use crate::connection::Ownership;
use crate::engine::State;
use crate::memory::{LocalBuffer, ScatterTarget};
use crate::progress::Timer;
use crate::request::{Entry, Kind, PendingToken, Phase, Protocol, RequestId};

/// A receive that is incomplete at two consecutive checks is stalled.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A check visits every incomplete receive, so the interval grows with their number, by this much for each.
pub const CHECK_INTERVAL_PER_RECEIVE: Duration = Duration::from_micros(4);

/// What a wildcard receive was posted with.
#[derive(Clone, Copy)]
pub struct WildcardOrigin {
    tags: Tags,
    sequence: u64,
}

impl WildcardOrigin {
    #[inline(always)]
    pub fn from_receive(receive: &Entry) -> Option<Self> {
        (receive.connection == Peer::default())
            .then_some(Self { tags: receive.tags, sequence: receive.sequence })
    }
}

/// The wildcard receives that wait for a sender's data.
#[derive(Default)]
pub struct StallMonitor {
    /// Those that have matched since the last check.
    recent: Vec<(RequestId, WildcardOrigin)>,
    /// Those that were incomplete at the last check.
    old: Vec<(RequestId, WildcardOrigin)>,
    is_timer_set: bool,
}

/// Starts to monitor the receive `index`, if it is a wildcard receive.
pub fn watch_receive(state: &mut State, index: u32, origin: Option<WildcardOrigin>) {
    if let Some(origin) = origin {
        state.stall_monitor.recent.push((state.requests.get_id(index), origin));
        start_timer(state);
    }
}

/// Returns whether the wildcard receive `index` is to get its message only once that is complete, so that it can still
/// take another peer's message if the sender stops halfway. Bytes that it has written could not be restored.
pub fn must_keep_target_unwritten(state: &State, index: u32) -> bool {
    let entry = &state.requests[index];
    let has_other_senders = state.connections[entry.sender].ownership == Ownership::Implicit
        || state.connections.iter().nth(1).is_some();
    has_other_senders && entry.buffer.gpu().is_none() && state.budget.has_room_for(entry.len)
}

fn start_timer(state: &mut State) {
    if !std::mem::replace(&mut state.stall_monitor.is_timer_set, true) {
        let receive_count = state.stall_monitor.old.len() as u32;
        let interval = CHECK_INTERVAL.max(CHECK_INTERVAL_PER_RECEIVE * receive_count);
        state.timers.schedule_after(interval, Timer::StallCheck);
    }
}

/// Posts the stalled receives again, if a message of another peer is waiting for one of them.
pub fn check_receives(state: &mut State) {
    let StallMonitor { recent, old, .. } = std::mem::take(&mut state.stall_monitor);
    let resolve = |state: &State, id| {
        let index = state.requests.resolve_id(id)?;
        let entry = &state.requests[index];
        (entry.kind == Kind::Receive && entry.phase == Phase::Active).then_some(index)
    };
    let mut stalled: Vec<_> =
        old.into_iter().filter_map(|(id, origin)| Some((resolve(state, id)?, origin))).collect();
    let mut unbound = Vec::new();
    if stalled.iter().any(|&(index, origin)| has_other_message(state, index, origin)) {
        // A sender's newest message must return first, since each may return only if all later ones are unexpected.
        stalled.sort_by_key(|&(index, _)| std::cmp::Reverse(state.requests[index].sequence));
        let mut sequences = HashMap::new();
        let matched = list_matched_receives(state, &stalled);
        stalled.retain(|&(index, origin)| {
            let sender = state.requests[index].sender;
            let could_overtake = matched.iter().any(|&(other_sender, tags, sequence)| {
                other_sender != sender && sequence > origin.sequence && origin.tags.matches(&tags)
            });
            let receive = if could_overtake { None } else { unbind(state, index, &mut sequences) };
            receive.map(|receive| unbound.push((receive, origin))).is_none()
        });
    }
    unbound.sort_by_key(|(_, origin)| origin.sequence);
    for (receive, origin) in unbound {
        post_again(state, receive, origin);
    }
    let stalled = stalled.into_iter().map(|(index, origin)| (state.requests.get_id(index), origin));
    let recent = recent.into_iter().filter(|&(id, _)| resolve(state, id).is_some());
    state.stall_monitor.old = stalled.chain(recent).collect();
    if !state.stall_monitor.old.is_empty() {
        start_timer(state);
    }
}

/// Returns the sender, the tag and the posting sequence number of each receive that holds a message. That number is
/// known only for the `stalled` receives, so the others count as posted last.
fn list_matched_receives(
    state: &State,
    stalled: &[(u32, WildcardOrigin)],
) -> Vec<(Peer, Tags, u64)> {
    let sequences: HashMap<_, _> =
        stalled.iter().map(|&(index, origin)| (index, origin.sequence)).collect();
    let matched = (0..).zip(&state.requests.entries).filter(|(_, entry)| {
        entry.kind == Kind::Receive
            && matches!(entry.phase, Phase::Active | Phase::Done)
            && entry.sender != Peer::default()
    });
    let get_sequence = |index: u32| sequences.get(&index).copied().unwrap_or(u64::MAX);
    matched.map(|(index, entry)| (entry.sender, entry.tags, get_sequence(index))).collect()
}

/// Returns whether a peer other than its current sender has an unexpected message that the receive could take.
fn has_other_message(state: &mut State, index: u32, origin: WildcardOrigin) -> bool {
    let (sender, capacity) =
        (state.requests[index].sender, state.requests[index].buffer.capacity());
    let others: Vec<_> =
        state.matcher.senders.iter().copied().filter(|&peer| peer != sender).collect();
    others
        .into_iter()
        .any(|peer| matcher::find_unexpected(state, Some(peer), origin.tags, capacity).is_some())
}

/// Returns the message of the receive `index` to the unexpected queue, if the program cannot tell.
///
/// `sequences` caches the sorted sequence numbers of each sender's unexpected messages. Calls go from newer messages to
/// older ones, so it stays exact for the messages that are older than the current one.
fn unbind(
    state: &mut State,
    index: u32,
    sequences: &mut HashMap<Peer, Vec<u64>>,
) -> Option<PendingToken> {
    let entry = &state.requests[index];
    let (arrival, peer) = (Arrival::from_entry(entry), entry.connection);
    let sender = state.connections.get(arrival.sender)?;
    let sequences = sequences.entry(arrival.sender).or_insert_with(|| {
        let messages = sender.matching.list_messages(&state.requests.entries);
        messages.into_iter().map(|message| state.requests[message].sequence).collect()
    });
    let earlier_count = sequences.partition_point(|&sequence| sequence < arrival.sequence);
    let later_count = sender.matching.unexpected_count - earlier_count;
    if later_count as u64 != sender.counters.messages_received - arrival.sequence {
        return None;
    }
    // A named receive would take the message, and this receive could then take a later one of the same sender.
    if matcher::find_named_sequence(state, &arrival).is_some() {
        return None;
    }
    let entry = &state.requests[index];
    let (message, receive) = match entry.protocol {
        Protocol::Forwarded { message } if state.requests[message].phase != Phase::Done => {
            (message, unexpected::take_forwarded_receive(state, message))
        }
        Protocol::RendezvousReceive { transfer } if entry.pending_count() == 1 => {
            let transfer =
                state.connections.get_open(peer)?.rendezvous.transfers.get_mut(transfer as usize);
            let transfer = transfer
                .filter(|transfer| transfer.token.index() == index && transfer.cursor == 0)?;
            let buffer = LocalBuffer::allocate(arrival.len).ok()?;
            let (token, message) =
                state.requests.acquire((Phase::Active, Kind::Message), peer, buffer);
            arrival.store_in(message);
            (token.index(), std::mem::replace(&mut transfer.token, token))
        }
        _ => return None,
    };
    unexpected::put_back(state, message);
    Some(receive)
}

fn post_again(state: &mut State, receive: PendingToken, origin: WildcardOrigin) {
    let index = receive.index();
    state.requests.notifier.mailbox.clear_target(index);
    let entry = &mut state.requests[index];
    ScatterTarget::uninstall(&mut entry.buffer);
    (entry.phase, entry.protocol) = (Phase::Posted, Protocol::None);
    (entry.connection, entry.sender) = (Peer::default(), Peer::default());
    (entry.tags, entry.sequence) = (origin.tags, origin.sequence);
    if let Some(receive) = receive::match_unexpected(state, None, receive) {
        state.matcher.wildcards.insert(&mut state.requests.entries, receive.into_raw());
    }
}
