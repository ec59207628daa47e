//! The thread that emulates the HCA. Doorbells are plain stores to memory, so the thread polls
//! them, with a backoff that grows with the idle time.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::addressing::HcaId;
use super::events::EventType;
use super::qp::{Qp, QpState, SND_DBR};
use super::wqe::WQEBB_SIZE;
use super::{CQ_DOORBELL_OFFSET, Hca, SEND_DOORBELL_OFFSETS, lock_hca};

const MIN_BACKOFF: Duration = Duration::from_micros(20);
const MAX_BACKOFF: Duration = Duration::from_millis(2);
/// The period of the checks for port state changes and missing doorbells.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// A doorbell counts as missing once the doorbell record has been ahead of it for this many checks.
const MISSING_DOORBELL_THRESHOLD: u8 = 100;

/// The main loop of the engine thread.
pub fn run_engine() {
    // SAFETY: an all-zero `sigset_t` is valid, and the calls affect only this thread. They leave
    // signal handling to the program's threads, and cut the timer slack to 1 µs.
    unsafe {
        let mut blocked_signals = std::mem::zeroed();
        libc::sigfillset(&mut blocked_signals);
        libc::sigdelset(&mut blocked_signals, libc::SIGSEGV);
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked_signals, std::ptr::null_mut());
        libc::prctl(libc::PR_SET_TIMERSLACK, 1000);
    }
    let (mut last_activity, mut last_check) = (Instant::now(), Instant::now());
    let mut poll_fds = Vec::new();
    loop {
        let (mut hca, now) = (lock_hca(), Instant::now());
        if now > last_check + CHECK_INTERVAL {
            last_check = now;
            check_port_states(&mut hca);
            check_missing_doorbells(&mut hca);
        }
        process_sockets(&mut hca, &poll_fds);
        if poll_doorbells(&mut hca) | progress_qps(&mut hca, now) || !poll_fds.is_empty() {
            last_activity = now;
        }
        poll_fds = hca.fabric.list_poll_fds();
        drop(hca);

        let backoff = ((now - last_activity) / 4).clamp(MIN_BACKOFF, MAX_BACKOFF);
        let timeout = libc::timespec { tv_sec: 0, tv_nsec: backoff.subsec_nanos().into() };
        // SAFETY: the pointer and the length describe `poll_fds`, and `timeout` outlives the call.
        unsafe {
            libc::ppoll(poll_fds.as_mut_ptr(), poll_fds.len() as _, &timeout, std::ptr::null())
        };
        poll_fds.retain(|poll_fd| poll_fd.revents != 0);
    }
}

/// Handles the requests, the responses and the closed connections on `ready_fds`.
fn process_sockets(hca: &mut Hca, ready_fds: &[libc::pollfd]) {
    hca.fabric.accept_connections(ready_fds);
    let mut inbound = std::mem::take(&mut hca.fabric.inbound);
    for connection in inbound.iter_mut().filter(|connection| connection.is_ready(ready_fds)) {
        for request in connection.flush_and_receive() {
            connection.send_frame(&hca.handle_request(&request));
        }
    }
    inbound.retain(|connection| !connection.is_closed);
    hca.fabric.inbound = inbound;

    let mut outbound = std::mem::take(&mut hca.fabric.outbound);
    for (node_id, connection) in
        outbound.iter_mut().filter(|(_, connection)| connection.is_ready(ready_fds))
    {
        for response in connection.flush_and_receive() {
            hca.handle_response(&response);
        }
        if connection.is_closed {
            hca.handle_node_exit(*node_id);
        }
    }
    outbound.retain(|_, connection| !connection.is_closed);
    hca.fabric.outbound = outbound;
}

