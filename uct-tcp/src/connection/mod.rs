//! One established connection.
//!
//! This file has its life cycle and its registration with epoll. `send` and `receive` are the two
//! directions, `flush` tracks flushes, and `linger` delivers the last bytes after a close.

mod flush;
mod linger;
mod receive;
mod send;

use std::collections::{BTreeSet, VecDeque};
use std::net::Shutdown;
use std::time::Duration;

use rustix::io::Errno;
use ucs::{Interest, Reactor, Ready};
use uct_core::OpError;
use uct_core::provider::{EndpointId, Events};

use self::flush::FlushState;
pub use self::linger::LingeringSockets;
use self::receive::ReceiveState;
use self::send::{SendState, SendStatus};
use crate::buffer::BufferPool;
use crate::busy_poll::BusyPollState;
use crate::deferred_send::{DeferredSend, LazyTimerThread};
use crate::socket::{Liveness, TcpSocket, describe_errno};
use crate::timeouts::CHECKS_PER_TIMEOUT;

/// The state that all connections of an interface share.
#[derive(Debug)]
pub struct SharedState {
    /// An endpoint's token is its id.
    pub reactor: Reactor,
    /// The value of `UCT_TCP_TIMEOUT`.
    pub timeout: Duration,
    pub pool: BufferPool,
    pub busy_poll: BusyPollState,
    /// The endpoints that the next progress call serves. Each is listed at most once.
    pub run_queue: VecDeque<EndpointId>,
    /// The connections that may have coalesced posts to write.
    pub coalescing: Vec<EndpointId>,
    /// The endpoints that the next timer event serves: those that are connecting or flushing.
    pub timer_waiters: BTreeSet<u32>,
    pub lingering: LingeringSockets,
    /// The number of the current progress call, by which a connection recognises its first post
    /// after each call.
    pub progress_count: u64,
    /// Whether that first post is coalesced too.
    pub is_corked: bool,
    timer_thread: LazyTimerThread,
}

impl SharedState {
    pub fn new(reactor: Reactor, timeout: Duration) -> Self {
        Self {
            reactor,
            timeout,
            pool: BufferPool::default(),
            busy_poll: BusyPollState::default(),
            run_queue: VecDeque::new(),
            coalescing: Vec::new(),
            timer_waiters: BTreeSet::new(),
            lingering: LingeringSockets::default(),
            progress_count: 1,
            is_corked: false,
            timer_thread: LazyTimerThread::default(),
        }
    }

    pub fn liveness_check_interval(&self) -> Duration {
        self.timeout / CHECKS_PER_TIMEOUT
    }
}

/// The event that reports a new connection to the core.
#[derive(Clone, Copy, Debug)]
pub enum ConnectEvent {
    Connected,
    Accepted { identity: u64 },
}

/// The error that has ended an endpoint.
#[derive(Debug)]
pub struct EndpointFailure {
    pub error: OpError,
    pub reason: String,
}

#[derive(Debug)]
pub struct Connection {
    id: EndpointId,
    /// Declared before `socket` and `tx`, so that the timer thread stops using them before they are dropped.
    deferred_send: DeferredSend,
    socket: TcpSocket,
    tx: SendState,
    rx: ReceiveState,
    flushes: FlushState,
    /// Whether TCP acknowledgements come from the peer's kernel, and not possibly from a proxy.
    is_direct: bool,
    connect_event: Option<ConnectEvent>,
    /// Whether there may be a connect event or a flush completion to report, or a flush to answer.
    has_control_work: bool,
    /// The error that has ended reading. Buffered messages are delivered before it is reported.
    read_error: Option<Errno>,
    /// Whether the connection is in [`SharedState::run_queue`].
    is_scheduled: bool,
    is_busy_polled: bool,
    /// The events that the socket is registered for, or `None` if it is not in the epoll set.
    interest: Option<Interest>,
}

impl Connection {
    /// The minimum number of free event slots for a call to [`progress`](Self::progress).
    pub const MIN_EVENT_CAPACITY: usize = 8;

