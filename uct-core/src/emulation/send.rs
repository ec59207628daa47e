//! Sends the emulation's requests, replies and payloads. A request that returns `WouldBlock` has sent nothing.

use zerocopy::IntoBytes;

use super::wire::{
    AtomicOperands, FRAGMENT_AM_ID, HEADER_AM_ID, Header, MAX_PENDING_REPLIES, Opcode,
};
use super::{Payload, PayloadMemory, PendingReply, Reply};
use crate::abi::ProviderInterface;
use crate::interface::EndpointContext;
use crate::provider::{EndpointId, Target, Token};
use crate::{Access, Atomic, Features, MAX_HEADER, OpError, Width};

/// The maximum number of bytes of a bulk stream that one call transfers. This bounds how long deregistration can block.
pub(super) const MAX_BULK_CHUNK: usize = 4 << 20;

/// Below this payload length, a copy on each side is cheaper than a bulk stream, which needs its own progress call.
const BULK_THRESHOLD: u64 = 32 << 10;

impl EndpointContext<'_> {
    /// Sends a put of `bytes` in one message. Returns `false`, and sends nothing, if the bytes do not fit.
    pub fn try_emulate_short_put(&mut self, target: Target, bytes: &[u8]) -> Result<bool, OpError> {
        let len = bytes.len() as u64;
        if !self.fits_in_message(len) {
            return Ok(false);
        }
        self.send_header(&Header::new(Opcode::Put, 0, len).with_target(target), bytes)?;
        self.record_write(len);
        Ok(true)
    }

    /// Sends a put of `bytes` and a signal in one message, which on a socket saves a system call and a packet. Returns
    /// `false`, and sends nothing, if the bytes do not fit.
    pub fn try_emulate_short_put_signal(
        &mut self,
        target: Target,
        bytes: &[u8],
        counter: Target,
    ) -> Result<bool, OpError> {
        let len = bytes.len() as u64;
        if !self.fits_in_message(len + size_of::<Header>() as u64) {
            return Ok(false);
        }
        let headers = [
            Header::new(Opcode::PutSignal, 0, len).with_target(target),
            Header::new(Opcode::Value, 0, 0).with_target(counter),
        ];
        self.finish_outbound()?;
        self.provider.fence(self.endpoint)?;
        self.provider.send(self.endpoint, HEADER_AM_ID, headers.as_bytes(), bytes)?;
        self.record_write(len + Width::U64 as u64);
        Ok(true)
    }

    /// Starts a put of the `len` bytes at `address`, which `op` keeps valid.
    pub fn emulate_put(
        &mut self,
        target: Target,
        address: u64,
        len: u64,
        op: Token,
    ) -> Result<(), OpError> {
        let header = Header::new(Opcode::Put, 0, len).with_target(target);
        self.send_with_payload(&header, PayloadMemory::Local { address, op })?;
        self.record_write(len);
        Ok(())
    }

    /// Starts a get into the `len` writable bytes at `address`, which `op` keeps valid.
    pub fn emulate_get(
        &mut self,
        target: Target,
        address: u64,
        len: u64,
        op: Token,
    ) -> Result<(), OpError> {
        let header = Header::new(Opcode::Get, 0, len).with_target(target);
        let destination =
            Payload { memory: PayloadMemory::Local { address, op }, remaining_len: len };
        self.send_request(&header, &[], PendingReply::Data(destination), Some(op))?;
        self.emulation.state().emulated_bytes += len;
        Ok(())
    }

    /// Sends `atomic`. If `fetch_op` is given, that operation receives the previous value as its result.
    pub fn emulate_atomic(
        &mut self,
        target: Target,
        atomic: &Atomic,
        fetch_op: Option<Token>,
    ) -> Result<(), OpError> {
        let operands: AtomicOperands = [atomic.operand.into(), atomic.compare.into()];
        let opcode = if fetch_op.is_some() { Opcode::FetchAtomic } else { Opcode::Atomic };
        let header =
            Header::new(opcode, atomic.kind as u8, atomic.width as u64).with_target(target);
        if fetch_op.is_some() {
            self.send_request(
                &header,
                operands.as_bytes(),
                PendingReply::Value(fetch_op),
                fetch_op,
            )?;
        } else {
            self.send_header(&header, operands.as_bytes())?;
        }
        self.record_write(atomic.width as u64);
        Ok(())
    }

    /// Starts a large message whose payload is the `len` bytes at `address`, which `op` keeps valid.
    pub fn emulate_large_message(
        &mut self,
        id: u8,
        user_header: &[u8],
        address: u64,
        len: u64,
        op: Token,
    ) -> Result<(), OpError> {
        let mut message = [0; size_of::<Header>() + MAX_HEADER];
        let (header, body) = message.split_at_mut(size_of::<Header>());
        header.copy_from_slice(Header::new(Opcode::LargeMessage, id, len).as_bytes());
        body[..user_header.len()].copy_from_slice(user_header);
        let payload = Payload { memory: PayloadMemory::Local { address, op }, remaining_len: len };
        self.begin_payload(&message[..size_of::<Header>() + user_header.len()], payload)
    }

    /// Sends a ping, whose reply confirms that the target has processed all earlier messages. `op` waits for that reply.
    pub fn send_ping(&mut self, op: Option<Token>) -> Result<(), OpError> {
        self.send_request(&Header::new(Opcode::Ping, 0, 0), &[], PendingReply::Value(op), op)?;
        self.emulation.state().has_unconfirmed_writes = false;
        Ok(())
    }

    /// Returns `WouldBlock` until every emulated operation has taken effect at the target, and sends a ping if needed.
    #[inline]
    pub fn flush_emulated(&mut self) -> Result<(), OpError> {
        if self.emulation.0.as_ref().is_some_and(|state| state.has_unconfirmed_writes) {
            self.send_ping(None)?;
        }
        self.emulation.check_no_pending_replies()
    }

    /// Sends the rest of the outbound payload, and the replies to the peer's requests.
    pub fn send_replies(&mut self) -> Result<(), OpError> {
        while let Some(&reply) =
            self.emulation.0.as_ref().and_then(|state| state.unsent_replies.front())
        {
            match reply {
                Reply::Data(target, len) => self.send_with_payload(
                    &Header::new(Opcode::Data, 0, len),
                    PayloadMemory::Exposed(target),
                )?,
                Reply::Blocks(reply) => self.send_gathered_reply(reply)?,
                Reply::Value(value) => self.send_header(&Header::new_value_reply(value), &[])?,
                Reply::Rejected(error, target, len) => self.send_header(
                    &Header::new(Opcode::Rejected, error as u8, len).with_target(target),
                    &[],
                )?,
            }
            self.emulation.state().unsent_replies.pop_front();
        }
        self.finish_outbound()
    }

    /// Continues the outbound payload, and returns `WouldBlock` until all of it has been sent.
    #[inline]
    pub fn finish_outbound(&mut self) -> Result<(), OpError> {
        if self.emulation.is_sending() { self.send_fragments() } else { Ok(()) }
    }

    fn send_fragments(&mut self) -> Result<(), OpError> {
        while let Some(mut payload) = self.emulation.state().outbound {
            let is_bulk = self.provider.capabilities.has(Features::BULK);
            let len = if is_bulk {
                payload.remaining_len.min(MAX_BULK_CHUNK as u64)
            } else {
                self.provider.capabilities.get_fragment_len(payload.remaining_len) as u64
            };
            let sent_len =
                self.with_source_bytes(payload.memory, len, |provider, endpoint, bytes| {
                    if is_bulk {
                        provider.write_bulk(endpoint, bytes)
                    } else {
                        provider.send_short(endpoint, FRAGMENT_AM_ID, bytes).map(|()| bytes.len())
                    }
                })?;
            payload.advance(sent_len);
            self.emulation.state().outbound = self.retire_if_finished(payload);
        }
        Ok(())
    }

    /// Returns `payload` if bytes remain. Otherwise releases the payload's pending count, and returns `None`.
    pub(super) fn retire_if_finished(&mut self, payload: Payload) -> Option<Payload> {
        if let Payload { memory: PayloadMemory::Local { op, .. }, remaining_len: 0 } = payload {
            self.operations.finish_pending(op);
        }
        (payload.remaining_len > 0).then_some(payload)
    }

    /// Records that a put or atomic of `len` bytes has been sent, which the next flush must confirm.
    pub(super) fn record_write(&mut self, len: u64) {
        let state = self.emulation.state();
        state.has_unconfirmed_writes = true;
        state.emulated_bytes += len;
    }

    /// Returns whether a payload of `len` bytes is sent in the same message as its header.
    fn fits_in_message(&self, len: u64) -> bool {
        let capabilities = &self.provider.capabilities;
        let prefers_copy = len < BULK_THRESHOLD || !capabilities.has(Features::BULK);
        prefers_copy && len <= capabilities.max_message.saturating_sub(size_of::<Header>()) as u64
    }

    /// Sends a request that has a reply. `op`, if given, waits for that reply.
    fn send_request(
        &mut self,
        header: &Header,
        body: &[u8],
        reply: PendingReply,
        op: Option<Token>,
    ) -> Result<(), OpError> {
        if self.emulation.state().pending_replies.len() >= MAX_PENDING_REPLIES {
            return Err(OpError::WouldBlock);
        }
        self.send_header(header, body)?;
        self.emulation.state().pending_replies.push_back(reply);
        if let Some(op) = op {
            self.operations.add_pending(op);
        }
        Ok(())
    }

    fn send_header(&mut self, header: &Header, body: &[u8]) -> Result<(), OpError> {
        self.finish_outbound()?;
        self.provider.send(self.endpoint, HEADER_AM_ID, header.as_bytes(), body)
    }

    /// Sends `header` with `header.len` bytes from `source`, which follow in the same message if they fit.
    fn send_with_payload(&mut self, header: &Header, source: PayloadMemory) -> Result<(), OpError> {
        let len = header.len.get();
        if !self.fits_in_message(len) {
            return self
                .begin_payload(header.as_bytes(), Payload { memory: source, remaining_len: len });
        }
        self.finish_outbound()?;
        self.with_source_bytes(source, len, |provider, endpoint, bytes| {
            provider.send(endpoint, HEADER_AM_ID, header.as_bytes(), bytes)
        })
    }

    /// Sends `message`, and makes `payload` the outbound payload, which [`finish_outbound`](Self::finish_outbound) sends.
    fn begin_payload(&mut self, message: &[u8], payload: Payload) -> Result<(), OpError> {
        self.finish_outbound()?;
        if payload.remaining_len > 0 && self.provider.capabilities.has(Features::BULK) {
            self.provider.begin_bulk(
                self.endpoint,
                HEADER_AM_ID,
                message,
                payload.remaining_len,
            )?;
        } else {
            self.provider.send_short(self.endpoint, HEADER_AM_ID, message)?;
        }
        if let PayloadMemory::Local { op, .. } = payload.memory {
            self.operations.add_pending(op);
        }
        self.emulation.state().outbound = self.retire_if_finished(payload);
        Ok(())
    }

    /// Calls `send` with the next `len` bytes of `source`.
    fn with_source_bytes<R>(
        &mut self,
        source: PayloadMemory,
        len: u64,
        send: impl FnOnce(&mut ProviderInterface, EndpointId, &[u8]) -> Result<R, OpError>,
    ) -> Result<R, OpError> {
        let send_from = |start: *mut u8| {
            // SAFETY: an operation, or the lock of the exposed regions, keeps these `len` bytes valid during the call. The
            // provider only copies them.
            let bytes = unsafe { std::slice::from_raw_parts(start, len as usize) };
            send(self.provider, self.endpoint, bytes)
        };
        match source {
            PayloadMemory::Local { address, .. } => send_from(address as *mut u8),
            PayloadMemory::Exposed(Target { address: offset, key: region_id }) => self
                .domain
                .exposed_regions()
                .access_range(region_id, offset, len, Access::REMOTE_READ, send_from)?,
            PayloadMemory::Discard => unreachable!("only an inbound payload can be discarded"),
        }
    }
}
