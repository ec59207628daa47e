//! The state of an interface's endpoints: connection state, admission of posts, pending queues and closing.
//!
//! An *incarnation* is the random id of one opened memory domain. It distinguishes a peer from a restarted process at
//! the same address.

use std::collections::VecDeque;
use std::time::Instant;

use ucs::Secret;

use super::MAX_OUTSTANDING;
use super::bounce::{BouncePool, MAX_BOUNCE_BUFFERS};
use super::event::Endpoint;
use super::operations::{CompletionMode, OperationTable, PendingEvent};
use super::step::{EndpointContext, Step};
use crate::abi::ProviderInterface;
use crate::emulation::Emulation;
use crate::handle_table::{Handle, HandleTable};
use crate::memory::KeepAlive;
use crate::provider::{EndpointId, Token};
use crate::{Buffer, Domain, OpError, Resource};

/// The state of one endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ConnectionState {
    /// The provider's endpoint id is not in use.
    #[default]
    Free,
    /// The endpoint has produced its address (the offer), and waits for the peer endpoint's (the answer).
    AwaitingAnswer,
    /// The endpoint waits for the provider's `Connected` event.
    Connecting,
    /// The endpoint accepts operations.
    Open,
    /// The endpoint has rejected an emulated request, and waits for the peer to close the connection.
    RequestRejected,
    /// The endpoint has failed, and is closed at the end of the current or next progress call.
    Closing,
}

/// The core's state for one endpoint.
#[derive(Default)]
pub(super) struct EndpointState {
    /// The incarnation id of the peer's domain.
    pub peer_incarnation: u64,
    pub state: ConnectionState,
    /// Whether a post has returned `WouldBlock` since the last `Writable` event.
    needs_writable_event: bool,
    /// The number of operations whose completion has not been dispatched.
    operation_count: u32,
    bounce_buffer_count: u16,
    /// The steps that wait for send resources, in order. Each one holds a pending count of its operation.
    pending_queue: VecDeque<(Token, Step<'static>)>,
    emulation: Emulation,
}

impl EndpointState {
    #[inline]
    fn can_start_operation(&self) -> bool {
        self.state == ConnectionState::Open && self.operation_count < MAX_OUTSTANDING as u32
    }
}

/// Executes and queues the steps of all operations on one interface.
pub(super) struct Engine {
    /// This field is declared first, so that the provider stops using memory before `operations` releases that memory.
    pub provider: ProviderInterface,
    /// The endpoints, indexed by the provider's ids. An entry is ready while posts can go directly to the provider.
    endpoints: HandleTable<EndpointState>,
    pub operations: OperationTable,
    /// The endpoints that wait to be closed, each with its error and reason.
    failed_endpoints: Vec<(Endpoint, OpError, String)>,
    pub flush_deadlines: Vec<(Instant, Token)>,
    bounce_pool: BouncePool,
    pub domain: Domain,
    pub resource: Resource,
    /// The secret that a peer must present to connect to this interface.
    pub secret: Secret,
}

impl Engine {
    pub fn new(
        provider: ProviderInterface,
        domain: Domain,
        resource: Resource,
        secret: Secret,
    ) -> Self {
        Self {
            provider,
            endpoints: HandleTable::default(),
            operations: OperationTable::default(),
            failed_endpoints: Vec::new(),
            flush_deadlines: Vec::new(),
            bounce_pool: BouncePool::default(),
            domain,
            resource,
            secret,
        }
    }

    /// Adds the endpoint `id` that the provider has created.
    pub fn add_endpoint(
        &mut self,
        id: EndpointId,
        peer_incarnation: u64,
        state: ConnectionState,
    ) -> Endpoint {
        let entry = EndpointState { peer_incarnation, state, ..EndpointState::default() };
        let endpoint = Endpoint(self.endpoints.insert_at(id.0 as usize, entry));
        self.update_readiness(endpoint);
        endpoint
    }

    /// Returns the state of `endpoint`, or `None` if it has been closed.
    #[inline]
    pub fn get_endpoint(&mut self, endpoint: Endpoint) -> Option<&mut EndpointState> {
        self.endpoints.get_mut(endpoint.0)
    }

    /// Returns the handle and the connection state of the provider's endpoint `id`.
    #[inline]
    pub fn lookup(&self, id: EndpointId) -> (Endpoint, ConnectionState) {
        match self.endpoints.entry_at(id.0 as usize) {
            Some((handle, entry)) => (Endpoint(handle), entry.state),
            None => (Endpoint(Handle::NULL), ConnectionState::Free),
        }
    }

