//! A worker's open interfaces, and how often each is polled.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use ucs::{IntervalTimer, Result};
use uct_core::{ArmStatus, Interface};

/// An interface with no endpoint is polled once in this many calls, or once per kernel tick if that is sooner.
const FULL_POLL_PERIOD: u32 = 256;

/// The interfaces that one progress call polls.
pub enum PollScope {
    /// Only the interface with this index has endpoints.
    Single(usize),
    /// Several interfaces have endpoints.
    Active,
    /// The interfaces without endpoints are polled too, and the timers are checked.
    All,
}

/// The interfaces, indexed in the order in which they were added.
pub struct PollSet {
    interfaces: uct_core::Worker,
    endpoint_counts: Vec<usize>,
    /// The interfaces that have endpoints, and so are polled in every call.
    active: Vec<usize>,
    calls_until_full_poll: u32,
    tick: IntervalTimer,
}

impl PollSet {
    pub fn new() -> Result<Self> {
        Ok(Self {
            interfaces: uct_core::Worker::new()?,
            endpoint_counts: Vec::new(),
            active: Vec::new(),
            calls_until_full_poll: 0,
            tick: IntervalTimer::default(),
        })
    }

    /// Adds an interface, and returns its index.
    pub fn add(&mut self, interface: Interface) -> Result<usize> {
        let index = self.interfaces.add(interface)?;
        self.endpoint_counts.push(0);
        Ok(index)
    }

    pub fn len(&self) -> usize {
        self.endpoint_counts.len()
    }

    #[inline]
    pub fn active(&self) -> &[usize] {
        &self.active
    }

    /// Counts a new endpoint of `interface`.
    pub fn add_endpoint(&mut self, interface: usize) {
        self.endpoint_counts[interface] += 1;
        if self.endpoint_counts[interface] == 1 {
            self.active.push(interface);
        }
    }

    /// Counts an endpoint of `interface` that has closed.
    pub fn remove_endpoint(&mut self, interface: usize) {
        self.endpoint_counts[interface] = self.endpoint_counts[interface].saturating_sub(1);
        if self.endpoint_counts[interface] == 0 {
            self.active.retain(|&other| other != interface);
        }
    }

    pub fn cork_all(&mut self) {
        self.active.iter().for_each(|&index| self.interfaces[index].cork());
    }

    #[inline(never)]
    pub fn uncork_all(&mut self) {
        self.active.iter().for_each(|&index| self.interfaces[index].uncork());
    }

    /// Counts a progress call, and returns which interfaces it polls. It reads the clock only if `may_have_paused`.
    #[inline(always)]
    pub fn select_interfaces(&mut self, may_have_paused: bool) -> PollScope {
        if self.calls_until_full_poll > 0 && !(may_have_paused && self.tick.poll_tick()) {
            self.calls_until_full_poll -= 1;
            match self.active[..] {
                [interface] => return PollScope::Single(interface),
                [] => {}
                _ => return PollScope::Active,
            }
        }
        self.calls_until_full_poll = FULL_POLL_PERIOD;
        PollScope::All
    }

    /// Makes the next progress call poll every interface.
    pub fn force_full_poll(&mut self) {
        self.calls_until_full_poll = 0;
    }

    /// Prepares to sleep on the set's descriptor until `deadline` at the latest. Returns `false` if there is work.
    pub fn arm(&mut self, deadline: Option<Instant>) -> bool {
        self.interfaces.arm(deadline) == ArmStatus::Armed
    }

    pub fn waker(&self) -> uct_core::Waker {
        self.interfaces.waker()
    }
}

impl AsFd for PollSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.interfaces.as_fd()
    }
}

impl std::ops::Index<usize> for PollSet {
    type Output = Interface;

    #[inline]
    fn index(&self, index: usize) -> &Interface {
        &self.interfaces[index]
    }
}

impl std::ops::IndexMut<usize> for PollSet {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Interface {
        &mut self.interfaces[index]
    }
}
