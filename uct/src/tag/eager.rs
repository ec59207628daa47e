//! The eager protocol: a short message travels in one active message, if the sender has the credits for it.

use uct_core::{Messages, OpError, Poster};

use super::matcher::Arrival;
use super::unexpected::{self, Payload};
use super::{MessageHeader, receive};
use crate::Peer;
use crate::connection::{Connection, Counters, EndpointRef, RxCredits};
use crate::engine::State;
use crate::memory::{Backing, LocalBuffer};
use crate::proto::wire::{self, Control, EagerMessage};
use crate::request::{Entry, Notifier};

/// Posts an eager message. The caller has checked its length and the credits.
#[inline(always)]
pub fn post_eager(
    poster: &mut Poster,
    lane: EndpointRef,
    header: MessageHeader,
    payload: &[u8],
) -> Result<(), OpError> {
    if header.immediate == 0 && header.context == super::TagContext::DEFAULT {
        poster.send_parts(lane.endpoint, wire::AM_EAGER, &header.tag.to_le_bytes(), payload)
    } else {
        poster.send_parts(
            lane.endpoint,
            wire::AM_EAGER_EXTENDED,
            &wire::encode_header(header),
            payload,
        )
    }
}

/// Counts a message from the primary connection `sender`, and numbers it.
#[inline(always)]
pub fn record_arrival(
    counters: &mut Counters,
    sender: Peer,
    header: MessageHeader,
    len: usize,
) -> Arrival {
    counters.messages_received += 1;
    counters.bytes_received = counters.bytes_received.wrapping_add(len as u64);
    let (tags, immediate, sequence) =
        (header.to_tags(), header.immediate, counters.messages_received);
    Arrival { sender, tags, len, immediate, sequence, is_oversized: false, is_stalled: false }
}

/// Runs [`deliver_expected`] on a whole batch.
#[inline(never)]
pub fn deliver_batch(state: &mut State, peer: Peer, messages: &mut Messages<'_>) -> bool {
    deliver_expected(state, peer, messages, true)
}

/// The fast path: copies a message from the connection `peer` into a posted receive, if it matches the first receive of
/// the only non-empty queue, and continues with the next if `repeats`. Returns whether it has consumed any.
#[inline(always)]
pub fn deliver_expected(
    state: &mut State,
    peer: Peer,
    messages: &mut Messages<'_>,
    repeats: bool,
) -> bool {
    let Connection { primary, matching, rx_credits, counters, .. } = &mut state.connections[peer];
    let (wildcards, notifier) = (&mut state.matcher.wildcards, &mut state.requests.notifier);
    let queue = match wildcards.is_empty() {
        _ if *primary != peer => return false,
        true => &mut matching.posted,
        false if matching.posted.is_empty() && matching.stalled_count == 0 => wildcards,
        false => return false,
    };
    queue.pop_while(
        &mut state.requests.entries,
        repeats,
        #[inline(always)]
        |index, receive| {
            messages.consume_next(
                #[inline(always)]
                |id, bytes| match EagerMessage::parse(id, bytes) {
                    Some(message) => {
                        try_deliver((index, receive), peer, message, rx_credits, counters, notifier)
                    }
                    None => false,
                },
            )
        },
    )
}

/// Completes a posted receive with `message`, if that needs a plain copy and nothing more. Returns whether it has.
#[inline(always)]
fn try_deliver(
    (index, receive): (u32, &mut Entry),
    sender: Peer,
    EagerMessage { header, payload }: EagerMessage<'_>,
    credits: &mut RxCredits,
    counters: &mut Counters,
    notifier: &mut Notifier,
) -> bool {
    let is_plain = receive.tags.matches(&header.to_tags())
        && payload.len() <= receive.buffer.len
        && receive.buffer.gpu().is_none()
        && credits.try_consume_silently(payload.len());
    if is_plain {
        record_arrival(counters, sender, header, payload.len()).store_in(receive);
        notifier.mailbox.record_target(index, &receive.buffer, payload.len());
        receive.complete_posted(index, notifier);
        // SAFETY: the entry keeps `buffer.len >= payload.len()` bytes of writable host memory valid.
        unsafe { ucs::copy(payload.as_ptr(), receive.buffer.address as *mut u8, payload.len()) };
    }
    is_plain
}

/// The general path: matches a message from the connection `peer`, or stores it as unexpected. Returns whether a
/// receive has taken it.
#[inline(never)]
pub fn handle_eager(
    state: &mut State,
    peer: Peer,
    EagerMessage { header, payload }: EagerMessage<'_>,
) -> bool {
    let sender = state.connections[peer].primary;
    if state.connections[sender].is_removed() {
        return_credits(state, peer, payload.len());
        return false;
    }
    let mut arrival =
        record_arrival(&mut state.connections[sender].counters, sender, header, payload.len());
    if let Some((receive, _)) = receive::match_arrival(state, &mut arrival) {
        receive::deliver_bytes(state, receive, payload);
        return_credits(state, peer, payload.len());
        return true;
    }
    if !state.connections[peer].rx_credits.hold(payload.len()) {
        let reason = format_args!("eager message exceeds its credits: length={}", payload.len());
        state.report_protocol_error(peer, reason);
        return false;
    }
    report_backlog(state, peer);
    let borrowed =
        LocalBuffer::on_host(payload.as_ptr() as usize, payload.len(), Backing::Borrowed);
    let message = unexpected::create_message(state, peer, arrival, Payload::Eager, borrowed);
    super::matcher::insert_unexpected(state, message);
    false
}

/// Accounts for a message from the connection `peer` that the caller consumes with no receive, unless that would
/// overtake a receive or another message. Returns its sender.
#[inline(always)]
pub fn try_bypass_matching(
    state: &mut State,
    peer: Peer,
    EagerMessage { header, payload }: EagerMessage<'_>,
) -> Option<Peer> {
    let sender = state.connections[peer].primary;
    if super::matcher::has_queued_match(state, sender, header.to_tags()) {
        return None;
    }
    record_arrival(&mut state.connections[sender].counters, sender, header, payload.len());
    return_credits(state, peer, payload.len());
    Some(sender)
}

/// Frees the credits of an unexpected eager message of `len` bytes that has been received or dropped.
#[inline(always)]
pub fn release_credits(state: &mut State, peer: Peer, len: usize) {
    if let Some(connection) = state.connections.get_open(peer) {
        connection.rx_credits.release(len);
        report_backlog(state, peer);
        return_credits(state, peer, len);
    }
}

#[inline(always)]
fn return_credits(state: &mut State, peer: Peer, len: usize) {
    if let Some(credits) = state.connections[peer].rx_credits.consume(len) {
        state.connections.send_reply(peer, Control::Credit(credits));
    }
}

#[inline(always)]
fn report_backlog(state: &mut State, peer: Peer) {
    if let Some(has_backlog) = state.connections[peer].rx_credits.poll_backlog_change() {
        state.connections.send_reply(peer, Control::Backlog(has_backlog));
    }
}
