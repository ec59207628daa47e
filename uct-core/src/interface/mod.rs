//! An open transport: its endpoints, the operations posted on them, and the events that it reports.
//!
//! A post validates its arguments in `poster` or `batch`, selects a path in `route`, and submits one or more `step`s to
//! the `engine`. The engine executes each step at once, or appends it to the endpoint's pending queue. `operations`
//! counts the outstanding work of each operation, and `bounce` holds the buffers of copied puts and gets.
//!
//! This file implements progress, which converts the provider's and the engine's reports to the types in `event`, and
//! dispatches those to a `handler`.

mod batch;
mod bounce;
mod engine;
mod event;
mod handler;
mod operations;
mod poster;
mod route;
mod step;
#[cfg(test)]
mod tests;

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

pub use batch::{Batch, BlockTable, Strides};
use engine::{ConnectionState, Engine};
pub use event::{Completion, Endpoint, Event, PostError};
use handler::is_user_message;
pub use handler::{Handler, Messages};
use operations::{CompletionMode, OperationState, PendingEvent};
pub use poster::Poster;
pub(crate) use step::EndpointContext;
use ucs::Secret;

use crate::abi::ProviderInterface;
use crate::emulation::{EndpointFailure, LargeMessageHeader};
use crate::provider::{EventKind, RawEvent, Token};
use crate::{ArmStatus, Buffer, Domain, Features, OpError, Resource};

/// The highest handler id that callers can use. The emulation reserves the higher ids.
pub const MAX_HANDLER_ID: u8 = crate::emulation::FRAGMENT_AM_ID - 1;
/// The maximum length in bytes of a copied put or get.
pub const MAX_COPY: usize = 8 << 10;
/// The maximum header length in bytes of a gathered or large message.
pub const MAX_HEADER: usize = 64;
/// The maximum number of slices in a gathered message.
pub const MAX_GATHER: usize = 4;
/// The maximum number of operations on one endpoint whose completion has not been reported.
pub const MAX_OUTSTANDING: usize = 1024;

/// The number of events that a provider can report in one progress call.
const EVENT_CAPACITY: usize = 128;

/// One transport on one device, which one thread at a time uses. It dereferences to its [`Poster`].
///
/// Dropping an interface aborts its endpoints, and reports no further events.
#[doc(alias = "iface")]
pub struct Interface {
    poster: Box<Poster>,
    /// The events of the provider's last progress call. Those in `next_event..event_count` are not dispatched yet.
    events: Box<[MaybeUninit<RawEvent>; EVENT_CAPACITY]>,
    next_event: usize,
    event_count: usize,
    /// The bounce buffer that the last completion's `bytes` borrow.
    borrowed_buffer: Option<(Endpoint, Buffer)>,
}

impl Interface {
    pub(crate) fn new(
        provider: ProviderInterface,
        domain: Domain,
        resource: Resource,
        secret: Secret,
    ) -> Self {
        Self {
            poster: Poster::new_boxed(Engine::new(provider, domain, resource, secret)),
            events: Box::new([MaybeUninit::uninit(); EVENT_CAPACITY]),
            next_event: 0,
            event_count: 0,
            borrowed_buffer: None,
        }
    }

    /// Advances outstanding operations, serves peers' requests, and passes each event to `handler`. Returns 0 if there
    /// was no work. If `handler` panics, the next call continues with the next event.
    #[inline]
    pub fn progress(&mut self, mut handler: impl FnMut(&mut Poster, Event<'_>)) -> usize {
        self.progress_with(&mut handler)
    }

    /// Makes [`progress`](Self::progress) with a handler that can consume messages in batches, or defer them.
    #[inline]
    pub fn progress_with(&mut self, handler: &mut impl Handler) -> usize {
        if self.poll_events() { self.dispatch_events(handler) } else { 0 }
    }

    /// Runs the first half of a progress call: it polls the provider, unless earlier events are not dispatched yet.
    /// Returns [`has_events`](Self::has_events).
    #[inline(always)]
    pub fn poll_events(&mut self) -> bool {
        if self.next_event == self.event_count {
            let engine = &mut *self.poster.engine;
            let event_count = engine.provider.progress(&mut *self.events).unwrap_or_else(|| {
                engine.fail_all_endpoints(OpError::Panicked, "the provider's progress call failed");
                0
            });
            (self.next_event, self.event_count) = (0, event_count);
        }
        self.has_events()
    }

    /// Returns whether [`dispatch_events`](Self::dispatch_events) has work.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.next_event != self.event_count || self.poster.engine.has_deferred_work()
    }

