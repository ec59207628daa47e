//! The provider's interface, which combines parts that each own their state.
//!
//! - `data_path`: the connection table, the pool, and sending and receiving on the rings. `backoff`
//!   paces a consumer during a burst.
//! - `control`: the Unix sockets and their packets. `handshake` establishes a connection, and `peers`
//!   holds what the connections to one remote interface share.
//! - `schedule`: which progress calls poll the sockets.
//! - `connection`: the state of one endpoint. `import`: importing remote keys.

mod backoff;
mod connection;
mod control;
mod data_path;
mod handshake;
mod import;
mod peers;
mod schedule;

use std::os::fd::{AsFd, BorrowedFd};

use ucs::settings::Switch;
use ucs::{IntervalTimer, Result, Secret};
use uct_core::provider::{
    AcceptedTransfer, DrainStatus, EndpointId, Events, Import, Interface, InterfaceOptions,
    KeyToImport, PeerProcess, RmaDescriptor, Target, Token,
};
use uct_core::{ArmStatus, Capabilities, Direction, OpError};

use self::connection::ConnectionState;
use self::control::ControlPlane;
use self::data_path::DataPath;
use self::import::{ImportStatus, import_key};
use self::schedule::PollSchedule;
use crate::barrier;
use crate::cma::RemoteRegistration;
use crate::domain::MemfdTable;
use crate::packet::Packet;
use crate::segment::InterfaceSegment;

pub struct ShmInterface {
    data: DataPath,
    control: ControlPlane,
    schedule: PollSchedule,
    interval_timer: IntervalTimer,
    /// Whether the doorbell's sleep flag is set.
    is_armed: bool,
    /// The value of `UCT_SHM_CMA`.
    cma: Switch,
    notes: String,
}

impl ShmInterface {
    pub fn open(options: &InterfaceOptions<'_>, memfds: MemfdTable) -> Result<Self> {
        let (segment, segment_fd) = InterfaceSegment::create()?;
        let has_membarrier = barrier::register_process(options.settings)?;
        Ok(Self {
            data: DataPath::new(segment, has_membarrier),
            control: ControlPlane::open(options, segment_fd, memfds)?,
            schedule: PollSchedule::default(),
            interval_timer: IntervalTimer::default(),
            is_armed: false,
            cma: options.settings.switch(&crate::CMA)?,
            notes: barrier::describe_mode(has_membarrier, options.settings),
        })
    }

    /// Handles the doorbell, and polls the sockets and sweeps idle rings if that is due.
    #[inline(never)]
    fn progress_slow_path(&mut self, is_tick: bool) {
        let Self { data, control, schedule, .. } = self;
        if std::mem::take(&mut self.is_armed) {
            data.segment.doorbell().clear_sleep_flag();
        }
        if data.segment.doorbell().is_pending() {
            let segment = data.segment.clone();
            for index in segment.doorbell().drain() {
                match data.connections.get(index).map(|connection| &connection.state) {
                    // The client has begun to send, so its `ConnectConfirm` is in the socket.
                    Some(ConnectionState::AwaitingConfirm(_)) => {
                        control.receive_packets(data, index)
                    }
                    Some(ConnectionState::Open) => data.activate_ring(index),
                    _ => {}
                }
            }
        }
        if is_tick || schedule.is_poll_due() {
            schedule.record_poll();
            if control.poll_sockets(data) {
                schedule.force_poll();
            }
        }
        if is_tick && schedule.count_tick() {
            data.sweep_idle();
        }
    }

    #[inline]
    fn unblock_senders(&mut self) {
        if self.data.has_blocked_senders() && self.data.unblock_senders() {
            self.control.reset_retry_delay();
        }
    }
}

// SAFETY: a received message is released only by the next `progress` or `arm`, and unmapped only by
// `close`. Every transfer is complete when its call returns. An import checks the key's length
// against the memfd or against the owner's registration record.
unsafe impl Interface for ShmInterface {
    fn capabilities(&self) -> Capabilities {
        crate::CAPABILITIES
    }

    fn address(&self) -> Vec<u8> {
        self.control.resolver.local.encode()
    }

    fn notes(&self) -> String {
        self.notes.clone()
    }