/// Reads and clears the doorbell registers. Returns whether any send doorbell was rung.
///
/// A mock UAR is ordinary memory, where one doorbell overwrites the previous one. Any
/// doorbell therefore makes the mock reread the doorbell records of all queues on that UAR.
fn poll_doorbells(hca: &mut Hca) -> bool {
    let mut was_rung = false;
    for (&uar_page, page) in &hca.uars.objects {
        // Acquire: pairs with the driver's barrier between the doorbell record and the UAR write.
        let take_register =
            |offset| u64::from_be(page.as_range().as_atomic_u64(offset).swap(0, Ordering::Acquire));
        let uses_uar = |qp: &Qp| qp.sq.as_ref().is_some_and(|sq| sq.uar_page == uar_page);
        let doorbells = SEND_DOORBELL_OFFSETS.map(take_register);
        for qpn in doorbells.map(|doorbell| doorbell as u32 >> 8) {
            require!(
                hca.qps.objects.get(&qpn).is_none_or(uses_uar),
                "doorbell on the wrong UAR: qpn={qpn:#x}, uar_page={uar_page:#x}"
            );
        }
        if doorbells != [0, 0] {
            was_rung = true;
            let qps = hca.qps.objects.values_mut();
            qps.filter(|qp| uses_uar(qp)).for_each(read_send_doorbell_record);
        }
        if take_register(CQ_DOORBELL_OFFSET) != 0 {
            let cqs = hca.cqs.objects.values_mut();
            cqs.filter(|cq| cq.uar_page == uar_page).for_each(|cq| cq.process_arm_request());
        }
    }
    was_rung
}

/// Executes or flushes the posted WQEs of every QP. Returns whether any send queue progressed.
fn progress_qps(hca: &mut Hca, now: Instant) -> bool {
    let has_work = |qp: &Qp| {
        qp.requester.completed_counter != qp.requester.posted_counter
            || qp.context.state == QpState::Error
    };
    let qpns = hca.qps.objects.iter().filter(|(_, qp)| has_work(qp)).map(|(qpn, _)| *qpn);
    let mut made_progress = false;
    for qpn in qpns.collect::<Vec<_>>() {
        while hca.progress_send_queue(qpn, now) {
            made_progress = true;
        }
        if hca.qps[qpn].context.state == QpState::Error {
            hca.flush_receive_queue(qpn);
        }
    }
    made_progress
}

fn check_missing_doorbells(hca: &mut Hca) {
    for (qpn, Qp { sq, requester, .. }) in &mut hca.qps.objects {
        let is_record_ahead = sq.as_ref().is_some_and(|sq| {
            sq.doorbell_record.load_counter(SND_DBR) as u16 != requester.posted_counter
        });
        let check_count = &mut requester.missing_doorbell_count;
        *check_count = if is_record_ahead { *check_count + 1 } else { 0 };
        require!(
            *check_count < MISSING_DOORBELL_THRESHOLD,
            "doorbell record updated without a doorbell: qpn={qpn:#x}"
        );
    }
}

fn check_port_states(hca: &mut Hca) {
    hca.port_subscriptions.retain(|(_, subscription)| !subscription.is_closed());
    for (hca_id, was_down) in HcaId::list_all().zip(&mut hca.ports_down) {
        let is_down = hca_id.is_port_down();
        if std::mem::replace(was_down, is_down) != is_down {
            let subscriptions = hca.port_subscriptions.iter().filter(|(id, _)| *id == hca_id);
            for (_, subscription) in subscriptions {
                subscription.deliver_event(EventType::PortChange, is_down.into());
            }
        }
    }
}

/// Updates the posted counter of `qp` from its doorbell record, and checks for an overrun.
fn read_send_doorbell_record(qp: &mut Qp) {
    let Some(sq) = &qp.sq else { return };
    let posted_counter = sq.doorbell_record.load_counter(SND_DBR) as u16;
    let wqebb_count = sq.buffer.len / WQEBB_SIZE;
    let used_count = posted_counter.wrapping_sub(qp.requester.reported_counter);
    require!(
        usize::from(used_count) <= wqebb_count,
        "send queue overrun: {used_count} WQEBBs in use, wqebb_count={wqebb_count}"
    );
    qp.requester.posted_counter = posted_counter;
    qp.requester.missing_doorbell_count = 0;
}
