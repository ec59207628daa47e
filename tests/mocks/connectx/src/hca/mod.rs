//! The mock hardware: the HCA's objects, and the thread that executes WQEs.
//!
//! - [`addressing`]: each HCA's LID, MAC and GIDs, and the routing of an address path
//! - [`memory`]: DMA to host memory, and mkey translation
//! - [`cq`], [`rq`], [`qp`]: CQs; receive queues and SRQs (RMPs); RC QPs, DCIs and DCTs
//! - [`events`]: delivery of completion events and asynchronous events
//! - [`wqe`]: the decoder of send WQEs
//! - [`requester`], [`responder`]: the two sides of the transport protocol
//! - [`placement`]: out-of-order data placement at the responder
//! - [`fabric`]: the Unix sockets between processes, and their wire format
//! - [`engine`]: the thread that polls the doorbells and the sockets

pub mod addressing;
pub mod cq;
mod engine;
pub mod events;
mod fabric;
pub mod memory;
mod placement;
pub mod qp;
mod requester;
mod responder;
pub mod rq;
pub mod wqe;

use std::cell::RefCell;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::{Deref, DerefMut, Index, IndexMut};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::switches::get_switches;
use addressing::HcaId;
use cq::{CQE_RESP_ERR, Cqe, syndrome};
use events::{EventType, raise_event};
use memory::{DmaBuffer, DmaRange};
use qp::{QpContext, QpState, RequesterState, SND_DBR};

/// The byte offset of the CQ doorbell register in a UAR page.
pub const CQ_DOORBELL_OFFSET: usize = 0x20;
/// The byte offsets of the two send doorbell (BlueFlame) registers in a UAR page.
pub const SEND_DOORBELL_OFFSETS: [usize; 2] = [0x800, 0x900];

/// The objects of one type, by object number. Indexing with an unknown number is a violation.
pub struct ObjectTable<T> {
    type_name: &'static str,
    pub objects: BTreeMap<u32, T>,
}

impl<T> ObjectTable<T> {
    fn new(type_name: &'static str) -> Self {
        Self { type_name, objects: BTreeMap::new() }
    }
}

impl<T> Index<u32> for ObjectTable<T> {
    type Output = T;
    fn index(&self, number: u32) -> &T {
        let object = self.objects.get(&number);
        object.unwrap_or_else(|| violation!("{} {number:#x} does not exist", self.type_name))
    }
}

impl<T> IndexMut<u32> for ObjectTable<T> {
    fn index_mut(&mut self, number: u32) -> &mut T {
        let object = self.objects.get_mut(&number);
        object.unwrap_or_else(|| violation!("{} {number:#x} does not exist", self.type_name))
    }
}

/// The hardware state of one process: the objects that it has created on any of the mock HCAs.
pub struct Hca {
    /// The HCA that each protection domain belongs to.
    pub pds: ObjectTable<HcaId>,
    /// The mkeys by mkey index, which is the upper 24 bits of an lkey or rkey.
    pub mkeys: ObjectTable<memory::Mkey>,
    pub umems: ObjectTable<memory::Umem>,
    pub uars: ObjectTable<DmaBuffer>,
    pub cqs: ObjectTable<cq::Cq>,
    pub rqs: ObjectTable<rq::ReceiveQueue>,
    pub qps: ObjectTable<qp::Qp>,
    /// The subscriptions to the port state changes of each HCA.
    pub port_subscriptions: Vec<(HcaId, events::Subscription)>,
    /// How many submitted commands had the opcode that the `refuse` switch names.
    pub fault_command_count: u64,
    /// Whether each HCA's port was down at the last periodic check.
    ports_down: Vec<bool>,
    fabric: fabric::Fabric,
    /// The lower 16 bits of the most recently allocated object number.
    last_object_index: u16,
    last_batch_id: u64,
    /// How many WQEs the requester has processed, which the `syndrome` switch is compared with.
    processed_wqe_count: u64,
    reorder_rng: placement::ReorderRng,
}

impl Hca {
    fn new() -> Self {
        let fabric = fabric::Fabric::join();
        std::thread::Builder::new()
            .name("connectx".into())
            .spawn(engine::run_engine)
            .unwrap_or_else(|error| violation!("cannot spawn the engine thread: {error}"));
        Self {
            pds: ObjectTable::new("PD"),
            mkeys: ObjectTable::new("mkey"),
            umems: ObjectTable::new("UMEM"),
            uars: ObjectTable::new("UAR"),
            cqs: ObjectTable::new("CQ"),
            rqs: ObjectTable::new("receive queue"),
            qps: ObjectTable::new("QP"),
            port_subscriptions: Vec::new(),
            fault_command_count: 0,
            ports_down: HcaId::list_all().map(HcaId::is_port_down).collect(),
            fabric,
            // A process that reuses an exited process's node id should not reuse its QP numbers.
            last_object_index: (std::process::id() as u16).wrapping_mul(0x9e37),
            last_batch_id: 0,
            processed_wqe_count: 0,
            reorder_rng: placement::ReorderRng(get_switches().reorder_seed.unwrap_or(0)),
        }
    }