    /// Returns whether `endpoint` is open, and has no queued work that a new post would have to follow.
    #[inline]
    pub fn is_ready(&self, endpoint: Endpoint) -> bool {
        self.endpoints.is_ready(endpoint.0)
    }

    /// Borrows what a step needs to run on `endpoint`, which must be live.
    #[inline]
    pub fn get_context(&mut self, endpoint: Endpoint) -> EndpointContext<'_> {
        EndpointContext {
            endpoint: endpoint.id(),
            provider: &mut self.provider,
            operations: &mut self.operations,
            domain: &self.domain,
            emulation: &mut self.endpoints[endpoint.index()].emulation,
        }
    }

    /// Runs `post` if `endpoint` is ready, and returns `WouldBlock` otherwise. Such a post is never queued.
    #[inline]
    pub fn post_immediately<R>(
        &mut self,
        endpoint: Endpoint,
        post: impl FnOnce(&mut Self) -> Result<R, OpError>,
    ) -> Result<R, OpError> {
        let result = if self.is_ready(endpoint) { post(self) } else { Err(OpError::WouldBlock) };
        result.map_err(|error| self.reject_post(endpoint, error))
    }

    /// Returns the error for a post that failed with `error`. After `WouldBlock`, a `Writable` event will follow.
    #[cold]
    pub fn reject_post(&mut self, endpoint: Endpoint, error: OpError) -> OpError {
        use ConnectionState::{Closing, RequestRejected};
        match self.get_endpoint(endpoint) {
            Some(EndpointState { state: RequestRejected | Closing, .. }) | None => {
                OpError::Disconnected
            }
            Some(entry) => {
                entry.needs_writable_event |= error == OpError::WouldBlock;
                error
            }
        }
    }

    /// Starts an operation, which the caller must then [commit](Self::commit_operation) or
    /// [discard](Self::discard_operation).
    #[inline]
    pub fn start_operation(
        &mut self,
        endpoint: Endpoint,
        mode: CompletionMode,
    ) -> Result<Token, OpError> {
        match self.get_endpoint(endpoint) {
            Some(entry) if entry.can_start_operation() => {
                Ok(self.force_start_operation(endpoint, mode))
            }
            _ => Err(self.reject_post(endpoint, OpError::WouldBlock)),
        }
    }

    /// Starts an operation that must not be rejected, even above `MAX_OUTSTANDING`. `endpoint` must be live.
    #[inline]
    pub fn force_start_operation(&mut self, endpoint: Endpoint, mode: CompletionMode) -> Token {
        self.endpoints[endpoint.index()].operation_count += 1;
        self.operations.allocate(endpoint, mode)
    }

    /// Frees an uncommitted operation that the provider has rejected, and reports no completion for it.
    pub fn discard_operation(&mut self, op: Token) {
        self.endpoints[self.operations[op].endpoint.index()].operation_count -= 1;
        self.operations[op].pending_count = 0;
        self.operations.release(op);
    }

    /// Executes the next step of `op` now if possible, and appends it to the pending queue otherwise.
    #[inline]
    pub fn submit_step(&mut self, endpoint: Endpoint, op: Token, mut step: Step<'_>) {
        let result = if self.is_ready(endpoint) {
            self.get_context(endpoint).execute_step(&mut step, op)
        } else {
            Err(OpError::WouldBlock)
        };
        match result {
            Ok(()) if self.endpoints[endpoint.index()].emulation.is_sending() => {
                self.progress_pending(endpoint)
            }
            Ok(()) => {}
            Err(error) => self.queue_or_fail_step(endpoint, op, step, error),
        }
    }

    #[cold]
    fn queue_or_fail_step(
        &mut self,
        endpoint: Endpoint,
        op: Token,
        step: Step<'_>,
        error: OpError,
    ) {
        // A failed step keeps this pending count until its endpoint is closed.
        self.operations.add_pending(op);
        if error != OpError::WouldBlock {
            self.operations[op].started = true;
            return self.fail_endpoint(endpoint, error, "posting an operation failed");
        }
        self.endpoints[endpoint.index()].pending_queue.push_back((op, step.into_owned()));
        self.endpoints.set_ready(endpoint.0, false);
    }

    /// Ends the posting of `op`, which then owns `buffer`. If `op` is still outstanding, `add_keep_alives` is called to
    /// store references to the regions and keys that `op` uses.
    #[inline]
    pub fn commit_operation(
        &mut self,
        op: Token,
        buffer: Option<Buffer>,
        add_keep_alives: impl FnOnce(&mut Vec<KeepAlive>),
    ) {
        let operation = &mut self.operations[op];
        operation.buffer = buffer;
        if operation.pending_count > 1 {
            add_keep_alives(&mut operation.keep_alives);
        }
        self.operations.finish_pending(op);
    }

