//! Dispatches the events of one interface to the protocols.

use uct_core::{Completion, Event, Handler, Interface, Messages, Poster};

use super::DeferredWork;
use crate::connection::{EndpointRef, Stage};
use crate::engine::State;
use crate::proto::rndv::{am, cooperative, pipeline};
use crate::proto::wire::{
    AM_CONTROL, AM_DATA, AM_SETUP, AM_STREAM, Control, DataTarget, EagerMessage,
};
use crate::request::PendingToken;
use crate::tag::{TagContext, eager};
use crate::wireup::handshake;
use crate::{Failure, Peer, proto};

/// The longest setup message: an address or an offer, with its framing.
const MAX_SETUP_LEN: u64 = 2 * ucs::blob::MAX_LEN as u64;

/// What a transport's completion belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompletionToken {
    /// The completion returns a pending token of this pool entry.
    Request(u32),
    Fragment(u32),
    /// A setup message has been received.
    Setup,
    Ignored,
}

impl From<CompletionToken> for u64 {
    #[inline]
    fn from(token: CompletionToken) -> Self {
        match token {
            CompletionToken::Request(index) => index.into(),
            CompletionToken::Fragment(index) => 1 << 32 | u64::from(index),
            CompletionToken::Setup => 2 << 32,
            CompletionToken::Ignored => 3 << 32,
        }
    }
}

impl From<u64> for CompletionToken {
    #[inline]
    fn from(token: u64) -> Self {
        match token >> 32 {
            0 => Self::Request(token as u32),
            1 => Self::Fragment(token as u32),
            2 => Self::Setup,
            _ => Self::Ignored,
        }
    }
}

/// What a progress call does with an eager active message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ActiveMessagePolicy {
    /// It matches the message as it does a tagged one.
    Match,
    /// It leaves the message in its interface. The caller then consumes it, to run its handler.
    Defer,
}

/// Dispatches the events that `interface`, which has `index`, has polled. Returns whether there was any work.
#[inline(always)]
pub fn dispatch_events(
    state: &mut State,
    interface: &mut Interface,
    index: usize,
    policy: ActiveMessagePolicy,
) -> bool {
    let has_worked = deliver_single_message(state, interface, index)
        || run_event_loop(state, interface, index, policy);
    if has_worked {
        state.requests.notifier.mailbox.record_activity();
    }
    has_worked
}

/// Delivers an expected message that has arrived alone, without the set-up of the event loop. Returns whether it has,
/// and no event is left.
#[inline(never)]
fn deliver_single_message(state: &mut State, interface: &mut Interface, index: usize) -> bool {
    let Some(mut messages) = interface.get_messages().filter(|batch| !batch.may_have_multiple())
    else {
        return false;
    };
    let endpoint = EndpointRef { interface: index, endpoint: messages.endpoint() };
    let Some(peer) = state.connections.get_bound_peer(endpoint) else { return false };
    eager::deliver_expected(state, peer, &mut messages, false) && !interface.has_events()
}

#[inline(never)]
fn run_event_loop(
    state: &mut State,
    interface: &mut Interface,
    index: usize,
    policy: ActiveMessagePolicy,
) -> bool {
    let mut dispatcher = Dispatcher { state, interface: index, policy, has_delivered: false };
    interface.dispatch_events(&mut dispatcher) > 0
}

/// The event handler for one progress call of one interface.
struct Dispatcher<'a> {
    state: &'a mut State,
    interface: usize,
    policy: ActiveMessagePolicy,
    /// Whether a message has gone straight into a posted receive.
    has_delivered: bool,
}

impl Handler for Dispatcher<'_> {
    #[inline(always)]
    fn on_messages(&mut self, poster: &mut Poster, messages: &mut Messages<'_>) {
        let (state, endpoint) = (
            &mut *self.state,
            EndpointRef { interface: self.interface, endpoint: messages.endpoint() },
        );
        let Some(peer) = state.connections.get_bound_peer(endpoint) else {
            while messages.consume_next(|_, _| true) {}
            return poster.abort(endpoint.endpoint);
        };
        if eager::deliver_batch(state, peer, messages) {
            self.has_delivered = true;
            return;
        }
        messages.consume_next(|am_id, bytes| {
            let has_receive = |state: &State| {
                !state.matcher.wildcards.is_empty()
                    || !state.connections[peer].matching.posted.is_empty()
            };
            match EagerMessage::parse(am_id, bytes) {
                // With no receive left, the caller is likely to post more, and storing the message would cost a copy.
                Some(_) if self.has_delivered && !has_receive(state) => return false,
                Some(message)
                    if message.header.context == TagContext::ACTIVE_MESSAGE
                        && self.policy == ActiveMessagePolicy::Defer
                        && state.connections[peer].is_open() =>
                {
                    return false;
                }
                Some(message) if state.connections[peer].is_open() => {
                    self.has_delivered |= eager::handle_eager(state, peer, message);
                }
                _ => handle_control_message(state, poster, (peer, endpoint), am_id, bytes),
            }
            true
        });
    }

    #[inline(always)]
    fn on_event(&mut self, poster: &mut Poster, event: Event<'_>) {
        handle_event(self.state, self.interface, poster, event);
    }
}

