//! Active messages: messages that run a handler at the receiver.
//!
//! An active message is a tagged message in a context of its own, whose tag is the handler id, so it has the flow
//! control and protocols of tagged messages. An eager one goes from its interface straight to its handler. Any other,
//! and any that must wait for an earlier one, enters the unexpected queue, and a wildcard receive of any size takes it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use uct_core::OpError;

use super::{TagContext, eager, matcher};
use crate::connection::{EndpointRef, scheduler};
use crate::progress::{self, ActiveMessagePolicy};
use crate::proto::wire::EagerMessage;
use crate::request::{assign_bytes, withdraw};
use crate::{Done, Envelope, Filter, Peer, Request, Target, Worker};

/// How many messages one progress call takes from an interface, or from the queue of a handler, so that the call ends
/// even under a flood.
const MAX_DISPATCH_COUNT: usize = 256;

/// What a [handler](Worker::set_handler) is called with.
#[derive(Clone, Copy, Debug)]
pub struct ActiveMessage<'a> {
    /// The sender of the message.
    pub peer: Peer,
    /// The handler id that the sender has named.
    pub id: u16,
    /// The 64-bit header that the sender has given.
    pub immediate: u64,
    /// The payload, which is valid until the handler returns.
    pub bytes: &'a [u8],
}

pub type Callback = Box<dyn FnMut(&mut Worker, ActiveMessage<'_>) + Send>;

struct Handler {
    id: u16,
    /// `None` while it runs.
    callback: Option<Callback>,
    /// The receive of a message that was in the unexpected queue.
    receive: Option<Request>,
}

/// A worker's handlers.
#[derive(Default)]
pub struct HandlerTable {
    /// They are sorted by id.
    handlers: Vec<Handler>,
    /// The buffer for an eager payload. A handler can make progress, which invalidates the interface's copy.
    payload: Vec<u8>,
    /// The worker's activity count at the last dispatch that left no message waiting.
    dispatched_activity: Option<u64>,
    /// Whether a handler is running. The waits that it makes run no other handler.
    is_dispatching: bool,
}

impl HandlerTable {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.handlers.is_empty()
    }

    /// Returns whether a message may be waiting for its handler, when the worker's activity count is `activity`.
    pub fn has_work(&self, activity: u64) -> bool {
        !self.is_empty() && !self.is_dispatching && self.dispatched_activity != Some(activity)
    }

    pub fn insert(&mut self, id: u16, callback: Callback) {
        let callback = Some(callback);
        match self.find_position(id) {
            Ok(position) => self.handlers[position].callback = callback,
            Err(position) => {
                self.handlers.insert(position, Handler { id, callback, receive: None })
            }
        }
        self.dispatched_activity = None;
    }

    /// Removes a handler, and returns its receive.
    pub fn remove(&mut self, id: u16) -> Option<Request> {
        self.handlers.remove(self.find_position(id).ok()?).receive
    }

    #[inline(always)]
    fn find_position(&self, id: u16) -> Result<usize, usize> {
        self.handlers.binary_search_by_key(&id, |handler| handler.id)
    }

    #[inline(always)]
    fn get_mut(&mut self, id: u16) -> Option<&mut Handler> {
        let position = self.find_position(id).ok()?;
        self.handlers.get_mut(position)
    }
}

/// Makes a progress call on a worker that has handlers, and runs those. Returns whether anything happened.
#[inline(never)]
pub fn run_progress(worker: &mut Worker, may_have_paused: bool) -> bool {
    if worker.handlers.is_dispatching {
        return progress::run_progress(&mut worker.engine, may_have_paused);
    }
    let has_worked = progress::run_progress_with(
        &mut worker.engine,
        may_have_paused,
        ActiveMessagePolicy::Defer,
    );
    if has_worked {
        dispatch_deferred_messages(worker);
    }
    worker.handlers.has_work(worker.activity()) && dispatch_queued_messages(worker) || has_worked
}

/// Handles the eager active messages that the progress call has left in the interfaces.
#[inline(never)]
fn dispatch_deferred_messages(worker: &mut Worker) {
    let mut payload = std::mem::take(&mut worker.handlers.payload);
    for interface in 0..worker.engine.interfaces.len() {
        for _ in 0..MAX_DISPATCH_COUNT {
            let Some(bypassed) = take_deferred_message(worker, interface, &mut payload) else {
                break;
            };
            scheduler::send_scheduled_from_post(&mut worker.engine);
            if let Some(Envelope { peer, tag, immediate, .. }) = bypassed {
                let id = tag as u16;
                run_handler(worker, ActiveMessage { peer, id, immediate, bytes: &payload });
            }
        }
    }
    worker.handlers.payload = payload;
}

