//! The handles, events and errors that an interface reports to its caller.

use crate::handle_table::Handle;
use crate::provider::EndpointId;
use crate::{Buffer, OpError};

/// A handle to a bidirectional connection with one remote interface. A handle is never reused, and becomes stale at
/// [`Event::Closed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Endpoint(pub(crate) Handle);

impl Endpoint {
    /// Returns a dense index that no other live endpoint of the interface has, for use in the caller's own tables.
    #[inline]
    pub fn index(self) -> usize {
        self.0.index()
    }

    #[inline]
    pub(super) fn id(self) -> EndpointId {
        EndpointId(self.index() as u32)
    }
}

/// An event that a progress call reports.
#[derive(Debug)]
pub enum Event<'a> {
    /// An active message has arrived. The messages of one endpoint arrive in the order in which they were sent.
    Message {
        /// The endpoint on which the message arrived, and on which a reply can be sent.
        endpoint: Endpoint,
        /// The handler id that the sender specified.
        id: u8,
        /// The message, which is valid only during the handler call.
        bytes: &'a [u8],
    },
    /// The header of a large message has arrived. The payload is discarded unless the handler calls [`receive`](crate::Poster::receive).
    Incoming {
        /// The endpoint on which the message arrives.
        endpoint: Endpoint,
        /// The handler id that the sender specified.
        id: u8,
        /// The header that the sender specified.
        header: &'a [u8],
        /// The length of the payload in bytes.
        len: u64,
    },
    /// An operation with a token has completed. Every accepted operation with a token completes exactly once.
    Completed(Completion<'a>),
    /// An endpoint that returned `WouldBlock` may have send resources again.
    Writable(Endpoint),
    /// An endpoint from [`connect`](crate::Poster::connect) or [`accept`](crate::Poster::accept) is ready.
    Connected(Endpoint),
    /// A peer has connected to this interface's address.
    Accepted(Endpoint),
    /// The endpoint is closed. This is its last event, and follows the completions of all of its operations.
    Closed {
        /// The endpoint, whose handle is now stale.
        endpoint: Endpoint,
        /// The error that closed the endpoint.
        error: OpError,
        /// A description of the cause.
        reason: &'a str,
    },
}

/// The completion of an operation.
#[derive(Debug)]
pub struct Completion<'a> {
    /// The token that the caller posted the operation with.
    pub token: u64,
    /// The endpoint on which the operation was posted.
    pub endpoint: Endpoint,
    /// The previous value for a fetching atomic, and 0 otherwise. After an error, the effect on the peer is unknown.
    pub result: Result<u64, OpError>,
    /// The buffer that the operation owned, if any.
    pub buffer: Option<Buffer>,
    /// The data of a copied [`get`](crate::Poster::get), which is valid only during the handler call.
    pub bytes: &'a [u8],
    /// Whether a device might still access the operation's local memory. Such memory is never freed or returned.
    pub quarantined: bool,
}

/// The error of a post that was rejected. No completion follows.
#[derive(Debug)]
pub struct PostError {
    /// The reason for the rejection.
    pub error: OpError,
    /// The buffer that was passed to the post, if any.
    pub buffer: Option<Buffer>,
}

impl std::fmt::Display for PostError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.error.describe())
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for OpError {
    fn from(post_error: PostError) -> Self {
        post_error.error
    }
}

impl From<PostError> for ucs::Error {
    fn from(post_error: PostError) -> Self {
        post_error.error.into()
    }
}
