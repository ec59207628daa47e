//! [`Poster`], the operations of an interface (UCT's `uct_ep_*` functions), with their arguments validated. Only
//! progress is not here.
//!
//! This file has the methods for connecting, unpacking keys, ordering, flushing and aborting. `message` has active
//! messages, and `rma` has puts, gets, batches, atomics and signals. `envelope` is the header of interface
//! addresses and endpoint addresses.
//!
//! An *incarnation* is the random id of one opened memory domain. Addresses and remote keys carry it, so that those of
//! another peer, or of a process that has since restarted, are rejected. An operation is submitted to the `Engine` as
//! one or more `Step`s, each of which runs at once or waits in the endpoint's pending queue.

mod envelope;
mod message;
mod rma;

use std::time::{Duration, Instant};

use envelope::{ADDRESS, ANSWER, Envelope, OFFER};
pub(super) use message::check_message;
use ucs::blob::Format;
use ucs::{Error, ProcessBound, Result, Secret};

use super::engine::{ConnectionState, Engine};
use super::operations::CompletionMode;
use super::step::Step;
use crate::abi::RawImport;
use crate::memory::PackedKey;
use crate::provider::KeyToImport;
use crate::{Attachment, Capabilities, Domain, Endpoint, Features, OpError, RemoteKey, Resource};

/// The part of an [`Interface`](crate::Interface) that connects endpoints and posts operations. A handler receives a
/// poster, so it can post but cannot re-enter progress.
///
/// The type is unsized, so that a handler cannot swap its poster for another and free the message that it is reading.
pub struct Poster<Unsized: ?Sized = [()]> {
    pub(super) engine: ProcessBound<Engine>,
    _unsized: Unsized,
}

impl Poster {
    pub(super) fn new_boxed(engine: Engine) -> Box<Self> {
        Box::new(Poster { engine: ProcessBound::new(engine), _unsized: [] })
    }

    /// Returns the interface's capabilities.
    #[inline]
    pub fn capabilities(&self) -> &Capabilities {
        &self.engine.provider.capabilities
    }

    /// Returns the interface's memory domain.
    pub fn domain(&self) -> &Domain {
        &self.engine.domain
    }

    /// Returns the interface's transport and device.
    pub fn resource(&self) -> &Resource {
        &self.engine.resource
    }

    /// Describes the parameters that the interface was opened with, one on each line, with the reason for each.
    pub fn notes(&self) -> &str {
        &self.engine.provider.notes
    }

    /// Returns the address to which a peer connects. The address contains the interface's secret, so give it only to peers.
    pub fn address(&self) -> Vec<u8> {
        self.encode_envelope(ADDRESS, self.engine.secret, &self.engine.provider.address)
    }

    /// Checks, without connecting, whether `address` appears reachable. An error gives the reason why it is not.
    pub fn check_reachable(&self, address: &[u8]) -> Result<()> {
        self.engine.provider.check_reachable(self.decode_envelope(ADDRESS, address)?.payload)
    }

    /// Starts a connection to `address`. [`Event::Connected`](crate::Event::Connected) or `Closed` follows once the peer
    /// has made progress, and posts return `WouldBlock` until then. If the result includes an offer, which is the new
    /// endpoint's address, pass the offer to the peer's [`accept`](Self::accept). Then pass the answer, which is the
    /// address of the peer's endpoint, to [`finish`](Self::finish).
    pub fn connect(&mut self, address: &[u8]) -> Result<(Endpoint, Option<Vec<u8>>)> {
        let Envelope { incarnation, secret, payload, .. } =
            self.decode_envelope(ADDRESS, address)?;
        let (id, offer) = (self.engine.provider.connect(payload, secret))
            .map_err(|error| error.with_context(self.resource()))?;
        let (state, offer) = if self.capabilities().has(Features::OFFERS) {
            (ConnectionState::AwaitingAnswer, Some(self.encode_envelope(OFFER, secret, &offer)))
        } else {
            (ConnectionState::Connecting, None)
        };
        Ok((self.engine.add_endpoint(id, incarnation, state), offer))
    }

