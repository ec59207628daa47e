//! Barrier, all-gather and broadcast, as one non-blocking state machine.
//!
//! Every collective gathers up a binary `tree` to rank 0, which releases the result down the same tree. That takes
//! 2 log2(size) steps and at most three connections per rank.
//!
//! - `message`: the control messages, which also carry small all-gather parts and broadcast data.
//! - `ring`: passes large all-gather parts around a ring after the release.
//! - `timeout`: finds the missing ranks after a timeout.

mod message;
mod ring;
mod timeout;
mod tree;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use message::Operation;
use message::{Message, Parts};
use ring::Ring;
use timeout::TimeoutProtocol;
use tree::TreeNode;
use ucs::{Error, ErrorKind, Result};

use super::channel::{Channel, Tag};
use super::rank_table::format_ranks;
use super::wire::{self, WireError};
use super::{GRACE_PERIOD, create_timeout_error, deadline_after};
use crate::{Driver, Request, Worker};

/// A barrier, all-gather or broadcast that a [`World`](super::World) has started. Several may be pending at once.
///
/// It advances only inside its own methods, and other ranks depend on that: call [`test`](Self::test) regularly, or
/// wait. The result is a list of parts: one per rank for an all-gather, one for a broadcast and none for a barrier.
/// The world's timeout counts from the start. To the other ranks, a rank that drops its collective is missing.
#[derive(Debug)]
#[must_use = "a collective advances only while it is tested or waited for"]
pub struct Collective {
    channel: Arc<Channel>,
    sequence: u32,
    operation: Operation,
    timeout: Duration,
    node: TreeNode,
    phase: Phase,
    own_part: Option<Vec<u8>>,
    /// The content of each child's `Gather`, in the order of `node.children`.
    child_results: Vec<Option<Result<Parts, WireError>>>,
    /// The control messages that are being received, with their source ranks.
    receives: Vec<(usize, Request)>,
    /// The sends that must complete before the collective does, with their destination ranks.
    sends: Vec<(usize, Request)>,
    timeout_protocol: TimeoutProtocol,
}

#[derive(Debug)]
enum Phase {
    /// Waiting for the `Gather` of each child.
    Gathering,
    /// Waiting for the parent's `Release`.
    AwaitingRelease,
    /// Passing the parts of a large all-gather around the ring.
    Ring(Ring),
    /// The result is known, and `sends` may take until `deadline` to complete.
    Flushing { result: Result<Vec<Vec<u8>>>, deadline: Instant },
    /// The result has been returned.
    Finished,
}

impl Collective {
    pub(super) fn start(
        worker: &mut Worker,
        channel: Arc<Channel>,
        sequence: u32,
        operation: Operation,
        part: Option<&[u8]>,
        timeout: Duration,
    ) -> Self {
        let (rank, size) = (channel.rank, channel.size());
        let node = TreeNode::new(rank, size);
        let mut collective = Self {
            channel,
            sequence,
            operation,
            timeout,
            phase: Phase::Gathering,
            own_part: part.map(Vec::from),
            child_results: vec![None; node.children.len()],
            node,
            receives: Vec::new(),
            sends: Vec::new(),
            timeout_protocol: TimeoutProtocol::new(rank, size, deadline_after(timeout)),
        };
        collective.advance(worker);
        collective
    }

    /// Makes progress on `worker` without blocking. Returns the result once, when the collective has completed.
    pub fn test(&mut self, worker: &mut Worker) -> Result<Option<Vec<Vec<u8>>>> {
        self.channel.check_worker(worker)?;
        worker.progress();
        self.poll(worker)
    }

