//! Receives the emulation's requests, replies and payloads. All input comes from a peer, and is validated.

use std::mem::MaybeUninit;

use super::send::MAX_BULK_CHUNK;
use super::wire::{FRAGMENT_AM_ID, Header, MAX_PENDING_REPLIES, Opcode};
use super::{Payload, PayloadMemory, PendingReply, Reply};
use crate::abi::ProviderInterface;
use crate::interface::EndpointContext;
use crate::provider::{Target, Token};
use crate::{Access, Atomic, AtomicKind, Features, OpError, Width};

/// The header of a large message, for the caller's handler.
pub(crate) struct LargeMessageHeader<'a> {
    pub id: u8,
    pub header: &'a [u8],
    /// The length of the payload that follows.
    pub len: u64,
}

/// An error that must close the endpoint.
pub(crate) struct EndpointFailure {
    pub error: OpError,
    pub reason: String,
}

impl EndpointFailure {
    /// Describes a failure to process `message`, which arrived for the handler `id`.
    #[cold]
    fn new(error: OpError, id: u8, message: &[u8]) -> Self {
        let mut reason = format!("invalid emulation message: am_id={id}, length={}", message.len());
        if let Some((Header { opcode, code, offset, len, .. }, _)) =
            Header::parse(message).filter(|_| id != FRAGMENT_AM_ID)
        {
            reason +=
                &format!(", opcode={opcode:?}, code={code}, offset={offset}, payload_length={len}");
        }
        Self { error, reason }
    }

    /// Describes the peer's rejection of a local request, whose error code and range are in `header`.
    #[cold]
    fn from_rejection(Header { code, offset, len, .. }: Header) -> Self {
        let error = [OpError::OutOfBounds, OpError::Misaligned, OpError::Unsupported]
            .into_iter()
            .find(|error| *error as u8 == code)
            .unwrap_or(OpError::AccessDenied);
        let reason = format!(
            "the peer refused an emulated put, get, atomic or signal: offset={offset}, length={len}"
        );
        Self { error, reason }
    }
}

