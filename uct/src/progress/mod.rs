//! The progress engine.
//!
//! - This file: one progress call, which polls the interfaces and then runs the deferred work.
//! - `poll_set`: the open interfaces, and how often each is polled; `events`: dispatches what they report.
//! - `timers`: deadlines; `wait` and `spin`: polling for a moment and then sleeping.
//! - `handle`: a worker for several threads and `async` tasks, with the progress thread.

mod events;
pub(crate) mod handle;
mod poll_set;
pub(crate) mod spin;
mod timers;
pub(crate) mod wait;

pub(crate) use events::{ActiveMessagePolicy, CompletionToken};
use poll_set::PollScope;
pub(crate) use poll_set::PollSet;
pub(crate) use timers::{Timer, Timers};
use uct_core::OpError;

use crate::connection::{EndpointRef, close, scheduler, teardown};
use crate::deferred_free::NonBlockingScope;
use crate::engine::{Engine, State};
use crate::memory::buffer_cache;
use crate::proto::rndv::{self, cooperative, copy_engine};
use crate::proto::{flush, rma};
use crate::request::{Action, ChildKind, PendingToken, Phase, withdraw};
use crate::tag::{budget, stall, unexpected};
use crate::wireup::handshake;
use crate::{Failure, Peer};

/// How often the interfaces are polled for a peer's last messages.
const MAX_IDLE_POLLS: usize = 64;

