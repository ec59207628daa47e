//! Delivers the contents of the kernel's send queues when the process exits with its sockets open.
//!
//! The kernel keeps sending after a process has ended, but only until the peer sends anything: that resets the
//! connection and discards the queue. An `atexit` handler therefore waits until the queues are acknowledged. It only
//! queries the sockets, so it is safe while other threads use them.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The states of `tcp_info::tcpi_state` in which a socket still sends.
const TCP_ESTABLISHED: u8 = 1;
const TCP_CLOSE_WAIT: u8 = 8;

/// The longest timeout of any socket in milliseconds, or 0 before the first. It publishes no other data.
static TIMEOUT_MS: AtomicU64 = AtomicU64::new(0);

/// Makes the process's exit wait for its send queues, until they have not shrunk for `timeout`.
pub fn register_exit_handler(timeout: Duration) {
    if TIMEOUT_MS.fetch_max((timeout.as_millis() as u64).max(1), Ordering::Relaxed) == 0 {
        // SAFETY: the handler does not unwind, and the C library runs it early if this library is unloaded.
        unsafe { libc::atexit(wait_for_send_queues) };
    }
}

extern "C" fn wait_for_send_queues() {
    let timeout = Duration::from_millis(TIMEOUT_MS.load(Ordering::Relaxed));
    let (mut lowest_len, mut last_progress) = (u64::MAX, Instant::now());
    loop {
        let len = ucs::list_close_on_fork_descriptors().map(query_undelivered_len).sum();
        if len < lowest_len {
            (lowest_len, last_progress) = (len, Instant::now());
        }
        if len == 0 || last_progress.elapsed() >= timeout {
            return;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Returns the number of unacknowledged bytes of a connected TCP socket, and 0 for any other descriptor.
fn query_undelivered_len(fd: RawFd) -> u64 {
    if ![TCP_ESTABLISHED, TCP_CLOSE_WAIT].contains(&crate::socket::query_tcp_info(fd).tcpi_state) {
        return 0;
    }
    crate::socket::query_send_queue(fd, libc::TIOCOUTQ).unwrap_or(0)
}
