//! The libmlx5 functions for the resources that DEVX objects use: UMEMs, UARs and event channels.

use std::ffi::c_int;
use std::sync::Arc;

use super::create::COMPLETION_EQN;
use super::{CREATE_CQ, DevxObject};
use crate::hca::events::{EventChannel, Subscription};
use crate::hca::memory::{ACCESS_LOCAL_WRITE, DmaRange, Umem};
use crate::hca::{SEND_DOORBELL_OFFSETS, Uar, lock_hca};
use crate::switches::get_switches;
use crate::verbs::device::IbvContext;
use crate::{fail_with, return_errno};

/// Returns a `struct mlx5dv_devx_umem`, whose only field is `umem_id`.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_devx_umem_reg(
    context: &IbvContext,
    address: usize,
    len: usize,
    access_flags: u32,
) -> Option<Box<u32>> {
    if !context.has_devx {
        return fail_with(libc::EINVAL, None);
    }
    // SAFETY: the program under test keeps the range mapped until `mlx5dv_devx_umem_dereg`.
    let range = unsafe { DmaRange::from_mapped(address, len) };
    let range = range.or_else(|| fail_with(libc::EFAULT, None))?;
    let is_writable = access_flags & ACCESS_LOCAL_WRITE != 0;
    let umem = Umem { range, is_writable, reference: Arc::default() };
    Some(Box::new(lock_hca().add_object(|hca| &mut hca.umems, umem)))
}

#[unsafe(no_mangle)]
extern "C" fn mlx5dv_devx_umem_dereg(umem_id: Box<u32>) -> c_int {
    let mut hca = lock_hca();
    let is_unused = Arc::strong_count(&hca.umems[*umem_id].reference) == 1;
    require!(is_unused, "UMEM deregistered while a queue uses it: umem_id={:#x}", *umem_id);
    hca.umems.objects.remove(&umem_id);
    0
}

/// `struct mlx5dv_devx_uar`.
#[repr(C)]
struct DevxUar {
    reg_addr: usize,
    base_addr: usize,
    page_id: u32,
    mmap_off: i64,
    comp_mask: u64,
}

#[unsafe(no_mangle)]
extern "C" fn mlx5dv_devx_alloc_uar(context: &IbvContext, flags: u32) -> Option<Box<DevxUar>> {
    const UAR_ALLOC_TYPE_BF: u32 = 0;
    if !context.has_devx || flags == UAR_ALLOC_TYPE_BF && !get_switches().blueflame {
        return fail_with(libc::EOPNOTSUPP, None);
    }
    let Uar { page_id, page } = lock_hca().allocate_uar();
    let (base_addr, reg_addr) = (page.address, page.address + SEND_DOORBELL_OFFSETS[0]);
    Some(Box::new(DevxUar { reg_addr, base_addr, page_id, mmap_off: 0, comp_mask: 0 }))
}

#[unsafe(no_mangle)]
extern "C" fn mlx5dv_devx_free_uar(uar: Box<DevxUar>) {
    let (mut hca, page_id) = (lock_hca(), uar.page_id);
    let is_in_use = hca.cqs.objects.values().any(|cq| cq.uar_page == page_id)
        || hca.qps.objects.values().flat_map(|qp| &qp.sq).any(|sq| sq.uar_page == page_id);
    require!(!is_in_use, "UAR freed while a CQ or QP uses it: page_id={page_id:#x}");
    hca.uars.objects.remove(&page_id);
}

#[unsafe(no_mangle)]
extern "C" fn mlx5dv_devx_query_eqn(context: &IbvContext, vector: u32, eqn: &mut u32) -> c_int {
    *eqn = COMPLETION_EQN;
    if context.has_devx && vector == 0 { 0 } else { return_errno(libc::EINVAL) }
}

/// `struct mlx5dv_devx_event_channel`, followed by the mock's state.
#[repr(C)]
struct DevxEventChannel {
    fd: c_int,
    events: Arc<EventChannel>,
}

#[unsafe(no_mangle)]
extern "C" fn mlx5dv_devx_create_event_channel(
    context: &IbvContext,
    flags: u32,
) -> Option<Box<DevxEventChannel>> {
    if !context.has_devx {
        return fail_with(libc::EOPNOTSUPP, None);
    }
    require!(flags == 1, "unsupported event channel flags={flags:#x}, expected OMIT_EV_DATA");
    EventChannel::new().map(|events| Box::new(DevxEventChannel { fd: events.fd(), events }))
}

#[unsafe(no_mangle)]
extern "C" fn mlx5dv_devx_destroy_event_channel(_channel: Box<DevxEventChannel>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_devx_subscribe_devx_event(
    channel: &DevxEventChannel,
    object: &DevxObject,
    events_size: u16,
    events: *const u16,
    cookie: u64,
) -> c_int {
    // SAFETY: libmlx5's API requires `events` to point to an array of `events_size` bytes.
    let event_types = unsafe { std::slice::from_raw_parts(events, usize::from(events_size) / 2) };
    let hca = &mut *lock_hca();
    let subscriptions = match object.create_opcode {
        CREATE_CQ => &mut hca.cqs[object.number].subscriptions,
        _ => &mut hca.qps[object.number].subscriptions,
    };
    for &event_type in event_types {
        subscriptions.push(Subscription::new(event_type, &channel.events, cookie));
    }
    0
}

/// Returns the number of bytes written to `cookie`, or -1 with `errno` set.
#[unsafe(no_mangle)]
extern "C" fn mlx5dv_devx_get_event(
    channel: &DevxEventChannel,
    cookie: &mut u64,
    len: usize,
) -> isize {
    require!(len >= 8, "mlx5dv_devx_get_event has event_resp_len={len}, expected at least 8");
    let Some(event_cookie) = channel.events.read_cookie() else { return -1 };
    *cookie = event_cookie;
    8
}
