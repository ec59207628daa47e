//! Tagged messages.
//!
//! - `filter`: tags, tag contexts, and what a receive accepts.
//! - `queue`: a posted or unexpected queue; `matcher`: which receive takes which message. Neither does any I/O.
//! - `sender_index`: which peers have an unexpected message for a wildcard receive.
//! - `send` and `receive`: posting; `eager`: the eager protocol, and the arrival of messages.
//! - `unexpected`: messages that wait for a receive; `budget`: the limit on their memory.
//! - `stall`: keeps a stopped sender from holding a wildcard receive.
//! - `active`: active messages, which are tagged messages with a handler.

pub(crate) mod active;
pub(crate) mod budget;
pub(crate) mod eager;
mod filter;
pub(crate) mod matcher;
mod queue;
pub(crate) mod receive;
pub(crate) mod send;
mod sender_index;
pub(crate) mod stall;
pub(crate) mod unexpected;

pub use active::ActiveMessage;
#[cfg(test)]
pub(crate) use filter::COMPARISON_COUNT;
pub use filter::{Envelope, Filter, SendOptions};
pub(crate) use filter::{MessageHeader, TagContext, Tags};
pub use receive::Message;
pub(crate) use unexpected::UnexpectedMessage;
