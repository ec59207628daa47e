//! Tags, tag contexts, and the filters that select messages.

use serde::{Deserialize, Serialize};

use crate::Peer;

/// A tag space. A message matches only receives of its own context. Values below 2^16 belong to the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TagContext(pub u32);

impl TagContext {
    pub const DEFAULT: Self = Self(0);
    pub const ACTIVE_MESSAGE: Self = Self(1 << 16);
    pub const BOOTSTRAP: Self = Self(2 << 16);
    pub const STREAM: Self = Self(3 << 16);

    /// Returns whether the program, rather than the library, sends in this context.
    pub fn is_user(self) -> bool {
        self <= Self::ACTIVE_MESSAGE
    }
}

/// What identifies a message, besides its sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MessageHeader {
    pub tag: u64,
    pub immediate: u64,
    pub context: TagContext,
}

impl MessageHeader {
    #[inline(always)]
    pub fn new(context: TagContext, tag: u64) -> Self {
        Self { tag, immediate: 0, context }
    }

    #[inline(always)]
    pub fn to_tags(self) -> Tags {
        Tags::exact(self.context, self.tag)
    }
}

/// The tags that a receive accepts. With a full mask, it is the tag of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tags {
    pub tag: u64,
    pub mask: u64,
    pub context: TagContext,
    /// Whether the receive accepts a message that is longer than its buffer.
    pub truncates: bool,
}

#[cfg(test)]
thread_local! {
    /// The number of [`Tags::matches`] calls, by which tests measure the cost of a search.
    pub(crate) static COMPARISON_COUNT: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

impl Tags {
    #[inline(always)]
    pub const fn exact(context: TagContext, tag: u64) -> Self {
        Self { tag, mask: u64::MAX, context, truncates: false }
    }

    #[inline(always)]
    pub fn matches(&self, other: &Self) -> bool {
        #[cfg(test)]
        COMPARISON_COUNT.set(COMPARISON_COUNT.get() + 1);
        (self.tag ^ other.tag) & self.mask & other.mask == 0 && self.context == other.context
    }
}

/// Selects the messages that a receive or probe accepts. `(peer, tag)` converts to a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    pub(crate) peer: Option<Peer>,
    pub(crate) tags: Tags,
}

impl Filter {
    /// Accepts any tag from any peer, in tag context 0.
    pub const ANY: Self = Self::tag(0).mask(0);

    /// Accepts messages with `tag` from any peer, in tag context 0.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self { peer: None, tags: Tags::exact(TagContext::DEFAULT, tag) }
    }

    /// Accepts the [active messages](crate::Worker::send_active) for `id`, which should have no handler.
    #[inline]
    pub const fn active(id: u16) -> Self {
        Self::tag(id as u64).with_context(TagContext::ACTIVE_MESSAGE)
    }

    /// Compares only the bits of the tag that are set in `mask`.
    #[inline]
    pub const fn mask(self, mask: u64) -> Self {
        Self { tags: Tags { mask, ..self.tags }, ..self }
    }

    /// Accepts only messages from `peer`. The receive then fails if the connection to that peer ends.
    #[inline]
    pub const fn peer(self, peer: Peer) -> Self {
        Self { peer: Some(peer), ..self }
    }

    /// Accepts only messages that were sent with this [`SendOptions::context`].
    #[inline]
    pub const fn context(self, context: u16) -> Self {
        self.with_context(TagContext(context as u32))
    }

    /// Makes the receive consume a message that is longer than its buffer, and keep as much of it as fits.
    #[inline]
    pub const fn truncate(self) -> Self {
        Self { tags: Tags { truncates: true, ..self.tags }, ..self }
    }

    #[inline]
    pub(crate) const fn with_context(self, context: TagContext) -> Self {
        Self { tags: Tags { context, ..self.tags }, ..self }
    }
}

impl From<(Peer, u64)> for Filter {
    #[inline]
    fn from((peer, tag): (Peer, u64)) -> Self {
        Self::tag(tag).peer(peer)
    }
}

/// The optional parameters of [`Worker::send_with`](crate::Worker::send_with).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendOptions {
    /// The tag context. A message matches only receives of the same [context](Filter::context), even wildcard ones.
    #[doc(alias = "communicator")]
    pub context: u16,
    /// 64 bits that the receiver gets beside the tag. They take no part in matching.
    pub immediate: u64,
    /// Whether the send completes only after a receive has matched it. A flush then waits for that receive too.
    #[doc(alias = "ssend")]
    pub synchronous: bool,
}

/// The description of a message, without its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender of the message.
    pub peer: Peer,
    /// The tag of the message.
    pub tag: u64,
    /// The length of the message, in bytes.
    pub len: usize,
    /// The [immediate data](SendOptions::immediate) of the message.
    pub immediate: u64,
}
