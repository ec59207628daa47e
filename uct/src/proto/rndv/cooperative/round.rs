//! Runs one round of a copy by cross-memory attach: splits a range of a message, and decides whether to invite the sender.
//!
//! A round has one message, of which each side copies the same half every time. Giving the sides whole messages in turn
//! would save system calls, but would move a reused buffer between their caches, which costs more.

use super::claims::{Fragment, MAX_FRAGMENT_COUNT, PeerMemory};

/// A round is split in two halves, within these limits.
const MIN_FRAGMENT_LEN: usize = 8 << 10;
const MAX_FRAGMENT_LEN: usize = 512 << 10;
/// The longest round, which bounds the time that one connection takes in a progress call.
pub const MAX_ROUND_LEN: usize = MAX_FRAGMENT_COUNT * MAX_FRAGMENT_LEN;
/// A sender that has ignored its last invitations is invited to one in this many short rounds. An invitation costs the
/// receiver a message and a system call.
const INVITATION_PERIOD: usize = 8;
const MAX_IGNORED_COUNT: usize = 2;

#[derive(Default)]
pub struct Round {
    fragments: Vec<Fragment>,
    /// The number of rounds since the sender last claimed a fragment.
    unassisted_count: usize,
}

impl Round {
    /// Copies `range`, which has at most [`MAX_ROUND_LEN`] bytes. Returns `None` if that fails.
    ///
    /// # Safety
    /// The target of `range` is writable during the call.
    pub unsafe fn copy(
        &mut self,
        memory: &mut PeerMemory,
        range: Fragment,
        invite_sender: impl FnOnce(),
    ) -> Option<()> {
        let expects_help = self.unassisted_count < MAX_IGNORED_COUNT
            || self.unassisted_count.is_multiple_of(INVITATION_PERIOD)
            || range.len >= MAX_FRAGMENT_LEN;
        self.unassisted_count += 1;
        if !expects_help || range.len <= MIN_FRAGMENT_LEN || !memory.can_revoke() {
            // SAFETY: the caller keeps the target writable.
            return unsafe { memory.read_alone(range) };
        }
        let max_len =
            range.len.div_ceil(2).next_multiple_of(64).clamp(MIN_FRAGMENT_LEN, MAX_FRAGMENT_LEN);
        self.fragments.clear();
        self.fragments.extend((0..range.len).step_by(max_len).map(|start| Fragment {
            offset: range.offset + start,
            len: max_len.min(range.len - start),
            target_address: range.target_address + start,
            ..range
        }));
        // SAFETY: the fragments lie within `range`, there are at least two, and `can_revoke` has returned `true`.
        if unsafe { memory.read_with_sender(&self.fragments, invite_sender) }? {
            self.unassisted_count = 0;
        }
        Some(())
    }
}