    /// Returns the batch that [`dispatch_events`](Self::dispatch_events) would pass to its handler first, if the next
    /// event is a message. A message that the caller consumes from the batch is not dispatched again.
    #[inline(always)]
    pub fn get_messages(&mut self) -> Option<Messages<'_>> {
        // SAFETY: the provider has initialized `event_count` entries, which is at most the array's length.
        let events = unsafe { self.events.get_unchecked(..self.event_count).assume_init_ref() };
        let endpoint = get_message_endpoint(&self.poster.engine, events.get(self.next_event)?)?;
        // SAFETY: `events` are the provider's latest, and the result borrows `self`, which prevents provider calls.
        Some(unsafe { Messages::new(endpoint, events, &mut self.next_event) })
    }

    /// Runs the second half of a progress call: it passes the events to `handler`. Returns 0 if there was no work.
    #[inline(always)]
    pub fn dispatch_events(&mut self, handler: &mut impl Handler) -> usize {
        let mut dispatched_count = self.dispatch_provider_events(handler);
        // Closing an endpoint invalidates the bytes of the provider's events, so all of those must be dispatched first.
        if self.next_event >= self.event_count && self.poster.engine.has_deferred_work() {
            dispatched_count += self.dispatch_pending_events(handler);
        }
        let work_count = dispatched_count.max(self.event_count);
        if work_count > 0 {
            if self.borrowed_buffer.is_some() {
                self.release_borrowed_buffer();
            }
            // Replies from the handler or the emulation must not stay in user space until the next call.
            if self.capabilities().has(Features::COALESCES) {
                self.uncork();
            }
        }
        work_count
    }

    /// Arms the interface's file descriptor. The caller must not sleep past [`next_deadline`](Self::next_deadline).
    pub fn arm(&mut self) -> ArmStatus {
        if self.next_event < self.event_count || self.poster.engine.has_pending_events() {
            ArmStatus::Busy
        } else {
            self.poster.engine.provider.arm()
        }
    }

    /// Returns the earliest time at which an outstanding flush times out.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.poster.engine.flush_deadlines.iter().map(|(deadline, _)| *deadline).min()
    }

    /// Sleeps until there may be work, `timeout` expires, or a POSIX signal arrives. A peer's puts, gets, atomics and
    /// signals do not end the sleep unless they need progress on this side.
    pub fn sleep(&mut self, timeout: Option<Duration>) {
        if self.arm() == ArmStatus::Armed {
            let flush_timeout = self
                .next_deadline()
                .map(|deadline| deadline.saturating_duration_since(Instant::now()));
            ucs::wait_readable(&*self, timeout.into_iter().chain(flush_timeout).min());
        }
    }

    /// Dispatches the provider's events until `handler` defers a message, and returns the number dispatched.
    #[inline(always)]
    fn dispatch_provider_events(&mut self, handler: &mut impl Handler) -> usize {
        // SAFETY: the provider has initialized `event_count` entries, which is at most the array's length.
        let events = unsafe { self.events.get_unchecked(..self.event_count).assume_init_ref() };
        let mut dispatched_count = 0;
        while let Some(raw) = events.get(self.next_event) {
            if let Some(endpoint) = get_message_endpoint(&self.poster.engine, raw) {
                let first_event = self.next_event;
                // SAFETY: `events` are the provider's latest. `messages` lives only during the handler call, and no
                // method of `Poster` calls the provider's `progress`, `arm` or `close`.
                let mut messages = unsafe { Messages::new(endpoint, events, &mut self.next_event) };
                handler.on_messages(&mut self.poster, &mut messages);
                match self.next_event - first_event {
                    0 => break,
                    consumed_count => dispatched_count += consumed_count,
                }
                continue;
            }
            self.next_event += 1;
            // SAFETY: `raw` is one of the provider's latest events, and `event` lives only during the handler call.
            if let Some(event) = unsafe { apply_provider_event(&mut self.poster.engine, raw) } {
                let incoming_endpoint = match event {
                    Event::Incoming { endpoint, .. } => Some(endpoint),
                    _ => None,
                };
                dispatched_count += 1;
                handler.on_event(&mut self.poster, event);
                if let Some(endpoint) = incoming_endpoint {
                    self.poster.engine.get_context(endpoint).emulation.expire_claim();
                }
            }
        }
        dispatched_count
    }

    /// Closes failed endpoints, dispatches the engine's pending events, and returns the number dispatched. Events that
    /// `handler` causes wait for the next call, so that this call terminates.
    #[inline(always)]
    fn dispatch_pending_events(&mut self, handler: &mut impl Handler) -> usize {
        self.poster.engine.reap();
        let mut dispatched_count = 0;
        for _ in 0..self.poster.engine.operations.pending_events.len() {
            let close_reason;
            let event = match self.poster.engine.operations.pending_events.pop_front() {
                // Completions have their own handler call, so that the compiler need not build a whole `Event`.
                Some(PendingEvent::Completed(op))
                    // SAFETY: the completion lives only during the handler call.
                    if let Some(completion) = unsafe { self.take_completion(op) } =>
                {
                    dispatched_count += 1;
                    handler.on_event(&mut self.poster, Event::Completed(completion));
                    continue;
                }
                Some(PendingEvent::FlushTimedOut(endpoint, token)) => Event::Completed(Completion {
                    token,
                    endpoint,
                    result: Err(OpError::TimedOut),
                    buffer: None,
                    bytes: &[],
                    quarantined: false,
                }),
                Some(PendingEvent::Writable(endpoint))
                    if self.poster.engine.get_endpoint(endpoint).is_some() =>
                {
                    Event::Writable(endpoint)
                }
                Some(PendingEvent::Closed(endpoint, error, reason)) => {
                    close_reason = reason;
                    Event::Closed { endpoint, error, reason: &close_reason }
                }
                _ => continue,
            };
            dispatched_count += 1;
            handler.on_event(&mut self.poster, event);
        }
        dispatched_count
    }

    /// Frees the finished operation `op`, and returns its completion unless the operation is silent.
    ///
    /// # Safety
    /// `'a` must end before the next call of this method or of `release_borrowed_buffer`.
    #[inline(always)]
    unsafe fn take_completion<'a>(&mut self, op: Token) -> Option<Completion<'a>> {
        let engine = &mut *self.poster.engine;
        let OperationState { endpoint, mode, result, quarantined, ref mut buffer, .. } =
            engine.operations[op];
        let buffer = buffer.take();
        engine.release_operation(op);
        match mode {
            CompletionMode::Report(token) => {
                Some(Completion { token, endpoint, result, buffer, bytes: &[], quarantined })
            }
            CompletionMode::ReportWithBytes(token) => {
                self.release_borrowed_buffer();
                self.borrowed_buffer = buffer.map(|buffer| (endpoint, buffer));
                let bytes: &[u8] = match &self.borrowed_buffer {
                    Some((_, buffer)) if result.is_ok() => buffer,
                    _ => &[],
                };
                // SAFETY: `borrowed_buffer` keeps the bytes allocated and unchanged until `'a` has ended.
                let bytes = unsafe { &*std::ptr::from_ref(bytes) };
                Some(Completion { token, endpoint, result, buffer: None, bytes, quarantined })
            }
            CompletionMode::Silent => {
                if let Some(buffer) = buffer {
                    engine.release_bounce_buffer(endpoint, buffer);
                }
                if let Err(error) = result {
                    engine.fail_endpoint(endpoint, error, "an operation with no completion failed");
                }
                None
            }
        }
    }

    fn release_borrowed_buffer(&mut self) {
        if let Some((endpoint, buffer)) = self.borrowed_buffer.take() {
            self.poster.engine.release_bounce_buffer(endpoint, buffer);
        }
    }
}