#[cfg(test)]
thread_local! {
    /// The number of progress calls, by which tests measure the cost of a wait.
    pub(crate) static PROGRESS_CALL_COUNT: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Work that an event handler cannot do, because it has only its own interface.
pub(crate) enum DeferredWork {
    /// A peer has connected to the interface with this index.
    Accepted(usize),
    Connected(EndpointRef),
    Setup(EndpointRef, Vec<u8>),
    /// An endpoint has closed. It names the connection that it was bound to, if any.
    Closed {
        endpoint: EndpointRef,
        peer: Option<Peer>,
        error: OpError,
        reason: String,
    },
    EndConnection(Peer, Failure),
    /// A stalled message of this peer no longer hides its later ones from wildcard receives.
    Rematch(Peer),
    /// This connection has gets that must start within a progress call.
    StartGets(Peer),
    /// The flush `token` fails if the peer has disconnected before it had this many messages.
    ConfirmFlush {
        peer: Peer,
        token: PendingToken,
        message_count: u64,
    },
    FinishClose,
}

/// Makes one progress call, and returns whether anything happened. `may_have_paused` is false between the polls of one
/// wait, where reading the clock is not worth its cost.
#[inline(never)]
pub(crate) fn run_progress(engine: &mut Engine, may_have_paused: bool) -> bool {
    run_progress_with(engine, may_have_paused, ActiveMessagePolicy::Match)
}

/// As [`run_progress`], with the `policy` for eager active messages.
#[inline(always)]
pub(crate) fn run_progress_with(
    engine: &mut Engine,
    may_have_paused: bool,
    policy: ActiveMessagePolicy,
) -> bool {
    #[cfg(test)]
    PROGRESS_CALL_COUNT.set(PROGRESS_CALL_COUNT.get() + 1);
    withdraw::deliver_mail(engine);
    end_group(engine);
    let has_worked = match engine.interfaces.select_interfaces(may_have_paused) {
        PollScope::Single(interface) => poll_interface(engine, interface, policy),
        PollScope::Active => poll_active(engine, policy),
        PollScope::All => poll_all(engine, policy) | run_timers(engine),
    };
    has_work(&engine.state) && run_deferred_work(engine) || has_worked
}

/// Sends what a group has held back.
#[inline]
pub(crate) fn end_group(engine: &mut Engine) {
    if engine.state.is_grouping {
        engine.state.is_grouping = false;
        engine.interfaces.uncork_all();
    }
}

#[inline(never)]
fn poll_active(engine: &mut Engine, policy: ActiveMessagePolicy) -> bool {
    (0..engine.interfaces.active().len()).fold(false, |has_worked, position| {
        poll_interface(engine, engine.interfaces.active()[position], policy) | has_worked
    })
}

#[inline(never)]
fn poll_all(engine: &mut Engine, policy: ActiveMessagePolicy) -> bool {
    (0..engine.interfaces.len())
        .fold(false, |has_worked, index| poll_interface(engine, index, policy) | has_worked)
}

#[inline(always)]
fn poll_interface(engine: &mut Engine, index: usize, policy: ActiveMessagePolicy) -> bool {
    let interface = &mut engine.interfaces[index];
    interface.poll_events() && events::dispatch_events(&mut engine.state, interface, index, policy)
}

/// Handles the events that one interface, or all, have at hand, before a peer's end is judged by other evidence.
pub(crate) fn poll_until_idle(engine: &mut Engine, interface: Option<usize>) {
    (0..MAX_IDLE_POLLS).find(|_| match interface {
        Some(index) => !poll_interface(engine, index, ActiveMessagePolicy::Match),
        None => !poll_all(engine, ActiveMessagePolicy::Match),
    });
}

/// Runs the expired timers, and returns whether there were any.
#[inline(never)]
fn run_timers(engine: &mut Engine) -> bool {
    let mut has_expired = false;
    engine.state.timers.schedule_buffer_expiry();
    while let Some(timer) = engine.state.timers.pop_expired() {
        match timer {
            Timer::ConnectRace(peer) => handshake::advance_attempt(engine, peer),
            Timer::CloseDeadline(peer) => close::check_deadline(&mut engine.state, peer),
            Timer::MappingExpiry(peer) => cooperative::mappings::expire_mappings(engine, peer),
            Timer::Rematch(peer) => unexpected::handle_rematch_timer(&mut engine.state, peer),
            // Another worker may have filled the cache, so this is not activity of this worker.
            Timer::BufferExpiry => {
                buffer_cache::free_idle(buffer_cache::IDLE_TIMEOUT);
                continue;
            }
            Timer::StallCheck => stall::check_receives(&mut engine.state),
        }
        engine.state.requests.notifier.mailbox.record_activity();
        has_expired = true;
    }
    has_expired
}

/// Returns whether a progress call has something to do even if no interface reports an event.
#[inline]
pub(crate) fn has_work(state: &State) -> bool {
    has_immediate_work(state)
        || state.fragments.has_running_copies()
        || !state.copying_connections.is_empty()
}

#[inline]
fn has_immediate_work(state: &State) -> bool {
    !state.deferred_work.is_empty()
        || state.requests.notifier.has_work()
        || state.connections.has_scheduled()
        || state.budget.should_resume
}

#[inline(never)]
fn run_deferred_work(engine: &mut Engine) -> bool {
    let _scope = NonBlockingScope::enter();
    let mut has_progressed = copy_engine::poll_copies(&mut engine.state);
    has_progressed |= run_immediate_work(engine);
    if cooperative::receiver::poll_jobs(engine) {
        has_progressed = true;
        run_immediate_work(engine);
    }
    while is_device_writing_droppable_target(&mut engine.state) {
        let is_idle = !poll_all(engine, ActiveMessagePolicy::Match)
            & !copy_engine::poll_copies(&mut engine.state);
        if !run_immediate_work(engine) && is_idle {
            std::thread::yield_now();
        }
        has_progressed = true;
    }
    if has_progressed {
        engine.state.requests.notifier.mailbox.record_activity();
    }
    has_progressed
}

/// Returns whether a NIC or GPU is writing the target of a receive whose drop could not wait for that. A progress call
/// does not return before such a write has ended.
fn is_device_writing_droppable_target(state: &mut State) -> bool {
    let State { blocking_reads, requests, .. } = state;
    while blocking_reads.pop_if(|read| requests.resolve_id(*read).is_none()).is_some() {}
    !blocking_reads.is_empty()
        || copy_engine::is_copying(state, |index| state.requests.is_droppable_without_worker(index))
}

/// Runs the work that needs no waiting, until none is left. Returns whether there was any.
fn run_immediate_work(engine: &mut Engine) -> bool {
    let has_work = has_immediate_work(&engine.state);
    while has_immediate_work(&engine.state) {
        // Completions come first: an endpoint reports them before it reports that it has closed.
        while let Some(send) = engine.state.requests.notifier.finished_sends.pop() {
            flush::handle_finished_send(&mut engine.state, send);
        }
        while let Some(index) = engine.state.requests.notifier.finished.pop_front() {
            run_action(engine, index);
        }
        if let Some(work) = engine.state.deferred_work.pop_front() {
            run_work(engine, work);
            continue;
        }
        if engine.state.budget.should_resume {
            budget::resume_waiters(&mut engine.state);
        }
        scheduler::run_scheduled(engine);
    }
    has_work
}

fn run_work(engine: &mut Engine, work: DeferredWork) {
    match work {
        DeferredWork::Accepted(interface) => engine.interfaces.add_endpoint(interface),
        DeferredWork::Connected(endpoint) => handshake::handle_connected(engine, endpoint),
        DeferredWork::Setup(endpoint, bytes) => handshake::handle_setup(engine, endpoint, &bytes),
        DeferredWork::Closed { endpoint, peer, error, reason } => {
            engine.interfaces.remove_endpoint(endpoint.interface);
            if let Some(peer) = peer {
                handshake::handle_closed(engine, endpoint, peer, error, &reason);
            }
        }
        DeferredWork::EndConnection(peer, failure) => {
            teardown::end_connection(engine, peer, failure)
        }
        DeferredWork::Rematch(peer) => unexpected::rematch(&mut engine.state, peer),
        DeferredWork::StartGets(peer) if engine.state.connections.get_open(peer).is_none() => {}
        DeferredWork::StartGets(peer) => rndv::get::start_waiting_gets(engine, peer, true),
        DeferredWork::ConfirmFlush { peer, token, message_count } => {
            flush::confirm_flush(engine, peer, token, message_count)
        }
        DeferredWork::FinishClose => close::finish_worker_close(engine),
    }
}

/// Runs the [`Action`] of a completed entry.
fn run_action(engine: &mut Engine, index: u32) {
    let state = &mut engine.state;
    let entry = &mut state.requests[index];
    // The entry may have been taken, or reused, since it was listed.
    if entry.phase != Phase::Done
        || matches!(entry.action, Action::Hold | Action::Wake | Action::Report(_))
    {
        return;
    }
    let peer = entry.connection;
    match std::mem::take(&mut entry.action) {
        Action::Hold | Action::Wake | Action::Report(_) => {}
        Action::Forward(receive) => unexpected::forward(state, index, receive, None),
        Action::Unstall => unexpected::unstall(state, index),
        Action::Release => {
            if let Err(failure) = state.requests.take_result(index) {
                state.connections.count_failure(peer, &failure);
                tracing::debug!("a released operation has failed: {failure}");
            }
        }
        Action::Served(put_transfer) => {
            let result = state.requests.take_result(index).map(drop);
            rma::staged::handle_served(state, peer, put_transfer, result);
        }
        // A failed flush is followed by the end of its connection.
        Action::CloseFlush => {
            if state.requests.take_result(index).is_ok() {
                close::handle_flushed(state, peer);
            }
        }
        Action::Child(parent, kind) => {
            let result = state.requests.take_result(index).map(drop);
            match kind {
                ChildKind::RendezvousGet(source) => {
                    return rndv::get::handle_get_done(engine, peer, parent, source, result);
                }
                ChildKind::Unordered => flush::handle_unordered_done(state, peer, &result),
                ChildKind::Plain => {}
            }
            state.requests.complete(parent, result);
        }
    }
}