    /// Frees the finished operation `op`, which lets its endpoint start another one.
    #[inline]
    pub fn release_operation(&mut self, op: Token) {
        let endpoint = self.operations[op].endpoint;
        self.operations.release(op);
        if !self.flush_deadlines.is_empty() {
            self.flush_deadlines.retain(|(_, flush_op)| *flush_op != op);
        }
        if let Some(entry) = self.get_endpoint(endpoint) {
            entry.operation_count -= 1;
            self.report_writable(endpoint);
        }
    }

    /// Sends the emulation's replies on `endpoint`, and then executes its pending queue until a step would block.
    pub fn progress_pending(&mut self, endpoint: Endpoint) {
        let EndpointState { pending_queue, emulation, state, .. } =
            &mut self.endpoints[endpoint.index()];
        if matches!(state, ConnectionState::Open | ConnectionState::RequestRejected) {
            if emulation.has_rejected_request() {
                *state = ConnectionState::RequestRejected;
            }
            let mut context = EndpointContext {
                endpoint: endpoint.id(),
                provider: &mut self.provider,
                operations: &mut self.operations,
                domain: &self.domain,
                emulation,
            };
            let result = context.send_replies().and_then(|()| {
                while let Some((op, step)) = pending_queue.front_mut() {
                    context.execute_step(step, *op)?;
                    context.operations.finish_pending(*op);
                    pending_queue.pop_front();
                }
                context.finish_outbound()
            });
            if let Err(error) = result
                && error != OpError::WouldBlock
            {
                if let Some((op, _)) = pending_queue.front() {
                    self.operations[*op].started = true;
                }
                self.fail_endpoint(endpoint, error, "executing a queued operation failed");
            }
        }
        self.update_readiness(endpoint);
    }

    fn update_readiness(&mut self, endpoint: Endpoint) {
        let entry = &self.endpoints[endpoint.index()];
        let is_ready = entry.state == ConnectionState::Open
            && entry.pending_queue.is_empty()
            && !entry.emulation.is_sending();
        self.endpoints.set_ready(endpoint.0, is_ready);
        if is_ready {
            self.report_writable(endpoint);
        }
    }

    /// Queues a `Writable` event if a post on `endpoint` has returned `WouldBlock`.
    #[inline]
    fn report_writable(&mut self, endpoint: Endpoint) {
        if std::mem::take(&mut self.endpoints[endpoint.index()].needs_writable_event) {
            self.operations.pending_events.push_back(PendingEvent::Writable(endpoint));
        }
    }

    /// Cancels the queued operation with the caller's `token`. Returns `false` if there is none, or if it has started.
    pub fn cancel_operation(&mut self, endpoint: Endpoint, token: u64) -> bool {
        let Some(entry) = self.endpoints.get_mut(endpoint.0) else { return false };
        let operations = &mut self.operations;
        let is_cancellable =
            |op: &Token| !operations[*op].started && operations[*op].mode.token() == Some(token);
        let Some(op) = entry.pending_queue.iter().map(|(op, _)| *op).find(is_cancellable) else {
            return false;
        };
        entry.pending_queue.retain(|(step_op, _)| *step_op != op);
        operations[op].pending_count = 1;
        operations.finish_pending_with(op, Err(OpError::Cancelled));
        self.progress_pending(endpoint);
        true
    }

    /// Applies `translate` to the local address and remaining length of each large message with the caller's `token`.
    pub fn relocate_payloads(
        &mut self,
        endpoint: Endpoint,
        token: u64,
        translate: impl Fn(&mut u64, u64),
    ) {
        let Some(entry) = self.endpoints.get_mut(endpoint.0) else { return };
        let relocate = |op: Token, address: &mut u64, len: u64| {
            if self.operations[op].mode.token() == Some(token) {
                translate(address, len);
            }
        };
        for (op, step) in &mut entry.pending_queue {
            if let Step::LargeMessage { address, len, .. } = step {
                relocate(*op, address, *len);
            }
        }
        entry.emulation.visit_local_payloads(relocate);
    }

    pub fn get_emulated_bytes(&self, endpoint: Endpoint) -> u64 {
        self.endpoints.get(endpoint.0).map_or(0, |entry| entry.emulation.emulated_bytes())
    }

