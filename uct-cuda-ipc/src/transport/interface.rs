//! The provider's `Interface`: posts go to the copy queue, and progress reports their completions.
//!
//! The interface's *notes* are its human-readable parameters. They name its *IPC domain*, the GPUs whose memory it can
//! map: an NVLink fabric, or else this host.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use ucs::{Error, HostId, IntervalTimer, Reactor, Ready, Result, Secret};
use uct_core::provider::{
    AcceptedTransfer, ArmStatus, Direction, DrainStatus, EndpointId, Events, Import,
    IndexedTransfer, Interface, KeyToImport, RmaDescriptor, Target, Token,
};
use uct_core::{Capabilities, OpError};

use super::CAPABILITIES;
use super::address::{self, Address};
use super::endpoint::{self, Endpoint};
use super::liveness::{LivenessServer, PeerMonitor};
use super::queue::{CopyQueue, LaunchSequence};
use crate::domain::DomainState;
use crate::settings::Config;

/// An endpoint's id is the reactor token of its peer monitor. The id plus this value is that of its imports.
const IMPORT_TOKEN_BASE: u64 = 1 << 32;

/// The GPU cannot wake a sleeping thread without stalling its stream, so a thread with pending work sleeps on a
/// timer. Each sleep is this fraction of the time waited so far, which bounds the relative delay of a completion.
const BACKOFF_DIVISOR: u32 = 32;
const MIN_BACKOFF: Duration = Duration::from_micros(10);
const MAX_BACKOFF: Duration = Duration::from_millis(1);

const MAX_PENDING_OPERATIONS: usize = 1 << 16;

/// An endpoint event that the next progress call delivers.
#[derive(Clone, Copy)]
enum PendingEvent {
    Connected,
    Writable,
    Failed(OpError),
}

/// The `cuda_ipc` interface of one GPU.
pub struct GpuInterface {
    domain: Arc<DomainState>,
    config: Config,
    address: Address,
    notes: String,
    /// Created by the first connection, because it initializes CUDA and needs a context.
    queue: Option<CopyQueue>,
    endpoints: Slab<Endpoint>,
    /// The operations that await a completion, in the order of their launches.
    operations: VecDeque<(LaunchSequence, EndpointId, Token)>,
    pending_events: VecDeque<(EndpointId, PendingEvent)>,
    /// The endpoints that wait for the queue to advance.
    blocked_endpoints: Vec<EndpointId>,
    is_corked: bool,
    /// The endpoints with a pending import. While there is one, every progress call polls the reactor.
    importing_endpoints: Vec<EndpointId>,
    liveness_server: LivenessServer,
    reactor: Reactor,
    /// The buffer for the reactor's events.
    ready_events: Vec<Ready>,
    slow_path_timer: IntervalTimer,
    /// When the thread first slept since the queue last advanced.
    backoff_start: Option<Instant>,
}

impl GpuInterface {
    pub fn open(domain: Arc<DomainState>, config: Config, secret: Secret) -> Result<Self> {
        let reactor = Reactor::new()?;
        let (liveness_server, socket_name) = LivenessServer::listen(secret, &reactor)?;
        let fabric = config.open_nvml().and_then(|nvml| nvml.query_fabric(&domain.info.id));
        let notes = match &fabric {
            Ok(fabric) => format!(
                "IPC domain: fabric {:032x}, clique {} (from NVML)",
                u128::from_be_bytes(fabric.cluster),
                fabric.clique
            ),
            Err(reason) => format!("IPC domain: this host ({reason})"),
        };
        let address = Address {
            host: HostId::current()?,
            gpu: domain.info.id.clone(),
            is_gpu_certain: domain.info.is_id_certain,
            fabric: fabric.ok(),
            socket_name,
        };
        Ok(Self {
            domain,
            config,
            address,
            notes,
            queue: None,
            endpoints: Slab::new(),
            operations: VecDeque::with_capacity(1024),
            pending_events: VecDeque::new(),
            blocked_endpoints: Vec::new(),
            is_corked: false,
            importing_endpoints: Vec::new(),
            liveness_server,
            reactor,
            ready_events: Vec::new(),
            slow_path_timer: IntervalTimer::default(),
            backoff_start: None,
        })
    }

    /// Runs `post` on the queue. On success, records the operation of `token`. On `WouldBlock`, blocks the endpoint.
    #[inline]
    fn post_operation<T>(
        &mut self,
        id: EndpointId,
        token: Option<Token>,
        post: impl FnOnce(&mut CopyQueue) -> Result<T, OpError>,
    ) -> Result<T, OpError> {
        let queue = self.queue.as_mut().ok_or(OpError::Disconnected)?;
        let result = if self.operations.len() < MAX_PENDING_OPERATIONS {
            post(queue)
        } else {
            Err(OpError::WouldBlock)
        };
        let sequence = queue.posted_sequence();
        match result {
            Ok(_) => {
                self.endpoints[id.0 as usize].last_sequence = sequence;
                self.operations.extend(token.map(|token| (sequence, id, token)));
            }
            Err(OpError::WouldBlock) => self.block_endpoint(id),
            Err(_) => {}
        }
        result
    }