/// Returns the endpoint of `raw`, if that is a message for the caller on an open endpoint.
#[inline(always)]
fn get_message_endpoint(engine: &Engine, raw: &RawEvent) -> Option<Endpoint> {
    match engine.lookup(raw.endpoint) {
        (endpoint, ConnectionState::Open) if is_user_message(raw) => Some(endpoint),
        _ => None,
    }
}

/// Applies a provider's event to `engine`, and returns the event that the caller's handler must receive, if any.
///
/// # Safety
/// `raw` must come from the provider's latest progress call, and `'a` must end before the provider's next `progress`,
/// `arm` or `close` call.
#[inline(never)]
unsafe fn apply_provider_event<'a>(engine: &mut Engine, raw: &RawEvent) -> Option<Event<'a>> {
    use ConnectionState::{AwaitingAnswer, Connecting, Free, Open, RequestRejected};
    let (endpoint, state) = engine.lookup(raw.endpoint);
    match (raw.kind, state) {
        (EventKind::Accepted, Free) => {
            return Some(Event::Accepted(engine.add_endpoint(raw.endpoint, raw.value, Open)));
        }
        (_, Free) => {}
        (EventKind::Completed, _) => {
            let op = engine.operations.find_outstanding(raw.len, endpoint)?;
            let result = OpError::from_status(raw.code).map(|()| raw.value);
            engine.operations.finish_pending_with(op, result);
            if !engine.is_ready(endpoint) {
                engine.progress_pending(endpoint);
            }
        }
        (EventKind::Failed, _) => {
            // SAFETY: a `Failed` event carries bytes, which are used only in this block.
            let reason = String::from_utf8_lossy(unsafe { get_event_bytes(raw) });
            let error = OpError::from_status(raw.code).err().unwrap_or(OpError::Device);
            engine.fail_endpoint(endpoint, error, &reason);
        }
        (EventKind::Connected, AwaitingAnswer | Connecting) => {
            engine.get_endpoint(endpoint)?.state = Open;
            engine.progress_pending(endpoint);
            return Some(Event::Connected(endpoint));
        }
        (EventKind::Writable, _) => engine.progress_pending(endpoint),
        (EventKind::Bulk, Open | RequestRejected) => match engine.get_context(endpoint).read_bulk()
        {
            Ok(()) => engine.progress_pending(endpoint),
            Err(error) => engine.fail_endpoint(endpoint, error, "reading a bulk stream failed"),
        },
        (EventKind::Message, Open | RequestRejected) if raw.code > MAX_HANDLER_ID => {
            // SAFETY: a `Message` event carries bytes, which stay valid for `'a`.
            let message = unsafe { get_event_bytes(raw) };
            match engine.get_context(endpoint).handle_emulation_message(raw.code, message) {
                Ok(Some(LargeMessageHeader { id, header, len })) => {
                    return Some(Event::Incoming { endpoint, id, header, len });
                }
                Ok(None) => engine.progress_pending(endpoint),
                Err(EndpointFailure { error, reason }) => {
                    engine.fail_endpoint(endpoint, error, &reason)
                }
            }
        }
        _ => {}
    }
    None
}

/// # Safety
/// `raw` must be a `Message` or `Failed` event, and `'a` must end before the provider's next `progress`, `arm` or
/// `close` call.
#[inline]
unsafe fn get_event_bytes<'a>(raw: &RawEvent) -> &'a [u8] {
    // SAFETY: for these event kinds, the provider keeps `len` bytes at `value` valid and unchanged during `'a`.
    unsafe { std::slice::from_raw_parts(raw.value as *const u8, raw.len as usize) }
}

impl Deref for Interface {
    type Target = Poster;

    #[inline]
    fn deref(&self) -> &Poster {
        &self.poster
    }
}

impl DerefMut for Interface {
    #[inline]
    fn deref_mut(&mut self) -> &mut Poster {
        &mut self.poster
    }
}

impl AsFd for Interface {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poster.engine.provider.fd()
    }
}