    /// Takes a bounce buffer from the pool, if `endpoint` can start an operation and is below its limit of buffers.
    pub fn acquire_bounce_buffer(&mut self, endpoint: Endpoint) -> Result<Buffer, OpError> {
        match self.get_endpoint(endpoint) {
            Some(entry)
                if entry.can_start_operation()
                    && entry.bounce_buffer_count < MAX_BOUNCE_BUFFERS =>
            {
                Ok(self.bounce_pool.acquire(&self.domain))
            }
            _ => Err(self.reject_post(endpoint, OpError::WouldBlock)),
        }
    }

    /// Counts a bounce buffer that an accepted operation now owns against the limit of `endpoint`.
    pub fn count_bounce_buffer(&mut self, endpoint: Endpoint) {
        self.endpoints[endpoint.index()].bounce_buffer_count += 1;
    }

    /// Returns the bounce buffer of a completed operation on `endpoint` to the pool.
    pub fn release_bounce_buffer(&mut self, endpoint: Endpoint, buffer: Buffer) {
        if let Some(entry) = self.get_endpoint(endpoint) {
            entry.bounce_buffer_count -= 1;
            self.report_writable(endpoint);
        }
        self.release_uncounted_bounce_buffer(buffer);
    }

    /// Returns a bounce buffer that counts against no endpoint to the pool.
    pub fn release_uncounted_bounce_buffer(&mut self, buffer: Buffer) {
        self.bounce_pool.release(buffer, self.provider.capabilities.features);
    }

    /// Marks `endpoint` as failed. Closing is deferred to [`reap`](Self::reap), because a handler may be reading one of
    /// the endpoint's messages.
    #[cold]
    pub fn fail_endpoint(&mut self, endpoint: Endpoint, error: OpError, reason: &str) {
        let Some(entry) = self.get_endpoint(endpoint) else { return };
        let (error, reason) = match std::mem::replace(&mut entry.state, ConnectionState::Closing) {
            ConnectionState::Closing => return,
            ConnectionState::RequestRejected => {
                (OpError::AccessDenied, "the peer requested an access that its key does not permit")
            }
            _ => (error, reason),
        };
        self.endpoints.set_ready(endpoint.0, false);
        self.failed_endpoints.push((endpoint, error, reason.into()));
    }

    #[cold]
    pub fn fail_all_endpoints(&mut self, error: OpError, reason: &str) {
        let handles: Vec<_> = self.endpoints.iter().map(|(handle, _)| handle).collect();
        for handle in handles {
            self.fail_endpoint(Endpoint(handle), error, reason);
        }
    }

    /// Returns whether a progress call has work besides the provider's events.
    #[inline]
    pub fn has_deferred_work(&self) -> bool {
        self.has_pending_events() || !self.flush_deadlines.is_empty()
    }

    /// Returns whether the next progress call has an event to dispatch or an endpoint to close.
    #[inline]
    pub fn has_pending_events(&self) -> bool {
        !self.operations.pending_events.is_empty() || !self.failed_endpoints.is_empty()
    }

    /// Closes the failed endpoints, and expires flush timeouts. This invalidates the bytes of the provider's events.
    #[inline]
    pub fn reap(&mut self) {
        if !self.failed_endpoints.is_empty() || !self.flush_deadlines.is_empty() {
            self.close_failed_endpoints();
            self.expire_flushes();
        }
    }

    fn close_failed_endpoints(&mut self) {
        for (endpoint, error, reason) in self.failed_endpoints.drain(..) {
            tracing::debug!(
                ?endpoint,
                "closing an endpoint of {}: {error}: {reason}",
                self.resource
            );
            let drain_status = self.provider.close(endpoint.id());
            self.endpoints.remove(endpoint.0);
            self.operations.fail_all(endpoint, error, drain_status);
            self.operations.pending_events.push_back(PendingEvent::Closed(endpoint, error, reason));
        }
    }

    fn expire_flushes(&mut self) {
        let now = Instant::now();
        for (_, op) in self.flush_deadlines.extract_if(.., |(deadline, _)| *deadline <= now) {
            let flush = &mut self.operations[op];
            if let (CompletionMode::Report(token), 1..) = (flush.mode, flush.pending_count) {
                // The operation stays allocated until the provider has completed it.
                flush.mode = CompletionMode::Silent;
                let event = PendingEvent::FlushTimedOut(flush.endpoint, token);
                self.operations.pending_events.push_back(event);
            }
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.provider.uncork();
        self.fail_all_endpoints(OpError::Aborted, "the interface was dropped");
        self.close_failed_endpoints();
    }
}