    /// Like [`test`](Self::test), but blocks for up to `timeout`. If it returns `None`, the collective is still
    /// pending and can be waited for again.
    pub fn wait_for(
        &mut self,
        worker: &mut impl Driver,
        timeout: Option<Duration>,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        worker.with(|worker| self.channel.check_worker(worker))?;
        let caller_deadline = deadline_after(timeout.unwrap_or(Duration::MAX));
        loop {
            let timer = self.next_timer();
            let wake_time = timer.min(caller_deadline);
            let remaining = wake_time.saturating_duration_since(Instant::now());
            let outcome = worker.wait_until(Some(remaining), |worker| match self.poll(worker) {
                Ok(None) if self.next_timer() >= timer => None,
                outcome => Some(outcome),
            });
            let now = Instant::now();
            match outcome {
                // The driver has ended the wait early, for example on Ctrl-C.
                None if now < wake_time => return Ok(None),
                None | Some(Ok(None)) => {}
                Some(outcome) => return outcome,
            }
            // A timer may have expired after the last poll of the wait.
            let result = worker.with(|worker| self.poll(worker))?;
            if result.is_some() || now >= caller_deadline {
                return Ok(result);
            }
        }
    }

    /// Blocks until the collective completes. If the [`Driver`] ends the wait early, the collective is cancelled.
    pub fn wait(mut self, worker: &mut impl Driver) -> Result<Vec<Vec<u8>>> {
        if let Some(parts) = self.wait_for(worker, None)? {
            return Ok(parts);
        }
        let error =
            Error::new(ErrorKind::TimedOut, self.operation.name(), "the wait was interrupted");
        worker.with(|worker| self.cancel(worker));
        Err(error)
    }

    /// Abandons the collective. It fails on the ranks that have not completed it, with an error that names this rank.
    pub fn cancel(mut self, worker: &mut Worker) {
        if self.is_active() && self.channel.check_worker(worker).is_ok() {
            let reason = format!("rank {} abandoned the call", self.channel.rank);
            self.abort(worker, Error::unavailable("cancelled", reason), None);
        }
    }

    fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Flushing { .. } | Phase::Finished)
    }

    /// Returns the time at which `poll` has work even if no message arrives.
    fn next_timer(&self) -> Instant {
        match &self.phase {
            Phase::Ring(ring) => ring.deadline,
            Phase::Flushing { deadline, .. } => *deadline,
            _ => self.timeout_protocol.deadline(),
        }
    }

    fn poll(&mut self, worker: &mut Worker) -> Result<Option<Vec<Vec<u8>>>> {
        self.advance(worker);
        // A failed send is not an error here: a rank that exited after its `Gather` fails the next collective.
        self.sends.retain(|(_, send)| !worker.is_done(send));
        let result = match std::mem::replace(&mut self.phase, Phase::Finished) {
            Phase::Flushing { result, .. } if self.sends.is_empty() => result,
            Phase::Flushing { result, deadline } if Instant::now() >= deadline => {
                result.and_then(|_| {
                    let ranks = format_ranks(self.sends.iter().map(|(rank, _)| *rank));
                    Err(create_timeout_error(format_args!("{ranks} did not receive the result")))
                })
            }
            Phase::Finished => {
                Err(Error::invalid("collective", "its result has already been returned"))
            }
            phase => {
                self.phase = phase;
                return Ok(None);
            }
        };
        result.map(Some).map_err(|error| error.with_context(self.operation.name()))
    }

    fn advance(&mut self, worker: &mut Worker) {
        if self.is_active()
            && let Err(error) = self.try_advance(worker)
        {
            self.abort(worker, error, None);
        }
    }

    fn try_advance(&mut self, worker: &mut Worker) -> Result<()> {
        let messages = self.receive_messages(worker)?;
        // A rank that arrives late may find `Gather` and `Abort` together, and must fail as the others have.
        for (source, message) in &messages {
            if let Message::Abort(error) = message {
                self.abort(worker, error.clone().into(), Some(*source));
                return Ok(());
            }
        }
        for (source, message) in messages {
            self.handle_message(worker, source, message)?;
        }
        if matches!(self.phase, Phase::Gathering) && self.child_results.iter().all(Option::is_some)
        {
            self.finish_gather(worker)?;
        }
        match &mut self.phase {
            Phase::Gathering | Phase::AwaitingRelease => {
                self.check_neighbours(worker)?;
                self.advance_timeout_protocol(worker)?;
            }
            Phase::Ring(ring) => {
                if let Some(parts) = ring.poll(worker, &self.channel)? {
                    self.complete(Ok(parts));
                }
            }
            Phase::Flushing { .. } | Phase::Finished => {}
        }
        Ok(())
    }

    /// Returns the control messages that have arrived, with their source ranks.
    fn receive_messages(&mut self, worker: &mut Worker) -> Result<Vec<(usize, Message)>> {
        // Probing leaves no receive posted when the collective ends, and accepts messages from outside the tree.
        let tag = Tag::Collective(self.sequence);
        while let Some(envelope) = worker.probe(self.channel.create_filter(tag))? {
            let source = self.channel.rank_of(envelope.peer).ok_or_else(|| {
                Error::invalid(
                    "control message",
                    format_args!("{:?} is not a rank of this world", envelope.peer),
                )
            })?;
            self.receives.push((source, self.channel.post_receive(worker, source, tag)?));
        }
        let completed: Vec<_> =
            self.receives.extract_if(.., |(_, receive)| worker.is_done(receive)).collect();
        let decode = |(source, receive)| Ok((source, wire::decode(worker.wait(receive)?.bytes())?));
        completed.into_iter().map(decode).collect()
    }

    fn handle_message(
        &mut self,
        worker: &mut Worker,
        source: usize,
        message: Message,
    ) -> Result<()> {
        match message {
            Message::Gather(operation, mut result) => {
                if operation != self.operation {
                    let (rank, expected) = (self.channel.rank, self.operation);
                    let reason = format!(
                        "rank {source} is in {operation}, but rank {rank} is in {expected}"
                    );
                    result = Err(Error::invalid("mismatch", reason).into());
                }
                let mut children = self.node.children.iter().zip(&mut self.child_results);
                if let Some((_, child_result)) = children.find(|(child, _)| **child == source) {
                    *child_result = Some(result);
                }
            }
            Message::Release(result) if matches!(self.phase, Phase::AwaitingRelease) => {
                self.release(worker, result)?;
            }
            message => {
                let pending_children = self.pending_children().collect();
                self.timeout_protocol.handle_message(
                    source,
                    message,
                    pending_children,
                    Instant::now(),
                );
            }
        }
        Ok(())
    }

    /// Returns the children whose `Gather` has not arrived.
    fn pending_children(&self) -> impl Iterator<Item = usize> {
        let children = self.node.children.iter().zip(&self.child_results);
        children.filter(|(_, result)| result.is_none()).map(|(child, _)| *child)
    }

    /// Combines the parts of this subtree, and sends them to the parent. The root releases them instead.
    fn finish_gather(&mut self, worker: &mut Worker) -> Result<()> {
        let part = self.own_part.as_deref();
        let is_inline = self.operation.is_inline(part.map_or(0, <[u8]>::len), self.channel.size());
        // `child_results` becomes empty, which `pending_children` reads as no child pending.
        let mut child_results = std::mem::take(&mut self.child_results).into_iter().flatten();
        let result =
            child_results.try_fold(Parts::new(part, is_inline), |mut parts, child_result| {
                parts.append(child_result?);
                Ok(parts)
            });
        let Some(parent) = self.node.parent else { return self.release(worker, result) };
        self.phase = Phase::AwaitingRelease;
        // If the parent has exited, `check_neighbours` reports that.
        self.post_message(worker, parent, &wire::encode(&Message::Gather(self.operation, result)));
        Ok(())
    }

    /// Forwards `result` to the children, and then completes or starts the ring phase.
    fn release(&mut self, worker: &mut Worker, result: Result<Parts, WireError>) -> Result<()> {
        if !self.node.children.is_empty() {
            let message = wire::encode(&Message::Release(result.clone()));
            for &child in &self.node.children {
                self.sends
                    .extend(self.post_message(worker, child, &message).map(|send| (child, send)));
            }
        }
        let parts = match result {
            Ok(parts) => parts,
            Err(error) => {
                self.complete(Err(error.into()));
                return Ok(());
            }
        };
        let (rank, size) = (self.channel.rank, self.channel.size());
        if let Some(parts) = parts.split(self.operation.part_count(size))? {
            self.complete(Ok(parts));
        } else if parts.lengths.len() == size {
            let (tag, own_part) =
                (Tag::Ring(self.sequence), self.own_part.take().unwrap_or_default());
            self.phase = Phase::Ring(Ring::new(rank, tag, own_part, parts.lengths, self.timeout));
        } else {
            return Err(Error::invalid(
                "malformed result",
                format_args!("{} has no data", self.operation),
            ));
        }
        Ok(())
    }

    fn complete(&mut self, result: Result<Vec<Vec<u8>>>) {
        self.phase =
            Phase::Flushing { result, deadline: deadline_after(self.timeout.max(GRACE_PERIOD)) };
    }

    /// Fails if a rank whose message is outstanding has exited. Probing also connects, so that an exit is detected.
    fn check_neighbours(&self, worker: &mut Worker) -> Result<()> {
        let filter = self.channel.create_filter(Tag::Collective(self.sequence));
        for rank in self.node.parent.into_iter().chain(self.pending_children()) {
            if self.receives.iter().all(|(source, _)| *source != rank) {
                worker.probe(filter.peer(self.channel.peers[rank]))?;
            }
        }
        Ok(())
    }

    fn advance_timeout_protocol(&mut self, worker: &mut Worker) -> Result<()> {
        if let Some(missing) = self.timeout_protocol.handle_timer(Instant::now()) {
            return Err(if missing.is_empty() {
                create_timeout_error("the last rank arrived too late")
            } else {
                create_timeout_error(format_args!("{} did not arrive", format_ranks(missing)))
            });
        }
        while let Some((destination, message)) = self.timeout_protocol.outgoing.pop() {
            if destination == self.channel.rank {
                self.handle_message(worker, destination, message)?;
            } else {
                self.post_message(worker, destination, &wire::encode(&message));
            }
        }
        Ok(())
    }

    /// Fails with `error`, and sends it to every rank that may wait for this one, except `source`, which sent it.
    fn abort(&mut self, worker: &mut Worker, error: Error, source: Option<usize>) {
        let message = wire::encode(&Message::Abort(error.clone().into()));
        let mut destinations: BTreeSet<_> =
            self.node.neighbours().chain(self.timeout_protocol.contacted_ranks()).collect();
        if matches!(self.phase, Phase::Ring(_)) {
            destinations.insert((self.channel.rank + 1) % self.channel.size());
        }
        for rank in destinations
            .into_iter()
            .filter(|&rank| rank != self.channel.rank && Some(rank) != source)
        {
            // A missing rank gets the message too, for when it arrives, but its send is not waited for.
            let is_reachable = self.timeout_protocol.has_arrived(rank)
                || worker.is_connected(self.channel.peers[rank]);
            let send = self.post_message(worker, rank, &message);
            self.sends.extend(send.filter(|_| is_reachable).map(|send| (rank, send)));
        }
        self.phase = Phase::Flushing { result: Err(error), deadline: deadline_after(GRACE_PERIOD) };
    }

    /// Sends an encoded control message. Returns `None` if rank `destination` has exited.
    fn post_message(
        &self,
        worker: &mut Worker,
        destination: usize,
        message: &[u8],
    ) -> Option<Request> {
        self.channel.post_send(worker, destination, Tag::Collective(self.sequence), message).ok()
    }
}
