//! Sending and receiving messages on all connections of an interface.
//!
//! Progress polls only the active rings, which have had recent traffic. The others are parked: their
//! producers ring the interface's doorbell.

use std::sync::Arc;

use slab::Slab;
use ucs::{Error, Result};
use uct_core::OpError;
use uct_core::provider::{EndpointId, Events, pack_parts};

use super::backoff::ConsumerBackoff;
use super::connection::{Connection, ConnectionState, EndpointFailure};
use crate::channel::{Channel, ProgressCount, ReceiveStatus};
use crate::pool::Pool;
use crate::ring::{MAX_ENDPOINTS, WakePolicy};
use crate::segment::{InterfaceSegment, MAX_INLINE_LEN};
use crate::{barrier, copy_mode};

/// Up to this many idle rings stay active, because polling them costs less than parking them.
const MAX_IDLE_ACTIVE_RINGS: usize = 2;

pub struct DataPath {
    /// A connection's index is its endpoint id, and its bit in the doorbell.
    pub connections: Slab<Connection>,
    /// The connections whose inbound rings are polled.
    active: Vec<usize>,
    /// The connections on which a send has returned `WouldBlock`.
    blocked: Vec<usize>,
    /// The connections that may hold chunks of the pool.
    chunk_holders: Vec<usize>,
    /// This interface's doorbell and pool.
    pub segment: Arc<InterfaceSegment>,
    pool: Pool,
    progress_count: ProgressCount,
    backoff: ConsumerBackoff,
    /// Whether this process can issue `membarrier`.
    pub has_membarrier: bool,
}

impl DataPath {
    pub fn new(segment: InterfaceSegment, has_membarrier: bool) -> Self {
        Self {
            connections: Slab::new(),
            active: Vec::new(),
            blocked: Vec::new(),
            chunk_holders: Vec::new(),
            segment: Arc::new(segment),
            pool: Pool::default(),
            progress_count: 0,
            backoff: ConsumerBackoff::default(),
            has_membarrier,
        }
    }

    /// Adds a connection in `state`, and returns its index.
    pub fn insert_connection(&mut self, state: ConnectionState) -> Result<usize> {
        if self.connections.vacant_key() >= MAX_ENDPOINTS {
            let cause = format_args!("an interface has at most {MAX_ENDPOINTS} endpoints");
            return Err(Error::failed("shm", cause));
        }
        Ok(self.connections.insert(Connection { state, ..Connection::default() }))
    }

    /// Stops sending and receiving on a connection. Returns whether the peer may still read
    /// messages from the pool, in which case the connection must not be removed yet.
    pub fn deactivate_connection(&mut self, index: usize) -> bool {
        self.active.retain(|other| *other != index);
        self.blocked.retain(|other| *other != index);
        let connection = &mut self.connections[index];
        let Some(channel) = &mut connection.channel else { return false };
        channel.leases.reclaim(&mut self.pool, channel.outbound.load_tail());
        !connection.is_peer_gone && !channel.leases.is_empty()
    }

    /// Removes a connection whose peer no longer reads the pool, and frees its chunks.
    pub fn remove_connection(&mut self, index: usize) -> Connection {
        let mut connection = self.connections.remove(index);
        if let Some(channel) = &mut connection.channel {
            channel.leases.reclaim(&mut self.pool, u64::MAX);
        }
        self.active.retain(|other| *other != index);
        if connection.holds_chunks {
            self.chunk_holders.retain(|other| *other != index);
        }
        connection
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        index: usize,
        id: u8,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), OpError> {
        let len = header.len() + payload.len();
        match self.connections.get_mut(index).and_then(|connection| connection.channel.as_mut()) {
            // `pack_parts` copies these lengths without a function call.
            Some(channel)
                if header.len() <= 64 && payload.len() <= 128 && channel.fits_any_inline() =>
            {
                pack_parts(channel.inline_buffer(len), header, payload);
                if channel.publish_inline(self.progress_count, id, len) {
                    self.ring_doorbell(index);
                }
                Ok(())
            }
            _ => self.send_slow_path(index, id, header, payload),
        }
    }

