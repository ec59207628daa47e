//! [`World`]: the ranks of one job after the bootstrap, like an MPI communicator, with their topology and collectives.
//!
//! An *IPC domain* is a set of GPUs that can map each other's memory: an NVLink fabric, or else one node.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use ucs::{Error, ErrorKind, Result};
use uct_core::provider::Fabric;

use super::channel::{Channel, Tag};
use super::collective::Operation;
use super::rank_table::{RankInfo, check_rank};
use super::{Bootstrap, Collective, Partition};
use crate::{Driver, Peer, Request, Worker};

/// The ranks of a job, as peers of the worker that joined. Blocking calls take that worker or its
/// [`Handle`](crate::Handle), and make progress on it.
///
/// All ranks must start the collectives in the same order. Dropping the world leaves its peers in the worker.
#[derive(Debug)]
#[doc(alias = "communicator")]
pub struct World {
    channel: Arc<Channel>,
    nodes: Partition,
    ipc_domains: Partition,
    fabric: Result<Fabric>,
    timeout: Duration,
    /// The sequence number of the next collective.
    next_sequence: u32,
}

impl World {
    /// Joins as the settings or the launcher specify. [`Bootstrap`] offers the other methods.
    pub fn from_env(worker: &mut impl Driver) -> Result<Self> {
        Bootstrap::new().join(worker)
    }

    pub(super) fn new(
        worker: &mut Worker,
        rank: usize,
        ranks: &[RankInfo],
        fabric: Result<Fabric>,
        timeout: Duration,
    ) -> Result<Self> {
        Ok(Self {
            channel: Arc::new(Channel::new(worker, rank, ranks)?),
            nodes: Partition::from_keys(ranks.iter().map(|info| info.host_id)),
            ipc_domains: Partition::from_keys(
                ranks.iter().map(|info| info.fabric.ok_or(info.host_id)),
            ),
            fabric,
            timeout,
            next_sequence: 0,
        })
    }

    /// Returns the rank of this process, counted from 0.
    pub fn rank(&self) -> usize {
        self.channel.rank
    }

    /// Returns the number of ranks.
    pub fn size(&self) -> usize {
        self.channel.size()
    }

    /// Returns the worker's peer for `rank`, which may be the local rank.
    ///
    /// # Panics
    /// If `rank` is not below [`size`](Self::size).
    #[inline]
    pub fn peer(&self, rank: usize) -> Peer {
        self.channel.peers[rank]
    }

    /// Returns the peer of each rank, in rank order.
    #[inline]
    pub fn peers(&self) -> &[Peer] {
        &self.channel.peers
    }

