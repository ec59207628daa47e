//! Waiting on a shared worker, as futures for any executor.

use std::borrow::Borrow;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ucs::Result;

use super::{Handle, LockedState, thread};
use crate::progress::spin::{PollOutcome, SpinState};
use crate::progress::wait::SignalWait;
use crate::request::Action;
use crate::{
    Completion, Done, Failure, Filter, Peer, Region, RemoteKey, Request, Source, Target, Worker,
};

/// How many times a future polls the worker before it lets other tasks run.
const POLLS_PER_TURN: u32 = 64;
/// The waker of a [`block_on`] with a zero timeout. Its address tells a future to make one progress call, and not to wait.
static ZERO_TIMEOUT_WAKER: &Waker = Waker::noop();
/// How many watchers can be listed before stale ones are looked for.
const MIN_WATCHER_LIMIT: usize = 1024;

impl Handle {
    /// [Sends](Worker::send) a message, and waits until that is done. It first waits for [room](Worker::has_room). If
    /// the future is dropped after that, the send continues.
    pub async fn send<'a>(
        &self,
        peer: Peer,
        tag: u64,
        source: impl Into<Source<'a>>,
    ) -> Result<Done, Failure> {
        let mut source = Some(source.into());
        let mut post = |worker: &mut Worker| {
            Some(worker.send(peer, tag, source.take_if(|_| worker.has_room(peer))?))
        };
        let posted = post(&mut self.lock());
        let request = match posted {
            Some(posted) => posted?,
            None => self.wait_until(post).await?,
        };
        self.wait(request).await
    }

    /// [Receives](Worker::receive) a message. If the future is dropped, as by a timeout, the receive is
    /// [withdrawn](Worker::withdraw).
    pub async fn receive<'a>(
        &self,
        filter: impl Into<Filter>,
        target: impl Into<Target<'a>>,
    ) -> Result<Done, Failure> {
        let request = self.lock().receive(filter, target)?;
        self.wait(request).await
    }

    /// Returns the result of any operation. Dropping the future drops the [`Request`].
    #[inline]
    pub async fn wait(&self, request: Request) -> Result<Done, Failure> {
        if request.is_immediate() && !self.0.0.is_grouping.load(Ordering::Relaxed) {
            return Ok(Done::default());
        }
        {
            let mut worker = self.lock();
            if worker.is_done(&request) {
                return worker.wait(request);
            }
        }
        self.drive_request(request).await
    }

    async fn drive_request(&self, request: Request) -> Result<Done, Failure> {
        let (index, mut request) = (request.index(), Some(request));
        let poll = |worker: &mut Worker| {
            request.take_if(|request| worker.is_done(request)).map(|request| worker.wait(request))
        };
        self.drive(poll, |state, waker| watch_request(state, index, waker)).await
    }

    /// Waits until an operation is done, and leaves its result to [`wait`](Self::wait). One task at a time can wait
    /// for a request.
    pub async fn wait_for(&self, request: &Request) {
        let poll = |worker: &mut Worker| worker.is_done(request).then_some(());
        self.drive(poll, |state, waker| watch_request(state, request.index(), waker)).await;
    }

    /// Waits until one of `requests` is done, and returns its position. With no request it waits for ever.
    pub async fn wait_any(&self, requests: &[impl Borrow<Request>]) -> usize {
        self.wait_until(|worker| worker.find_done(requests)).await
    }

    /// Waits for the next entry of the [completion queue](Worker::track).
    pub async fn next_completion(&self) -> Completion {
        self.wait_until(Worker::next_completion).await
    }

    /// Waits until `poll` returns a value. It is called whenever the worker has done something, so it can
    /// [probe](Worker::probe), or wait for [room](Worker::has_room) or for a peer to [end](Worker::next_ended).
    pub async fn wait_until<T>(&self, poll: impl FnMut(&mut Worker) -> Option<T>) -> T {
        let mut registration = WatcherRegistration::default();
        self.drive(poll, |state, waker| _ = registration.register(state, waker)).await
    }

    /// As [`Worker::unpack`].
    pub async fn unpack(&self, peer: Peer, key: &[u8]) -> Result<RemoteKey> {
        self.wait_until(|worker| worker.try_unpack(peer, key).transpose()).await
    }

    /// As [`Worker::wait_signal`].
    pub async fn wait_signal(
        &self,
        peer: Peer,
        region: &Region,
        offset: usize,
        count: u64,
    ) -> Result<u64> {
        /// Makes the progress thread stop polling the counter when the wait ends, by waking all watchers.
        struct SignalGuard<'a>(Option<&'a Handle>);
        impl Drop for SignalGuard<'_> {
            fn drop(&mut self) {
                if let Some(handle) = self.0.filter(|_| super::HELD_LOCK_COUNT.get() == 0) {
                    handle.lock().engine.state.record_change();
                }
            }
        }
        let poll =
            |worker: &mut Worker| worker.poll_signal(peer, region, offset, count).transpose();
        let (mut registration, mut started_at, mut guard) =
            (WatcherRegistration::default(), None, SignalGuard(None));
        let register = |state: &mut LockedState, waker: &Waker| {
            if registration.register(state, waker) {
                let started_at = *started_at.get_or_insert_with(Instant::now);
                state.waiters.signals.push(SignalWait::new(
                    &state.worker.engine,
                    peer,
                    (region, offset, count),
                    started_at,
                ));
                guard.0 = Some(self);
            }
        };
        self.drive(poll, register).await
    }

    /// Makes progress for a moment, and then lets `register` leave a waker for the progress thread.
    async fn drive<T>(
        &self,
        mut poll: impl FnMut(&mut Worker) -> Option<T>,
        mut register: impl FnMut(&mut LockedState, &Waker),
    ) -> T {
        let (mut spin, mut is_spinning) = (SpinState::default(), true);
        poll_fn(|task| {
            let mut locked = self.lock();
            let state = locked.state();
            state.worker.end_group();
            is_spinning &= state.service.is_none();
            let may_wait = !std::ptr::eq(task.waker(), ZERO_TIMEOUT_WAKER);
            let poll_count = match (may_wait, is_spinning) {
                (false, _) => u32::from(state.service.is_none()),
                (true, true) => POLLS_PER_TURN,
                (true, false) => 0,
            };
            let mut has_worked = false;
            for iteration in 0..=poll_count {
                if let Some(value) = poll(&mut state.worker) {
                    return Poll::Ready(value);
                }
                if iteration == 0 && state.waiters.watchers.is_empty() {
                    self.0.0.was_polled.store(is_spinning, Ordering::Relaxed);
                }
                has_worked |= iteration < poll_count && state.worker.run_progress(iteration == 0);
            }
            if !may_wait {
                return Poll::Pending;
            }
            // If no thread can be started, the task has to keep polling.
            if is_spinning || thread::start(&self.0.0, state).is_err() {
                let outcome = PollOutcome::classify(&state.worker.engine, has_worked);
                drop(locked);
                is_spinning = !is_spinning || spin.should_keep_polling(outcome, Instant::now());
                task.waker().wake_by_ref();
            } else {
                register(state, task.waker());
                state.was_used = false;
                state.thread.iter().for_each(|thread| thread.thread().unpark());
            }
            Poll::Pending
        })
        .await
    }
}

