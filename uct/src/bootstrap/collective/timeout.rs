//! Finds the missing ranks after a collective times out. This state machine does no I/O and reads no clock.
//!
//! No rank knows who is missing, since a missing rank also cuts its subtree off from the tree. So:
//!
//! 1. A rank whose timeout expires sends `Timeout` to its parent, which acknowledges it and does the same. If the
//!    parent does not acknowledge, the rank tries rank 0. If rank 0 does not either, the rank searches itself.
//! 2. The searching rank, normally rank 0, walks down the tree with `StatusRequest`. It skips subtrees that are known
//!    to be complete, so it contacts O(missing × log size) ranks.
//! 3. The ranks that do not reply are missing. The collective sends that error to every rank that was contacted.
//!
//! The collective still succeeds if the last rank arrives before the search ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::message::Message;
use super::tree::TreeNode;

/// How long a rank waits for `TimeoutAck` before it escalates further.
const ACK_TIMEOUT: Duration = Duration::from_millis(500);

/// How long the search waits for a rank's status before it also asks both children of that rank.
const DESCENT_DELAY: Duration = Duration::from_millis(100);

/// The search ends when it has sent and received nothing for this long.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a rank waits for another rank's search. It exceeds the duration of a search of the deepest tree.
const DELEGATION_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// No timeout is known to have expired.
    Waiting,
    /// `Timeout` has been sent to this rank.
    AwaitingAck(usize),
    /// Another rank is responsible for the search.
    Delegated,
    /// This rank is walking down the tree to find the missing ranks.
    Searching,
}

#[derive(Debug)]
pub struct TimeoutProtocol {
    rank: usize,
    size: usize,
    state: State,
    /// When the current state expires.
    deadline: Instant,
    /// The ranks that the search has asked, and whether each has replied.
    replies: BTreeMap<usize, bool>,
    /// The ranks that have been asked, but whose children have not been considered yet.
    frontier: BTreeSet<usize>,
    /// The ranks that have sent `Timeout` or `Status` to this rank, and wait for the outcome.
    subscribers: BTreeSet<usize>,
    /// The messages to send, with their destinations. A destination may be the local rank.
    pub outgoing: Vec<(usize, Message)>,
}

impl TimeoutProtocol {
    pub fn new(rank: usize, size: usize, deadline: Instant) -> Self {
        Self {
            rank,
            size,
            state: State::Waiting,
            deadline,
            replies: BTreeMap::new(),
            frontier: BTreeSet::new(),
            subscribers: BTreeSet::new(),
            outgoing: Vec::new(),
        }
    }

    /// Returns the time at which [`handle_timer`](Self::handle_timer) has work.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Returns the ranks outside the tree edges that must be told of a failure.
    pub fn contacted_ranks(&self) -> impl Iterator<Item = usize> {
        self.subscribers.iter().chain(self.replies.keys()).copied()
    }

    /// Returns whether `rank` has shown that it is in the collective.
    pub fn has_arrived(&self, rank: usize) -> bool {
        self.subscribers.contains(&rank)
    }

    /// Handles a message of this protocol. `pending_children` are the local children whose `Gather` is outstanding.
    pub fn handle_message(
        &mut self,
        source: usize,
        message: Message,
        pending_children: Vec<usize>,
        now: Instant,
    ) {
        match message {
            Message::Timeout => {
                self.subscribers.insert(source);
                self.outgoing.push((source, Message::TimeoutAck));
                if self.state == State::Waiting {
                    self.deadline = now;
                }
            }
            Message::TimeoutAck => self.delegate(now),
            Message::StatusRequest => {
                self.outgoing.push((source, Message::Status { pending_children }));
                self.delegate(now);
            }
            Message::Status { pending_children } if self.replies.get(&source) == Some(&false) => {
                self.replies.insert(source, true);
                self.subscribers.insert(source);
                self.frontier.remove(&source);
                self.request_status(pending_children, now);
            }
            _ => {}
        }
    }

