//! The event loop of an interface: polls the CQ, and handles asynchronous events and timers.

use std::fmt::Display;
use std::mem::MaybeUninit;
use std::time::Instant;

use uct_core::OpError;
use uct_core::provider::{ArmStatus, Events, Interface};

use super::connect::CONNECT_TIMEOUT;
use super::deferred::DeferredAction;
use super::endpoint::EndpointState;
use super::{Backend, MAX_POLL_BATCH, RcInterface, WorkCompletion};
use crate::verbs::AsyncEvent;

impl<B: Backend> RcInterface<B> {
    #[inline(always)]
    pub(super) fn make_progress(&mut self, events: &mut Events<'_>) {
        self.tx.is_corked = false;
        if self.tx.has_pending_doorbell() || self.rx.should_replenish() {
            self.submit_pending_work();
        }
        if self.is_armed || self.tx.table.timers.poll_tick() {
            self.handle_async_events_and_timers();
        }
        let backend = &mut self.tx.table.backend;
        let backend_is_idle = !backend.may_have_completions() && !backend.has_waiters();
        if !backend_is_idle || self.tx.has_pending_control() || self.has_pending_events() {
            self.process_completions(events);
        }
    }

    #[inline(never)]
    fn submit_pending_work(&mut self) {
        self.tx.ring_doorbell();
        if self.rx.should_replenish() {
            self.replenish_srq();
        }
    }

    fn replenish_srq(&mut self) {
        if let Err(error) = self.rx.replenish_srq(&mut self.tx) {
            self.handle_fatal_error(&format_args!("ibv_post_srq_recv failed: {error}"));
        }
    }

    /// Whether progress may report an event without any new CQE.
    #[inline]
    fn has_pending_events(&self) -> bool {
        !self.completion_backlog.is_empty()
            || !self.tx.table.deferred.is_empty()
            || self.tx.resources_freed
    }

    /// Handles one batch of completions, and then the work that was waiting for them.
    #[inline(never)]
    fn process_completions(&mut self, events: &mut Events<'_>) {
        // A completion generates at most two events: `connected`, and a message or a token.
        let mut batch = [const { MaybeUninit::uninit() }; MAX_POLL_BATCH];
        let batch = &mut batch[..(events.remaining() / 2).min(MAX_POLL_BATCH)];
        let (capacity, completions) = (batch.len(), self.take_completions(batch));
        let Self { tx, rx, connections, .. } = self;
        for completion in completions {
            tx.end_fast_path();
            let id = tx.table.find_by_qp(completion.qp_id);
            if completion.is_receive {
                rx.handle_completion(tx, connections, id, completion, events);
            } else if let Some(id) = id {
                tx.handle_send_completion(id, completion, events);
            }
        }

        if tx.table.backend.has_waiters() {
            tx.serve_waiters(events);
        }
        if tx.has_pending_control() {
            tx.post_pending_control();
        }
        if !tx.table.deferred.is_empty() {
            self.run_deferred_actions(completions.len(), completions.len() < capacity, events);
        }
        self.tx.report_writable(events);
    }

    /// Implements [`Interface::arm`].
    pub(super) fn arm_events(&mut self) -> ArmStatus {
        self.uncork();
        self.replenish_srq();
        self.tx.post_pending_control();
        if self.has_pending_events() {
            return ArmStatus::Busy;
        }
        self.is_armed = true;
        let status = self.tx.table.backend.arm_cq().unwrap_or_else(|error| {
            self.handle_fatal_error(&format_args!("ibv_req_notify_cq failed: {error}"));
            ArmStatus::Busy
        });
        // A CQE that arrived before the CQ was armed generates no event.
        self.poll_into_backlog();
        if self.has_pending_events() { ArmStatus::Busy } else { status }
    }