    /// Returns the rank of `peer`, such as the sender of a message, or `None` if it is not in this world.
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.channel.rank_of(peer)
    }

    /// Returns the ranks grouped by node.
    pub fn nodes(&self) -> &Partition {
        &self.nodes
    }

    /// Returns the number of ranks on the local node.
    pub fn ranks_per_node(&self) -> usize {
        self.nodes.members(self.rank()).len()
    }

    /// Returns the index of the local rank among the ranks on its node.
    pub fn local_rank(&self) -> usize {
        self.nodes.members(self.rank()).partition_point(|other| *other < self.rank())
    }

    /// Returns the ranks grouped by GPU IPC domain: an NVLink fabric, or the node for GPUs outside any fabric.
    pub fn ipc_domains(&self) -> &Partition {
        &self.ipc_domains
    }

    /// Returns the number of ranks in the local rank's IPC domain.
    pub fn ranks_per_ipc_domain(&self) -> usize {
        self.ipc_domains.members(self.rank()).len()
    }

    /// Returns the fabric that is the local rank's IPC domain. The error explains why the domain is only its node.
    pub fn fabric(&self) -> Result<Fabric> {
        self.fabric.clone()
    }

    /// Sets how long each later call waits for other ranks.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Sends `bytes` to rank `to`. Only [`receive`](Self::receive) matches the message, in order per rank and tag.
    ///
    /// A rendezvous message blocks until it is received, as with [`Worker::send`]. After a timeout it may still arrive.
    pub fn send(&self, worker: &mut impl Driver, to: usize, tag: u32, bytes: &[u8]) -> Result<()> {
        self.check_arguments(worker, to)?;
        let send =
            worker.with(|worker| self.channel.post_send(worker, to, Tag::User(tag), bytes))?;
        self.wait_request(worker, send, format_args!("sending to rank {to}, tag {tag}")).map(drop)
    }

    /// Waits for the next message from rank `from` with `tag`. A timeout consumes no message.
    pub fn receive(&self, worker: &mut impl Driver, from: usize, tag: u32) -> Result<Vec<u8>> {
        let receive = self.post_receive(worker, from, tag)?;
        self.wait_request(worker, receive, format_args!("receiving from rank {from}, tag {tag}"))
    }

    /// Sends and receives concurrently, so that ranks that exchange rendezvous messages do not deadlock.
    pub fn send_receive(
        &self,
        worker: &mut impl Driver,
        to: usize,
        from: usize,
        tag: u32,
        bytes: &[u8],
    ) -> Result<Vec<u8>> {
        check_rank(to, self.size())?;
        let receive = self.post_receive(worker, from, tag)?;
        self.send(worker, to, tag, bytes)?;
        self.wait_request(worker, receive, format_args!("receiving from rank {from}, tag {tag}"))
    }

    /// Waits until every rank has entered the barrier.
    pub fn barrier(&mut self, worker: &mut impl Driver) -> Result<()> {
        self.start_barrier(worker)?.wait(worker).map(drop)
    }

    /// Returns the `part` of every rank, concatenated in rank order. All parts must have the same length.
    pub fn all_gather(&mut self, worker: &mut impl Driver, part: &[u8]) -> Result<Vec<u8>> {
        Ok(self.start_all_gather(worker, part)?.wait(worker)?.concat())
    }

    /// Returns the `part` of every rank, in rank order. The parts may differ in length, as remote keys do.
    #[doc(alias = "allgatherv")]
    pub fn all_gather_uneven(
        &mut self,
        worker: &mut impl Driver,
        part: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        self.start_all_gather_uneven(worker, part)?.wait(worker)
    }

    /// Returns the `bytes` of rank `root` on every rank. The `bytes` of the other ranks are ignored.
    pub fn broadcast(
        &mut self,
        worker: &mut impl Driver,
        root: usize,
        bytes: &[u8],
    ) -> Result<Vec<u8>> {
        Ok(self.start_broadcast(worker, root, bytes)?.wait(worker)?.pop().unwrap_or_default())
    }

    /// Starts a [`barrier`](Self::barrier) without blocking. Its result has no parts.
    pub fn start_barrier(&mut self, worker: &mut impl Driver) -> Result<Collective> {
        self.start_collective(worker, Operation::Barrier, None)
    }

    /// Starts an [`all_gather`](Self::all_gather) without blocking. Its result has one part per rank.
    pub fn start_all_gather(
        &mut self,
        worker: &mut impl Driver,
        part: &[u8],
    ) -> Result<Collective> {
        self.start_collective(worker, Operation::AllGather { length: part.len() }, Some(part))
    }

    /// Starts an [`all_gather_uneven`](Self::all_gather_uneven) without blocking. Its result has one part per rank.
    pub fn start_all_gather_uneven(
        &mut self,
        worker: &mut impl Driver,
        part: &[u8],
    ) -> Result<Collective> {
        self.start_collective(worker, Operation::AllGatherUneven, Some(part))
    }

    /// Starts a [`broadcast`](Self::broadcast) without blocking. Its result has one part.
    pub fn start_broadcast(
        &mut self,
        worker: &mut impl Driver,
        root: usize,
        bytes: &[u8],
    ) -> Result<Collective> {
        check_rank(root, self.size()).map_err(|error| error.with_context("`root`"))?;
        let part = (root == self.rank()).then_some(bytes);
        self.start_collective(worker, Operation::Broadcast { root }, part)
    }

    fn start_collective(
        &mut self,
        worker: &mut impl Driver,
        operation: Operation,
        part: Option<&[u8]>,
    ) -> Result<Collective> {
        worker.with(|worker| {
            self.channel
                .check_worker(worker)
                .map_err(|error| error.with_context(operation.name()))?;
            let sequence = self.next_sequence;
            self.next_sequence = sequence.wrapping_add(1);
            Ok(Collective::start(
                worker,
                self.channel.clone(),
                sequence,
                operation,
                part,
                self.timeout,
            ))
        })
    }

    fn post_receive(&self, worker: &mut impl Driver, from: usize, tag: u32) -> Result<Request> {
        self.check_arguments(worker, from)?;
        Ok(worker.with(|worker| self.channel.post_receive(worker, from, Tag::User(tag)))?)
    }

    fn check_arguments(&self, worker: &mut impl Driver, rank: usize) -> Result<()> {
        worker.with(|worker| self.channel.check_worker(worker))?;
        check_rank(rank, self.size())
    }

    /// Waits for `request` within the world's timeout, and returns the received message, if any.
    fn wait_request(
        &self,
        worker: &mut impl Driver,
        request: Request,
        subject: impl Display,
    ) -> Result<Vec<u8>> {
        if worker.wait_for(&request, Some(self.timeout)) {
            return Ok(worker.with(|worker| worker.wait(request))?.buffer);
        }
        Err(Error::new(
            ErrorKind::TimedOut,
            subject,
            format_args!("timed out after {:?}", self.timeout),
        ))
    }
}
