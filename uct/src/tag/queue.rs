//! The posted queue and the unexpected queue: lists of pool entries, ordered by their sequence numbers.
//!
//! Nearly every match is at the front, so a queue starts as a linked list. A search that passes over many entries
//! moves them all into an index, in which a search or removal takes logarithmic time, with any tag mask.

use std::collections::BTreeMap;

use super::{TagContext, Tags};
use crate::request::Entry;

/// How many list entries, or senders, a search visits before it builds an index.
pub const MAX_SCAN_COUNT: usize = 16;
/// For how many different masks the messages in one index are listed. A search with a further mask is linear.
pub const MAX_MESSAGE_MASKS: usize = 16;

/// Receives that wait for a message. Each has its own mask, and is searched for by an exact tag.
pub type PostedQueue = MatchQueue<true>;
/// Messages that wait for a receive. Each has an exact tag, and is searched for with a mask.
pub type UnexpectedQueue = MatchQueue<false>;

#[derive(Default)]
pub struct MatchQueue<const HOLDS_RECEIVES: bool> {
    /// The first and the last entry of a list that is linked through [`Entry::next`].
    list: Option<(u32, u32)>,
    /// The entries that are older than all of those in the list. It is never empty.
    index: Option<Box<TagIndex<HOLDS_RECEIVES>>>,
}

/// A mask, a context, a masked tag, and a sequence number.
type IndexKey = (u64, TagContext, u64, u64);

#[derive(Default)]
struct TagIndex<const HOLDS_RECEIVES: bool> {
    by_sequence: BTreeMap<u64, u32>,
    /// A receive is listed under its own mask, and a message under each of `masks`.
    by_tag: BTreeMap<IndexKey, u32>,
    /// For receives, the masks in use and their counts. For messages, the masks that have been searched for.
    masks: BTreeMap<u64, usize>,
}

fn make_key(mask: u64, tags: Tags, sequence: u64) -> IndexKey {
    (mask, tags.context, tags.tag & mask, sequence)
}

fn iterate_list(list: Option<(u32, u32)>, entries: &[Entry]) -> impl Iterator<Item = u32> {
    let (first, last) = list.unzip();
    std::iter::successors(first, move |&index| {
        (Some(index) != last).then(|| entries[index as usize].next)
    })
}

