//! The encoding of bootstrap messages. Errors are sent too, so that all ranks fail with the same message.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use ucs::{Context, Error, ErrorKind, Result};

use super::launch::JobId;
use super::rank_table::RankInfo;

const VERSION: u8 = 3;

/// The first message of a client on a bootstrap connection. Every response is a `Result` with a [`WireError`].
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Joins a world. The response is a [`JoinResponse`].
    Join {
        /// The client's encoded `RankInfo`.
        rank_info: ByteBuffer,
        job_id: JobId,
        /// How much longer the client waits for the other ranks.
        timeout: Duration,
    },
    /// Asks a listener for its worker's address.
    WorkerAddress,
}

/// The bootstrap server's reply to a rank's request to join.
#[derive(Serialize, Deserialize)]
pub enum JoinResponse {
    /// All ranks have joined. This holds their entries in rank order.
    Complete(Vec<RankInfo>),
    /// The server belongs to the job with this id, and has not admitted the client.
    OtherJob(JobId),
    /// The server cannot keep the connection until the outcome is known, so the client must repeat its request.
    Retry,
}

/// Returns the protocol version followed by the `postcard` encoding of `message`.
pub fn encode<T: Serialize>(message: &T) -> Vec<u8> {
    postcard::to_vec(&(VERSION, message)).expect("plain data serializes")
}

/// Encodes an error response, which is valid for every kind of request.
pub fn encode_error(error: Error) -> Vec<u8> {
    encode(&Err::<(), WireError>(error.into()))
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    match bytes.split_first() {
        Some((&VERSION, body)) => postcard::from_bytes(body)
            .context(format_args!("malformed bootstrap message of {} bytes", bytes.len())),
        Some((version, _)) => Err(Error::invalid(
            "bootstrap protocol mismatch",
            format_args!("received version {version}, expected {VERSION}"),
        )
        .with_hint("run the same release in every process")),
        None => Err(Error::invalid("malformed bootstrap message", "length=0")),
    }
}

/// An [`Error`] in serializable form.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WireError {
    kind: u32,
    status: u8,
    message: String,
}

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        Self { kind: error.kind() as u32, status: error.status(), message: error.to_string() }
    }
}

impl From<WireError> for Error {
    fn from(error: WireError) -> Self {
        let kinds = [ErrorKind::Invalid, ErrorKind::Unavailable, ErrorKind::TimedOut];
        let kind = kinds.into_iter().find(|kind| *kind as u32 == error.kind);
        Self::from_message(kind.unwrap_or(ErrorKind::Failed), error.message)
            .with_status(error.status)
    }
}

/// Bytes that are serialized with one copy. Serde encodes a `Vec<u8>` one element at a time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ByteBuffer(pub Vec<u8>);

impl Serialize for ByteBuffer {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for ByteBuffer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(bytes.into()))
    }
}
