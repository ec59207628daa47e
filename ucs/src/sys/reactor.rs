//! [`Reactor`]: the sockets and deadlines of an event loop, behind one epoll descriptor.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::{Interest, Poller, Ready, Result, TimerFd, wait_readable};

/// An epoll set and a one-shot timer, behind one descriptor.
///
/// Setting a deadline creates the timerfd, and a [`poll`](Self::poll) or [`wait`](Self::wait) with
/// no deadline closes the timerfd. An idle reactor therefore holds one descriptor, whatever it did
/// before. If the process has no descriptor left for the timerfd, those two methods check the
/// deadline themselves.
#[derive(Debug)]
pub struct Reactor {
    poller: Poller,
    timer: Option<TimerFd>,
    /// The earliest deadline of [`wake_within`](Self::wake_within).
    deadline: Option<Instant>,
    /// The deadline of an acceptor's oldest handshake, which ends early if the handshake does.
    handshake_deadline: Option<Instant>,
}

impl Reactor {
    /// The token of the event that reports an expired deadline. The event repeats until
    /// [`clear_timer`](Self::clear_timer) is called.
    pub const TIMER_TOKEN: u64 = u64::MAX;

    /// Creates a reactor with no descriptors and no deadline.
    pub fn new() -> Result<Self> {
        Ok(Self { poller: Poller::new()?, timer: None, deadline: None, handshake_deadline: None })
    }

    /// Returns the epoll set, for registering descriptors.
    #[inline]
    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    /// Replaces the contents of `ready` with the current events, without blocking.
    #[inline]
    pub fn poll(&mut self, ready: &mut Vec<Ready>) {
        self.close_idle_timer();
        self.poller.poll(ready);
        if self.timer.is_none() && self.remaining_time() == Some(Duration::ZERO) {
            ready.push(Ready { token: Self::TIMER_TOKEN, readable: true, writable: false });
        }
    }

    /// Blocks until there is an event, `timeout` expires or a signal arrives.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        self.close_idle_timer();
        wait_readable(&*self, timeout.into_iter().chain(self.remaining_time()).min());
    }

    /// Makes the timer expire after `delay`, unless it is already set to expire sooner.
    pub fn wake_within(&mut self, delay: Duration) {
        let deadline = Instant::now() + delay;
        if self.deadline.is_none_or(|current| deadline < current) {
            self.deadline = Some(deadline);
            self.arm_timer();
        }
    }

    /// Replaces the deadline of the oldest handshake. `None` means that no handshake is pending.
    pub(crate) fn set_handshake_deadline(&mut self, deadline: Option<Instant>) {
        if std::mem::replace(&mut self.handshake_deadline, deadline) == deadline {
            return;
        }
        if self.next_deadline().is_some() {
            self.arm_timer();
        } else {
            self.close_timer();
        }
    }

    /// Disarms the timer, and clears its expiration.
    pub fn clear_timer(&mut self) {
        (self.deadline, self.handshake_deadline) = (None, None);
        if let Some(timer) = &self.timer {
            timer.set(None);
        }
    }

    /// Disarms the timer, and closes its descriptor until the next deadline is set.
    pub fn close_timer(&mut self) {
        (self.deadline, self.handshake_deadline) = (None, None);
        if let Some(timer) = self.timer.take() {
            self.poller.remove(timer);
        }
    }

    /// Returns whether the reactor's descriptor becomes readable at the deadline, so that the
    /// caller may block on it. This is `false` only while the timerfd cannot be created.
    #[inline]
    pub fn can_block(&mut self) -> bool {
        self.timer.is_some() || self.next_deadline().is_none() || self.arm_timer()
    }

    #[inline]
    fn close_idle_timer(&mut self) {
        if self.timer.is_some() && self.next_deadline().is_none() {
            self.close_timer();
        }
    }

    #[inline]
    fn next_deadline(&self) -> Option<Instant> {
        self.deadline.into_iter().chain(self.handshake_deadline).min()
    }

    fn remaining_time(&self) -> Option<Duration> {
        self.next_deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Sets the timerfd to the deadline. Returns `false` if the timerfd cannot be created.
    fn arm_timer(&mut self) -> bool {
        if self.timer.is_none() {
            self.timer = TimerFd::new()
                .ok()
                .filter(|timer| self.poller.add(timer, Self::TIMER_TOKEN, Interest::Read).is_ok());
        }
        self.timer.as_ref().inspect(|timer| timer.set(self.remaining_time())).is_some()
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