    pub fn new(
        id: EndpointId,
        socket: TcpSocket,
        connect_event: ConnectEvent,
        is_direct: bool,
        shared: &mut SharedState,
    ) -> Self {
        let mut connection = Self {
            id,
            deferred_send: DeferredSend::default(),
            socket,
            tx: SendState::default(),
            rx: ReceiveState::default(),
            flushes: FlushState::default(),
            is_direct,
            connect_event: Some(connect_event),
            has_control_work: true,
            read_error: None,
            is_scheduled: false,
            is_busy_polled: false,
            interest: None,
        };
        connection.update_interest(shared);
        connection.schedule(shared);
        shared.reactor.wake_within(shared.liveness_check_interval());
        connection
    }

    #[inline]
    fn schedule(&mut self, shared: &mut SharedState) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            shared.run_queue.push_back(self.id);
        }
    }

    fn schedule_control_work(&mut self, shared: &mut SharedState) {
        self.has_control_work = true;
        self.schedule(shared);
    }

    fn update_interest(&mut self, shared: &mut SharedState) {
        let required = match self.tx.status {
            SendStatus::Blocked => Some(Interest::ReadWrite),
            _ if self.is_busy_polled => None,
            _ => Some(Interest::Read),
        };
        let (poller, token) = (shared.reactor.poller(), self.id.0.into());
        let result = match (std::mem::replace(&mut self.interest, required), required) {
            (previous, _) if previous == required => return,
            (_, None) => return poller.remove(&self.socket),
            (None, Some(interest)) => poller.add(&self.socket, token, interest),
            (Some(_), Some(interest)) => poller.modify(&self.socket, token, interest),
        };
        if result.is_err() {
            self.read_error.get_or_insert(Errno::NOMEM);
            self.schedule(shared);
        }
    }

    /// Starts or stops busy polling, which removes the socket from the epoll set.
    pub fn set_busy_polled(&mut self, is_busy_polled: bool, shared: &mut SharedState) {
        self.is_busy_polled = is_busy_polled;
        self.update_interest(shared);
    }

    /// Returns whether the socket is in the epoll set.
    #[inline]
    pub fn is_registered(&self) -> bool {
        self.interest.is_some()
    }

    /// Handles an epoll event of the socket.
    pub fn handle_ready(&mut self, ready: &Ready, shared: &mut SharedState) {
        if ready.writable && self.tx.status == SendStatus::Blocked {
            self.write_buffered(shared);
        }
        if ready.readable {
            self.schedule_read(shared);
        }
    }

    /// Reports as many of the connection's events as fit into `events`. A progress call calls this
    /// at most once, because it reuses the buffer that earlier message events point into.
    #[inline]
    pub fn progress(
        &mut self,
        events: &mut Events<'_>,
        shared: &mut SharedState,
    ) -> Result<(), EndpointFailure> {
        self.is_scheduled = false;
        if self.has_control_work && !self.run_control_work(events, shared) {
            return Ok(());
        }
        if self.tx.is_writable_due() {
            self.tx.owes_writable = false;
            events.writable(self.id);
        }
        self.receive(events, shared).or_else(|failure| self.defer_failure(failure, shared))
    }

    /// Returns `failure`, unless a flush must complete first because its bytes had reached the peer.
    /// The next progress call then finds the failure again.
    #[cold]
    fn defer_failure(
        &mut self,
        failure: EndpointFailure,
        shared: &mut SharedState,
    ) -> Result<(), EndpointFailure> {
        if self.flushes.has_pending() {
            self.update_delivered_offset();
        }
        if !self.flushes.has_completed() {
            return Err(failure);
        }
        self.schedule_control_work(shared);
        Ok(())
    }

    /// Reports the connect event and completed flushes, and answers the peer's flushes. Returns
    /// `false` if completions remain, which must be reported before any failure is.
    #[inline(never)]
    fn run_control_work(&mut self, events: &mut Events<'_>, shared: &mut SharedState) -> bool {
        self.has_control_work = false;
        match self.connect_event.take() {
            None => {}
            Some(ConnectEvent::Connected) => events.connected(self.id),
            Some(ConnectEvent::Accepted { identity }) => events.accepted(self.id, identity),
        }
        if self.append_flush_ack(shared) {
            self.write_buffered(shared);
        }
        // The rest of `progress` needs slots for a writable event and a message or a failure.
        self.report_flushes(events, 3, shared)
    }

    /// Reports completed flushes, leaving `reserved_slots` of `events` free. Returns whether all
    /// are reported.
    fn report_flushes(
        &mut self,
        events: &mut Events<'_>,
        reserved_slots: usize,
        shared: &mut SharedState,
    ) -> bool {
        while events.remaining() > reserved_slots
            && let Some(token) = self.flushes.pop_completed()
        {
            events.completed(self.id, token, Ok(0));
        }
        let has_unreported = self.flushes.has_completed();
        if has_unreported {
            self.schedule_control_work(shared);
        }
        !has_unreported
    }

    /// Completes the flushes whose bytes the peer's kernel has acknowledged, and polls again later
    /// if any remain.
    pub fn poll_flushes(&mut self, shared: &mut SharedState) {
        if self.flushes.has_pending() {
            self.update_delivered_offset();
            if self.flushes.has_completed() {
                self.schedule_control_work(shared);
            }
            self.schedule_flush_poll(shared);
        }
    }

    fn update_delivered_offset(&mut self) {
        if self.is_direct
            && let Some(len) = self.socket.query_unacknowledged_len()
        {
            self.flushes.record_delivery(self.tx.written_len.saturating_sub(len));
        }
    }

    fn schedule_flush_poll(&mut self, shared: &mut SharedState) {
        if self.is_direct {
            shared.timer_waiters.insert(self.id.0);
            shared.reactor.wake_within(self.flushes.next_poll_interval());
        }
    }

    /// Prepares for a sleep: if the connection is scheduled only to release its receive buffer,
    /// releases it now. Returns whether the connection can leave the run queue.
    pub fn try_unschedule(&mut self, shared: &mut SharedState) -> bool {
        self.is_scheduled = self.has_control_work
            || self.read_error.is_some()
            || self.tx.is_writable_due()
            || !self.rx.buffer.is_empty();
        if !self.is_scheduled {
            shared.pool.release(&mut self.rx.buffer);
        }
        !self.is_scheduled
    }

    /// Fails the connection if the remote host has stopped acknowledging data.
    pub fn check_liveness(&mut self, shared: &mut SharedState) {
        if self.tx.may_be_unacknowledged {
            match self.socket.query_liveness() {
                Liveness::Idle => self.tx.may_be_unacknowledged = false,
                Liveness::InFlight => {}
                Liveness::TimedOut => self.shut_down(Errno::TIMEDOUT, shared),
            }
        }
    }

    /// Fails the connection with an error that the kernel would not report to a read. Reads return
    /// the data that has already arrived, which the peer may have flushed, and then end of file.
    #[cold]
    fn shut_down(&mut self, errno: Errno, shared: &mut SharedState) {
        self.tx.status = SendStatus::Failed(errno);
        (self.tx.may_be_unacknowledged, self.tx.is_in_burst) = (false, false);
        self.socket.shutdown(Shutdown::Both);
        self.update_interest(shared);
    }

    fn make_failure(&self, error: OpError, reason: &str) -> EndpointFailure {
        EndpointFailure { error, reason: format!("tcp peer {}: {reason}", self.socket.peer) }
    }

    /// A socket reports its error only once. If a write received it, the read sees end of file.
    fn make_read_failure(&self, read_error: Errno) -> EndpointFailure {
        let write_error = match self.tx.status {
            SendStatus::Failed(errno) => Some(errno),
            _ => self.deferred_send.get_error(),
        };
        let errno = write_error.filter(|_| read_error == Errno::PIPE).unwrap_or(read_error);
        self.make_failure(OpError::PeerLost, &describe_errno(errno))
    }

    /// Sends the buffered posts and a disconnect frame, and releases the buffers. With
    /// `may_linger`, the socket stays open until those bytes have reached the peer.
    pub fn close(mut self, may_linger: bool, shared: &mut SharedState) {
        let unsent = self.send_disconnect(shared);
        shared.reactor.poller().remove(&self.socket);
        shared.pool.release(&mut self.tx.buffer);
        shared.pool.release(&mut self.rx.buffer);
        if let Some(unsent) = unsent.filter(|_| may_linger)
            && (!unsent.is_empty() || self.socket.has_undelivered_data())
        {
            shared.lingering.insert(self.socket, unsent, shared.reactor.poller());
        }
    }
}