fn watch_request(state: &mut LockedState, index: u32, waker: &Waker) {
    state.worker.engine.state.requests.set_action(index, Action::Wake);
    state.waiters.by_request.insert(index, waker.clone());
}

/// The epoch and the position at which a task is listed among the watchers.
#[derive(Default)]
struct WatcherRegistration(Option<(u64, usize)>);

impl WatcherRegistration {
    /// Lists the task, or updates its waker. Returns whether it was not listed.
    fn register(&mut self, LockedState { waiters, .. }: &mut LockedState, waker: &Waker) -> bool {
        if let Some((_, position)) = self.0.filter(|&(epoch, _)| epoch == waiters.watcher_epoch) {
            waiters.watchers[position].clone_from(waker);
            return false;
        }
        waiters.relisted_count += usize::from(self.0.is_some());
        self.0 = Some((waiters.watcher_epoch, waiters.watchers.len()));
        waiters.watchers.push(waker.clone());
        if waiters.watchers.len() > MIN_WATCHER_LIMIT + 2 * waiters.relisted_count {
            // On an idle worker the wakers of dropped futures pile up. Waking all watchers removes them.
            waiters.seen_activity = waiters.seen_activity.wrapping_sub(1);
        }
        true
    }
}

/// Runs a future of a [`Handle`] on this thread, for programs with no executor. Returns `None` if `timeout` expires.
/// With a zero `timeout`, a wait makes one progress call.
pub fn block_on<T>(future: impl Future<Output = T>, timeout: Option<Duration>) -> Option<T> {
    struct ThreadWaker(Thread);
    impl Wake for ThreadWaker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    thread_local! {
        static WAKER: Waker = Arc::new(ThreadWaker(std::thread::current())).into();
    }
    let (mut future, mut start) = (pin!(future), None);
    if timeout == Some(Duration::ZERO) {
        return match future.poll(&mut Context::from_waker(ZERO_TIMEOUT_WAKER)) {
            Poll::Ready(value) => Some(value),
            Poll::Pending => None,
        };
    }
    loop {
        if let Poll::Ready(value) =
            WAKER.with(|waker| future.as_mut().poll(&mut Context::from_waker(waker)))
        {
            return Some(value);
        }
        match timeout {
            Some(timeout) => std::thread::park_timeout(
                timeout.checked_sub(start.get_or_insert_with(Instant::now).elapsed())?,
            ),
            None => std::thread::park(),
        }
    }
}
