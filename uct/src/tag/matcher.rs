//! Decides which receive takes which message. It does no I/O.
//!
//! Messages from one peer match in the order sent, and receives match in the order posted, with two exceptions:
//!
//! - A message that was too long for a receive is *oversized*. Later receives that it does not fit pass over it, so
//!   that it fails only one.
//! - A message whose data has stopped arriving is *stalled*. Wildcard receives take nothing from its sender that would
//!   overtake it, so that they serve the other peers meanwhile. The stall ends early if a later receive would
//!   otherwise take a message ahead of one of them.

use std::collections::VecDeque;

use super::Tags;
use super::queue::{MAX_SCAN_COUNT, PostedQueue, UnexpectedQueue};
use super::sender_index::SenderIndex;
use crate::Peer;
use crate::connection::Connections;
use crate::engine::State;
use crate::request::{Entry, PendingToken, Protocol};

/// The matching state that belongs to no single peer.
#[derive(Default)]
pub struct Matcher {
    /// The posted receives that accept any peer.
    pub wildcards: PostedQueue,
    /// The number of receives posted so far, which orders them.
    pub receive_count: u64,
    /// The peers that may have unexpected messages. Wildcard receives visit them in turn.
    pub senders: VecDeque<Peer>,
    /// The length of `senders` after it was last pruned.
    pruned_len: usize,
    /// It replaces `senders` for the masks whose search has passed over many peers.
    sender_index: SenderIndex,
}

impl Matcher {
    /// Adds `mask` to the sender index, and returns whether that has succeeded.
    #[cold]
    fn index_senders(&mut self, connections: &Connections, entries: &[Entry], mask: u64) -> bool {
        let messages = (self.senders.iter().filter_map(|&peer| connections.get(peer)))
            .flat_map(|connection| connection.matching.list_messages(entries))
            .map(|index| (entries[index as usize].sender, entries[index as usize].tags));
        self.sender_index.add_mask(mask, messages)
    }

    /// Removes freed connections from `senders`, in amortized constant time. Otherwise only wildcard receives do that.
    pub fn prune_senders(&mut self, connections: &Connections) {
        if self.senders.len() > 2 * self.pruned_len {
            self.senders.retain(|&peer| connections.get(peer).is_some());
            self.pruned_len = self.senders.len();
        }
    }
}

/// The matching state of one peer.
#[derive(Default)]
pub struct PeerQueues {
    /// The posted receives that name the peer.
    pub posted: PostedQueue,
    /// The number of entries in `unexpected` and `oversized`.
    pub unexpected_count: usize,
    /// While it is not zero, arriving messages take the slow path to wildcard receives.
    pub stalled_count: usize,
    /// Whether a timer is set to offer the messages to the wildcard receives again.
    pub has_rematch_timer: bool,
    unexpected: UnexpectedQueue,
    oversized: UnexpectedQueue,
    /// A lower bound of the lengths in `oversized`.
    min_oversized_len: usize,
    /// Whether the peer is in [`Matcher::senders`].
    is_listed: bool,
}

impl PeerQueues {
    /// Returns the oldest message that a receive with `tags` and a buffer of `capacity` bytes would match.
    #[inline(always)]
    fn find_message(&mut self, entries: &[Entry], tags: Tags, capacity: usize) -> Option<u32> {
        let found = self.unexpected.find(entries, tags, |_| true);
        if self.oversized.is_empty() || capacity < self.min_oversized_len {
            return found;
        }
        let oversized = self.oversized.find(entries, tags, |message| message.len <= capacity);
        found.into_iter().chain(oversized).min_by_key(|&index| entries[index as usize].sequence)
    }

    /// As [`find_message`](Self::find_message), for a wildcard receive.
    #[inline(always)]
    fn find_unstalled_message(
        &mut self,
        entries: &[Entry],
        tags: Tags,
        capacity: usize,
    ) -> Option<u32> {
        self.find_message(entries, tags, capacity)
            .filter(|&message| self.stalled_count == 0 || !get_flags(&entries[message as usize]).1)
    }

    /// Returns all unexpected messages, oldest first.
    pub fn list_messages(&self, entries: &[Entry]) -> Vec<u32> {
        let mut messages: Vec<_> =
            self.unexpected.iter(entries).chain(self.oversized.iter(entries)).collect();
        messages.sort_by_key(|&index| entries[index as usize].sequence);
        messages
    }
}

