//! Polls a test's condition until that holds, and fails the test after a timeout.

use std::time::{Duration, Instant};

/// The longest that a test waits for an expected event, which allows for a loaded machine or an emulator.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// How long a polling loop sleeps after an iteration that found no work.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Polls `condition` until it returns `true`. Panics after [`TIMEOUT`], with `subject` in the message.
#[track_caller]
pub fn wait_until(subject: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out after {TIMEOUT:?} waiting for {subject}");
        std::thread::sleep(POLL_INTERVAL);
    }
}