    /// Creates the passive endpoint for a peer's `offer`, and returns the endpoint with the answer.
    pub fn accept(&mut self, offer: &[u8]) -> Result<(Endpoint, Vec<u8>)> {
        let Envelope { incarnation, secret, payload, .. } = self.decode_envelope(OFFER, offer)?;
        if secret != self.engine.secret {
            let cause = "created for another interface, or for an earlier incarnation of this one";
            return Err(Error::invalid(OFFER.name, cause));
        }
        let (id, answer) = (self.engine.provider.accept(payload))
            .map_err(|error| error.with_context(self.resource()))?;
        let endpoint = self.engine.add_endpoint(id, incarnation, ConnectionState::Connecting);
        Ok((endpoint, self.encode_envelope(ANSWER, secret, &answer)))
    }

    /// Completes the connection of `endpoint` with the peer's `answer` to its offer.
    #[doc(alias = "connect_to_ep")]
    pub fn finish(&mut self, endpoint: Endpoint, answer: &[u8]) -> Result<()> {
        let Envelope { incarnation, payload, .. } = self.decode_envelope(ANSWER, answer)?;
        let entry = self.engine.get_endpoint(endpoint).ok_or(OpError::Disconnected)?;
        let (state, expected) = (entry.state, entry.peer_incarnation);
        if state != ConnectionState::AwaitingAnswer || incarnation != expected {
            let cause = format_args!(
                "the endpoint awaits no answer from this peer: state={state:?}, incarnation={incarnation:#x}, \
                 expected={expected:#x}"
            );
            return Err(Error::invalid(ANSWER.name, cause));
        }
        (self.engine.provider.finish(endpoint.id(), payload))
            .map_err(|error| error.with_context(self.resource()))?;
        if let Some(entry) = self.engine.get_endpoint(endpoint) {
            entry.state = ConnectionState::Connecting;
        }
        Ok(())
    }

    /// Unpacks a [key](crate::Region::key) of the peer of `endpoint`. `None` has the meaning of `WouldBlock`: the endpoint
    /// is still connecting or the import is in progress, so retry after a `Writable` event.
    #[doc(alias = "rkey_unpack")]
    pub fn unpack(&mut self, endpoint: Endpoint, key: &[u8]) -> Result<Option<RemoteKey>> {
        let key = PackedKey::decode(key)?;
        let PackedKey { incarnation, provider_key, len, memory, access, .. } = key;
        let entry = self.engine.get_endpoint(endpoint).ok_or(OpError::Disconnected)?;
        if incarnation != entry.peer_incarnation {
            let cause = format_args!(
                "belongs to another peer or memory domain, or to an earlier incarnation of this peer: \
                 incarnation={incarnation:#x}, expected={:#x}",
                entry.peer_incarnation
            );
            return Err(Error::invalid(PackedKey::FORMAT.name, cause));
        }
        let import = match (entry.state, provider_key) {
            (ConnectionState::Open, Some(packed)) if len > 0 && access.is_remote() => {
                let key = KeyToImport { packed, len, memory, access };
                self.engine.provider.import(endpoint.id(), &key)?
            }
            (ConnectionState::Open, _) => Some(RawImport::EMULATED),
            _ => None,
        };
        match import {
            Some(import) => Ok(Some(RemoteKey::new(endpoint, &key, import, self.domain().clone()))),
            None => match self.engine.reject_post(endpoint, OpError::WouldBlock) {
                OpError::WouldBlock => Ok(None),
                error => Err(error.into()),
            },
        }
    }

    /// Returns what cross-memory attach (`process_vm_readv`) to the peer of `endpoint` needs: its process id, and
    /// control blocks in shared memory. Returns `None` unless the endpoint is open and the transport has
    /// [`Features::ATTACH`].
    pub fn attach(&mut self, endpoint: Endpoint) -> Option<Attachment> {
        let can_attach = self.capabilities().has(Features::ATTACH)
            && self.engine.get_endpoint(endpoint)?.state == ConnectionState::Open;
        can_attach.then(|| self.engine.provider.attach(endpoint.id()).map(Attachment))?
    }