/// Returns the length of the longest message that a posted receive can take.
#[inline]
pub fn get_capacity(receive: &Entry) -> usize {
    if receive.tags.truncates { usize::MAX } else { receive.buffer.capacity() }
}

#[inline]
fn get_flags(message: &Entry) -> (bool, bool) {
    match &message.protocol {
        Protocol::Unexpected(message) => (message.is_oversized, message.is_stalled),
        _ => (false, false),
    }
}

/// Returns the oldest unexpected message for a receive from `source`, or from any peer.
#[inline(always)]
pub fn find_unexpected(
    state: &mut State,
    source: Option<Peer>,
    tags: Tags,
    capacity: usize,
) -> Option<u32> {
    let State { connections, requests, matcher, .. } = state;
    if let Some(peer) = source {
        let primary = connections.get(peer)?.primary;
        return connections.get_mut(primary)?.matching.find_message(
            &requests.entries,
            tags,
            capacity,
        );
    }
    if matcher.sender_index.has_mask(tags.mask) {
        return find_by_sender_index(state, tags, capacity);
    }
    let mut passed_count = 0;
    for _ in 0..matcher.senders.len() {
        let peer = matcher.senders[0];
        match connections.get_mut(peer).map(|connection| &mut connection.matching) {
            Some(queues) if queues.unexpected_count == 0 => queues.is_listed = false,
            Some(queues) => {
                let found = queues.find_unstalled_message(&requests.entries, tags, capacity);
                if found.is_some() {
                    return found;
                }
                matcher.senders.push_back(peer);
                passed_count += 1;
            }
            None => {}
        }
        matcher.senders.pop_front();
        if passed_count == MAX_SCAN_COUNT
            && matcher.index_senders(connections, &requests.entries, tags.mask)
        {
            return find_by_sender_index(state, tags, capacity);
        }
    }
    None
}

#[inline(never)]
fn find_by_sender_index(state: &mut State, tags: Tags, capacity: usize) -> Option<u32> {
    state.matcher.sender_index.iterate_senders(tags).find_map(|sender| {
        let queues = &mut state.connections.get_mut(sender)?.matching;
        queues.find_unstalled_message(&state.requests.entries, tags, capacity)
    })
}

/// Returns whether a new message with `tags` from `sender` has to be matched: a posted receive accepts it, an earlier
/// message has the same tags, or the sender is stalled.
#[inline(always)]
pub fn has_queued_match(state: &mut State, sender: Peer, tags: Tags) -> bool {
    let (entries, queues) = (&state.requests.entries, &mut state.connections[sender].matching);
    queues.stalled_count > 0
        || queues.unexpected_count > 0 && queues.find_message(entries, tags, usize::MAX).is_some()
        || queues.posted.find(entries, tags, |_| true).is_some()
        || state.matcher.wildcards.find(entries, tags, |_| true).is_some()
}

/// A message for which a posted receive is sought.
#[derive(Clone, Copy)]
pub struct Arrival {
    /// The primary connection to the sender.
    pub sender: Peer,
    pub tags: Tags,
    pub len: usize,
    pub immediate: u64,
    /// The position among the sender's messages.
    pub sequence: u64,
    pub is_oversized: bool,
    pub is_stalled: bool,
}

impl Arrival {
    #[inline(always)]
    pub fn from_entry(message: &Entry) -> Self {
        let Entry { sender, tags, len, value: immediate, sequence, .. } = *message;
        let (is_oversized, is_stalled) = get_flags(message);
        Self { sender, tags, len, immediate, sequence, is_oversized, is_stalled }
    }

    #[inline(always)]
    pub fn store_in(self, entry: &mut Entry) {
        (entry.sender, entry.tags, entry.len) = (self.sender, self.tags, self.len);
        (entry.value, entry.sequence) = (self.immediate, self.sequence);
    }
}

/// Returns the sequence number of the oldest receive in `queue` that accepts `arrival`.
fn find_sequence(queue: &mut PostedQueue, entries: &[Entry], arrival: &Arrival) -> Option<u64> {
    let accept = |receive: &Entry| !arrival.is_oversized || arrival.len <= get_capacity(receive);
    queue.find(entries, arrival.tags, accept).map(|index| entries[index as usize].sequence)
}