    /// Advances if the deadline has passed. Returns the missing ranks, in ascending order, when the search ends.
    pub fn handle_timer(&mut self, now: Instant) -> Option<Vec<usize>> {
        if now < self.deadline {
            return None;
        }
        match self.state {
            State::Waiting if let Some(parent) = TreeNode::new(self.rank, self.size).parent => {
                self.escalate(parent, now);
            }
            State::AwaitingAck(rank) if rank != 0 => self.escalate(0, now),
            State::Waiting | State::AwaitingAck(_) | State::Delegated => {
                self.state = State::Searching;
                self.request_status(vec![0], now);
            }
            State::Searching if self.frontier.is_empty() => {
                let silent = self.replies.iter().filter(|(_, has_replied)| !**has_replied);
                return Some(silent.map(|(rank, _)| *rank).collect());
            }
            State::Searching => {
                let silent = std::mem::take(&mut self.frontier).into_iter();
                let children =
                    silent.flat_map(|rank| TreeNode::new(rank, self.size).children).collect();
                self.request_status(children, now);
            }
        }
        None
    }

    fn escalate(&mut self, destination: usize, now: Instant) {
        self.outgoing.push((destination, Message::Timeout));
        (self.state, self.deadline) = (State::AwaitingAck(destination), now + ACK_TIMEOUT);
    }

    fn delegate(&mut self, now: Instant) {
        if matches!(self.state, State::Waiting | State::AwaitingAck(_)) {
            (self.state, self.deadline) = (State::Delegated, now + DELEGATION_TIMEOUT);
        }
    }

    fn request_status(&mut self, ranks: Vec<usize>, now: Instant) {
        for rank in ranks {
            if rank < self.size && !self.replies.contains_key(&rank) {
                self.replies.insert(rank, false);
                self.frontier.insert(rank);
                self.outgoing.push((rank, Message::StatusRequest));
            }
        }
        self.deadline = now + if self.frontier.is_empty() { STATUS_TIMEOUT } else { DESCENT_DELAY };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a world in which all ranks but `missing` time out at once. Returns the result of the first search,
    /// and the largest number of ranks that any rank has contacted.
    fn simulate_timeout(size: usize, missing: &[usize]) -> (Vec<usize>, usize) {
        fn is_complete(rank: usize, size: usize, missing: &[usize]) -> bool {
            !missing.contains(&rank)
                && TreeNode::new(rank, size)
                    .children
                    .iter()
                    .all(|&child| is_complete(child, size, missing))
        }
        let start = Instant::now();
        let arrived = (0..size).filter(|rank| !missing.contains(rank));
        let mut ranks: BTreeMap<_, _> =
            arrived.map(|rank| (rank, TimeoutProtocol::new(rank, size, start))).collect();
        let mut in_flight = Vec::new();
        for now in (0..500).map(|tick| start + Duration::from_millis(10) * tick) {
            for (source, destination, message) in std::mem::take(&mut in_flight) {
                if let Some(protocol) = ranks.get_mut(&destination) {
                    let mut pending = TreeNode::new(destination, size).children;
                    pending.retain(|&child| !is_complete(child, size, missing));
                    protocol.handle_message(source, message, pending, now);
                }
            }
            let mut result = None;
            for (&rank, protocol) in &mut ranks {
                result = result.or(protocol.handle_timer(now));
                in_flight
                    .extend(protocol.outgoing.drain(..).map(|(to, message)| (rank, to, message)));
            }
            if let Some(result) = result {
                let contacted =
                    ranks.values().map(|rank| BTreeSet::from_iter(rank.contacted_ranks()).len());
                return (result, contacted.max().unwrap());
            }
        }
        panic!("no search ended: size={size}, missing={missing:?}");
    }

    #[test]
    fn search_finds_every_subset_of_missing_ranks() {
        for mask in 1..127 {
            let missing: Vec<_> = (0..7).filter(|rank| mask >> rank & 1 == 1).collect();
            assert_eq!(simulate_timeout(7, &missing).0, missing);
        }
    }

    #[test]
    fn search_of_a_large_world_contacts_few_ranks() {
        for missing in [vec![1279], vec![0], vec![1, 700], (640..648).collect()] {
            let (found, contacted_count) = simulate_timeout(1280, &missing);
            assert_eq!(found, missing);
            assert!(contacted_count <= 40, "{contacted_count} ranks contacted for {missing:?}");
        }
    }
}