    /// Makes later operations on `endpoint`, including messages, take effect after the earlier ones.
    pub fn fence(&mut self, endpoint: Endpoint) -> Result<(), OpError> {
        let op = self.engine.start_operation(endpoint, CompletionMode::Silent)?;
        self.engine.submit_step(endpoint, op, Step::Fence);
        self.engine.commit_operation(op, None, |_| {});
        Ok(())
    }

    /// Posts a flush, which completes when all earlier operations on `endpoint` have taken effect at the peer, and its
    /// messages will arrive even if this process exits. After `timeout`, the flush completes with `TimedOut`, and the
    /// earlier operations continue.
    pub fn flush(
        &mut self,
        endpoint: Endpoint,
        timeout: Option<Duration>,
        token: u64,
    ) -> Result<(), OpError> {
        let engine = &mut *self.engine;
        let op = engine.start_operation(endpoint, CompletionMode::Report(token))?;
        // The provider's flush covers native operations only. Those that are emulated with active messages take effect
        // when the peer's core handles them, so the second step confirms them with a round trip.
        engine.submit_step(endpoint, op, Step::FlushNative);
        engine.submit_step(endpoint, op, Step::FlushEmulated);
        engine.provider.uncork();
        // This call holds one pending count until `commit_operation`. Any other is a step or a completion that is still
        // outstanding, and only then can the flush time out.
        if engine.operations[op].pending_count > 1
            && let Some(deadline) = timeout.and_then(|timeout| Instant::now().checked_add(timeout))
        {
            engine.flush_deadlines.push((deadline, op));
        }
        engine.commit_operation(op, None, |_| {});
        Ok(())
    }

    /// Cancels the operation with `token` if it has not started, and returns whether it did so. A cancelled operation
    /// completes with `Cancelled`.
    pub fn cancel(&mut self, endpoint: Endpoint, token: u64) -> bool {
        self.engine.cancel_operation(endpoint, token)
    }

    /// Closes `endpoint` in the current or next progress call, which completes its outstanding operations with `Aborted`.
    /// To lose no data, [`flush`](Self::flush) first.
    pub fn abort(&mut self, endpoint: Endpoint) {
        self.engine.fail_endpoint(
            endpoint,
            OpError::Aborted,
            "the local side aborted the endpoint",
        );
    }

    /// Allows the operations that are posted before the next [`uncork`](Self::uncork), flush, progress or sleep to share
    /// one doorbell or system call.
    #[inline]
    pub fn cork(&mut self) {
        self.engine.provider.cork();
    }

    /// Submits the coalesced operations to the device or the kernel, as far as their queues have capacity. A transport
    /// with [`Features::COALESCES`] can coalesce operations even without [`cork`](Self::cork).
    #[inline]
    pub fn uncork(&mut self) {
        self.engine.provider.uncork();
    }

    /// Returns whether every operation posted on `endpoint` has been passed to the device or the kernel, so that it
    /// needs no further progress call to be sent. If one is still queued or coalesced in user space, this returns
    /// `false`, and a `Writable` event follows.
    #[inline]
    pub fn is_sent(&mut self, endpoint: Endpoint) -> bool {
        let coalesces = self.capabilities().has(Features::COALESCES);
        let check_sent = |engine: &mut Engine| {
            if !coalesces || engine.provider.is_sent(endpoint.id()) {
                Ok(())
            } else {
                Err(OpError::WouldBlock)
            }
        };
        self.engine.post_immediately(endpoint, check_sent).is_ok()
    }

    /// Returns whether any accepted operation has not had its completion dispatched.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.engine.operations.is_empty()
    }

    /// Returns the number of bytes of the puts, gets, atomics and signals on `endpoint` that were emulated with messages.
    pub fn emulated_bytes(&self, endpoint: Endpoint) -> u64 {
        self.engine.get_emulated_bytes(endpoint)
    }

    fn encode_envelope(&self, format: Format, secret: Secret, payload: &[u8]) -> Vec<u8> {
        let (transport, incarnation) = (&self.resource().transport, self.domain().incarnation());
        format.encode(&Envelope { transport, incarnation, secret, payload })
    }

    fn decode_envelope<'a>(&self, format: Format, bytes: &'a [u8]) -> Result<Envelope<'a>> {
        Envelope::decode(format, bytes, &self.resource().transport)
    }
}
