//! A worker for several threads, and for `async` code.
//!
//! - `future`: the waits; `thread`: the progress thread, which runs while no task polls.
//! - `service`: lets the stream proxy run on the progress thread.
//! - `driver`: lets a blocking call take either a worker or a handle.

mod driver;
mod future;
mod service;
mod thread;

use std::any::Any;
use std::cell::Cell;
use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Duration;

pub use driver::Driver;
pub use future::block_on;
pub(crate) use service::ProgressService;
use ucs::{ForkGeneration, Result};

use super::wait::SignalWait;
use crate::Worker;
use crate::request::withdraw;
use crate::sync::lock;

thread_local! {
    /// How many workers this thread has locked. While it has any, it must not block on another lock of a handle.
    static HELD_LOCK_COUNT: Cell<u32> = const { Cell::new(0) };
}

/// A [`Worker`] that any thread or task can use. Clones share it, and the last one drops the worker.
///
/// [`lock`](Self::lock) gives the whole worker, for calls that do not wait. The futures work on any executor. They
/// make progress themselves for a moment, and then leave that to a progress thread, which the first of them starts.
#[derive(Clone)]
#[doc(alias = "SharedWorker", alias = "thread_mode_multi")]
pub struct Handle(Arc<ThreadOwner>);

/// Stops the progress thread when it is dropped. The thread itself holds only the [`SharedState`].
struct ThreadOwner(Arc<SharedState>);

struct SharedState {
    locked: Mutex<LockedState>,
    /// Tells the progress thread that another thread waits for the lock, which is not fair. It is only a hint.
    is_contended: AtomicBool,
    /// Tells the progress thread that a future has made progress, so that it need not take the lock. It is only a hint.
    was_polled: AtomicBool,
    /// Whether the last caller has left a group open. If not, a wait for a request that needs none takes no lock.
    is_grouping: AtomicBool,
    /// How many threads are blocked on the lock. A thread with a service yields to them instead of backing off.
    blocked_count: AtomicUsize,
    fork_generation: ForkGeneration,
}

struct LockedState {
    /// Declared before `service`, so that it delivers its pending sends while the service's memory is valid.
    worker: Worker,
    service: Option<Box<dyn ProgressService>>,
    waiters: Waiters,
    thread: Option<JoinHandle<()>>,
    /// Whether the thread sleeps on the worker's descriptor. Any call on the worker can leave that descriptor silent.
    is_armed: bool,
    /// Whether another thread has had the lock since the progress thread, and has not left the work to it.
    was_used: bool,
    should_stop: bool,
}

/// The tasks that wait on a handle.
#[derive(Default)]
struct Waiters {
    /// The tasks that wait for an operation, by its pool index.
    by_request: HashMap<u32, Waker>,
    /// The tasks that wait for any other condition, and check it again after any work.
    watchers: Vec<Waker>,
    /// Counts how often `watchers` has been emptied, so that a task knows whether it is still listed.
    watcher_epoch: u64,
    /// How many of `watchers` were listed in an earlier epoch too, and so are known to be live.
    relisted_count: usize,
    /// The worker's activity count when the watchers were last woken.
    seen_activity: u64,
    /// The signals that watchers wait for. The progress thread polls their counters.
    signals: Vec<SignalWait>,
}

impl Waiters {
    #[inline]
    fn is_empty(&self) -> bool {
        self.by_request.is_empty() && self.watchers.is_empty()
    }

    fn take_watchers(&mut self) -> Vec<Waker> {
        (self.watcher_epoch, self.relisted_count) = (self.watcher_epoch + 1, 0);
        self.signals.clear();
        std::mem::take(&mut self.watchers)
    }

    /// Removes the tasks that have something to look at.
    fn take_ready(&mut self, worker: &mut Worker) -> Vec<Waker> {
        let has_changed =
            std::mem::replace(&mut self.seen_activity, worker.activity()) != self.seen_activity;
        let mut ready = if has_changed { self.take_watchers() } else { Vec::new() };
        let woken = worker.engine.state.requests.notifier.woken.drain(..);
        ready.extend(woken.filter_map(|index| self.by_request.remove(&index)));
        ready
    }
}

/// The worker of a [`Handle`], locked. Do not wait while holding it: no other thread can post meanwhile.
pub struct Locked<'a> {
    /// `None` only while it is being dropped.
    guard: Option<MutexGuard<'a, LockedState>>,
    shared: &'a SharedState,
}