    fn block_endpoint(&mut self, id: EndpointId) {
        if !std::mem::replace(&mut self.endpoints[id.0 as usize].is_blocked, true) {
            self.blocked_endpoints.push(id);
        }
    }

    fn unblock_endpoints(&mut self) {
        for id in self.blocked_endpoints.drain(..) {
            self.endpoints[id.0 as usize].is_blocked = false;
            self.pending_events.push_back((id, PendingEvent::Writable));
        }
    }

    fn fail_endpoint(&mut self, id: EndpointId, error: OpError, reason: String) {
        let failure_reason = &mut self.endpoints[id.0 as usize].failure_reason;
        if failure_reason.is_none() {
            *failure_reason = Some(reason);
            self.pending_events.push_back((id, PendingEvent::Failed(error)));
        }
    }

    /// The part of progress that needs system calls or driver calls.
    #[cold]
    fn progress_slow_path(&mut self) {
        let mut ready_events = std::mem::take(&mut self.ready_events);
        self.reactor.poll(&mut ready_events);
        for &Ready { token, .. } in &ready_events {
            let id = EndpointId(token as u32);
            if LivenessServer::handles_token(token) {
                self.liveness_server.handle_event(token, &mut self.reactor);
            } else if token >= IMPORT_TOKEN_BASE {
                self.endpoints[id.0 as usize].deregister_pending_imports(self.reactor.poller());
                self.importing_endpoints.retain(|&other| other != id);
                self.pending_events.push_back((id, PendingEvent::Writable));
            } else if let Some(monitor) = self.endpoints[id.0 as usize].monitor.take() {
                let error = monitor.stop(self.reactor.poller());
                self.fail_endpoint(id, error, error.to_string());
            }
        }
        if !ready_events.is_empty() {
            self.slow_path_timer.force_tick();
        }
        self.ready_events = ready_events;

        let Some(queue) = self.queue.as_mut().filter(|queue| !queue.is_idle()) else { return };
        queue.query_stream();
        if let Some(error) = queue.error() {
            let ids: Vec<_> = self.endpoints.iter().map(|(id, _)| EndpointId(id as u32)).collect();
            for id in ids {
                self.fail_endpoint(id, OpError::Device, format!("{}: {error}", self.domain.name()));
            }
        }
    }

    fn report_completions(&mut self, events: &mut Events<'_>) {
        let Some(queue) = &mut self.queue else { return };
        let previous_state =
            (queue.completed_sequence(), queue.launched_sequence(), self.operations.len());
        queue.end_burst();
        queue.poll_completions();
        while events.remaining() > 0
            && let Some((_, id, token)) = self
                .operations
                .pop_front_if(|(sequence, ..)| *sequence <= queue.completed_sequence())
        {
            events.completed(id, token, Ok(0));
        }
        if previous_state
            != (queue.completed_sequence(), queue.launched_sequence(), self.operations.len())
        {
            self.backoff_start = None;
            self.unblock_endpoints();
        }
    }
}

// SAFETY: an operation completes only after the stream has written the sequence number that follows its copy, and
// `close` waits for that write or returns `Unknown`. A failure reason lives until its endpoint is closed. Every
// import is checked against the length of its allocation.
unsafe impl Interface for GpuInterface {
    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    fn address(&self) -> Vec<u8> {
        address::FORMAT.encode(&self.address)
    }

    fn notes(&self) -> String {
        self.notes.clone()
    }

    fn check_reachable(&self, address: &[u8]) -> Result<()> {
        self.address.check_reachable(&address::FORMAT.decode(address)?, &self.domain, &self.config)
    }

    fn connect(&mut self, address: &[u8], secret: Secret) -> Result<(EndpointId, Vec<u8>)> {
        let peer: Address = address::FORMAT.decode(address)?;
        self.address.check_reachable(&peer, &self.domain, &self.config)?;
        match self.queue.as_ref().map(CopyQueue::error) {
            None => {
                let active = self.domain.activate()?.clone();
                self.queue = Some(CopyQueue::new(active, self.config.multiprocessor_limit)?);
            }
            Some(Some(error)) => return Err(Error::from(error).with_context(self.domain.name())),
            Some(None) => {}
        }
        let id = EndpointId(self.endpoints.vacant_key() as u32);
        let start_monitor =
            || PeerMonitor::start(&peer.socket_name, secret, self.reactor.poller(), id.0.into());
        let monitor = (peer.host == self.address.host).then(start_monitor).transpose()?;
        self.endpoints.insert(Endpoint::new(monitor));
        self.pending_events.push_back((id, PendingEvent::Connected));
        Ok((id, Vec::new()))
    }

    fn close(&mut self, id: EndpointId) -> DrainStatus {
        let mut endpoint = self.endpoints.remove(id.0 as usize);
        endpoint.deregister_pending_imports(self.reactor.poller());
        if let Some(monitor) = endpoint.monitor.take() {
            monitor.stop(self.reactor.poller());
        }
        self.operations.retain(|&(_, other, _)| other != id);
        self.pending_events.retain(|&(other, _)| other != id);
        self.blocked_endpoints.retain(|&other| other != id);
        self.importing_endpoints.retain(|&other| other != id);
        self.unblock_endpoints();
        let Some(queue) = &mut self.queue else { return DrainStatus::Drained };
        if queue.drain(endpoint.last_sequence) {
            return DrainStatus::Drained;
        }
        endpoint.live_mappings().for_each(|mapping| queue.retain_until_complete(mapping));
        DrainStatus::Unknown
    }

