//! The send direction of a connection.
//!
//! The first post after a progress call is written at once, for latency. Later posts are coalesced
//! in a buffer, for message rate. The timer thread writes that buffer if no further call does.

use rustix::io::Errno;
use uct_core::OpError;
use uct_core::provider::{Token, pack_parts};

use super::{Connection, SharedState};
use crate::buffer::Buffer;
use crate::frame::{self, BULK_HEADER_LEN, ControlFrame, HEADER_LEN, MAX_ACK_COUNT};

/// Coalesced posts are written once they reach this many bytes.
const COALESCE_THRESHOLD: usize = 64 << 10;

/// `ucs::copy` makes no call up to this length, so a path that copies no more has fewer registers to save.
const MAX_INLINE_COPY_LEN: usize = 128;

/// A shorter payload or fragment of a bulk stream is copied through a buffer, which costs less than a system
/// call of its own.
pub(super) const DIRECT_IO_THRESHOLD: usize = 32 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum SendStatus {
    /// The kernel has taken every post.
    #[default]
    Idle,
    /// Posts are buffered until the next uncork. The timer thread may have written some of them.
    Coalescing,
    /// The socket's send buffer is full, and the connection waits for `EPOLLOUT`.
    Blocked,
    /// A write has failed. The failure is reported once all of the peer's data has been read.
    Failed(Errno),
}

#[derive(Debug, Default)]
pub(super) struct SendState {
    pub buffer: Buffer,
    pub status: SendStatus,
    /// Whether the kernel may hold bytes that the peer has not acknowledged.
    pub may_be_unacknowledged: bool,
    /// Whether the connection is in [`SharedState::coalescing`].
    is_listed: bool,
    /// Whether a post has been coalesced since the last write. The buffer then starts at the front of its memory, and is
    /// published unless the interface is corked.
    pub is_in_burst: bool,
    /// Whether a post has returned `WouldBlock` since the last writable event.
    pub owes_writable: bool,
    /// The [`SharedState::progress_count`] at the last post that was eligible for an immediate write.
    last_post_progress_count: u64,
    /// The number of bytes of the current bulk stream that are still to be posted.
    bulk_remaining: u64,
    /// The number of bytes written to the socket since the handshake. The timer thread's writes are added when the
    /// buffer is reclaimed.
    pub written_len: u64,
}

impl SendState {
    #[inline]
    pub fn is_writable_due(&self) -> bool {
        self.owes_writable && self.status == SendStatus::Idle
    }

    fn can_write(&self) -> bool {
        matches!(self.status, SendStatus::Idle | SendStatus::Coalescing)
    }

    fn reject_post(&mut self) -> OpError {
        self.owes_writable = true;
        OpError::WouldBlock
    }
}

impl Connection {
    #[inline]
    pub fn send_packed(
        &mut self,
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> Option<usize>,
        shared: &mut SharedState,
    ) -> Result<(), OpError> {
        self.reserve_capacity(HEADER_LEN + capacity, shared)?;
        let buffer = &mut self.tx.buffer;
        let (header, body) =
            buffer.spare_capacity()[..HEADER_LEN + capacity].split_at_mut(HEADER_LEN);
        match pack(body) {
            Some(len) => {
                header.copy_from_slice(&frame::encode_message_header(id, len));
                buffer.commit(HEADER_LEN + len);
                self.finish_post(shared);
            }
            None if buffer.is_empty() => shared.pool.release(buffer),
            None => {}
        }
        Ok(())
    }

    /// Sends `header` followed by `payload` as one message. Inlining removes the copy of an empty `header`.
    #[inline(always)]
    pub fn send_parts(
        &mut self,
        id: u8,
        header: &[u8],
        payload: &[u8],
        shared: &mut SharedState,
    ) -> Result<(), OpError> {
        let (len, buffer) = (header.len() + payload.len(), &mut self.tx.buffer);
        if !self.tx.is_in_burst
            || header.len() > MAX_INLINE_COPY_LEN
            || payload.len() > MAX_INLINE_COPY_LEN
            || buffer.len() + HEADER_LEN + len >= COALESCE_THRESHOLD
        {
            return self.send_parts_slow_path(id, header, payload, shared);
        }
        let (frame_header, body) = buffer.spare_capacity().split_at_mut(HEADER_LEN);
        frame_header.copy_from_slice(&frame::encode_message_header(id, len));
        pack_parts(body, header, payload);
        buffer.commit(HEADER_LEN + len);
        self.extend_burst(shared);
        Ok(())
    }

