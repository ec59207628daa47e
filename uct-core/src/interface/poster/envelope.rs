//! The header that the core puts in front of a provider's addresses: the transport's name, the sender's incarnation id
//! and the interface's secret.
//!
//! A transport that connects endpoint to endpoint also exchanges endpoint addresses. The active side's is the *offer*,
//! and the passive side's is the *answer*.
//!
//! An *incarnation* is the random id of one opened memory domain. It distinguishes a peer from a restarted process at
//! the same address.

use serde::{Deserialize, Serialize};
use ucs::blob::Format;
use ucs::{Error, Result, Secret};

// These versions also cover the wire format of the emulation.
pub(super) const ADDRESS: Format = Format { name: "interface address", tag: *b"adr", version: 2 };
pub(super) const OFFER: Format = Format { name: "connection offer", tag: *b"ofr", version: 1 };
pub(super) const ANSWER: Format = Format { name: "connection answer", tag: *b"ans", version: 1 };

#[derive(Serialize, Deserialize)]
pub(super) struct Envelope<'a> {
    pub transport: &'a str,
    /// The incarnation id of the sender's domain.
    pub incarnation: u64,
    /// The secret of the interface on the passive side of the connection.
    pub secret: Secret,
    /// The provider's own address, offer or answer.
    pub payload: &'a [u8],
}

impl<'a> Envelope<'a> {
    /// Decodes `bytes` as `format`, and checks that they were created by the transport `expected_transport`.
    pub fn decode(format: Format, bytes: &'a [u8], expected_transport: &str) -> Result<Self> {
        let envelope: Self = format.decode(bytes)?;
        if envelope.transport != expected_transport {
            let cause = format_args!(
                "is for transport {}, expected {expected_transport}",
                envelope.transport
            );
            return Err(Error::invalid(format.name, cause));
        }
        Ok(envelope)
    }
}