/// Consumes the next event of `interface`, if that is an eager active message. If its handler can run now, copies it to
/// `payload` and returns its envelope. Otherwise matches it as a tagged message, and returns `Some(None)`.
#[inline(always)]
fn take_deferred_message(
    Worker { engine, handlers }: &mut Worker,
    interface: usize,
    payload: &mut Vec<u8>,
) -> Option<Option<Envelope>> {
    // The previous handler may have dropped a receive.
    withdraw::deliver_mail(engine);
    let (state, mut messages) = (&mut engine.state, engine.interfaces[interface].get_messages()?);
    let endpoint = EndpointRef { interface, endpoint: messages.endpoint() };
    let peer = state.connections.get_bound_peer(endpoint)?;
    let mut bypassed = None;
    let is_consumed = messages.consume_next(
        #[inline(always)]
        |am_id, bytes| {
            let Some(message) = EagerMessage::parse(am_id, bytes).filter(|message| {
                message.header.context == TagContext::ACTIVE_MESSAGE
                    && state.connections[peer].is_open()
            }) else {
                return false;
            };
            let (tag, immediate) = (message.header.tag, message.header.immediate);
            let handler = tag.try_into().ok().and_then(|id| handlers.get_mut(id));
            if handler.is_some_and(|handler| handler.receive.is_none())
                && let Some(peer) = eager::try_bypass_matching(state, peer, message)
            {
                assign_bytes(payload, message.payload);
                bypassed = Some(Envelope { peer, tag, len: payload.len(), immediate });
            } else {
                eager::handle_eager(state, peer, message);
                state.requests.notifier.mailbox.record_activity();
            }
            true
        },
    );
    is_consumed.then_some(bypassed)
}

/// Runs the handlers of the messages in the unexpected queue. Returns whether there were any.
#[inline(never)]
fn dispatch_queued_messages(worker: &mut Worker) -> bool {
    worker.handlers.dispatched_activity = Some(worker.activity());
    let (mut has_dispatched, mut position) = (false, 0);
    while let Some(&Handler { id, .. }) = worker.handlers.handlers.get(position) {
        for _ in 0..MAX_DISPATCH_COUNT {
            let Some(message) = take_queued_message(worker, id) else { break };
            (has_dispatched, worker.handlers.dispatched_activity) = (true, None);
            let Done { peer, immediate, .. } = message;
            run_handler(worker, ActiveMessage { peer, id, immediate, bytes: message.bytes() });
        }
        // A handler may have added or removed others.
        position = worker.handlers.handlers.partition_point(|handler| handler.id <= id);
    }
    has_dispatched
}

/// Returns the next complete message for the handler `id`. The receive of an incomplete one stays with the handler.
#[inline(always)]
fn take_queued_message(worker: &mut Worker, id: u16) -> Option<Done> {
    loop {
        let (filter, started) = (Filter::active(id), worker.handlers.get_mut(id)?.receive.take());
        let receive = started.or_else(|| {
            matcher::find_unexpected(&mut worker.engine.state, None, filter.tags, usize::MAX)?;
            worker.receive(filter, Target::any_size()).ok()
        })?;
        if !worker.is_complete(&receive) {
            worker.handlers.get_mut(id)?.receive = Some(receive);
            return None;
        }
        match worker.wait(receive) {
            Ok(message) => return Some(message),
            Err(failure) if failure.code() == OpError::Aborted => {}
            Err(failure) => tracing::warn!("an active message for handler {id} is lost: {failure}"),
        }
    }
}

#[inline(always)]
fn run_handler(worker: &mut Worker, message: ActiveMessage<'_>) {
    let handler = worker.handlers.get_mut(message.id);
    let Some(mut callback) = handler.and_then(|handler| handler.callback.take()) else { return };
    let worker_id = worker.engine.state.requests.notifier.mailbox.worker_id();
    worker.handlers.is_dispatching = true;
    let result = catch_unwind(AssertUnwindSafe(|| callback(worker, message)));
    if worker.engine.state.requests.notifier.mailbox.worker_id() != worker_id {
        // The handler has swapped the worker for another. A blocking call further up the stack could no longer take
        // its borrowed buffer back.
        std::process::abort();
    }
    worker.handlers.is_dispatching = false;
    if let Some(handler) = worker.handlers.get_mut(message.id) {
        handler.callback.get_or_insert(callback);
    }
    if let Err(panic) = result {
        resume_unwind(panic);
    }
}