impl<const HOLDS_RECEIVES: bool> MatchQueue<HOLDS_RECEIVES> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.is_none() && self.index.is_none()
    }

    /// Appends an entry whose sequence number is higher than all in the queue.
    #[inline(always)]
    pub fn push(&mut self, entries: &mut [Entry], index: u32) {
        match &mut self.list {
            Some((_, last)) => entries[std::mem::replace(last, index) as usize].next = index,
            None => self.list = Some((index, index)),
        }
    }

    /// Inserts an entry with any sequence number.
    #[inline]
    pub fn insert(&mut self, entries: &mut [Entry], index: u32) {
        let newest_indexed = || self.index.as_ref()?.by_sequence.values().next_back().copied();
        let newest = self.list.map(|(_, last)| last).or_else(newest_indexed);
        let sequence = entries[index as usize].sequence;
        let is_newest = newest.is_none_or(|newest| entries[newest as usize].sequence < sequence);
        self.push(entries, index);
        if !is_newest {
            self.build_index(entries);
        }
    }

    /// Removes entries from the front while `consume` returns `true`: at most one unless `repeats`, and none if the
    /// queue has an index. Returns whether it has removed any.
    #[inline(always)]
    pub fn pop_while(
        &mut self,
        entries: &mut [Entry],
        repeats: bool,
        mut consume: impl FnMut(u32, &mut Entry) -> bool,
    ) -> bool {
        let Some((first, last)) = self.list.filter(|_| self.index.is_none()) else { return false };
        let mut current = first;
        while consume(current, &mut entries[current as usize]) {
            if current == last {
                self.list = None;
                return true;
            }
            current = entries[current as usize].next;
            if !repeats {
                break;
            }
        }
        self.list = Some((current, last));
        current != first
    }

    /// Returns the oldest entry that matches `tags` and that `accept` accepts.
    #[inline(always)]
    pub fn find(
        &mut self,
        entries: &[Entry],
        tags: Tags,
        accept: impl Fn(&Entry) -> bool,
    ) -> Option<u32> {
        match (self.list, &self.index) {
            (None, None) => None,
            (Some((first, _)), None)
                if entries[first as usize].tags.matches(&tags)
                    && accept(&entries[first as usize]) =>
            {
                Some(first)
            }
            _ => self.search(entries, tags, &accept),
        }
    }

    #[inline(never)]
    fn search(
        &mut self,
        entries: &[Entry],
        tags: Tags,
        accept: &dyn Fn(&Entry) -> bool,
    ) -> Option<u32> {
        if let Some(found) = self.index.as_mut().and_then(|index| index.find(entries, tags, accept))
        {
            return Some(found);
        }
        let is_match = |&index: &u32| {
            entries[index as usize].tags.matches(&tags) && accept(&entries[index as usize])
        };
        let mut list = iterate_list(self.list, entries);
        match list.by_ref().take(MAX_SCAN_COUNT).find(is_match) {
            None if list.next().is_some() => self.build_index(entries).find(entries, tags, accept),
            found => found,
        }
    }

    /// Removes an entry that is in the queue.
    #[inline(always)]
    pub fn remove(&mut self, entries: &mut [Entry], index: u32) {
        match self.list {
            Some((first, last)) if first == index => {
                self.list = (first != last).then(|| (entries[first as usize].next, last));
            }
            _ => self.remove_from_middle(entries, index),
        }
    }

    #[inline(never)]
    fn remove_from_middle(&mut self, entries: &mut [Entry], index: u32) {
        if let Some((first, last)) = self.list
            && entries[first as usize].sequence < entries[index as usize].sequence
        {
            let is_previous = |&other: &u32| other != last && entries[other as usize].next == index;
            let previous = iterate_list(self.list, entries).take(MAX_SCAN_COUNT).find(is_previous);
            if let Some(previous) = previous {
                entries[previous as usize].next = entries[index as usize].next;
                self.list = Some((first, if index == last { previous } else { last }));
                return;
            }
            self.build_index(entries);
        }
        if let Some(tag_index) = &mut self.index {
            tag_index.remove(&entries[index as usize]);
        }
        self.index.take_if(|tag_index| tag_index.by_sequence.is_empty());
    }

    /// Iterates over all entries, oldest first.
    pub fn iter(&self, entries: &[Entry]) -> impl Iterator<Item = u32> {
        let indexed = self.index.iter().flat_map(|index| index.by_sequence.values().copied());
        indexed.chain(iterate_list(self.list, entries))
    }

    fn build_index(&mut self, entries: &[Entry]) -> &mut TagIndex<HOLDS_RECEIVES> {
        let tag_index = self.index.get_or_insert_default();
        for index in iterate_list(self.list.take(), entries) {
            tag_index.insert(index, &entries[index as usize]);
        }
        tag_index
    }
}

impl<const HOLDS_RECEIVES: bool> TagIndex<HOLDS_RECEIVES> {
    fn insert(&mut self, index: u32, &Entry { tags, sequence, .. }: &Entry) {
        self.by_sequence.insert(sequence, index);
        if HOLDS_RECEIVES {
            *self.masks.entry(tags.mask).or_default() += 1;
            self.by_tag.insert(make_key(tags.mask, tags, sequence), index);
        } else {
            self.by_tag
                .extend(self.masks.keys().map(|&mask| (make_key(mask, tags, sequence), index)));
        }
    }

