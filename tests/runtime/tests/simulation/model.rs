//! The reference model of a simulation of tag matching. It records the messages and receives of one round of random
//! actions, and checks that no message is lost, duplicated or reordered. Workers are identified by index.

use uct::Peer;

/// A message's tag is its index, followed by this many random bits that masked receives select on.
pub const CLASS_BITS: u32 = 2;

/// The injected faults that permit the loss of a message, or the failure of an operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// A link has failed, or the sender has aborted. A flushed message survives that.
    pub has_link_failed: bool,
    /// The receiver has aborted, closed, or removed the sender.
    pub has_receiver_left: bool,
}

impl Faults {
    pub fn has_any(self) -> bool {
        self.has_link_failed || self.has_receiver_left
    }
}

#[derive(Debug)]
pub struct MessageRecord {
    pub sender: usize,
    pub receiver: usize,
    /// The sender's handle of the connection. Messages are ordered only within one connection.
    pub connection: Peer,
    pub tag: u64,
    pub context: u16,
    pub immediate: u64,
    pub len: usize,
    pub is_synchronous: bool,
    pub is_cancelled: bool,
    pub is_flushed: bool,
    /// The index of the receive that has consumed the message.
    pub receive: Option<usize>,
    pub is_delivered: bool,
    /// How many messages had been collected before this one.
    pub collection_index: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct ReceiveRecord {
    pub receiver: usize,
    /// The sender that the receive names.
    pub sender: Option<usize>,
    pub tag: u64,
    pub mask: u64,
    pub context: u16,
    pub truncates: bool,
    pub capacity: usize,
    /// The step at which the receive was posted, or its message was claimed.
    pub posted_at: u64,
    /// The step at which the receive gave back whatever message it had matched.
    pub withdrawn_at: Option<u64>,
}

impl ReceiveRecord {
    pub fn matches(&self, message: &MessageRecord) -> bool {
        (self.receiver, self.context) == (message.receiver, message.context)
            && self.sender.is_none_or(|sender| sender == message.sender)
            && (self.tag ^ message.tag) & self.mask == 0
    }

    pub fn can_hold(&self, len: usize) -> bool {
        self.truncates || len <= self.capacity
    }
}

pub struct Model {
    pub messages: Vec<MessageRecord>,
    pub receives: Vec<ReceiveRecord>,
    collected_count: usize,
    /// The faults of this round, by sender and receiver.
    pub faults: Vec<Vec<Faults>>,
}

impl Model {
    pub fn new(worker_count: usize) -> Self {
        let faults = vec![vec![Faults::default(); worker_count]; worker_count];
        Self { messages: Vec::new(), receives: Vec::new(), collected_count: 0, faults }
    }

    pub fn get_faults(&self, message: usize) -> Faults {
        self.faults[self.messages[message].sender][self.messages[message].receiver]
    }

    /// Returns whether a connection between two workers may have ended.
    pub fn may_have_disconnected(&self, first: usize, second: usize) -> bool {
        self.faults[first][second].has_any() || self.faults[second][first].has_any()
    }

    /// Returns the index of the message with `tag`, which the receive `receive` must match.
    pub fn find_message(&self, receive: usize, tag: u64) -> usize {
        let (index, record) = ((tag >> CLASS_BITS) as usize, &self.receives[receive]);
        let message = self.messages.get(index).filter(|message| message.tag == tag);
        let message = message.unwrap_or_else(|| panic!("receive {receive}: unknown tag {tag}"));
        assert!(record.matches(message), "{record:?} does not match {message:?}");
        assert!(!message.is_cancelled, "cancelled message {index} has arrived");
        index
    }

    /// Records that the receive `receive` has consumed the message `index`, with its payload if `is_delivered`.
    pub fn consume_message(&mut self, index: usize, receive: usize, is_delivered: bool) {
        let message = &mut self.messages[index];
        assert_eq!(message.receive.replace(receive), None, "message {index} is duplicated");
        (message.is_delivered, message.collection_index) = (is_delivered, self.collected_count);
        self.collected_count += 1;
    }

    /// Checks that no message is lost or reordered, once every operation has completed.
    pub fn check_messages(&self) {
        for (index, message) in self.messages.iter().enumerate() {
            let faults = self.get_faults(index);
            let may_be_lost =
                faults.has_receiver_left || faults.has_link_failed && !message.is_flushed;
            assert!(
                message.is_delivered || message.is_cancelled || may_be_lost,
                "message {index} is lost: {message:?}, {faults:?}"
            );
            for (later_index, later) in self.messages.iter().enumerate().skip(index + 1) {
                assert!(
                    !self.has_overtaken(later, message),
                    "message {later_index} has overtaken message {index}: receives {:?} and {:?}",
                    later.receive.map(|receive| (receive, self.receives[receive])),
                    message.receive.map(|receive| (receive, self.receives[receive]))
                );
            }
        }
    }

    /// Returns whether the receive of `later` should have taken `earlier`, which went to a receive posted after it.
    fn has_overtaken(&self, later: &MessageRecord, earlier: &MessageRecord) -> bool {
        let (Some(first), Some(second)) = (later.receive, earlier.receive) else { return false };
        let (first, second) = (&self.receives[first], &self.receives[second]);
        let may_have_held_earlier = |other: &ReceiveRecord| {
            other.matches(earlier) && other.withdrawn_at > Some(first.posted_at)
        };
        // If its sender stalls, the library reposts a wildcard receive, which then takes a later position in the posted
        // queue. So `first` may match `later` if the result of `earlier` was collected before.
        let may_be_reposted =
            first.sender.is_none() && earlier.collection_index < later.collection_index;
        later.connection == earlier.connection
            && !may_be_reposted
            && first.posted_at < second.posted_at
            && first.matches(earlier)
            && first.can_hold(earlier.len)
            && !self.receives.iter().any(may_have_held_earlier)
    }
}
