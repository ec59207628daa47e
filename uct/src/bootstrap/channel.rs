//! Sends and receives between the ranks of one world, in the worker's bootstrap tag space.
//!
//! A *world* is the set of ranks of one job, like an MPI communicator.

use std::collections::HashMap;

use ucs::{Error, Result};

use super::rank_table::RankInfo;
use crate::tag::TagContext;
use crate::{Failure, Filter, Peer, Request, Target, Worker};

/// The purpose of a message, which is encoded in its tag.
#[derive(Clone, Copy, Debug)]
pub enum Tag {
    /// A message of [`World::send`](super::World::send), with the caller's tag.
    User(u32),
    /// A control message of the collective with this sequence number.
    Collective(u32),
    /// A large all-gather part of the collective with this sequence number.
    Ring(u32),
}

/// Maps ranks to peers and [`Tag`]s to worker tags. A world shares it with its pending collectives.
#[derive(Debug)]
pub struct Channel {
    pub rank: usize,
    /// The peer of each rank.
    pub peers: Vec<Peer>,
    rank_by_peer: HashMap<Peer, usize>,
    /// Separates this world's messages from those of the worker's other worlds.
    world_id: u32,
    worker_address: Vec<u8>,
}

impl Channel {
    /// Adds every rank in `ranks` as a peer of `worker`, without connecting to any.
    pub fn new(worker: &mut Worker, rank: usize, ranks: &[RankInfo]) -> Result<Self> {
        let mut peers = Vec::with_capacity(ranks.len());
        for info in ranks {
            let name = format!("rank {} ({info})", info.rank);
            let peer =
                worker.add_peer(&info.worker_address.0).map_err(|e| e.with_context(&name))?;
            worker.name_peer(peer, name);
            peers.push(peer);
        }
        Ok(Self {
            rank,
            rank_by_peer: peers.iter().copied().zip(0..).collect(),
            peers,
            world_id: ranks[0].nonce,
            worker_address: worker.address().into(),
        })
    }

    pub fn size(&self) -> usize {
        self.peers.len()
    }

    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.rank_by_peer.get(&peer).copied()
    }

    pub fn check_worker(&self, worker: &Worker) -> Result<()> {
        check_worker_address(worker, &self.worker_address)
    }

    /// Posts a send of a copy of `bytes` to rank `destination`.
    pub fn post_send(
        &self,
        worker: &mut Worker,
        destination: usize,
        tag: Tag,
        bytes: &[u8],
    ) -> Result<Request, Failure> {
        let (peer, tag) = (self.peers[destination], self.encode_tag(tag));
        worker.send_in_context(TagContext::BOOTSTRAP, peer, tag, bytes)
    }

    /// Posts a receive of any length from rank `source`.
    pub fn post_receive(
        &self,
        worker: &mut Worker,
        source: usize,
        tag: Tag,
    ) -> Result<Request, Failure> {
        worker.receive(self.create_filter(tag).peer(self.peers[source]), Target::any_size())
    }

    /// Returns a filter that matches `tag` from any rank.
    pub fn create_filter(&self, tag: Tag) -> Filter {
        Filter::tag(self.encode_tag(tag)).with_context(TagContext::BOOTSTRAP)
    }

    /// Packs 30 bits of the world id, 2 bits for the variant and the variant's 32-bit number.
    fn encode_tag(&self, tag: Tag) -> u64 {
        let (variant, number) = match tag {
            Tag::User(tag) => (0, tag),
            Tag::Collective(sequence) => (1, sequence),
            Tag::Ring(sequence) => (2, sequence),
        };
        u64::from(self.world_id << 2 | variant) << 32 | u64::from(number)
    }
}

/// Fails unless `worker` is the one whose address the other ranks received.
pub fn check_worker_address(worker: &Worker, expected: &[u8]) -> Result<()> {
    if worker.address() == expected {
        Ok(())
    } else {
        Err(Error::invalid("worker", "another worker joined this world"))
    }
}
