//! Takes rendezvous messages as unexpected ones, when their sender flushes.
//!
//! A flush completes only when the earlier sends have arrived. Waiting for their receives would deadlock two peers that
//! both send, flush and then receive. The receiver therefore fetches such messages into buffers of its own, as far as
//! its [budget](crate::tag::budget) allows.

use std::collections::BTreeMap;

use super::fetch_message;
use crate::Peer;
use crate::engine::State;
use crate::memory::LocalBuffer;
use crate::tag::unexpected;

#[derive(Default)]
pub struct DrainState {
    /// The pool index of each unexpected RTS that may be fetched without a receive, by message sequence number.
    messages: BTreeMap<u64, u32>,
    /// The sender waits for the messages up to this sequence number.
    flushed_sequence: u64,
}

impl DrainState {
    pub fn add_message(&mut self, sequence: u64, index: u32) {
        self.messages.insert(sequence, index);
    }

    /// Removes a message. Returns whether its sender's flush was waiting for it.
    pub fn remove_message(&mut self, sequence: u64) -> bool {
        self.messages.remove(&sequence).is_some() && sequence <= self.flushed_sequence
    }
}

pub fn handle_drain(state: &mut State, peer: Peer) {
    let drain = &mut state.connections[peer].rendezvous.drain;
    if let Some((&sequence, _)) = drain.messages.last_key_value() {
        drain.flushed_sequence = sequence;
        resume_drain(state, peer);
    }
}

/// Fetches the flushed messages of the connection `peer` in order, until one does not fit.
pub fn resume_drain(state: &mut State, peer: Peer) {
    while let Some(drain) =
        state.connections.get_open(peer).map(|connection| &mut connection.rendezvous.drain)
        && let Some(first) =
            drain.messages.first_entry().filter(|first| *first.key() <= drain.flushed_sequence)
    {
        let (index, len) = (*first.get(), state.requests[*first.get()].len);
        let Some(Ok(buffer)) = state.budget.has_room_for(len).then(|| LocalBuffer::allocate(len))
        else {
            state.budget.drain_waiters.insert(peer);
            return;
        };
        first.remove();
        if let Some(rts) = unexpected::take_rts(state, index, buffer) {
            let token = state.requests.retain(index);
            fetch_message(state, token, rts.source, rts.location, None);
        }
    }
}