    fn check_reachable(&self, address: &[u8]) -> Result<()> {
        self.control.resolver.resolve_peer(address).map(drop)
    }

    fn connect(&mut self, address: &[u8], secret: Secret) -> Result<(EndpointId, Vec<u8>)> {
        let index = self.control.start_connect(&mut self.data, address, secret)?;
        self.schedule.start_fast_polling();
        Ok((EndpointId(index as u32), Vec::new()))
    }

    fn close(&mut self, endpoint: EndpointId) -> DrainStatus {
        self.control.close_connection(&mut self.data, endpoint.0 as usize);
        DrainStatus::Drained
    }

    fn import(&mut self, endpoint: EndpointId, key: &KeyToImport<'_>) -> Result<Option<Import>> {
        let index = endpoint.0 as usize;
        match import_key(&mut self.data.connections[index], key, self.cma)? {
            ImportStatus::Complete(import) => return Ok(Some(import)),
            ImportStatus::SendRequest(token) => {
                self.control.send_packet(
                    &mut self.data,
                    index,
                    Packet::FdRequest(token),
                    Vec::new(),
                );
                self.schedule.start_fast_polling();
            }
            ImportStatus::Pending => {}
        }
        Ok(None)
    }

    fn attach(&mut self, endpoint: EndpointId) -> Option<PeerProcess> {
        let connection = self.data.connections.get(endpoint.0 as usize)?;
        let pid = connection.socket.as_ref()?.peer_pid().filter(|_| self.cma != Switch::No);
        Some(connection.channel.as_ref()?.describe_peer(pid))
    }

    #[inline]
    fn progress(&mut self, events: &mut Events<'_>) {
        self.schedule.count_call();
        let is_tick = self.interval_timer.poll_tick();
        if is_tick || self.data.segment.doorbell().is_pending() || self.schedule.is_poll_due() {
            self.progress_slow_path(is_tick);
        }
        self.unblock_senders();
        self.data.poll_rings(events);
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }

    fn arm(&mut self) -> ArmStatus {
        if self.data.has_unread_records() {
            return ArmStatus::Busy;
        }
        self.data.park_all_rings();
        self.unblock_senders();
        if self.data.has_active_rings() || !self.control.arm_retry_timer(&self.data) {
            return ArmStatus::Busy;
        }
        self.is_armed = true;
        self.schedule.force_poll();
        if self.data.segment.doorbell().set_sleep_flag() {
            ArmStatus::Armed
        } else {
            ArmStatus::Busy
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), OpError> {
        self.data.send(endpoint.0 as usize, id, header, payload)
    }

    #[inline(always)]
    fn send_packed(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<(), OpError> {
        self.data.send_packed(endpoint.0 as usize, id, capacity, pack)
    }

    unsafe fn put_inline(
        &mut self,
        _: EndpointId,
        target: Target,
        bytes: &[u8],
    ) -> Result<(), OpError> {
        let descriptor = RmaDescriptor {
            local: bytes.as_ptr() as u64,
            remote: target.address,
            len: bytes.len() as u64,
            ..RmaDescriptor::default()
        };
        // SAFETY: `target.key` is the handle of a live native import, which points to its
        // `RemoteRegistration`. The local range is the slice `bytes`.
        unsafe {
            (*(target.key as *const RemoteRegistration)).transfer(Direction::Put, &[descriptor])
        }
        .map(drop)
    }

    unsafe fn transfer(
        &mut self,
        _: EndpointId,
        direction: Direction,
        descriptors: &[RmaDescriptor],
        _: Token,
    ) -> Result<AcceptedTransfer, OpError> {
        let registration = descriptors[0].remote_key as *const RemoteRegistration;
        // SAFETY: `remote_key` is the handle of a live native import, which points to its
        // `RemoteRegistration`. `Interface::transfer` requires the local ranges to be valid.
        unsafe { (*registration).transfer(direction, descriptors) }
            .map(|count| AcceptedTransfer { count, pending: false })
    }

    fn flush(&mut self, _: EndpointId, _: Token) -> Result<bool, OpError> {
        // Transfers are complete when posted. Messages are in segments that the peer has mapped, and
        // that outlive this process.
        Ok(false)
    }
}
