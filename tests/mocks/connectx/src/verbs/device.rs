//! The device list, device contexts, device attributes and asynchronous events.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::sync::{Arc, OnceLock};

use zerocopy::FromZeros;

use super::{cq, port, receive, send};
use crate::devx::queries::{LOG_MAX_CQ_SIZE, LOG_MAX_RD_ATOMIC, LOG_MAX_WQ_SIZE};
use crate::fail_with;
use crate::hca::addressing::HcaId;
use crate::hca::events::{EventChannel, EventType, Subscription};
use crate::hca::{Uar, lock_hca};
use crate::switches::{AtomicSupport, get_switches};

/// The maximum number of scatter/gather entries in a work request.
pub const MAX_SGE: u32 = 30;

/// `struct ibv_device`, followed by the mock's state.
#[repr(C)]
pub struct IbvDevice {
    ops: [usize; 2],
    node_type: c_int,
    transport_type: c_int,
    name: [u8; 64],
    dev_name: [u8; 64],
    dev_path: [u8; 256],
    ibdev_path: [u8; 256],
    hca_id: HcaId,
}

/// Returns `text` as a NUL-padded C character array.
fn to_char_array<const N: usize>(text: &str) -> [u8; N] {
    require!(text.len() < N, "`{text}` does not fit in a C string of {N} bytes");
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

impl IbvDevice {
    fn new(hca_id: HcaId) -> Self {
        let (name, run_directory) = (hca_id.device_name(), get_switches().run_directory.display());
        Self {
            ops: [0; 2],
            node_type: 1,      // IBV_NODE_CA
            transport_type: 0, // IBV_TRANSPORT_IB
            name: to_char_array(&name),
            dev_name: to_char_array(&format!("uverbs{}", hca_id.0)),
            dev_path: to_char_array(""),
            ibdev_path: to_char_array(&format!("{run_directory}/pci/infiniband/{name}")),
            hca_id,
        }
    }
}

/// Returns the null-terminated device list, which is allocated once and never freed.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(
    device_count: Option<&mut c_int>,
) -> *const Option<&'static IbvDevice> {
    static DEVICES: OnceLock<Vec<Option<&IbvDevice>>> = OnceLock::new();
    let leak_device = |hca_id| Some(&*Box::leak(Box::new(IbvDevice::new(hca_id))));
    let devices =
        DEVICES.get_or_init(|| HcaId::list_all().map(leak_device).chain([None]).collect());
    if let Some(device_count) = device_count {
        *device_count = devices.len() as c_int - 1;
    }
    devices.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list() {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &IbvDevice) -> *const c_char {
    device.name.as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: &IbvDevice) -> u64 {
    u64::from_ne_bytes(device.hca_id.guid())
}

/// Returns -1, because a mock HCA has no kernel device index.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index() -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

/// Returns `IBV_FORK_UNNEEDED`.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    2
}

/// `struct ibv_context`, followed by the mock's state from `hca_id` on.
#[repr(C)]
pub struct IbvContext {
    device: &'static IbvDevice,
    ops: [usize; 32],
    cmd_fd: c_int,
    async_fd: c_int,
    num_comp_vectors: c_int,
    mutex: [u64; size_of::<libc::pthread_mutex_t>() / 8],
    abi_compat: usize,
    pub hca_id: HcaId,
    pub has_devx: bool,
    /// The UAR that all verbs QPs and CQs of this context share.
    pub uar: Uar,
    pub async_events: Arc<EventChannel>,
}

/// `struct verbs_context`, which the inline functions of `verbs.h` derive from the `ibv_context`.
#[repr(C)]
struct VerbsContext {
    ops: [usize; 39],
    size: usize,
    context: IbvContext,
}

/// An asynchronous event's cookie holds the `ibv_event_type` below this bit. The bits above hold
/// the QP number, which is 0 for a port event.
pub const COOKIE_QPN_SHIFT: u32 = 8;
const IBV_EVENT_PORT_ACTIVE: u64 = 9;

fn open_context(device: &'static IbvDevice, has_devx: bool) -> Option<*mut IbvContext> {
    let (async_events, mut hca) = (EventChannel::new()?, lock_hca());
    // When the port goes down, the engine adds 1 to the cookie, which gives `IBV_EVENT_PORT_ERR`.
    let subscription =
        Subscription::new(EventType::PortChange as u16, &async_events, IBV_EVENT_PORT_ACTIVE);
    hca.port_subscriptions.push((device.hca_id, subscription));
    let mut context = IbvContext {
        device,
        ops: [0; _],
        cmd_fd: -1,
        async_fd: async_events.fd(),
        num_comp_vectors: 1,
        mutex: [0; _],
        abi_compat: usize::MAX, // __VERBS_ABI_IS_EXTENDED
        hca_id: device.hca_id,
        has_devx,
        uar: hca.allocate_uar(),
        async_events,
    };
    // The indices are the positions of these functions in `struct ibv_context_ops`.
    context.ops[11] = cq::poll_cq as *const () as usize;
    context.ops[12] = cq::req_notify_cq as *const () as usize;
    context.ops[20] = receive::post_srq_recv as *const () as usize;
    context.ops[25] = send::post_send as *const () as usize;
    context.ops[26] = receive::post_recv as *const () as usize;
    let size = offset_of!(VerbsContext, context) + offset_of!(IbvContext, hca_id);
    let mut verbs_context = Box::new(VerbsContext { ops: [0; _], size, context });
    verbs_context.ops[0] = port::ibv_query_port as *const () as usize;
    Some(Box::into_raw(verbs_context).wrapping_byte_add(offset_of!(VerbsContext, context)).cast())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: &'static IbvDevice) -> *mut IbvContext {
    open_context(device, false).unwrap_or_default()
}