    /// Sends a message that is long, or may be due for a write. A long `payload` is copied only if it is coalesced, or as far as the
    /// kernel does not take it.
    #[inline(never)]
    fn send_parts_slow_path(
        &mut self,
        id: u8,
        header: &[u8],
        payload: &[u8],
        shared: &mut SharedState,
    ) -> Result<(), OpError> {
        let len = header.len() + payload.len();
        self.reserve_capacity(HEADER_LEN + len, shared)?;
        self.tx.buffer.append(&frame::encode_message_header(id, len));
        self.tx.buffer.append(header);
        let mut unwritten = payload;
        if payload.len() >= DIRECT_IO_THRESHOLD && self.record_post(payload.len(), shared) {
            unwritten = &payload[self.write_socket(payload, shared)..];
            if unwritten.is_empty() || matches!(self.tx.status, SendStatus::Failed(_)) {
                return Ok(());
            }
        }
        // The write has either released the buffer, or left its reserved capacity.
        shared.pool.acquire(&mut self.tx.buffer);
        self.tx.buffer.append(unwritten);
        self.finish_post(shared);
        Ok(())
    }

    /// Buffers a bulk frame, which is written together with the first bytes of its stream.
    pub fn begin_bulk(
        &mut self,
        id: u8,
        message: &[u8],
        len: u64,
        shared: &mut SharedState,
    ) -> Result<(), OpError> {
        // Back-to-back streams would otherwise leave no gap for the acknowledgement.
        self.append_flush_ack(shared);
        self.reserve_capacity(BULK_HEADER_LEN + message.len(), shared)?;
        self.tx.buffer.append(&frame::encode_bulk_header(id, message.len(), len));
        self.tx.buffer.append(message);
        self.tx.bulk_remaining = len;
        self.start_coalescing(shared);
        Ok(())
    }

    /// Sends the next `bytes` of the bulk stream, and returns how many were accepted.
    pub fn write_bulk(&mut self, bytes: &[u8], shared: &mut SharedState) -> Result<usize, OpError> {
        if bytes.len() < DIRECT_IO_THRESHOLD {
            self.reserve_capacity(bytes.len(), shared)?;
            self.tx.buffer.append(bytes);
            self.tx.bulk_remaining -= bytes.len() as u64;
            match self.tx.bulk_remaining {
                0 => self.finish_post(shared),
                _ => self.start_coalescing(shared),
            }
            return Ok(bytes.len());
        }
        let written = if self.tx.can_write() { self.write_socket(bytes, shared) } else { 0 };
        self.tx.bulk_remaining -= written as u64;
        if written == 0 { Err(self.tx.reject_post()) } else { Ok(written) }
    }

    /// Starts a flush. Returns whether a completion with `token` follows; if not, every earlier post
    /// has already reached the peer.
    pub fn start_flush(&mut self, token: Token, shared: &mut SharedState) -> Result<bool, OpError> {
        if self.tx.status == SendStatus::Idle && !self.flushes.has_pending() {
            // Bytes that were posted since the last progress call are rarely acknowledged yet.
            if self.tx.last_post_progress_count != shared.progress_count {
                self.update_delivered_offset();
            }
            if self.flushes.is_delivered(self.tx.written_len) {
                return Ok(false);
            }
        }
        // After a failure the buffer has been dropped, so the offset below would be too low.
        if let SendStatus::Failed(_) = self.tx.status {
            return Err(self.tx.reject_post());
        }
        self.reserve_capacity(HEADER_LEN, shared)?;
        self.flushes.add_request(token, self.tx.written_len + self.tx.buffer.len() as u64);
        self.tx.buffer.append(&ControlFrame::FlushRequest.encode());
        self.start_coalescing(shared);
        self.schedule_flush_poll(shared);
        Ok(true)
    }

