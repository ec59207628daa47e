//! Finds the peers that have an unexpected message for a wildcard receive, without visiting the other peers.

use std::collections::BTreeMap;

use super::queue::MAX_MESSAGE_MASKS;
use super::{TagContext, Tags};
use crate::Peer;

/// A mask, a context and a masked tag.
type TagKey = (u64, TagContext, u64);

/// The senders of all unexpected messages, by masked tag. The index has no mask while no search has needed it, and
/// again once no message is left.
#[derive(Default)]
pub struct SenderIndex {
    masks: Vec<u64>,
    senders: BTreeMap<(TagKey, Peer), SenderState>,
    /// The senders of each key in round-robin order, by their sequence numbers.
    order: BTreeMap<(TagKey, u64), Peer>,
    last_sequence: u64,
}

struct SenderState {
    message_count: usize,
    /// The sender's position in [`SenderIndex::order`].
    sequence: u64,
}

fn make_key(mask: u64, tags: Tags) -> TagKey {
    (mask, tags.context, tags.tag & mask)
}

impl SenderIndex {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.masks.is_empty()
    }

    #[inline(always)]
    pub fn has_mask(&self, mask: u64) -> bool {
        self.masks.contains(&mask)
    }

    /// Indexes all unexpected `messages` under the new `mask`. Returns `false` if there are too many masks.
    pub fn add_mask(&mut self, mask: u64, messages: impl Iterator<Item = (Peer, Tags)>) -> bool {
        let is_below_limit = self.masks.len() < MAX_MESSAGE_MASKS;
        if is_below_limit {
            self.masks.push(mask);
            messages.for_each(|(sender, tags)| self.insert_key(make_key(mask, tags), sender));
        }
        is_below_limit
    }

    /// Records an unexpected message with `tags` from `sender`.
    pub fn insert_message(&mut self, sender: Peer, tags: Tags) {
        for position in 0..self.masks.len() {
            self.insert_key(make_key(self.masks[position], tags), sender);
        }
    }

    fn insert_key(&mut self, key: TagKey, sender: Peer) {
        let state = self.senders.entry((key, sender)).or_insert_with(|| {
            self.last_sequence += 1;
            self.order.insert((key, self.last_sequence), sender);
            SenderState { message_count: 0, sequence: self.last_sequence }
        });
        state.message_count += 1;
    }

    /// Reverses one [`insert_message`](Self::insert_message), and moves `sender` behind the other senders.
    pub fn remove_message(&mut self, sender: Peer, tags: Tags) {
        for &mask in &self.masks {
            let key = make_key(mask, tags);
            let state = self.senders.get_mut(&(key, sender)).expect("every message is indexed");
            self.order.remove(&(key, state.sequence));
            self.last_sequence += 1;
            (state.message_count, state.sequence) = (state.message_count - 1, self.last_sequence);
            if state.message_count == 0 {
                self.senders.remove(&(key, sender));
            } else {
                self.order.insert((key, self.last_sequence), sender);
            }
        }
        if self.senders.is_empty() {
            self.masks.clear();
        }
    }

    /// Iterates over the peers that have a message that matches `tags`, whose mask is indexed.
    pub fn iterate_senders(&self, tags: Tags) -> impl Iterator<Item = Peer> {
        let key = make_key(tags.mask, tags);
        self.order.range((key, 0)..=(key, u64::MAX)).map(|(_, &sender)| sender)
    }
}
