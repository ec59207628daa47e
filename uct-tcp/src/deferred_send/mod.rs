//! Writes the posts that a connection has buffered, if its owner makes no further call.
//!
//! The connection publishes its send buffer, and appends to it without a lock. If the connection has not reclaimed the
//! buffer after [`SEND_DELAY`], the timer thread (see `thread`) writes the published bytes to the socket. Publishing and
//! reclaiming lock a mutex, once for each system call of the connection. The thread holds that mutex during a system
//! call only if the owner is late.

mod thread;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::io::Errno;

pub use self::thread::{LazyTimerThread, TimerThread};
use crate::socket::{TcpSocket, send_nonblocking};

/// The delay before the timer thread writes published bytes.
/// It leaves half of the 1 ms latency bound for the thread's wake-up.
const SEND_DELAY: Duration = Duration::from_micros(500);
/// While the socket is full, the interval between the thread's writes doubles up to this value.
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(64);

/// What the timer thread has done with a published buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendOutcome {
    /// The number of bytes at the front of the buffer that the kernel has taken.
    pub written_len: usize,
    /// The error of the last write. A socket reports an error only once, so the connection must report this one.
    pub error: Option<Errno>,
}

#[derive(Debug)]
struct PublishedBuffer {
    fd: RawFd,
    /// The exposed address of the first byte.
    address: usize,
    outcome: SendOutcome,
    retry_interval: Duration,
}

#[derive(Debug, Default)]
struct TimerEntryState {
    buffer: Option<PublishedBuffer>,
    /// When the thread next examines the entry, or `None` if the entry is not in the thread's list.
    deadline: Option<Instant>,
}

/// The state that one connection shares with the timer thread.
#[derive(Debug, Default)]
struct TimerEntry {
    state: Mutex<TimerEntryState>,
    /// The number of published bytes. Only the connection stores it.
    published_len: AtomicUsize,
    /// Whether the thread reads `published_len` within [`SEND_DELAY`] without being woken. Stored under the lock.
    is_polled: AtomicBool,
}

impl TimerEntry {
    /// Writes the published bytes if they are due at `now`. Returns the next deadline, or `None` if the thread must
    /// remove the entry from its list.
    fn handle_timer(&self, now: Instant) -> Option<Instant> {
        let mut state = lock(&self.state);
        if state.deadline.is_some_and(|deadline| now < deadline) {
            return state.deadline;
        }
        // Acquire pairs with the release store in `DeferredSend::try_extend`.
        let published_len = self.published_len.load(Ordering::Acquire);
        let (delay, is_polled) = match &mut state.buffer {
            Some(buffer)
                if buffer.outcome.error.is_none() && buffer.outcome.written_len < published_len =>
            {
                let delay = buffer.write_socket(published_len);
                (Some(delay), delay == SEND_DELAY)
            }
            // `try_extend` has no fence, so it can read the old `is_polled` while its own store is not visible yet. One
            // more check finds that store, which takes far less than `SEND_DELAY` to leave a store buffer.
            _ => (self.is_polled.load(Ordering::Relaxed).then_some(SEND_DELAY), false),
        };
        self.is_polled.store(is_polled, Ordering::SeqCst);
        state.deadline = delay.map(|delay| Instant::now() + delay);
        state.deadline
    }
}

impl PublishedBuffer {
    /// Writes the unwritten part of the first `published_len` bytes. Returns the delay until the next write.
    fn write_socket(&mut self, published_len: usize) -> Duration {
        let offset = self.outcome.written_len;
        // SAFETY: `DeferredSend::publish` requires the socket to stay open, and the published bytes to stay valid and
        // unchanged, until `reclaim` has removed this value under the lock that the caller holds.
        let (socket, bytes) = unsafe {
            let start = std::ptr::with_exposed_provenance(self.address + offset);
            (
                BorrowedFd::borrow_raw(self.fd),
                std::slice::from_raw_parts(start, published_len - offset),
            )
        };
        let result = send_nonblocking(socket, bytes, &[]);
        self.outcome =
            SendOutcome { written_len: offset + result.unwrap_or(0), error: result.err() };
        self.retry_interval = match result {
            Ok(0) => (2 * self.retry_interval).min(MAX_RETRY_INTERVAL),
            _ => SEND_DELAY,
        };
        self.retry_interval
    }
}

/// A connection's handle to the timer thread. Dropping it reclaims the buffer.
#[derive(Debug, Default)]
pub struct DeferredSend {
    /// The connection's entry while its buffer is published.
    published_entry: Option<Arc<TimerEntry>>,
    /// The entry at other times. It is allocated when the buffer is first published.
    idle_entry: Option<Arc<TimerEntry>>,
}

impl DeferredSend {
    /// Makes `thread` write the first `len` bytes at `start` to `socket`, unless they are reclaimed in time.
    ///
    /// # Safety
    /// Until [`reclaim`](Self::reclaim) or drop, `socket` stays open and is not written, the bytes stay valid and
    /// unchanged, and any further call passes the same `start` and no smaller `len`.
    pub unsafe fn publish(
        &mut self,
        socket: &TcpSocket,
        start: *const u8,
        len: usize,
        thread: &TimerThread,
    ) {
        let entry =
            self.published_entry.get_or_insert_with(|| self.idle_entry.take().unwrap_or_default());
        let deadline = Instant::now() + SEND_DELAY;
        let mut state = lock(&entry.state);
        state.buffer.get_or_insert(PublishedBuffer {
            fd: socket.as_fd().as_raw_fd(),
            address: start.expose_provenance(),
            outcome: SendOutcome::default(),
            retry_interval: SEND_DELAY,
        });
        // The lock orders these accesses.
        let was_polled = entry.is_polled.load(Ordering::Relaxed);
        entry.is_polled.store(true, Ordering::Relaxed);
        entry.published_len.store(len, Ordering::Relaxed);
        let is_listed = state.deadline.replace(deadline).is_some();
        drop(state);
        if !was_polled {
            thread.schedule((!is_listed).then(|| entry.clone()), deadline);
        }
    }

    /// Extends the published bytes, if any, to `len`. Returns `false` if the caller must call [`publish`](Self::publish).
    ///
    /// # Safety
    /// As for `publish`, with the same socket and start.
    #[inline]
    pub unsafe fn try_extend(&mut self, len: usize) -> bool {
        let Some(entry) = self.published_entry.as_deref() else { return true };
        // Release pairs with the acquire load in `TimerEntry::handle_timer`, which also explains the missing fence.
        entry.published_len.store(len, Ordering::Release);
        compiler_fence(Ordering::SeqCst);
        entry.is_polled.load(Ordering::Relaxed)
    }

    /// Ends the thread's access to the buffer and the socket. Returns `None` if the buffer was not published.
    #[inline]
    pub fn reclaim(&mut self) -> Option<SendOutcome> {
        let entry = self.idle_entry.insert(self.published_entry.take()?);
        lock(&entry.state).buffer.take().map(|buffer| buffer.outcome)
    }

    /// Returns the error that the thread has received from the socket since the buffer was published.
    pub fn get_error(&self) -> Option<Errno> {
        lock(&self.published_entry.as_deref()?.state).buffer.as_ref()?.outcome.error
    }
}

impl Drop for DeferredSend {
    fn drop(&mut self) {
        self.reclaim();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
