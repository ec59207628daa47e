//! The information that each rank publishes, and the table that collects it. This module does no I/O.
//!
//! A *world* is the set of ranks of one job, like an MPI communicator.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use ucs::blob::Format;
use ucs::{Error, HostId, Result};
use uct_core::provider::Fabric;

use super::settings::MAX_SIZE;
use super::wire::ByteBuffer;

const FORMAT: Format = Format { name: "rank info", tag: *b"rnk", version: 1 };

/// Everything that the other ranks learn about one rank when it joins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    pub rank: usize,
    /// The world size that this rank expects.
    pub size: usize,
    pub host_id: HostId,
    pub host_name: String,
    pub pid: u32,
    /// The NVLink fabric of the rank's GPU, if it has one.
    pub fabric: Option<Fabric>,
    /// A random number. Rank 0's becomes the id of the world.
    pub nonce: u32,
    pub worker_address: ByteBuffer,
}

impl RankInfo {
    pub fn encode(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let info: Self = FORMAT.decode(bytes)?;
        check_rank(info.rank, info.size).map(|()| info)
    }
}

/// Names the rank's process in error messages.
impl Display for RankInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} on {}", self.pid, self.host_name)
    }
}

/// Checks that `size` is a valid world size and that `rank` is below it.
pub fn check_rank(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_SIZE).contains(&size) {
        Err(Error::invalid(format_args!("size {size}"), format_args!("outside 1 to {MAX_SIZE}")))
    } else if rank >= size {
        Err(Error::invalid(format_args!("rank {rank}"), format_args!("outside 0 to {}", size - 1)))
    } else {
        Ok(())
    }
}

/// The ranks that have joined so far. The first rank that is inserted into an empty table sets the world size.
#[derive(Debug, Default)]
pub struct RankTable {
    entries: Vec<Option<RankInfo>>,
    joined_count: usize,
}

impl RankTable {
    /// Adds a rank that has passed [`check_rank`]. Fails if its size differs or its rank is already present.
    pub fn insert(&mut self, info: RankInfo) -> Result<()> {
        let (rank, size) = (info.rank, info.size);
        if size != self.entries.len() {
            if let Some(other) = self.entries.iter().flatten().next() {
                let reason = format!(
                    "rank {rank} ({info}) has size {size}, but rank {} ({other}) has size {}",
                    other.rank, other.size
                );
                return Err(Error::invalid("size mismatch", reason));
            }
            self.entries.resize(size, None);
        }
        if let Some(other) = &self.entries[rank] {
            let subject = format!("duplicate rank {rank}");
            return Err(Error::invalid(subject, format_args!("both {other} and {info} claim it")));
        }
        self.entries[rank] = Some(info);
        self.joined_count += 1;
        Ok(())
    }

    pub fn get(&self, rank: usize) -> Option<&RankInfo> {
        self.entries.get(rank)?.as_ref()
    }

    pub fn remove(&mut self, rank: usize) {
        if self.entries[rank].take().is_some() {
            self.joined_count -= 1;
        }
    }

    pub fn size(&self) -> usize {
        self.entries.len()
    }

    pub fn is_complete(&self) -> bool {
        self.joined_count > 0 && self.joined_count == self.size()
    }

    pub fn missing_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|rank| self.entries[*rank].is_none())
    }

    /// Returns the entries in rank order.
    pub fn into_entries(self) -> Vec<RankInfo> {
        self.entries.into_iter().flatten().collect()
    }
}

/// Formats ascending ranks for an error message, such as `ranks 1, 4-7`.
pub fn format_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let ranks: Vec<_> = ranks.into_iter().collect();
    let ranges = ranks.chunk_by(|rank, next| rank + 1 == *next).map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", ranges.collect::<Vec<_>>().join(", "))
}

#[test]
fn consecutive_ranks_are_formatted_as_ranges() {
    assert_eq!(format_ranks([3]), "rank 3");
    assert_eq!(format_ranks([1, 4, 5, 6, 7, 9]), "ranks 1, 4-7, 9");
}