/// Returns the sequence number of the oldest posted receive that names the sender of `arrival` and accepts it.
pub fn find_named_sequence(state: &mut State, arrival: &Arrival) -> Option<u64> {
    let posted = &mut state.connections[arrival.sender].matching.posted;
    find_sequence(posted, &state.requests.entries, arrival)
}

/// Returns whether a stall keeps `arrival` from a wildcard receive that was posted before the receive `sequence`.
pub fn is_withheld(state: &mut State, arrival: &Arrival, sequence: u64) -> bool {
    (arrival.is_stalled || state.connections[arrival.sender].matching.stalled_count > 0)
        && find_sequence(&mut state.matcher.wildcards, &state.requests.entries, arrival)
            .is_some_and(|wildcard| wildcard < sequence)
}

/// Removes and returns the oldest posted receive that matches `arrival`.
#[inline(always)]
pub fn take_posted(state: &mut State, arrival: &Arrival) -> Option<PendingToken> {
    let (entries, wildcards) = (&mut state.requests.entries[..], &mut state.matcher.wildcards);
    let queues = &mut state.connections[arrival.sender].matching;
    let accept = |receive: &Entry| !arrival.is_oversized || arrival.len <= get_capacity(receive);
    let named = queues.posted.find(entries, arrival.tags, accept);
    let wildcard = wildcards.find(entries, arrival.tags, accept).filter(|&index| {
        let receive = &entries[index as usize];
        let is_earlier = |message: u32| entries[message as usize].sequence < arrival.sequence;
        let has_stalled = queues.stalled_count > 0;
        let mut would_overtake = || {
            queues
                .find_message(entries, receive.tags, get_capacity(receive))
                .is_some_and(is_earlier)
        };
        named.is_none_or(|named| receive.sequence < entries[named as usize].sequence)
            && !arrival.is_stalled
            && !(has_stalled && would_overtake())
    });
    let (queue, index) = match wildcard {
        Some(index) => (wildcards, index),
        None => (&mut queues.posted, named?),
    };
    queue.remove(entries, index);
    Some(PendingToken::from_raw(index))
}

/// Removes a receive that no message has matched from its queue.
pub fn remove_posted(state: &mut State, index: u32) -> PendingToken {
    let queue = match state.connections.get(state.requests[index].connection) {
        Some(&crate::connection::Connection { primary, .. }) => {
            &mut state.connections[primary].matching.posted
        }
        None => &mut state.matcher.wildcards,
    };
    queue.remove(&mut state.requests.entries, index);
    PendingToken::from_raw(index)
}

/// Adds the message `index` to its sender's unexpected queue.
#[inline(always)]
pub fn insert_unexpected(state: &mut State, index: u32) {
    let Arrival { sender, tags, len, is_oversized, is_stalled, .. } =
        Arrival::from_entry(&state.requests[index]);
    if !state.matcher.sender_index.is_empty() {
        state.matcher.sender_index.insert_message(sender, tags);
    }
    let (queues, entries) = (&mut state.connections[sender].matching, &mut state.requests.entries);
    if is_oversized {
        let bound = if queues.oversized.is_empty() { len } else { queues.min_oversized_len };
        queues.min_oversized_len = bound.min(len);
        queues.oversized.insert(entries, index);
    } else {
        queues.unexpected.insert(entries, index);
    }
    queues.unexpected_count += 1;
    queues.stalled_count += usize::from(is_stalled);
    if !std::mem::replace(&mut queues.is_listed, true) {
        state.matcher.senders.push_back(sender);
    }
}

/// Removes the message `index` from its sender's unexpected queue.
#[inline(always)]
pub fn remove_unexpected(state: &mut State, index: u32) {
    let Arrival { sender, tags, is_oversized, is_stalled, .. } =
        Arrival::from_entry(&state.requests[index]);
    if !state.matcher.sender_index.is_empty() {
        state.matcher.sender_index.remove_message(sender, tags);
    }
    let queues = &mut state.connections[sender].matching;
    let queue = if is_oversized { &mut queues.oversized } else { &mut queues.unexpected };
    queue.remove(&mut state.requests.entries, index);
    queues.unexpected_count -= 1;
    queues.stalled_count -= usize::from(is_stalled);
    let senders = &mut state.matcher.senders;
    if senders.len() > 1 && senders[0] == sender {
        // The next wildcard receive visits the other senders first.
        senders.rotate_left(1);
    }
}
