//! The timer thread, which all interfaces of a process share.
//!
//! It starts when a connection first publishes its send buffer, and is joined when the last interface that has used it
//! is dropped. It blocks all signals, holds no descriptor, and sleeps without a timeout while its list is empty. It
//! allocates nothing, because its first allocation would map a malloc arena, and abort the process if that failed.

use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Instant;

use ucs::ForkGeneration;

use super::{TimerEntry, lock};

/// An interface's reference to the timer thread.
#[derive(Debug, Default)]
pub struct LazyTimerThread(Option<io::Result<Arc<TimerThread>>>);

impl LazyTimerThread {
    /// Returns the thread, and starts it if this process has none. Returns `None` if it could not be started.
    pub fn get_or_start(&mut self) -> Option<&TimerThread> {
        let get_thread = || {
            TimerThread::get_shared().inspect_err(|error| {
                tracing::warn!(
                    "tcp: starting the timer thread failed, so each short message takes a system call: {error}"
                )
            })
        };
        self.0.get_or_insert_with(get_thread).as_deref().ok()
    }
}

#[derive(Debug, Default)]
struct TimerList {
    /// The new entries. Unless it is empty, it has capacity for the thread's `taken_count` entries too.
    entries: Vec<Arc<TimerEntry>>,
    taken_count: usize,
    /// No entry's deadline is earlier than this time.
    wake_time: Option<Instant>,
    should_stop: bool,
}

#[derive(Debug, Default)]
struct TimerQueue {
    list: Mutex<TimerList>,
    condition: Condvar,
}

/// The running thread. Dropping this value joins it, which a forked child never does: the core leaks inherited interfaces.
#[derive(Debug)]
pub struct TimerThread {
    queue: Arc<TimerQueue>,
    handle: libc::pthread_t,
}

// SAFETY: a `pthread_t`, which is a pointer in some C libraries, can be joined from any thread.
unsafe impl Send for TimerThread {}
// SAFETY: only `drop` uses `handle`.
unsafe impl Sync for TimerThread {}

impl TimerThread {
    /// Returns this process's thread, and starts it if it is not running.
    fn get_shared() -> io::Result<Arc<Self>> {
        let mut registered = lock(get_registry());
        if let Some(thread) = registered.upgrade() {
            return Ok(thread);
        }
        Self::spawn().map(Arc::new).inspect(|thread| *registered = Arc::downgrade(thread))
    }

    /// `std::thread` is not used, because its start-up takes a global lock that a forked child can inherit locked.
    fn spawn() -> io::Result<Self> {
        extern "C" fn start_thread(queue: *mut c_void) -> *mut c_void {
            let _ = rustix::thread::set_name(c"uct-tcp-timer");
            request_short_time_slice();
            // SAFETY: `TimerThread` keeps the queue alive until it has joined this thread.
            unsafe { &*queue.cast::<TimerQueue>() }.run_timers();
            std::ptr::null_mut()
        }

        let queue = Arc::<TimerQueue>::default();
        let argument = Arc::as_ptr(&queue).cast_mut().cast();
        let (mut handle, mut all_signals, mut old_mask) =
            (MaybeUninit::uninit(), MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each output is initialized by the call that gets it, before it is read. The new thread inherits the
        // full signal mask, so no handler ever runs on it.
        unsafe {
            libc::sigfillset(all_signals.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all_signals.as_ptr(), old_mask.as_mut_ptr());
            let status =
                libc::pthread_create(handle.as_mut_ptr(), std::ptr::null(), start_thread, argument);
            libc::pthread_sigmask(libc::SIG_SETMASK, old_mask.as_ptr(), std::ptr::null_mut());
            if status != 0 {
                return Err(io::Error::from_raw_os_error(status));
            }
            Ok(Self { queue, handle: handle.assume_init() })
        }
    }

    /// Adds `new_entry`, if any, to the list, and makes the thread examine its list no later than `deadline`.
    pub(super) fn schedule(&self, new_entry: Option<Arc<TimerEntry>>, deadline: Instant) {
        let mut list = lock(&self.queue.list);
        if let Some(entry) = new_entry {
            let additional_count = list.taken_count + 1;
            list.entries.reserve(additional_count);
            list.entries.push(entry);
        }
        if list.wake_time.is_none_or(|wake_time| deadline < wake_time) {
            list.wake_time = Some(deadline);
            drop(list);
            self.queue.condition.notify_one();
        }
    }
}

impl Drop for TimerThread {
    fn drop(&mut self) {
        lock(&self.queue.list).should_stop = true;
        self.queue.condition.notify_one();
        // SAFETY: `handle` is a joinable thread of this process, and is joined only here.
        unsafe { libc::pthread_join(self.handle, std::ptr::null_mut()) };
    }
}

impl TimerQueue {
    fn run_timers(&self) {
        let mut entries = Vec::new();
        // The list is unlocked during the writes, so that they delay no other connection's owner.
        while self.wait_for_deadline(&mut entries) {
            let (now, mut deadline) = (Instant::now(), None);
            entries.retain(|entry| {
                let entry_deadline = entry.handle_timer(now);
                deadline = deadline.into_iter().chain(entry_deadline).min();
                entry_deadline.is_some()
            });
            let mut list = lock(&self.list);
            list.wake_time = list.wake_time.into_iter().chain(deadline).min();
        }
    }