    /// Inserts `object` and returns its 24-bit number, whose top byte is this process's node id.
    pub fn add_object<T>(
        &mut self,
        get_table: fn(&mut Self) -> &mut ObjectTable<T>,
        object: T,
    ) -> u32 {
        let ObjectTable { type_name, objects } = get_table(self);
        require!(objects.len() < 0xffff, "too many {type_name} objects: {}", objects.len());
        loop {
            self.last_object_index = self.last_object_index.wrapping_add(1);
            let number = u32::from(self.fabric.node_id) << 16 | u32::from(self.last_object_index);
            if let Entry::Vacant(entry) = get_table(self).objects.entry(number) {
                entry.insert(object);
                return number;
            }
        }
    }

    pub fn allocate_uar(&mut self) -> Uar {
        let buffer = DmaBuffer::new(4096);
        let page = buffer.as_range();
        Uar { page_id: self.add_object(|hca| &mut hca.uars, buffer), page }
    }

    /// Moves a QP to the error state, in which the engine thread flushes its WQEs.
    pub fn move_qp_to_error(&mut self, qpn: u32) {
        let qp = &mut self.qps[qpn];
        if std::mem::replace(&mut qp.context.state, QpState::Error) == QpState::Error {
            return;
        }
        (qp.requester.outstanding_batch, qp.requester.retry) = (None, None);
        if qp.rqn.is_some_and(|rqn| self.rqs[rqn].is_shared) {
            raise_event(&qp.subscriptions, EventType::LastWqeReached);
        }
    }

    /// Completes each WQE of a QP's own receive queue with a flush error. An SRQ is not flushed.
    fn flush_receive_queue(&mut self, qpn: u32) {
        let qp = &self.qps[qpn];
        let Some(rqn) = qp.rqn.filter(|rqn| !self.rqs[*rqn].is_shared) else { return };
        while let Some((wqe_counter, _)) = self.rqs[rqn].pop_wqe() {
            self.cqs[qp.receive_cqn].write_cqe(Cqe {
                opcode: CQE_RESP_ERR,
                syndrome: syndrome::WR_FLUSH_ERR,
                qpn,
                user_index: qp.user_index,
                wqe_counter,
                ..Cqe::default()
            });
        }
    }

    /// Moves a QP to the reset state.
    ///
    /// Unlike hardware, the mock also clears the send doorbell record. UCX leaves the old counter
    /// there, and the mock would read it at the next doorbell of any QP on the same UAR.
    pub fn reset_qp(&mut self, qpn: u32) {
        let qp = &mut self.qps[qpn];
        qp.context = QpContext::default();
        qp.requester = RequesterState::default();
        if let Some(sq) = &qp.sq {
            sq.doorbell_record.store_counter(SND_DBR, 0);
        }
        if let Some(rqn) = qp.rqn.filter(|rqn| !self.rqs[*rqn].is_shared) {
            self.rqs[rqn].reset();
        }
    }
}

/// A user access region: the page through which a driver rings doorbells.
pub struct Uar {
    pub page_id: u32,
    pub page: DmaRange,
}

static HCA: Mutex<Option<Hca>> = Mutex::new(None);

/// Exclusive access to the [`Hca`] of this process.
pub struct HcaGuard(MutexGuard<'static, Option<Hca>>);

/// Locks the hardware state. The first call in a process creates it and starts the engine thread.
pub fn lock_hca() -> HcaGuard {
    static FORK_HANDLERS: Once = Once::new();
    // SAFETY: the handlers stay callable, because a preloaded library is never unloaded.
    FORK_HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(lock_before_fork), Some(unlock_in_parent), Some(reset_in_child));
    });
    let mut guard = HCA
        .lock()
        .unwrap_or_else(|_| violation!("the mock HCA panicked while holding the HCA lock"));
    guard.get_or_insert_with(Hca::new);
    HcaGuard(guard)
}

impl Deref for HcaGuard {
    type Target = Hca;
    fn deref(&self) -> &Hca {
        self.0.as_ref().expect("lock_hca initializes the state")
    }
}

impl DerefMut for HcaGuard {
    fn deref_mut(&mut self) -> &mut Hca {
        self.0.as_mut().expect("lock_hca initializes the state")
    }
}

thread_local! {
    /// The HCA lock, which the forking thread holds across `fork`.
    static FORK_GUARD: RefCell<Option<MutexGuard<'static, Option<Hca>>>> =
        const { RefCell::new(None) };
}

extern "C" fn lock_before_fork() {
    FORK_GUARD.set(Some(HCA.lock().unwrap_or_else(PoisonError::into_inner)));
}

extern "C" fn unlock_in_parent() {
    FORK_GUARD.take();
}

/// Drops the inherited state, which closes the child's copies of the parent's sockets. The child's
/// next [`lock_hca`] creates a new state.
extern "C" fn reset_in_child() {
    if let Some(mut guard) = FORK_GUARD.take() {
        *guard = None;
    }
}