impl Handle {
    /// Shares a worker. This starts no thread.
    pub fn new(worker: Worker) -> Self {
        let shared = Arc::new_cyclic(|shared: &std::sync::Weak<SharedState>| {
            let shared = shared.clone();
            worker.engine.state.requests.notifier.mailbox.set_delivery_hook(move || {
                if let Some(shared) = shared.upgrade().filter(|_| HELD_LOCK_COUNT.get() == 0) {
                    let engine = &mut shared.lock_for_caller().engine;
                    withdraw::deliver_mail(engine);
                    withdraw::wait_for_withdrawn_reads(engine);
                }
            });
            let (waiters, is_grouping) = (Waiters::default(), worker.engine.state.is_grouping);
            let state = LockedState {
                worker,
                service: None,
                waiters,
                thread: None,
                is_armed: false,
                was_used: false,
                should_stop: false,
            };
            SharedState {
                locked: Mutex::new(state),
                is_contended: AtomicBool::new(false),
                was_polled: AtomicBool::new(false),
                is_grouping: AtomicBool::new(is_grouping),
                blocked_count: AtomicUsize::new(0),
                fork_generation: ForkGeneration::current(),
            }
        });
        Self(Arc::new(ThreadOwner(shared)))
    }

    /// Shares a worker, and starts a progress thread that also polls `service`.
    pub(crate) fn start_service(worker: Worker, service: impl ProgressService) -> Result<Self> {
        let handle = Self::new(worker);
        handle.lock().state().service = Some(Box::new(service));
        handle.start_progress_thread()?;
        Ok(handle)
    }

    /// Locks the worker until the result is dropped.
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        self.0.0.lock_for_caller()
    }

    /// As [`lock`](Self::lock), but returns `None` if another thread has the worker.
    #[inline]
    pub fn try_lock(&self) -> Option<Locked<'_>> {
        match self.0.0.locked.try_lock() {
            Ok(guard) => Some(Locked::new(&self.0.0, guard)),
            // A handler's panic poisons the lock, and leaves the worker usable.
            Err(TryLockError::Poisoned(poisoned)) => {
                Some(Locked::new(&self.0.0, poisoned.into_inner()))
            }
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// [Closes](Worker::close) the worker. The operations of other clones fail, wildcard receives included.
    pub fn close(mut self, timeout: Duration) -> Result<()> {
        self.close_peers(timeout)
    }

    /// Starts the thread that makes progress while no other does, so that peers are served while this process
    /// computes. It sleeps when there is no work.
    pub fn start_progress_thread(&self) -> Result<()> {
        thread::start(&self.0.0, self.lock().state())
    }

    /// Stops the progress thread permanently, and joins it. No future of this handle may be polled afterwards.
    pub(crate) fn stop_progress_thread(&self) {
        thread::stop(&self.0.0);
    }
}

impl SharedState {
    #[inline]
    fn lock_for_caller(&self) -> Locked<'_> {
        Locked::new(
            self,
            self.locked.try_lock().unwrap_or_else(|poisoned| {
                drop(poisoned);
                self.is_contended.store(true, Ordering::Relaxed);
                self.blocked_count.fetch_add(1, Ordering::Relaxed);
                let guard = lock(&self.locked);
                self.blocked_count.fetch_sub(1, Ordering::Relaxed);
                guard
            }),
        )
    }
}

impl<'a> Locked<'a> {
    #[inline]
    fn new(shared: &'a SharedState, mut guard: MutexGuard<'a, LockedState>) -> Self {
        guard.was_used = true;
        HELD_LOCK_COUNT.with(|count| count.set(count.get() + 1));
        Self { guard: Some(guard), shared }
    }

    #[inline]
    fn state(&mut self) -> &mut LockedState {
        self.guard.as_mut().expect("only `drop` takes the guard")
    }

    /// Returns the worker and the handle's service, if that has the type `S`.
    pub(crate) fn split_service<S: ProgressService>(&mut self) -> Option<(&mut Worker, &mut S)> {
        let LockedState { worker, service, .. } = self.state();
        let service: &mut dyn Any = service.as_deref_mut()?;
        Some((worker, service.downcast_mut()?))
    }
}

impl Deref for Locked<'_> {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        &self.guard.as_ref().expect("only `drop` takes the guard").worker
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.state().worker
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        HELD_LOCK_COUNT.with(|count| count.set(count.get() - 1));
        let Some(guard) = self.guard.take() else { return };
        self.shared.is_grouping.store(guard.worker.engine.state.is_grouping, Ordering::Relaxed);
        if guard.is_armed || guard.thread.is_some() && !guard.waiters.is_empty() {
            unlock_and_wake(guard);
        }
    }
}

/// Releases the lock, and wakes the progress thread if it sleeps, and the tasks that have something to look at.
#[inline(never)]
fn unlock_and_wake(mut guard: MutexGuard<'_, LockedState>) {
    let LockedState { worker, waiters, is_armed, .. } = &mut *guard;
    if std::mem::take(is_armed) {
        worker.engine.interfaces.waker().wake();
    }
    if !waiters.is_empty() {
        let ready = waiters.take_ready(worker);
        // A waker may run its task at once.
        drop(guard);
        ready.into_iter().for_each(Waker::wake);
    }
}

impl Drop for ThreadOwner {
    fn drop(&mut self) {
        thread::stop(&self.0);
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
