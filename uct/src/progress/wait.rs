//! Blocking on a worker: polling for a moment, and then sleeping on its descriptor.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use uct_core::{Features, OpError};

use super::spin::{PollOutcome, SpinState};
use crate::engine::Engine;
use crate::{Done, Failure, Peer, Region, Request, Worker};

/// How many polls pass between two readings of the clock.
const POLLS_PER_CLOCK_READ: u32 = 32;

/// A wait for a signal. A store or a NIC increments the counter without waking anybody, so a sleeper has to poll it.
#[derive(Clone)]
pub struct SignalWait {
    region: Region,
    offset: usize,
    count: u64,
    started_at: Instant,
    max_interval: Duration,
}

impl SignalWait {
    const MIN_INTERVAL: Duration = Duration::from_micros(20);
    /// The longest interval for a peer whose transport can write the counter by itself.
    const NATIVE_INTERVAL: Duration = Duration::from_micros(100);
    /// The longest interval for a peer whose signals come as messages, which end the sleep anyway.
    const EMULATED_INTERVAL: Duration = Duration::from_millis(50);

    pub fn new(
        engine: &Engine,
        peer: Peer,
        (region, offset, count): (&Region, usize, u64),
        started_at: Instant,
    ) -> Self {
        let connections = &engine.state.connections;
        let primary =
            connections.get(peer).and_then(|connection| connections.get(connection.primary));
        let related = primary
            .into_iter()
            .flat_map(|primary| primary.secondaries.iter().chain([&primary.handle]));
        let is_native = related.flat_map(|&peer| connections[peer].lanes.iter()).any(|lane| {
            engine.interfaces[lane.endpoint.interface]
                .capabilities()
                .features
                .intersects(Features::DIRECT | Features::TRANSFER)
        });
        let max_interval = if is_native || region.gpu().is_some() {
            Self::NATIVE_INTERVAL
        } else {
            Self::EMULATED_INTERVAL
        };
        Self { region: region.clone(), offset, count, started_at, max_interval }
    }

    /// Returns how long to sleep before the counter is read again.
    pub fn poll_interval(&self) -> Duration {
        (self.started_at.elapsed() / 8).clamp(Self::MIN_INTERVAL, self.max_interval)
    }

    /// Returns whether the wait is over. It does not touch the worker, which therefore stays armed.
    pub fn is_over(&self) -> bool {
        !self.region.signal(self.offset).is_ok_and(|count| count < self.count)
    }
}

/// Makes progress until `poll` returns a value, or `timeout` expires. `sleep` is called with the time that is left and
/// the start of the wait, when there has been no work for a while.
#[inline]
pub fn wait_until<T>(
    worker: &mut Worker,
    timeout: Option<Duration>,
    mut poll: impl FnMut(&mut Worker) -> Option<T>,
    mut sleep: impl FnMut(&mut Worker, Option<Duration>, Instant),
) -> Option<T> {
    let (mut start, mut spin) = (None, SpinState::default());
    while timeout != Some(Duration::ZERO) {
        let mut has_worked = false;
        for _ in 0..POLLS_PER_CLOCK_READ {
            if let Some(value) = poll(worker) {
                return Some(value);
            }
            has_worked |= worker.run_progress(false);
        }
        let now = Instant::now();
        let start = *start.get_or_insert(now);
        let time_left = timeout.map(|timeout| timeout.saturating_sub(now - start));
        if time_left == Some(Duration::ZERO) {
            break;
        }
        if !spin.should_keep_polling(PollOutcome::classify(&worker.engine, has_worked), now) {
            if let Some(value) = poll(worker) {
                return Some(value);
            }
            sleep(worker, time_left, start);
        }
    }
    poll(worker).or_else(|| {
        worker.progress();
        poll(worker)
    })
}

/// Sleeps until the worker may have work, the signal has been reached, or `timeout` expires.
pub fn sleep_for_signal(worker: &mut Worker, signal: &SignalWait, timeout: Option<Duration>) {
    let start = Instant::now();
    let mut is_armed = worker.arm();
    while is_armed && !signal.is_over() {
        let time_left =
            timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(start.elapsed()));
        is_armed = !time_left.is_zero()
            && !ucs::wait_readable(&*worker, Some(signal.poll_interval().min(time_left)));
    }
}

/// Waits for an operation on memory that the caller has only borrowed. Whatever happens, even a panic in a handler,
/// the worker no longer accesses that memory afterwards.
#[inline(always)]
pub fn wait_borrowed(
    worker: &mut Worker,
    request: Request,
    timeout: Option<Duration>,
) -> Result<Done, Failure> {
    if worker.is_done(&request) {
        return worker.wait(request);
    }
    match catch_unwind(AssertUnwindSafe(|| worker.wait_for(&request, timeout))) {
        Ok(true) => worker.wait(request),
        Ok(false) => Err(withdraw_borrowed(worker, request, timeout)),
        Err(panic) => {
            withdraw_borrowed(worker, request, timeout);
            resume_unwind(panic)
        }
    }
}

/// Aborts the process if it is dropped. It guards code that must not unwind while the worker uses borrowed memory.
pub struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

#[cold]
fn withdraw_borrowed(worker: &mut Worker, request: Request, timeout: Option<Duration>) -> Failure {
    let guard = AbortOnUnwind;
    let (failure, pending) = withdraw_timed_out(worker, request, timeout);
    if let Some(request) = pending {
        worker.release(request);
    }
    std::mem::forget(guard);
    failure
}

/// Withdraws an operation after `timeout`. Returns the failure, and the request if the operation continues.
#[cold]
pub fn withdraw_timed_out(
    worker: &mut Worker,
    request: Request,
    timeout: Option<Duration>,
) -> (Failure, Option<Request>) {
    let state = &worker.engine.state;
    let peer = state.requests.get(&request).map(|entry| entry.connection);
    let name = peer
        .and_then(|peer| state.connections.get(peer))
        .map_or("a message from any peer", |connection| &connection.name);
    let message = format!("{name}: {} after {:?}", OpError::TimedOut, timeout.unwrap_or_default());
    let pending = worker.withdraw(request);
    let outcome =
        if pending.is_some() { "; the message is still being sent" } else { ", with no effect" };
    let mut failure = Failure::new(OpError::TimedOut, format_args!("{message}{outcome}"));
    if pending.is_some() {
        failure.mark_in_progress();
    }
    (failure, pending)
}
