//! Derives the kernel's probe intervals, and the deadlines for a dead host, from `UCT_TCP_TIMEOUT`. Nothing here does I/O.
//!
//! A connection must survive every outage that is shorter than the timeout. Neither end sees when an outage starts or
//! ends, so a host counts as dead only after it has missed a packet that was sent later than any such outage can end.

use std::time::Duration;

/// The number of liveness checks in one `UCT_TCP_TIMEOUT`.
pub const CHECKS_PER_TIMEOUT: u32 = 8;

/// The time that a path needs after an outage. A neighbour resolution that is about to fail drops packets for up to 1 s,
/// and the rest is for the round trip.
pub const RECOVERY_TIME: Duration = Duration::from_secs(2);

/// The kernel's default and maximum for the interval between retransmissions.
const MAX_RTO: Duration = Duration::from_secs(120);

/// The timers of one socket.
#[derive(Clone, Copy, Debug)]
pub struct SocketTimers {
    timeout: Duration,
}

impl SocketTimers {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout }
    }

    /// Returns `TCP_KEEPIDLE`, which also bounds the time between the last input and the start of an outage.
    pub fn keepalive_idle_time(self) -> Duration {
        Duration::from_secs((self.timeout.as_secs() / 5).max(1))
    }

    /// Returns `TCP_KEEPINTVL`. It applies only after an unanswered probe, so a short interval costs no traffic.
    pub fn keepalive_interval(self) -> Duration {
        Duration::from_secs((self.timeout.as_secs() / 16).max(1))
    }

    /// Returns `TCP_KEEPCNT`. An outage can start just before the first probe, and the last probe follows its end.
    pub fn keepalive_probe_count(self) -> u32 {
        (self.timeout + RECOVERY_TIME).div_duration_f64(self.keepalive_interval()).ceil() as u32 + 1
    }

    /// Returns `TCP_RTO_MAX_MS`. With a lower value, the kernel's limit of 15 retransmissions would end before the timeout.
    pub fn max_rto(self) -> Duration {
        self.keepalive_idle_time().min(MAX_RTO)
    }

    /// Returns how long a socket with unacknowledged data can be without input although its peer is alive. Without
    /// `has_max_rto`, the interval between retransmissions doubles, and so equals the time since the first.
    pub fn max_silence(self, has_max_rto: bool) -> Duration {
        let retransmission_gap =
            if has_max_rto { self.max_rto() } else { self.timeout.min(MAX_RTO) };
        self.keepalive_idle_time() + self.timeout + retransmission_gap + RECOVERY_TIME
    }
}

#[test]
fn keepalive_outlasts_the_timeout_within_the_kernel_limits() {
    for timeout_ms in (2_000..200_000).step_by(250).chain([3_600_000, 86_400_000]) {
        let timeout = Duration::from_millis(timeout_ms);
        let timers = SocketTimers::new(timeout);
        let first_to_last_probe =
            timers.keepalive_interval() * (timers.keepalive_probe_count() - 1);
        assert!(first_to_last_probe >= timeout + RECOVERY_TIME, "timeout={timeout:?}");
        assert!(
            timers.keepalive_probe_count() <= 127
                && timers.keepalive_idle_time().as_secs() <= 32_767
        );
    }
}