impl EndpointContext<'_> {
    /// Handles a message for one of the emulation's handler ids. If the message starts a large message that the caller
    /// must be told about, returns its header.
    pub fn handle_emulation_message<'m>(
        &mut self,
        id: u8,
        message: &'m [u8],
    ) -> Result<Option<LargeMessageHeader<'m>>, EndpointFailure> {
        let to_failure = |error| EndpointFailure::new(error, id, message);
        self.emulation.expire_claim();
        if id == FRAGMENT_AM_ID && !self.provider.capabilities.has(Features::BULK) {
            return self.store_fragment(message).map(|()| None).map_err(to_failure);
        }
        let state = self.emulation.state();
        let accepts_header =
            state.inbound.is_none() && state.unsent_replies.len() <= MAX_PENDING_REPLIES;
        match Header::parse(message).filter(|_| accepts_header) {
            Some((header @ Header { opcode: Opcode::Rejected, .. }, _)) => {
                Err(EndpointFailure::from_rejection(header))
            }
            Some((header, body)) => self.handle_header(&header, body).map_err(to_failure),
            None => Err(to_failure(OpError::Protocol)),
        }
    }

    /// Directs the payload of the current large message to `address`, where `op` keeps enough writable bytes valid.
    pub fn claim_payload(&mut self, address: u64, op: Token) {
        self.emulation.expire_claim();
        if let Some(payload) = &mut self.emulation.state().inbound {
            payload.memory = PayloadMemory::Local { address, op };
            self.operations.add_pending(op);
        }
    }

    /// Reads the available bytes of the bulk stream directly into the inbound payload's destination.
    pub fn read_bulk(&mut self) -> Result<(), OpError> {
        self.emulation.expire_claim();
        self.emulation.state().inbound.ok_or(OpError::Protocol)?;
        let endpoint = self.endpoint;
        while let Some(payload) = self.emulation.state().inbound {
            let len = payload.remaining_len.min(MAX_BULK_CHUNK as u64) as usize;
            let read_len = self.write_inbound(len, |provider, destination| {
                let mut discard_buffer = MaybeUninit::<[u8; 16 << 10]>::uninit();
                let (destination, len) = match destination {
                    Some(destination) => (destination, len),
                    None => {
                        (discard_buffer.as_mut_ptr().cast(), len.min(size_of_val(&discard_buffer)))
                    }
                };
                // SAFETY: `destination` has `len` writable bytes, either from `write_inbound` or in `discard_buffer`.
                unsafe { provider.read_bulk(endpoint, destination, len) }
            })?;
            if read_len == 0 {
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn handle_header<'m>(
        &mut self,
        header: &Header,
        body: &'m [u8],
    ) -> Result<Option<LargeMessageHeader<'m>>, OpError> {
        let (target, len) = (header.target(), header.len.get());
        match header.opcode {
            Opcode::Put => self.serve_put(target, len, body)?,
            Opcode::PutSignal => {
                let (counter, bytes) = Header::parse(body)
                    .filter(|(_, bytes)| bytes.len() as u64 == len)
                    .ok_or(OpError::Protocol)?;
                self.serve_put(target, len, bytes)?;
                self.serve_atomic(counter.target(), &Atomic::new(AtomicKind::Add, Width::U64, 1));
            }
            Opcode::Get => {
                if self.access_or_reject(target, len, Access::REMOTE_READ, drop).is_some()
                    && len > 0
                {
                    self.emulation.state().unsent_replies.push_back(Reply::Data(target, len));
                }
            }
            Opcode::PutBlocks | Opcode::GetBlocks => self.serve_gathered(header, body)?,
            Opcode::Atomic | Opcode::FetchAtomic => {
                let atomic = header.parse_atomic(body).ok_or(OpError::Protocol)?;
                if let Some(old_value) = self.serve_atomic(target, &atomic)
                    && header.opcode == Opcode::FetchAtomic
                {
                    self.emulation.state().unsent_replies.push_back(Reply::Value(old_value));
                }
            }
            Opcode::Ping if self.emulation.has_rejected_request() => {}
            Opcode::Ping => self.emulation.state().unsent_replies.push_back(Reply::Value(0)),
            Opcode::LargeMessage => {
                self.begin_inbound(
                    Payload { memory: PayloadMemory::Discard, remaining_len: len },
                    &[],
                )?;
                let state = self.emulation.state();
                state.is_claimable = !state.has_rejected_request;
                return Ok(state.is_claimable.then_some(LargeMessageHeader {
                    id: header.code,
                    header: body,
                    len,
                }));
            }
            Opcode::Data => match self.emulation.state().pending_replies.front_mut() {
                Some(reply @ &mut PendingReply::Data(payload)) if payload.remaining_len == len => {
                    *reply = PendingReply::PartialData;
                    self.begin_inbound(payload, body)?;
                }
                Some(&mut PendingReply::Blocks { run_count, data_len, op })
                    if data_len as u64 == len && data_len == body.len() =>
                {
                    self.complete_gathered_get(run_count, body, op)
                }
                _ => return Err(OpError::Protocol),
            },
            Opcode::Value => match self.emulation.state().pending_replies.pop_front() {
                Some(PendingReply::Value(Some(op))) => {
                    self.operations.finish_pending_with(op, Ok(header.offset.get()))
                }
                Some(PendingReply::Value(None)) => {}
                _ => return Err(OpError::Protocol),
            },
            Opcode::Rejected => unreachable!("`handle_emulation_message` handles rejections"),
        }
        Ok(None)
    }

    /// Makes `payload` the inbound payload, and stores `first_bytes`, which arrived with its header.
    fn begin_inbound(&mut self, payload: Payload, first_bytes: &[u8]) -> Result<(), OpError> {
        self.emulation.state().inbound = self.retire_if_finished(payload);
        if first_bytes.is_empty() { Ok(()) } else { self.store_fragment(first_bytes) }
    }

    /// Copies `bytes` to the current position of the inbound payload.
    fn store_fragment(&mut self, bytes: &[u8]) -> Result<(), OpError> {
        let remaining_len =
            self.emulation.state().inbound.map_or(0, |payload| payload.remaining_len);
        let copy_fragment = |_: &mut ProviderInterface, destination: Option<*mut u8>| {
            if let Some(destination) = destination {
                // SAFETY: `write_inbound` passes `bytes.len()` writable bytes, which are not the transport's buffer.
                unsafe {
                    ucs::copy_part(bytes.as_ptr(), destination, bytes.len(), remaining_len as usize)
                };
            }
            Ok(bytes.len())
        };
        self.write_inbound(bytes.len(), copy_fragment).map(drop)
    }

    /// Calls `write` with the destination of the next `len` bytes of the inbound payload, or with `None` if they must be
    /// discarded. Advances the payload by the length that `write` returns, and returns that length.
    fn write_inbound(
        &mut self,
        len: usize,
        mut write: impl FnMut(&mut ProviderInterface, Option<*mut u8>) -> Result<usize, OpError>,
    ) -> Result<usize, OpError> {
        let mut payload = (self.emulation.state().inbound)
            .filter(|payload| len as u64 <= payload.remaining_len)
            .ok_or(OpError::Protocol)?;
        let written_len = match payload.memory {
            PayloadMemory::Local { address, .. } => write(self.provider, Some(address as *mut u8)),
            PayloadMemory::Discard => write(self.provider, None),
            PayloadMemory::Exposed(target @ Target { address: offset, key: region_id }) => (self
                .domain
                .exposed_regions())
            .access_range(region_id, offset, len as u64, Access::REMOTE_WRITE, |destination| {
                write(self.provider, Some(destination))
            })
            .unwrap_or_else(|error| {
                self.reject_request(error, target, len as u64);
                payload.memory = PayloadMemory::Discard;
                write(self.provider, None)
            }),
        }?;
        payload.advance(written_len);
        let inbound = self.retire_if_finished(payload);
        let state = self.emulation.state();
        state.inbound = inbound;
        if inbound.is_none() {
            state.pending_replies.pop_front_if(|reply| matches!(reply, PendingReply::PartialData));
        }
        Ok(written_len)
    }

    fn serve_put(&mut self, target: Target, len: u64, first_bytes: &[u8]) -> Result<(), OpError> {
        let is_allowed = self.access_or_reject(target, len, Access::REMOTE_WRITE, drop).is_some();
        let memory =
            if is_allowed { PayloadMemory::Exposed(target) } else { PayloadMemory::Discard };
        self.begin_inbound(Payload { memory, remaining_len: len }, first_bytes)
    }

    /// Applies `atomic` to `target`, and returns the previous value. Returns `None` if the request is rejected.
    fn serve_atomic(&mut self, target: Target, atomic: &Atomic) -> Option<u64> {
        let len = atomic.width as u64;
        let apply_if_aligned = |word: *mut u8| {
            // SAFETY: `access_or_reject` passes `len` bytes of writable host memory, and the alignment is checked first.
            (word as u64).is_multiple_of(len).then(|| unsafe { atomic.apply(word) })
        };
        let old_value =
            self.access_or_reject(target, len, Access::REMOTE_ATOMIC, apply_if_aligned)?;
        if old_value.is_none() {
            self.reject_request(OpError::Misaligned, target, atomic.width as u64);
        }
        old_value
    }

    /// Calls `accessor` with the address of the `len` bytes at `target`. Returns `None` if the request is invalid, which
    /// rejects it, or if an earlier request was rejected.
    pub(super) fn access_or_reject<R>(
        &mut self,
        target: Target,
        len: u64,
        required_access: Access,
        accessor: impl FnOnce(*mut u8) -> R,
    ) -> Option<R> {
        if self.emulation.has_rejected_request() {
            return None;
        }
        (self.domain.exposed_regions())
            .access_range(target.key, target.address, len, required_access, accessor)
            .map_err(|error| self.reject_request(error, target, len))
            .ok()
    }

    fn reject_request(&mut self, error: OpError, target: Target, len: u64) {
        let state = self.emulation.state();
        state.has_rejected_request = true;
        state.unsent_replies.push_back(Reply::Rejected(error, target, len));
    }
}
