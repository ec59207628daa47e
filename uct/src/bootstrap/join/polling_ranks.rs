//! The ranks that have joined, and for whose connections the server has no descriptor. This module does no I/O.
//!
//! Such a rank is told to repeat its request until the outcome is known. The server cannot see it disconnect, so each
//! request renews a lease, and a rank whose lease has expired does not count.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use crate::bootstrap::GRACE_PERIOD;
use crate::bootstrap::rank_table::RankInfo;

const MIN_LEASE: Duration = Duration::from_secs(5);
/// The lease grows by this time for each polling rank, because the server answers them one after the other.
const LEASE_PER_RANK: Duration = Duration::from_millis(2);

struct PollingRank {
    worker_address: Vec<u8>,
    /// When the rank's timeout expires.
    deadline: Instant,
    lease_expiry: Instant,
}

#[derive(Default)]
pub struct PollingRanks {
    by_rank: HashMap<usize, PollingRank>,
    /// The addresses of the workers whose rank another worker has claimed since their last request.
    displaced_workers: HashSet<Vec<u8>>,
}

impl PollingRanks {
    pub fn is_empty(&self) -> bool {
        self.by_rank.is_empty()
    }

    pub fn insert(&mut self, rank: usize, worker_address: Vec<u8>, deadline: Instant) {
        let lease_expiry = Instant::now() + MIN_LEASE + LEASE_PER_RANK * self.by_rank.len() as u32;
        self.by_rank.insert(rank, PollingRank { worker_address, deadline, lease_expiry });
    }

    /// Removes the entry of the worker that `info` describes. Returns whether there was one.
    pub fn remove_worker(&mut self, info: &RankInfo) -> bool {
        let entry = self.by_rank.get(&info.rank);
        let is_listed = entry.is_some_and(|entry| entry.worker_address == info.worker_address.0);
        is_listed && self.by_rank.remove(&info.rank).is_some()
    }

    /// Removes the entry for the rank of `info`, and returns whether there was one. The entry of another worker is taken
    /// to be that of a process that has been restarted. If that worker repeats its request, the rank is a duplicate.
    pub fn release_rank(&mut self, info: &RankInfo) -> bool {
        if self.remove_worker(info) {
            return true;
        }
        if self.displaced_workers.contains(&info.worker_address.0) {
            return false;
        }
        let displaced = self.by_rank.remove(&info.rank);
        displaced.map(|entry| self.displaced_workers.insert(entry.worker_address)).is_some()
    }

    /// Removes and returns the ranks whose lease has expired.
    pub fn remove_expired(&mut self) -> Vec<usize> {
        let now = Instant::now();
        self.by_rank
            .extract_if(|_, entry| entry.lease_expiry <= now)
            .map(|(rank, _)| rank)
            .collect()
    }

    /// Returns the time at which the first rank's timeout expires.
    pub fn first_deadline(&self) -> Option<Instant> {
        self.by_rank.values().map(|entry| entry.deadline).min()
    }

    /// Returns the time after which no rank waits for the outcome.
    pub fn last_deadline(&self) -> Option<Instant> {
        self.by_rank.values().map(|entry| entry.deadline + GRACE_PERIOD).max()
    }
}
