//! The deadlines of a worker. They are checked whenever all interfaces are polled, and they end a sleep.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use crate::Peer;
use crate::memory::buffer_cache;

/// What to check when a deadline passes. A timer cannot be cancelled, so its handler checks whether it still applies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    ConnectRace(Peer),
    CloseDeadline(Peer),
    StallCheck,
    Rematch(Peer),
    MappingExpiry(Peer),
    BufferExpiry,
}

#[derive(Default)]
pub struct Timers {
    heap: BinaryHeap<Reverse<(Instant, Timer)>>,
    has_buffer_expiry: bool,
}

impl Timers {
    pub fn schedule(&mut self, deadline: Instant, timer: Timer) {
        self.heap.push(Reverse((deadline, timer)));
    }

    pub fn schedule_after(&mut self, delay: Duration, timer: Timer) {
        self.schedule(Instant::now() + delay, timer);
    }

    /// Schedules one [`Timer::BufferExpiry`], if the buffer cache holds any memory.
    #[inline]
    pub fn schedule_buffer_expiry(&mut self) {
        if !self.has_buffer_expiry && !buffer_cache::is_empty() {
            self.has_buffer_expiry = true;
            self.schedule_after(buffer_cache::IDLE_TIMEOUT, Timer::BufferExpiry);
        }
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.heap.peek().map(|Reverse((deadline, _))| *deadline)
    }

    #[inline]
    pub fn pop_expired(&mut self) -> Option<Timer> {
        self.next_deadline().filter(|&deadline| deadline <= Instant::now())?;
        let Reverse((_, timer)) = self.heap.pop()?;
        self.has_buffer_expiry &= timer != Timer::BufferExpiry;
        Some(timer)
    }
}
