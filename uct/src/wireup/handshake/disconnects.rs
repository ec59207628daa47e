//! The workers that may not have seen the end of their last primary connection yet. This module does no I/O.
//!
//! A worker has one *primary* connection to each peer. Any further one, such as `add_peer_with` opens, is *secondary*:
//! its messages are matched as the primary's, and it ends with the primary.

use std::collections::{BTreeMap, HashMap};

/// The number of workers that are remembered. The oldest disconnect has most likely arrived.
const CAPACITY: usize = 4096;

/// The ids of the workers whose primary connection has ended on this side, and has not been replaced.
///
/// A peer attaches a secondary connection to its current primary one, and ends both together. The request for a secondary
/// connection could overtake the disconnect, so it is sent only after the peer has accepted a new primary connection,
/// which the peer does only when the old one has ended.
#[derive(Default)]
pub struct UnconfirmedDisconnects {
    sequence_by_worker: HashMap<u64, u64>,
    worker_by_sequence: BTreeMap<u64, u64>,
}

impl UnconfirmedDisconnects {
    pub fn contains(&self, worker_id: u64) -> bool {
        self.sequence_by_worker.contains_key(&worker_id)
    }

    pub fn insert(&mut self, worker_id: u64) {
        self.remove(worker_id);
        let sequence = self.worker_by_sequence.last_key_value().map_or(0, |(last, _)| last + 1);
        self.sequence_by_worker.insert(worker_id, sequence);
        self.worker_by_sequence.insert(sequence, worker_id);
        if self.worker_by_sequence.len() > CAPACITY
            && let Some((_, oldest)) = self.worker_by_sequence.pop_first()
        {
            self.sequence_by_worker.remove(&oldest);
        }
    }

    pub fn remove(&mut self, worker_id: u64) {
        if let Some(sequence) = self.sequence_by_worker.remove(&worker_id) {
            self.worker_by_sequence.remove(&sequence);
        }
    }
}

#[test]
fn oldest_disconnect_is_evicted_at_the_capacity() {
    let mut disconnects = UnconfirmedDisconnects::default();
    (0..CAPACITY as u64).chain([0, u64::MAX]).for_each(|worker_id| disconnects.insert(worker_id));
    assert_eq!(
        [0, 1, 2, u64::MAX].map(|worker_id| disconnects.contains(worker_id)),
        [true, false, true, true]
    );
}