#[inline(never)]
fn handle_control_message(
    state: &mut State,
    poster: &Poster,
    (peer, endpoint): (Peer, EndpointRef),
    am_id: u8,
    bytes: &[u8],
) {
    if am_id == AM_STREAM && cooperative::receiver::handle_fragment(state, peer, bytes).is_some() {
        return;
    }
    match (
        postcard::from_bytes(bytes).ok().filter(|_| am_id == AM_CONTROL),
        &state.connections[peer].stage,
    ) {
        (Some(Control::ConnectAccept { grants_credits }), Stage::Connecting(_)) => {
            handshake::handle_connect_accept(state, poster, (peer, endpoint), grants_credits);
        }
        // It can pass a `ConnectAccept` that was still queued. The transport reports the end of the endpoint next.
        (Some(Control::Disconnect { .. }), Stage::Connecting(_)) => {}
        (Some(control), Stage::Open) => proto::handle_control(state, peer, control),
        _ => state.report_protocol_error(
            peer,
            format_args!("malformed or untimely message: am_id={am_id}, length={}", bytes.len()),
        ),
    }
}

#[inline(never)]
fn handle_event(state: &mut State, interface: usize, poster: &mut Poster, event: Event<'_>) {
    let locate = |endpoint| EndpointRef { interface, endpoint };
    match event {
        Event::Incoming { endpoint, id, header, len } => {
            match (
                id,
                state.connections.get_bound_peer(locate(endpoint)),
                DataTarget::from_bytes(header),
            ) {
                (AM_DATA, Some(peer), Some(target)) => {
                    am::handle_data(state, poster, (peer, locate(endpoint)), target, len as usize)
                }
                (AM_SETUP, ..) if len <= MAX_SETUP_LEN => {
                    if poster
                        .receive(endpoint, vec![0; len as usize], CompletionToken::Setup.into())
                        .is_err()
                    {
                        poster.abort(endpoint);
                    }
                }
                _ => poster.abort(endpoint),
            }
        }
        Event::Completed(completion) => {
            handle_completion(state, locate(completion.endpoint), completion)
        }
        Event::Writable(endpoint) => {
            if let Some(peer) = state.connections.get_bound_peer(locate(endpoint)) {
                state.connections.schedule(peer);
            }
        }
        Event::Connected(endpoint) => {
            state.deferred_work.push_back(DeferredWork::Connected(locate(endpoint)))
        }
        Event::Accepted(_) => state.deferred_work.push_back(DeferredWork::Accepted(interface)),
        Event::Closed { endpoint, error, reason } => {
            let endpoint = locate(endpoint);
            let peer = state.connections.unbind(endpoint);
            match peer {
                Some(peer) => {
                    _ = state.connections[peer]
                        .wireup
                        .held_request
                        .take_if(|request| request.endpoint == endpoint)
                }
                // A connect request must not bind an endpoint that has closed.
                None => state.deferred_work.retain(
                    |work| !matches!(work, DeferredWork::Setup(other, _) if *other == endpoint),
                ),
            }
            state.deferred_work.push_back(DeferredWork::Closed {
                endpoint,
                peer,
                error,
                reason: reason.into(),
            });
        }
        Event::Message { .. } => {}
    }
}

fn handle_completion(state: &mut State, endpoint: EndpointRef, completion: Completion<'_>) {
    let result = completion.result.map_err(|code| {
        let mut failure = match state.connections.get_bound_peer(endpoint) {
            Some(peer) => Failure::from_code(&state.connections[peer].name, code),
            None => code.into(),
        };
        if completion.quarantined {
            failure.mark_quarantined();
        }
        failure
    });
    match (completion.token.into(), completion.buffer) {
        (CompletionToken::Request(index), _) => {
            // Only a fetching atomic has a value.
            state.requests[index].value |= *result.as_ref().unwrap_or(&0);
            state.requests.complete(PendingToken::from_raw(index), result.map(drop));
        }
        (CompletionToken::Fragment(index), _) => {
            pipeline::handle_transmitted(state, index, result.map(drop))
        }
        (CompletionToken::Setup, Some(bytes)) if result.is_ok() => {
            state.deferred_work.push_back(DeferredWork::Setup(endpoint, bytes.into_vec()));
        }
        _ => {}
    }
}