    fn remove(&mut self, &Entry { tags, sequence, .. }: &Entry) {
        self.by_sequence.remove(&sequence);
        if !HOLDS_RECEIVES {
            for &mask in self.masks.keys() {
                self.by_tag.remove(&make_key(mask, tags, sequence));
            }
            return;
        }
        self.by_tag.remove(&make_key(tags.mask, tags, sequence));
        match self.masks.get_mut(&tags.mask) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.masks.remove(&tags.mask),
        }
    }

    fn find(
        &mut self,
        entries: &[Entry],
        tags: Tags,
        accept: &dyn Fn(&Entry) -> bool,
    ) -> Option<u32> {
        if HOLDS_RECEIVES {
            let matches = self
                .masks
                .keys()
                .filter_map(|&mask| self.find_with_mask(entries, mask, tags, accept));
            return matches.min_by_key(|&index| entries[index as usize].sequence);
        }
        if !self.masks.contains_key(&tags.mask) {
            let mut messages =
                self.by_sequence.values().map(|&index| (index, &entries[index as usize]));
            if self.masks.len() == MAX_MESSAGE_MASKS {
                let found = messages.find(|(_, entry)| entry.tags.matches(&tags) && accept(entry));
                return found.map(|(index, _)| index);
            }
            self.masks.insert(tags.mask, 0);
            let keys = messages
                .map(|(index, entry)| (make_key(tags.mask, entry.tags, entry.sequence), index));
            self.by_tag.extend(keys);
        }
        self.find_with_mask(entries, tags.mask, tags, accept)
    }

    fn find_with_mask(
        &self,
        entries: &[Entry],
        mask: u64,
        tags: Tags,
        accept: &dyn Fn(&Entry) -> bool,
    ) -> Option<u32> {
        let range = self.by_tag.range(make_key(mask, tags, 0)..=make_key(mask, tags, u64::MAX));
        range.map(|(_, &index)| index).find(|&index| accept(&entries[index as usize]))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Insert { tag: u64, mask: u64, sequence: u64 },
        Take { tag: u64, mask: u64 },
        Remove(prop::sample::Index),
    }

    fn generate_step() -> impl Strategy<Value = Step> {
        let (tag, mask) = (0..32_u64, prop_oneof![Just(u64::MAX), 0..32_u64]);
        prop_oneof![
            4 => (tag.clone(), mask.clone(), prop_oneof![9 => Just(1_u64 << 20), 1 => 0..1_u64 << 20])
                .prop_map(|(tag, mask, sequence)| Step::Insert { tag, mask, sequence }),
            2 => (tag, mask).prop_map(|(tag, mask)| Step::Take { tag, mask }),
            1 => any::<prop::sample::Index>().prop_map(Step::Remove),
        ]
    }

    /// Runs `steps` on a queue and on a sorted vector, which must agree.
    fn compare_with_model<const HOLDS_RECEIVES: bool>(steps: &[Step]) {
        let (mut queue, mut entries) =
            (MatchQueue::<HOLDS_RECEIVES>::default(), Vec::<Entry>::new());
        let mut model = Vec::<u32>::new();
        let make_tags = |tag, mask, has_mask| Tags {
            mask: if has_mask { mask } else { u64::MAX },
            ..Tags::exact(TagContext::DEFAULT, tag)
        };
        for step in steps {
            let removed = match *step {
                Step::Insert { tag, mask, sequence } => {
                    let (index, mut entry) = (entries.len() as u32, Entry::default());
                    entry.tags = make_tags(tag, mask, HOLDS_RECEIVES);
                    entry.sequence = sequence << 16 | u64::from(index);
                    entries.push(entry);
                    queue.insert(&mut entries, index);
                    model.push(index);
                    model.sort_by_key(|&index| entries[index as usize].sequence);
                    None
                }
                Step::Take { tag, mask } => {
                    let tags = make_tags(tag, mask, !HOLDS_RECEIVES);
                    let accept = |entry: &Entry| !entry.sequence.is_multiple_of(5);
                    let is_match = |entry: &Entry| entry.tags.matches(&tags) && accept(entry);
                    let expected =
                        model.iter().copied().find(|&index| is_match(&entries[index as usize]));
                    assert_eq!(queue.find(&entries, tags, accept), expected);
                    expected
                }
                Step::Remove(position) => (!model.is_empty()).then(|| *position.get(&model)),
            };
            if let Some(index) = removed {
                queue.remove(&mut entries, index);
                model.retain(|&other| other != index);
            }
            assert_eq!(Vec::from_iter(queue.iter(&entries)), model);
            assert_eq!(queue.is_empty(), model.is_empty());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

        #[test]
        fn queues_agree_with_a_sorted_list(steps in vec(generate_step(), ..300)) {
            compare_with_model::<true>(&steps);
            compare_with_model::<false>(&steps);
        }
    }
}