    /// Sleeps until the wake time, and moves the new entries to `entries`. Returns `false` if the thread must stop.
    fn wait_for_deadline(&self, entries: &mut Vec<Arc<TimerEntry>>) -> bool {
        let mut list = lock(&self.list);
        while !list.should_stop {
            list = match list.wake_time.map(|time| time.checked_duration_since(Instant::now())) {
                None => self.condition.wait(list).unwrap_or_else(PoisonError::into_inner),
                Some(Some(timeout)) => {
                    self.condition
                        .wait_timeout(list, timeout)
                        .unwrap_or_else(PoisonError::into_inner)
                        .0
                }
                Some(None) => {
                    list.wake_time = None;
                    if !list.entries.is_empty() {
                        list.entries.append(entries);
                        std::mem::swap(entries, &mut list.entries);
                    }
                    list.taken_count = entries.len();
                    return true;
                }
            };
        }
        false
    }
}

/// Lets the calling thread preempt a computing thread as soon as it wakes, and not at the end of that thread's time slice.
/// Its share of the processor is unchanged. Kernels before Linux 6.12 ignore the request.
fn request_short_time_slice() {
    /// The shortest slice that the kernel accepts.
    const SLICE_NS: u64 = 100_000;
    // SAFETY: `sched_attr` consists of integers, and both calls access at most its size. Thread id 0 is the caller.
    unsafe {
        let mut attributes = std::mem::zeroed::<libc::sched_attr>();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Returns this process's reference to its thread. A forked child gets a new one, because the parent's names a thread
/// that the child lacks, and may have been locked during the fork.
fn get_registry() -> &'static Mutex<Weak<TimerThread>> {
    type Registry = (ForkGeneration, Mutex<Weak<TimerThread>>);
    static REGISTRY: AtomicPtr<Registry> = AtomicPtr::new(std::ptr::null_mut());
    loop {
        // Acquire pairs with the release in the exchange below.
        let current = REGISTRY.load(Ordering::Acquire);
        // SAFETY: a registry that has been stored in `REGISTRY` is never freed.
        if let Some((generation, thread)) = unsafe { current.as_ref() }
            && generation.is_current()
        {
            return thread;
        }
        let created = Box::into_raw(Box::new((ForkGeneration::current(), Mutex::default())));
        if REGISTRY
            .compare_exchange(current, created, Ordering::Release, Ordering::Relaxed)
            .is_err()
        {
            // SAFETY: `created` comes from `Box::into_raw`, and has not been shared.
            drop(unsafe { Box::from_raw(created) });
        }
    }
}