    /// Buffers the answer to the peer's flush requests. Returns `false` if none is owed, or if it
    /// cannot be sent now, in which case the next write schedules another try.
    pub(super) fn append_flush_ack(&mut self, shared: &mut SharedState) -> bool {
        let count = self.flushes.acks_owed.min(MAX_ACK_COUNT);
        if count == 0 || self.tx.bulk_remaining > 0 || !self.tx.can_write() {
            return false;
        }
        shared.pool.acquire(&mut self.tx.buffer);
        self.start_coalescing(shared);
        if self.tx.buffer.spare_capacity().len() < HEADER_LEN {
            return false;
        }
        self.flushes.acks_owed -= count;
        self.tx.buffer.append(&ControlFrame::FlushAck(count).encode());
        true
    }

    /// Returns whether the kernel has taken every post. If not, a writable event follows when it has.
    pub fn is_sent(&mut self) -> bool {
        let is_sent = self.tx.status == SendStatus::Idle;
        self.tx.owes_writable |= !is_sent;
        is_sent
    }

    /// Writes the coalesced posts. The caller has removed the connection from
    /// [`SharedState::coalescing`].
    pub fn uncork(&mut self, shared: &mut SharedState) {
        self.tx.is_listed = false;
        if self.tx.status == SendStatus::Coalescing {
            self.write_buffered(shared);
        }
    }

    /// Writes the buffered posts and a disconnect frame. Returns the bytes that the kernel did not
    /// take, or `None` if the socket has failed.
    pub(super) fn send_disconnect(&mut self, shared: &mut SharedState) -> Option<Vec<u8>> {
        if self.tx.is_listed {
            shared.coalescing.retain(|id| *id != self.id);
        }
        // Inside a bulk stream, the peer would take the frame for payload.
        let frame = ControlFrame::Disconnect.encode();
        let frame = if self.tx.bulk_remaining == 0 { &frame[..] } else { &[] };
        self.reclaim_buffer().ok()?;
        let buffered = self.tx.buffer.bytes();
        let written = self.socket.send(buffered, frame).ok()?;
        let unsent_frame = &frame[written.saturating_sub(buffered.len())..];
        Some([&buffered[written.min(buffered.len())..], unsent_frame].concat())
    }

    /// Ensures that the send buffer has `len` bytes of spare capacity.
    #[inline]
    fn reserve_capacity(&mut self, len: usize, shared: &mut SharedState) -> Result<(), OpError> {
        if self.tx.buffer.spare_capacity().len() >= len {
            Ok(())
        } else {
            self.renew_buffer(len, shared)
        }
    }

    #[inline(never)]
    fn renew_buffer(&mut self, len: usize, shared: &mut SharedState) -> Result<(), OpError> {
        if self.tx.status == SendStatus::Coalescing {
            self.write_buffered(shared);
        }
        if self.tx.status != SendStatus::Idle {
            return Err(self.tx.reject_post());
        }
        shared.pool.acquire(&mut self.tx.buffer);
        (self.tx.buffer.spare_capacity().len() >= len).then_some(()).ok_or(OpError::TooLarge)
    }

    /// Decides whether a post that is now in the buffer is written or coalesced.
    #[inline]
    fn finish_post(&mut self, shared: &mut SharedState) {
        if self.tx.is_in_burst && self.tx.buffer.len() < COALESCE_THRESHOLD {
            self.extend_burst(shared);
        } else {
            self.write_or_coalesce(shared);
        }
    }

    /// Coalesces a further post of the current burst, which is now in the buffer.
    #[inline]
    fn extend_burst(&mut self, shared: &mut SharedState) {
        // SAFETY: as in `publish_buffer`.
        if !unsafe { self.deferred_send.try_extend(self.tx.buffer.len()) } {
            self.write_or_coalesce(shared);
        }
    }

