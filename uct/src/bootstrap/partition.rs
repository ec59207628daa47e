//! Ranks grouped by node or by GPU IPC domain.
//!
//! An *IPC domain* is a set of GPUs that can map each other's memory: an NVLink fabric, or else one node.

use std::collections::HashMap;
use std::hash::Hash;

/// The ranks of a world in disjoint parts, which may be uneven and interleaved. Parts are ordered by their lowest
/// rank, and every rank computes the same partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    parts: Vec<Vec<usize>>,
    part_index_by_rank: Vec<usize>,
}

impl Partition {
    /// Takes one key per rank. Ranks with equal keys share a part.
    pub(super) fn from_keys<K: Eq + Hash>(keys: impl Iterator<Item = K>) -> Self {
        let mut partition = Self { parts: Vec::new(), part_index_by_rank: Vec::new() };
        let mut part_index_by_key = HashMap::new();
        for (rank, key) in keys.enumerate() {
            let part_index = *part_index_by_key.entry(key).or_insert_with(|| {
                partition.parts.push(Vec::new());
                partition.parts.len() - 1
            });
            partition.parts[part_index].push(rank);
            partition.part_index_by_rank.push(part_index);
        }
        partition
    }

    /// Returns the ranks of each part, in ascending order.
    pub fn parts(&self) -> &[Vec<usize>] {
        &self.parts
    }

    /// Returns the index of the part that contains `rank`.
    ///
    /// # Panics
    /// If `rank` is not below the world size.
    pub fn part_of(&self, rank: usize) -> usize {
        self.part_index_by_rank[rank]
    }

    /// Returns the ranks of the part that contains `rank`, in ascending order.
    ///
    /// # Panics
    /// If `rank` is not below the world size.
    pub fn members(&self, rank: usize) -> &[usize] {
        &self.parts[self.part_of(rank)]
    }
}

#[test]
fn parts_may_be_uneven_and_interleaved() {
    let partition = Partition::from_keys("babbc".chars());
    assert_eq!(partition.parts(), [vec![0, 2, 3], vec![1], vec![4]]);
    assert_eq!((partition.part_of(4), partition.members(3)), (2, &[0, 2, 3][..]));
}
