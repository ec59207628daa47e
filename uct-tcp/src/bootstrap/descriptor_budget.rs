//! Keeps a bootstrap server within the descriptor limit, whatever the number of its clients.

use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Resource, getrlimit};

/// A share of the descriptors that were free when it was measured.
///
/// The kernel assigns the lowest free number, so the number of a new descriptor tells how many are in use, and nothing
/// has to be counted.
#[derive(Clone, Copy, Debug)]
pub struct DescriptorBudget {
    /// The lowest descriptor number that is outside the budget.
    end: u64,
}

impl DescriptorBudget {
    /// The budget that contains every descriptor.
    pub(crate) const UNLIMITED: Self = Self { end: u64::MAX };

    /// Returns a budget that leaves one in `reserve_divisor` of this process's free descriptors unused.
    pub fn measure(reserve_divisor: u64) -> Self {
        let Some(limit) = getrlimit(Resource::Nofile).current else { return Self::UNLIMITED };
        let open_count = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
        Self { end: limit - limit.saturating_sub(open_count) / reserve_divisor }
    }

    /// Returns whether the new descriptor of `owner` is within the budget.
    pub fn contains(self, owner: impl AsFd) -> bool {
        (owner.as_fd().as_raw_fd() as u64) < self.end
    }
}