    /// Records a post that is in the buffer except for its last `unbuffered_len` bytes. Returns whether to write it now.
    fn record_post(&mut self, unbuffered_len: usize, shared: &SharedState) -> bool {
        let is_first_post =
            std::mem::replace(&mut self.tx.last_post_progress_count, shared.progress_count)
                != shared.progress_count;
        let is_due = (is_first_post && !shared.is_corked)
            || self.tx.buffer.len() + unbuffered_len >= COALESCE_THRESHOLD;
        is_due && self.tx.can_write()
    }

    #[inline(never)]
    fn write_or_coalesce(&mut self, shared: &mut SharedState) {
        if self.record_post(0, shared) {
            self.write_buffered(shared)
        } else {
            self.start_coalescing(shared)
        }
        // A caller that corks has undertaken to uncork.
        if !shared.is_corked && !self.publish_buffer(shared) && self.tx.can_write() {
            self.write_buffered(shared);
        }
        self.tx.is_in_burst = self.tx.status == SendStatus::Coalescing;
    }

    /// Makes the timer thread write the buffered bytes, if any, unless this connection writes them first. Returns
    /// `false` if there is no such thread.
    fn publish_buffer(&mut self, shared: &mut SharedState) -> bool {
        let buffer = &self.tx.buffer;
        if !buffer.is_empty() {
            let Some(thread) = shared.timer_thread.get_or_start() else { return false };
            // SAFETY: only `write_socket` and `send_disconnect` write the socket or consume the buffer, and both reclaim
            // it first. `close` calls `send_disconnect`, and any other release is of an empty buffer.
            unsafe {
                self.deferred_send.publish(&self.socket, buffer.as_ptr(), buffer.len(), thread)
            };
        }
        true
    }

    /// Takes the buffer back from the timer thread, and consumes the bytes that the thread has written. Returns whether
    /// the buffer was published, or the error of the thread's write.
    fn reclaim_buffer(&mut self) -> Result<bool, Errno> {
        let Some(outcome) = self.deferred_send.reclaim() else { return Ok(false) };
        self.tx.buffer.consume(outcome.written_len);
        self.tx.written_len += outcome.written_len as u64;
        outcome.error.map_or(Ok(true), Err)
    }

    fn start_coalescing(&mut self, shared: &mut SharedState) {
        if self.tx.status == SendStatus::Idle {
            self.tx.status = SendStatus::Coalescing;
            if !std::mem::replace(&mut self.tx.is_listed, true) {
                shared.coalescing.push(self.id);
            }
        }
    }

    pub(super) fn write_buffered(&mut self, shared: &mut SharedState) {
        self.write_socket(&[], shared);
    }

    /// Writes the buffer and then `payload` in one system call. Returns the number of bytes of
    /// `payload` that the kernel took.
    fn write_socket(&mut self, payload: &[u8], shared: &mut SharedState) -> usize {
        let was_published = self.reclaim_buffer();
        let tx = &mut self.tx;
        let buffered_len = tx.buffer.len();
        let total_len = buffered_len + payload.len();
        let result = was_published.and_then(|_| {
            if total_len == 0 { Ok(0) } else { self.socket.send(tx.buffer.bytes(), payload) }
        });
        let written = result.unwrap_or(0);
        (tx.may_be_unacknowledged, tx.is_in_burst) = (true, false);
        tx.written_len += written as u64;
        tx.buffer.consume(written.min(buffered_len));
        tx.status = match result {
            Err(errno) => SendStatus::Failed(errno),
            Ok(_) if written == total_len || written > buffered_len => SendStatus::Idle,
            Ok(_) => SendStatus::Blocked,
        };
        if tx.buffer.is_empty() || result.is_err() {
            shared.pool.release(&mut tx.buffer);
        }
        match tx.status {
            SendStatus::Idle if self.flushes.acks_owed > 0 => self.schedule_control_work(shared),
            SendStatus::Idle if tx.owes_writable => self.schedule(shared),
            // These errors leave the socket open, so no read would ever report them.
            SendStatus::Failed(errno @ (Errno::NOBUFS | Errno::NOMEM | Errno::FAULT)) => {
                self.shut_down(errno, shared);
            }
            _ => {}
        }
        if was_published == Ok(true) {
            self.publish_buffer(shared);
        }
        self.update_interest(shared);
        written.saturating_sub(buffered_len)
    }
}