    /// Fills `batch` from the backlog and then from the CQ, and returns the filled prefix.
    #[inline]
    fn take_completions<'a>(
        &mut self,
        batch: &'a mut [MaybeUninit<WorkCompletion>],
    ) -> &'a [WorkCompletion] {
        let mut count = 0;
        while count < batch.len()
            && let Some(completion) = self.completion_backlog.pop_front()
        {
            batch[count].write(completion);
            count += 1;
        }
        count += self.poll_cq(&mut batch[count..]);
        // SAFETY: the loop and the backend have initialized the first `count` elements.
        unsafe { batch[..count].assume_init_ref() }
    }

    /// Moves one batch of completions from the CQ to the backlog, and returns their number.
    pub(super) fn poll_into_backlog(&mut self) -> usize {
        let mut batch = [const { MaybeUninit::uninit() }; MAX_POLL_BATCH];
        let count = self.poll_cq(&mut batch);
        // SAFETY: the backend has initialized the first `count` elements.
        self.completion_backlog.extend(unsafe { batch[..count].assume_init_ref() });
        count
    }

    #[inline]
    fn poll_cq(&mut self, batch: &mut [MaybeUninit<WorkCompletion>]) -> usize {
        self.tx.table.backend.poll_cq(batch).unwrap_or_else(|error| {
            self.handle_fatal_error(&format_args!("ibv_poll_cq failed: {error}"));
            0
        })
    }

    #[cold]
    fn run_deferred_actions(
        &mut self,
        completion_count: usize,
        cq_is_empty: bool,
        events: &mut Events<'_>,
    ) {
        self.tx.table.deferred.advance(completion_count as u32, cq_is_empty);
        while events.remaining() > 0
            && let Some((id, action)) = self.tx.table.deferred.pop_ready()
        {
            match action {
                DeferredAction::Destroy => self.tx.destroy_endpoint(id),
                DeferredAction::ReportFailure(error, reason) => {
                    let state = &mut self.tx.table.endpoints[id].state;
                    if matches!(state, EndpointState::Failing | EndpointState::Failed) {
                        *state = EndpointState::Failed;
                        self.tx.table.deferred.report_failure(id, error, reason, events);
                    }
                }
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn handle_async_events_and_timers(&mut self) {
        let was_armed = std::mem::take(&mut self.is_armed);
        self.handle_async_events(was_armed);
        let now = Instant::now();
        if self.tx.table.timers.take_expired_deadline(now) {
            self.handle_deadlines(now);
        }
    }

    pub(super) fn handle_async_events(&mut self, was_armed: bool) {
        let local_port_num = self.connections.config.port.port_num;
        for event in self.tx.table.backend.take_async_events(was_armed) {
            match event {
                AsyncEvent::PortActive(port_num) | AsyncEvent::PortChanged(port_num) => {
                    self.connections.port_changed |= port_num == local_port_num;
                }
                AsyncEvent::PortDown(port_num) if port_num != local_port_num => {}
                AsyncEvent::PortDown(_) => {
                    self.connections.port_changed = true;
                    self.fail_all_endpoints(OpError::PeerLost, &"the link went down");
                }
                AsyncEvent::QpError(qpn) => {
                    if let Some(id) = self.tx.table.find_by_qp(qpn.0.into()) {
                        let reason = format_args!(
                            "QP {:#x} moved to the error state after an invalid request or an access \
                             violation",
                            qpn.0
                        );
                        self.tx.fail_endpoint(id, OpError::PeerLost, &reason);
                    }
                }
                AsyncEvent::LastWqeReached(qpn) => {
                    if let Some(id) = self.tx.table.find_by_qp(qpn.0.into()) {
                        self.tx.table.finish_drain(id);
                    }
                }
                AsyncEvent::Fatal => self.handle_fatal_error(&"the device had a fatal error"),
            }
        }
    }

    /// Fails every endpoint, and prevents new connections.
    #[cold]
    fn handle_fatal_error(&mut self, reason: &dyn Display) {
        if !std::mem::replace(&mut self.has_fatal_error, true) {
            self.fail_all_endpoints(OpError::Device, reason);
        }
    }

    fn fail_all_endpoints(&mut self, error: OpError, reason: &dyn Display) {
        for id in self.tx.table.endpoints.collect_ids() {
            self.tx.fail_endpoint(id, error, reason);
        }
    }

    /// Schedules the keepalive probes that are due, handles expired endpoint deadlines, and sets the
    /// timer for the remaining deadlines.
    fn handle_deadlines(&mut self, now: Instant) {
        use EndpointState::*;
        let tx = &mut self.tx;
        tx.end_fast_path();
        let keepalive_is_due = tx.table.timers.take_due_keepalive(now);
        for id in tx.table.endpoints.collect_ids() {
            let endpoint = &tx.table.endpoints[id];
            // An outstanding signaled request detects a dead peer without a flush request.
            let needs_keepalive = matches!(endpoint.state, Connected | ConnectRequested { .. })
                && !endpoint.send_queue.expects_completion();
            if endpoint.can_post() {
                tx.table.timers.schedule_keepalive(now);
            }
            if keepalive_is_due && needs_keepalive {
                tx.schedule_control(id, |pending| pending.flush_request = true);
            }
            match tx.table.endpoints[id].state {
                Connecting { deadline }
                | ConnectRequested { deadline }
                | Disconnecting { deadline }
                | Draining { deadline }
                    if deadline > now =>
                {
                    tx.table.timers.add_deadline(deadline);
                }
                Connecting { .. } | ConnectRequested { .. } => {
                    let reason =
                        format_args!("connect timed out: no message within {CONNECT_TIMEOUT:?}");
                    tx.fail_endpoint(id, OpError::Unreachable, &reason);
                }
                Disconnecting { .. } => tx.table.start_drain(id),
                Draining { .. } => tx.table.finish_drain(id),
                _ => {}
            }
        }
    }
}