    /// The general case of `send`. It is out of line, so that the fast path saves no registers.
    #[inline(never)]
    fn send_slow_path(
        &mut self,
        index: usize,
        id: u8,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), OpError> {
        let len = header.len() + payload.len();
        let Some(connection) =
            self.connections.get(index).filter(|_| payload.len() >= copy_mode::MIN_PAYLOAD_LEN)
        else {
            return self
                .send_packed(index, id, len, |buffer| Some(pack_parts(buffer, header, payload)));
        };
        let mut selector = connection.copy_mode;
        self.send_packed(index, id, len, |buffer| {
            Some(selector.pack_parts(buffer, header, payload))
        })?;
        self.connections[index].copy_mode = selector;
        Ok(())
    }

    #[inline(always)]
    pub fn send_packed(
        &mut self,
        index: usize,
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<(), OpError> {
        let progress_count = self.progress_count;
        let Some(Connection { channel: Some(channel), holds_chunks, .. }) =
            self.connections.get_mut(index)
        else {
            return Err(OpError::Disconnected);
        };
        let needs_doorbell = if capacity <= MAX_INLINE_LEN {
            let has_capacity = channel.has_capacity(&mut self.pool, capacity);
            has_capacity.then(|| channel.send_packed_inline(progress_count, id, capacity, pack))
        } else {
            if !std::mem::replace(holds_chunks, true) {
                self.chunk_holders.push(index);
            }
            channel.send_pooled(progress_count, (&self.segment, &mut self.pool), id, capacity, pack)
        };
        match needs_doorbell {
            Some(false) => {}
            Some(true) => self.ring_doorbell(index),
            None => return Err(self.block_sender(index, capacity)),
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn ring_doorbell(&self, index: usize) {
        self.connections[index].ring_doorbell();
    }

    /// Records that a message of `len` bytes did not fit. A writable event follows when the
    /// shortest such message fits.
    #[cold]
    fn block_sender(&mut self, index: usize, len: usize) -> OpError {
        let blocked_len = &mut self.connections[index].blocked_len;
        if blocked_len.is_none() {
            self.blocked.push(index);
        }
        *blocked_len = Some(blocked_len.map_or(len, |other| other.min(len)));
        OpError::WouldBlock
    }

    #[inline]
    pub fn has_blocked_senders(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// Schedules a writable event for each blocked connection whose message now fits. Returns
    /// whether there was any.
    #[inline(never)]
    pub fn unblock_senders(&mut self) -> bool {
        let (initial_count, mut position) = (self.blocked.len(), 0);
        while let Some(&index) = self.blocked.get(position) {
            let Connection { channel, blocked_len, is_writable_due, .. } =
                &mut self.connections[index];
            let fits = |len: &mut usize| {
                channel.as_mut().is_none_or(|channel| channel.has_capacity(&mut self.pool, *len))
            };
            if blocked_len.take_if(fits).is_some() {
                *is_writable_due = true;
                self.blocked.swap_remove(position);
                self.schedule_event(index);
            } else {
                position += 1;
            }
        }
        self.blocked.len() < initial_count
    }

    /// Reports the messages and other events of the active connections.
    #[inline(always)]
    pub fn poll_rings(&mut self, events: &mut Events<'_>) {
        self.progress_count = self.progress_count.wrapping_add(1);
        for (position, &index) in self.active.iter().enumerate() {
            let connection = &mut self.connections[index];
            if poll_idle(connection) {
                continue;
            }
            // A message that this side has been waiting for is reported alone. Its ring is not idle in the next call,
            // which therefore serves all rings.
            if let (Some(channel), ConnectionState::Open, false) =
                (&mut connection.channel, &connection.state, connection.has_pending_event)
                && channel.receive_awaited(EndpointId(index as u32), events)
            {
                connection.has_recent_traffic = true;
                break;
            }
            return self.serve_rings(position, events);
        }
        self.backoff.record_status(None);
    }

    /// Serves the active connection at `start_position`, which is not idle, and those after it.
    #[inline(never)]
    fn serve_rings(&mut self, start_position: usize, events: &mut Events<'_>) {
        let previous_count = self.progress_count.wrapping_sub(1);
        // Waking a blocked producer costs as much as reading one budget of records. With enough
        // other rings to read while the producer restarts, the wake-up is deferred.
        let has_other_work = self.active.len() > MAX_IDLE_ACTIVE_RINGS + 1;
        let wake_policy =
            if has_other_work { WakePolicy::WhenEmpty } else { WakePolicy::Immediate };
        let (mut served_count, mut status) = (0, ReceiveStatus::Empty);
        for position in start_position..self.active.len() {
            let index = self.active[position];
            let connection = &mut self.connections[index];
            if position > start_position && poll_idle(connection) {
                continue;
            }
            // Three slots are reserved for the connect, writable and failure events.
            let Some(max_messages @ 1..) = events.remaining().checked_sub(3) else {
                self.active.rotate_left(position);
                break;
            };
            release_records(connection, wake_policy);
            // A consumer that also sends on this connection has other work, and does not back off.
            let spin_count = self.backoff.next_spin_count();
            if spin_count > 0
                && connection
                    .channel
                    .as_ref()
                    .is_some_and(|channel| channel.last_send_progress_count != previous_count)
                && served_count == 0
            {
                (0..spin_count).for_each(|_| std::hint::spin_loop());
            }
            let endpoint = EndpointId(index as u32);
            status = if connection.has_pending_event {
                report_all_events(connection, endpoint, events, max_messages)
            } else {
                report_messages(connection, endpoint, events, max_messages)
            };
            served_count += 1;
        }
        self.backoff.record_status((served_count == 1).then_some(status));
    }

    /// Makes the next poll report the connection's connect, writable or failure event.
    pub fn schedule_event(&mut self, index: usize) {
        self.connections[index].has_pending_event = true;
        self.activate_ring(index);
    }

    /// Starts to poll the connection's inbound ring.
    pub fn activate_ring(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        if !std::mem::replace(&mut connection.is_active, true) {
            if let Some(channel) = &connection.channel {
                channel.inbound.unpark();
            }
            self.active.push(index);
        }
    }

    /// Frees the chunks that peers have read, and parks the rings that have been idle since the
    /// previous sweep.
    pub fn sweep_idle(&mut self) {
        self.chunk_holders.retain(|&index| {
            let connection = &mut self.connections[index];
            connection.holds_chunks = connection.channel.as_mut().is_some_and(|channel| {
                channel.leases.reclaim(&mut self.pool, channel.outbound.load_tail());
                !channel.leases.is_empty() || connection.blocked_len.is_some()
            });
            connection.holds_chunks
        });
        let is_idle = |connection: &Connection| !connection.has_recent_traffic;
        let idle_count =
            self.active.iter().filter(|index| is_idle(&self.connections[**index])).count();
        if idle_count > MAX_IDLE_ACTIVE_RINGS {
            self.park_rings(is_idle, false);
        }
        for &index in &self.active {
            self.connections[index].has_recent_traffic = false;
        }
    }

    pub fn has_unread_records(&self) -> bool {
        self.active.iter().any(|index| self.connections[*index].has_unread_record())
    }

    pub fn has_active_rings(&self) -> bool {
        !self.active.is_empty()
    }

    /// Before a sleep, requests a doorbell for the next record on every inbound ring, and for free
    /// capacity on every blocked outbound ring.
    pub fn park_all_rings(&mut self) {
        let mut needs_heavy_fence = false;
        for &index in &self.blocked {
            let channel = self.connections[index].channel.as_mut();
            needs_heavy_fence |= channel.is_some_and(|channel| channel.outbound.park());
        }
        self.park_rings(|_| true, needs_heavy_fence);
    }

    /// Parks the active rings that match `filter`, except those that turn out to have work. Issues
    /// the heavy fence if one of them requires it, or if `needs_heavy_fence` is set.
    fn park_rings(&mut self, filter: impl Fn(&Connection) -> bool, mut needs_heavy_fence: bool) {
        let should_park =
            |connection: &Connection| filter(connection) && !connection.has_pending_event;
        for &index in &self.active {
            let connection = &mut self.connections[index];
            release_records(connection, WakePolicy::Immediate);
            if should_park(connection) {
                needs_heavy_fence |=
                    connection.channel.as_mut().is_some_and(|channel| channel.inbound.park());
            }
        }
        if needs_heavy_fence && !barrier::heavy_fence() {
            return self.disable_fence_elision();
        }
        self.active.retain(|&index| {
            let connection = &mut self.connections[index];
            connection.is_active = !should_park(connection) || connection.has_unread_record();
            if connection.is_active
                && let Some(channel) = &connection.channel
            {
                channel.inbound.unpark();
            }
            connection.is_active
        });
    }

    /// Handles a process that has installed a seccomp filter since it opened the interface. Every
    /// ring is activated, because a doorbell may have been missed.
    #[cold]
    fn disable_fence_elision(&mut self) {
        tracing::warn!(
            "shm: the membarrier system call is now denied, so small messages to this process will \
             be slower; allow it in the seccomp filter, or set UCT_SHM_MEMBARRIER=no"
        );
        self.has_membarrier = false;
        for index in 0..self.connections.capacity() {
            let Some(Connection { channel: Some(channel), state, .. }) =
                self.connections.get_mut(index)
            else {
                continue;
            };
            channel.inbound.disable_fence_elision();
            channel.outbound.disable_fence_elision();
            if matches!(state, ConnectionState::Open) {
                self.activate_ring(index);
            }
        }
    }
}

/// Returns whether the connection has nothing to report or release.
#[inline(always)]
fn poll_idle(connection: &mut Connection) -> bool {
    !connection.has_pending_event && connection.channel.as_mut().is_none_or(Channel::poll_idle)
}

/// Returns the records that the previous progress call delivered to the producer.
#[inline]
fn release_records(connection: &mut Connection, wake_policy: WakePolicy) {
    if connection.channel.as_mut().is_some_and(|channel| channel.inbound.release(wake_policy)) {
        connection.ring_doorbell();
    }
}

#[inline(always)]
fn report_messages(
    connection: &mut Connection,
    endpoint: EndpointId,
    events: &mut Events<'_>,
    max_messages: usize,
) -> ReceiveStatus {
    let (Some(channel), ConnectionState::Open) = (&mut connection.channel, &connection.state)
    else {
        return ReceiveStatus::Empty;
    };
    let initial_position = channel.inbound.position();
    let result = channel.receive(endpoint, events, max_messages);
    connection.has_recent_traffic |= channel.inbound.position() != initial_position;
    result.unwrap_or_else(|error| {
        record_malformed_record(connection, error);
        ReceiveStatus::Empty
    })
}

#[cold]
fn record_malformed_record(connection: &mut Connection, error: OpError) {
    let header = connection.channel.as_ref().map_or(0, |channel| channel.inbound.peek_header());
    connection.record_failure(error, format_args!("malformed ring record: header={header:#x}"));
}

/// Reports a connection's connect event, writable event, messages and failure, in that order.
#[inline(never)]
fn report_all_events(
    connection: &mut Connection,
    endpoint: EndpointId,
    events: &mut Events<'_>,
    max_messages: usize,
) -> ReceiveStatus {
    // A client is not connected until the kernel has taken its `ConnectConfirm`.
    if let ConnectionState::Established { client_identity } = connection.state
        && connection.send_queue.is_empty()
    {
        match client_identity {
            Some(identity) => events.accepted(endpoint, identity),
            None => events.connected(endpoint),
        }
        connection.state = ConnectionState::Open;
    }
    if std::mem::take(&mut connection.is_writable_due) {
        events.writable(endpoint);
    }
    let status = report_messages(connection, endpoint, events, max_messages);
    let is_drained = status != ReceiveStatus::BudgetExhausted || connection.has_read_past_failure();
    connection.has_pending_event = connection.failure.is_some() && !is_drained;
    if let Some(EndpointFailure { error, reason, .. }) = &connection.failure
        && is_drained
        && !matches!(connection.state, ConnectionState::Failed)
    {
        // SAFETY: `reason` is neither changed nor freed until the connection is closed.
        unsafe { events.failed(endpoint, *error, reason) };
        connection.state = ConnectionState::Failed;
    }
    status
}
