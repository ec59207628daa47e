//! The worker's calls that make progress, wait for operations, or end them early.

use std::borrow::Borrow;
use std::time::Duration;

use uct_core::OpError;

use super::Worker;
use crate::progress::ActiveMessagePolicy;
use crate::progress::wait::{self, SignalWait};
use crate::request::{Action, Kind, Phase, withdraw};
use crate::tag::active;
use crate::{
    Canceller, Completion, Done, Driver, Failure, Message, Peer, Region, Request, RequestId, Waker,
    progress,
};

impl Worker {
    /// Moves operations on, serves peers and runs handlers, without waiting. Returns whether anything happened.
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        self.run_progress(true)
    }

    #[inline(always)]
    pub(crate) fn run_progress(&mut self, may_have_paused: bool) -> bool {
        if self.handlers.is_empty() {
            progress::run_progress_with(
                &mut self.engine,
                may_have_paused,
                ActiveMessagePolicy::Match,
            )
        } else {
            active::run_progress(self, may_have_paused)
        }
    }

    /// Returns a counter that changes whenever the worker has done something.
    pub(crate) fn activity(&self) -> u64 {
        self.engine.state.requests.notifier.mailbox.activity()
    }

    /// Returns whether [`wait`](Self::wait) would return at once. It makes no progress.
    #[inline(always)]
    #[doc(alias = "test")]
    pub fn is_done(&self, request: &Request) -> bool {
        !self.engine.state.is_grouping && self.is_complete(request)
    }

    /// As [`is_done`](Self::is_done), even while a group holds posts back.
    #[inline(always)]
    pub(crate) fn is_complete(&self, request: &Request) -> bool {
        request.is_immediate()
            || self
                .engine
                .state
                .requests
                .get(request)
                .is_none_or(|entry| entry.phase == Phase::Done)
    }

    /// Makes progress until an operation is done, and returns its result.
    #[inline(always)]
    pub fn wait(&mut self, request: Request) -> Result<Done, Failure> {
        if request.is_immediate() {
            std::mem::forget(request);
            self.end_group();
            return Ok(Done::default());
        }
        let state = &self.engine.state;
        let index = match state.requests.get(&request) {
            Some(entry) if entry.phase == Phase::Done && !state.is_grouping => request.into_index(),
            _ => self.wait_for_entry(request)?,
        };
        self.take_entry(index)
    }

    /// Waits until an operation is done, and returns the index of its entry.
    #[inline(never)]
    fn wait_for_entry(&mut self, request: Request) -> Result<u32, Failure> {
        self.end_group();
        self.wait_for(&request, None);
        match self.engine.state.requests.get(&request) {
            Some(_) => Ok(request.into_index()),
            None => Err(create_foreign_request_failure()),
        }
    }

    #[inline(always)]
    fn take_entry(&mut self, index: u32) -> Result<Done, Failure> {
        // A reference into the result would make the compiler build all of it in memory.
        match self.engine.state.requests.take_result(index) {
            Ok(done) => Ok(done),
            Err(failure) => Err(self.record_seen_failure(index, failure)),
        }
    }

    #[cold]
    fn record_seen_failure(&mut self, index: u32, failure: Failure) -> Failure {
        let state = &mut self.engine.state;
        let (peer, kind) = (state.requests[index].connection, state.requests[index].kind);
        state.connections.count_failure(peer, &failure);
        if kind == Kind::Send && failure.code() != OpError::Cancelled {
            state.close.acknowledge_lost_send(peer);
        }
        failure
    }

    /// Makes progress until an operation is done, or `timeout` expires. Returns whether it is done; if not, it continues.
    #[inline(never)]
    pub fn wait_for(&mut self, request: &Request, timeout: Option<Duration>) -> bool {
        self.wait_until(timeout, |worker| worker.is_done(request).then_some(())).is_some()
    }

    /// Returns the position of the first of `requests` that is done. It makes no progress.
    pub fn find_done(&self, requests: &[impl Borrow<Request>]) -> Option<usize> {
        requests.iter().position(|request| self.is_done(request.borrow()))
    }

    /// Makes progress until one of `requests` is done, and returns its position, or until `timeout` expires. For many
    /// requests, the [completion queue](Self::track) is faster.
    pub fn wait_any(
        &mut self,
        requests: &[impl Borrow<Request>],
        timeout: Option<Duration>,
    ) -> Option<usize> {
        self.end_group();
        let mut seen_activity = None;
        self.wait_until(timeout, |worker| {
            let has_changed = seen_activity.replace(worker.activity()) != Some(worker.activity());
            has_changed.then(|| worker.find_done(requests))?
        })
    }

    /// Makes progress until `poll` returns a value, or `timeout` expires. It is called whenever this worker may have
    /// done something, or its [`waker`](Self::waker) is used.
    #[inline]
    pub fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        poll: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        wait::wait_until(self, timeout, poll, |worker, time_left, _| worker.sleep(time_left))
    }

    /// Waits until the signal at `offset` of `region`, which `peer` increments, has reached `count`. Returns its count.
    ///
    /// A signal can arrive without waking anybody, so a sleeping wait reads it every 0.1 ms.
    pub fn wait_signal(
        &mut self,
        peer: Peer,
        region: &Region,
        offset: usize,
        count: u64,
        timeout: Option<Duration>,
    ) -> ucs::Result<u64> {
        let poll = |worker: &mut Self| worker.poll_signal(peer, region, offset, count).transpose();
        let sleep = |worker: &mut Self, time_left, started_at| {
            let signal = SignalWait::new(&worker.engine, peer, (region, offset, count), started_at);
            wait::sleep_for_signal(worker, &signal, time_left);
        };
        wait::wait_until(self, timeout, poll, sleep).unwrap_or_else(|| {
            let reason = format_args!(
                "its signal has not reached {count}: offset={offset}, timeout={:?}",
                timeout.unwrap_or_default()
            );
            Err(self.engine.state.connections[peer]
                .create_failure(OpError::TimedOut, reason)
                .into())
        })
    }

    /// Returns the count of a signal, if it has reached `count`. It fails if that cannot happen, because `peer` has ended.
    #[inline]
    pub fn poll_signal(
        &mut self,
        peer: Peer,
        region: &Region,
        offset: usize,
        count: u64,
    ) -> ucs::Result<Option<u64>> {
        // The peer is checked first: it may have incremented the signal just before it ended.
        let liveness = if self.is_connected(peer) { Ok(()) } else { self.connect(peer) };
        match region.signal(offset)? {
            current if current >= count => Ok(Some(current)),
            _ => Ok(liveness.map(|()| None)?),
        }
    }

    /// Makes an operation report its result to the worker's completion queue, with `user_data`. The returned id can
    /// [cancel](Self::cancel_id) it. A request of another worker is dropped, and reports a failure.
    #[doc(alias = "cq")]
    #[inline]
    pub fn track(&mut self, request: Request, user_data: u64) -> RequestId {
        let requests = &mut self.engine.state.requests;
        let index = match requests.get(&request) {
            Some(_) => request.into_index(),
            None if request.is_immediate() => {
                requests.notifier.completions.push_back((user_data, None));
                self.engine.state.record_change();
                return RequestId::default();
            }
            None => requests.create_failed(create_foreign_request_failure()),
        };
        let id = requests.get_id(index);
        requests.set_action(index, Action::Report(user_data));
        self.engine.state.record_change();
        id
    }

    /// Removes the oldest entry of the completion queue. It makes no progress.
    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.end_group();
        let (user_data, index) = self.engine.state.requests.notifier.completions.pop_front()?;
        Some(Completion {
            user_data,
            result: index.map_or_else(|| Ok(Done::default()), |index| self.take_entry(index)),
        })
    }

    /// Makes progress until the completion queue has an entry, and removes that. Returns `None` if `timeout` expires
    /// first, or the [`waker`](Self::waker) is used.
    pub fn wait_completion(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        self.wait_until(timeout, |worker| match worker.next_completion() {
            None => worker.take_wakeup().then_some(None),
            completion => Some(completion),
        })?
    }

    /// Lets an operation continue with nobody waiting for it, even a receive. Its result is discarded.
    #[doc(alias = "request_free")]
    #[inline]
    pub fn release(&mut self, request: Request) {
        if self.engine.state.requests.get(&request).is_some() {
            self.engine.state.requests.set_action(request.into_index(), Action::Release);
        }
    }

    /// Cancels an operation of which nothing has started, or a receive that no message has matched. Returns whether
    /// that succeeded; the operation then fails with [`OpError::Cancelled`], and has had no effect.
    pub fn cancel(&mut self, request: &Request) -> bool {
        self.cancel_id(self.request_id(request))
    }

    /// As [`cancel`](Self::cancel), by id.
    pub fn cancel_id(&mut self, id: RequestId) -> bool {
        let state = &mut self.engine.state;
        let is_cancelled =
            state.requests.resolve_id(id).is_some_and(|index| withdraw::cancel(state, index));
        if is_cancelled {
            state.record_change();
        }
        is_cancelled
    }

    /// Returns the id of an operation.
    #[inline]
    pub fn request_id(&self, request: &Request) -> RequestId {
        let requests = &self.engine.state.requests;
        requests.get(request).map_or_else(RequestId::default, |_| requests.get_id(request.index()))
    }

    /// Returns a handle that cancels this worker's operations from any thread.
    pub fn canceller(&self) -> Canceller {
        self.engine.state.requests.notifier.mailbox.create_canceller()
    }

    /// Gives an operation up, as every blocking call does after a timeout. Returns `None` if it has had no effect.
    ///
    /// That is always so for a receive: a message that it has matched returns to the unexpected queue, and its target
    /// is not accessed after the call, although it may have been written before. Any other operation that has started
    /// continues, and its request is returned. A send then continues from a copy, unless a peer's device may be reading
    /// its region. A put, get or batch continues with its memory.
    pub fn withdraw(&mut self, request: Request) -> Option<Request> {
        let engine = &mut self.engine;
        withdraw::deliver_mail(engine);
        let Some(kind) = engine.state.requests.get(&request).map(|entry| entry.kind) else {
            return Some(request);
        };
        engine.state.record_change();
        if kind == Kind::Receive {
            withdraw::withdraw_receive(engine, request.into_index(), None);
            withdraw::wait_for_withdrawn_reads(engine);
            return None;
        }
        if withdraw::cancel(&mut engine.state, request.index()) {
            engine.state.requests.free(request.into_index());
            return None;
        }
        withdraw::detach_send(engine, request.index());
        Some(request)
    }

    /// Converts one of this worker's requests to an integer, for other languages. The integer is the request's
    /// [id](Self::request_id), and 0 for a request that needs no wait.
    ///
    /// From then on, end this worker's receives with [`withdraw`](Self::withdraw) rather than by dropping them: a drop
    /// does not wait for a NIC or GPU that is writing the target.
    #[inline]
    pub fn export(&mut self, request: Request) -> u64 {
        self.engine.state.requests.export(request)
    }

    /// Reverses one call of [`export`](Self::export).
    #[inline]
    pub fn import(&mut self, number: u64) -> Option<Request> {
        self.engine.state.requests.import(number, false)
    }

    /// As [`export`](Self::export), for a claimed message.
    pub fn export_message(&mut self, message: Message) -> u64 {
        self.export(message.request)
    }

    /// Reverses one call of [`export_message`](Self::export_message).
    pub fn import_message(&mut self, number: u64) -> Option<Message> {
        let request = self.engine.state.requests.import(number, true)?;
        let envelope = self.engine.state.requests[request.index()].envelope();
        Some(Message { request, envelope, truncates: false })
    }

    /// Prepares to sleep on the worker's descriptor, in an event loop of the caller's. Returns `false` if there may be
    /// work already. Any other call on the worker ends the preparation.
    pub fn arm(&mut self) -> bool {
        let engine = &mut self.engine;
        engine.interfaces.force_full_poll();
        engine.state.timers.schedule_buffer_expiry();
        let had_mail = engine.state.requests.notifier.mailbox.has_mail();
        withdraw::deliver_mail(engine);
        !(std::mem::take(&mut engine.state.has_unreported_completions) || had_mail)
            && !progress::has_work(&engine.state)
            && !self.handlers.has_work(engine.state.requests.notifier.mailbox.activity())
            && engine.interfaces.arm(engine.state.timers.next_deadline())
    }

    /// Sleeps until there may be work, `timeout` expires, a [`Waker`] is used or a signal handler runs.
    pub fn sleep(&mut self, timeout: Option<Duration>) {
        if self.arm() {
            ucs::wait_readable(&*self, timeout);
        }
    }

    /// Returns a handle that ends the worker's current or next sleep, from any thread.
    pub fn waker(&self) -> Waker {
        self.engine.state.requests.notifier.mailbox.create_waker()
    }

    /// Returns whether the [`waker`](Self::waker) has been used since the last call.
    pub fn take_wakeup(&mut self) -> bool {
        self.engine.state.requests.notifier.mailbox.take_wakeup()
    }
}

#[cold]
fn create_foreign_request_failure() -> Failure {
    Failure::new(OpError::Invalid, "the request belongs to another worker")
}

impl Driver for Worker {
    fn with<T>(&mut self, call: impl FnOnce(&mut Worker) -> T) -> T {
        call(self)
    }

    fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        Worker::wait_until(self, timeout, ready)
    }

    #[inline]
    fn wait_for(&mut self, request: &Request, timeout: Option<Duration>) -> bool {
        self.is_done(request) || Worker::wait_for(self, request, timeout)
    }
}