    fn import(&mut self, id: EndpointId, key: &KeyToImport<'_>) -> Result<Option<Import>> {
        let gpu = self.queue.as_ref().ok_or(OpError::Disconnected)?.gpu();
        let token = IMPORT_TOKEN_BASE + u64::from(id.0);
        let result =
            self.endpoints[id.0 as usize].import_key(gpu, key, self.reactor.poller(), token);
        self.importing_endpoints.retain(|&other| other != id);
        if matches!(result, Ok(None)) {
            self.importing_endpoints.push(id);
        }
        result
    }

    fn progress(&mut self, events: &mut Events<'_>) {
        self.is_corked = false;
        self.report_completions(events);
        if self.slow_path_timer.poll_tick() || !self.importing_endpoints.is_empty() {
            self.progress_slow_path();
        }
        while events.remaining() > 0
            && let Some((id, event)) = self.pending_events.pop_front()
        {
            match event {
                PendingEvent::Connected => events.connected(id),
                PendingEvent::Writable => events.writable(id),
                PendingEvent::Failed(error) => {
                    let reason =
                        self.endpoints[id.0 as usize].failure_reason.as_deref().unwrap_or_default();
                    // SAFETY: the reason is set once, and lives until the endpoint is closed.
                    unsafe { events.failed(id, error, reason) };
                }
            }
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.reactor.as_fd()
    }

    fn arm(&mut self) -> ArmStatus {
        self.uncork();
        self.slow_path_timer.force_tick();
        let has_completion = |queue: &CopyQueue| {
            self.operations
                .front()
                .is_some_and(|(sequence, ..)| *sequence <= queue.completed_sequence())
        };
        if !self.pending_events.is_empty() || self.queue.as_ref().is_some_and(has_completion) {
            return ArmStatus::Busy;
        }
        if !self.endpoints.is_empty() && self.queue.as_ref().is_some_and(|queue| !queue.is_idle()) {
            let elapsed = self.backoff_start.get_or_insert_with(Instant::now).elapsed();
            self.reactor.wake_within((elapsed / BACKOFF_DIVISOR).clamp(MIN_BACKOFF, MAX_BACKOFF));
        }
        if self.reactor.can_block() { ArmStatus::Armed } else { ArmStatus::Busy }
    }

    unsafe fn transfer(
        &mut self,
        id: EndpointId,
        direction: Direction,
        descriptors: &[RmaDescriptor],
        token: Token,
    ) -> Result<AcceptedTransfer, OpError> {
        let is_corked = self.is_corked;
        // SAFETY: the core keeps the memory valid until the completion, which follows the launch.
        let post =
            |queue: &mut CopyQueue| unsafe { queue.post_copies(direction, descriptors, is_corked) };
        Ok(AcceptedTransfer { count: self.post_operation(id, Some(token), post)?, pending: true })
    }

    unsafe fn transfer_indexed(
        &mut self,
        id: EndpointId,
        direction: Direction,
        transfer: &IndexedTransfer<'_>,
        token: Token,
    ) -> Result<(), OpError> {
        // SAFETY: the core keeps the blocks valid until the completion, which follows the launch.
        self.post_operation(id, Some(token), |queue| unsafe {
            queue.post_indexed(direction, transfer)
        })
    }

    unsafe fn signal(&mut self, id: EndpointId, counter: Target) -> Result<(), OpError> {
        // SAFETY: the core has checked that the counter is an aligned word of this live import.
        self.post_operation(id, None, |queue| unsafe {
            queue.post_signal(counter.address, endpoint::retain_mapping(counter.key))
        })
    }

    fn fence(&mut self, _: EndpointId) -> Result<(), OpError> {
        if let Some(queue) = &mut self.queue {
            queue.launch_pending();
        }
        Ok(())
    }

    fn flush(&mut self, id: EndpointId, token: Token) -> Result<bool, OpError> {
        let last_sequence = self.endpoints[id.0 as usize].last_sequence;
        if self.operations.is_empty()
            && self.queue.as_ref().is_none_or(|queue| queue.completed_sequence() >= last_sequence)
        {
            return Ok(false);
        }
        self.post_operation(id, Some(token), |_| Ok(true))
    }

    fn cork(&mut self) {
        self.is_corked = true;
    }

    fn uncork(&mut self) {
        self.is_corked = false;
        if let Some(queue) = &mut self.queue {
            queue.launch_pending();
        }
    }

    fn is_sent(&mut self, id: EndpointId) -> bool {
        let last_sequence = self.endpoints[id.0 as usize].last_sequence;
        let is_sent =
            self.queue.as_ref().is_none_or(|queue| queue.launched_sequence() >= last_sequence);
        if !is_sent {
            self.block_endpoint(id);
        }
        is_sent
    }
}