/// `flags` is the first field of `struct mlx5dv_context_attr`.
#[unsafe(no_mangle)]
extern "C" fn mlx5dv_open_device(
    device: &'static IbvDevice,
    flags: Option<&u32>,
) -> *mut IbvContext {
    const CONTEXT_FLAGS_DEVX: u32 = 1;
    let requests_devx = flags.is_some_and(|flags| flags & CONTEXT_FLAGS_DEVX != 0);
    if requests_devx && !get_switches().devx {
        return fail_with(libc::EPROTONOSUPPORT, std::ptr::null_mut());
    }
    open_context(device, requests_devx).unwrap_or_default()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut IbvContext) -> c_int {
    let offset = offset_of!(VerbsContext, context);
    // SAFETY: `context` comes from `open_context`, so it is at `offset` in a boxed `VerbsContext`.
    let verbs_context = unsafe { Box::<VerbsContext>::from_raw(context.byte_sub(offset).cast()) };
    lock_hca().uars.objects.remove(&verbs_context.context.uar.page_id);
    0
}

/// `struct ibv_device_attr`. Each array stands for consecutive C fields.
#[repr(C)]
#[derive(FromZeros)]
struct IbvDeviceAttr {
    fw_ver: [u8; 64],
    node_guid: [u8; 8],
    sys_image_guid: [u8; 8],
    max_mr_size: u64,
    page_size_cap: u64,
    vendor_id: u32,
    vendor_part_id: u32,
    hw_ver: u32,
    max_qp: u32,
    max_qp_wr: u32,
    device_cap_flags: u32,
    max_sge: u32,
    max_sge_rd: u32,
    max_cq: u32,
    max_cqe: u32,
    max_mr: u32,
    max_pd: u32,
    max_qp_rd_atom: u32,
    max_ee_rd_atom: u32,
    max_res_rd_atom: u32,
    max_qp_init_rd_atom: u32,
    max_ee_init_rd_atom: u32,
    atomic_cap: u32,
    unsupported_object_limits: [u32; 8],
    max_ah: u32,
    fmr_limits: [u32; 2],
    max_srq: u32,
    max_srq_wr: u32,
    max_srq_sge: u32,
    max_pkeys: u16,
    local_ca_ack_delay: u8,
    phys_port_cnt: u8,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(context: &IbvContext, attr: &mut IbvDeviceAttr) -> c_int {
    let (max_objects, max_rd_atomic) = (0xffff, 1 << LOG_MAX_RD_ATOMIC);
    *attr = IbvDeviceAttr {
        fw_ver: to_char_array("0.0.0-model"),
        node_guid: context.hca_id.guid(),
        sys_image_guid: context.hca_id.guid(),
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: 0x02c9,
        vendor_part_id: 0x101b,
        max_qp: max_objects,
        max_qp_wr: 1 << LOG_MAX_WQ_SIZE,
        max_sge: MAX_SGE,
        max_sge_rd: MAX_SGE,
        max_cq: max_objects,
        max_cqe: (1 << LOG_MAX_CQ_SIZE) - 1,
        max_mr: max_objects,
        max_pd: max_objects,
        max_qp_rd_atom: max_rd_atomic,
        max_res_rd_atom: max_rd_atomic * max_objects,
        max_qp_init_rd_atom: max_rd_atomic,
        atomic_cap: (get_switches().atomics != AtomicSupport::None).into(),
        max_ah: max_objects,
        max_srq: max_objects,
        max_srq_wr: (1 << LOG_MAX_WQ_SIZE) - 1,
        max_srq_sge: MAX_SGE,
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..IbvDeviceAttr::new_zeroed()
    };
    0
}

/// `struct ibv_async_event`.
#[repr(C)]
struct IbvAsyncEvent {
    /// The port number, or the address of the `ibv_qp`.
    element: usize,
    event_type: u32,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(context: &IbvContext, event: &mut IbvAsyncEvent) -> c_int {
    while let Some(cookie) = context.async_events.read_cookie() {
        let (qpn, event_type) = ((cookie >> COOKIE_QPN_SHIFT) as u32, u32::from(cookie as u8));
        // The unread events of a destroyed QP are discarded.
        let element = match qpn {
            0 => Some(1),
            _ => lock_hca().qps.objects.get(&qpn).map(|qp| qp.verbs_handle),
        };
        if let Some(element) = element {
            *event = IbvAsyncEvent { element, event_type };
            return 0;
        }
    }
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event() {}
