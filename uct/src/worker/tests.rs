//! Tests that need a modified address, a peer that violates the protocol, or internal state. The others are in
//! `tests/runtime`.

use std::time::{Duration, Instant};

use crate::connection::{CREDIT_WINDOW, Connection, TxCredits};
use crate::progress::CompletionToken;
use crate::proto::rndv::am;
use crate::proto::selection::EngineAccess;
use crate::proto::wire::{Control, DataRequest, DataTarget, RejectReason, RemoteTransfer, Rts};
use crate::tag::{MessageHeader, TagContext};
use crate::wireup::{ADDRESS_FORMAT, WorkerAddress};
use crate::{Context, Filter, MemoryType, OpError, Peer, Settings, Worker};

const MAX_PENDING: usize = 10_000;

pub(super) fn create_worker(transports: &str, fallback: &str) -> Worker {
    let settings = Settings::default()
        .with("tls", transports)
        .with("net_devices", "lo")
        .with("module_dir", "/");
    let settings = settings.with("close_timeout", "0s").with("max_pending", MAX_PENDING);
    Context::new(settings.with("fallback", fallback)).unwrap().worker().unwrap()
}

fn create_tcp_workers() -> [Worker; 2] {
    [(); 2].map(|()| create_worker("tcp", "yes"))
}

fn progress_until(a: &mut Worker, b: &mut Worker, condition: impl Fn(&Worker, &Worker) -> bool) {
    let start = Instant::now();
    while !condition(a, b) {
        assert!(start.elapsed() < Duration::from_secs(60), "timed out");
        if !a.progress() & !b.progress() {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

fn get_connection(worker: &Worker, peer: Peer) -> &Connection {
    &worker.engine.state.connections[peer]
}

fn count_rendezvous(worker: &Worker, peer: Peer) -> usize {
    get_connection(worker, peer).rendezvous.transfers.len()
}

fn forge_control(worker: &mut Worker, peer: Peer, control: Control) {
    worker.engine.state.connections.send_reply(peer, control);
}

#[test]
fn failed_transport_falls_back_unless_that_is_forbidden() {
    for fallback in ["yes", "no"] {
        let [mut a, mut b] = [(); 2].map(|()| create_worker("shm,tcp", fallback));
        let [mut address, stale] = [&b, &create_worker("shm,tcp", "yes")]
            .map(|worker| ADDRESS_FORMAT.decode::<WorkerAddress>(worker.address()).unwrap());
        let shm =
            address.interfaces.iter().position(|interface| interface.transport == "shm").unwrap();
        address.interfaces[shm] = stale.interfaces[shm].clone();
        let peer = a.add_peer(&ADDRESS_FORMAT.encode(&address)).unwrap();
        let send = a.send(peer, 0, b"hello").unwrap();
        progress_until(&mut a, &mut b, |a, _| a.is_done(&send));
        let choice = a.choice(peer, MemoryType::Host).unwrap().to_string();
        assert!(choice.contains("rejected  shm on memory: connecting failed"), "{choice}");
        match a.wait(send) {
            Ok(_) => assert!(fallback == "yes" && choice.starts_with("chosen    tcp"), "{choice}"),
            Err(failure) => {
                assert!(fallback == "no" && failure.to_string().contains("UCT_FALLBACK=no"))
            }
        }
    }
}

#[test]
fn protocol_violation_ends_the_connection() {
    const REQUEST: DataRequest =
        DataRequest { transfer: 0, target: DataTarget::Fragment(0), offset: 0, len: 8 };
    let violations: [fn(&mut Worker, Peer); 10] = [
        |a, peer| forge_control(a, peer, Control::Atp { fragment: 0, is_written: true }),
        |a, peer| forge_control(a, peer, Control::PutRtr(REQUEST, Vec::new())),
        |a, peer| forge_control(a, peer, Control::Credit(1)),
        |a, peer| forge_control(a, peer, Control::ConnectAccept { grants_credits: true }),
        |a, peer| forge_control(a, peer, Control::Ats { transfer: 0 }),
        |a, peer| {
            forge_control(a, peer, Control::Reject { transfer: 0, reason: RejectReason::Closing })
        },
        |a, peer| {
            forge_control(a, peer, Control::Rtr(DataRequest { transfer: u32::MAX, ..REQUEST }))
        },
        |a, peer| {
            let data = (b"unasked".as_ptr() as usize, 7);
            // SAFETY: the bytes are static.
            unsafe {
                am::post_data(
                    &mut a.engine,
                    peer,
                    data,
                    DataTarget::Transfer(0),
                    CompletionToken::Ignored,
                )
            }
            .unwrap();
        },
        |a, peer| {
            for _ in 0..CREDIT_WINDOW / 1000 {
                a.engine.state.connections[peer].tx_credits = TxCredits::new(true);
                drop(a.send(peer, 1, &[0; 1000]));
            }
        },
        |a, peer| {
            for _ in 0..=2 * MAX_PENDING {
                let source = RemoteTransfer {
                    transfer: 0,
                    engine_access: EngineAccess::None,
                    forbids_staging: false,
                    gpu: None,
                };
                let rts = Rts {
                    source,
                    len: usize::MAX,
                    key: None,
                    location: None,
                    is_synchronous: false,
                };
                forge_control(
                    a,
                    peer,
                    Control::Rts(MessageHeader::new(TagContext::DEFAULT, 1), rts),
                );
            }
        },
    ];
    for (index, violate) in violations.into_iter().enumerate() {
        let [mut a, mut b] = [(); 2].map(|()| create_worker("shm,tcp", "yes"));
        let (to_b, to_a) = (a.add_peer(b.address()).unwrap(), b.add_peer(a.address()).unwrap());
        let receive = b.receive(Filter::tag(0).peer(to_a), vec![9; 8]).unwrap();
        progress_until(&mut a, &mut b, |a, b| a.is_connected(to_b) && b.is_connected(to_a));
        violate(&mut a, to_b);
        progress_until(&mut a, &mut b, |_, b| b.is_done(&receive));
        let failure = b.wait(receive).unwrap_err();
        assert_eq!(failure.code(), OpError::Protocol, "violation {index}: {failure}");
        assert_eq!(failure.into_buffer(), [9; 8]);
    }
}

#[test]
fn longest_control_message_fits_its_bound() {
    let source = RemoteTransfer {
        transfer: u32::MAX,
        engine_access: EngineAccess::Gpu,
        forbids_staging: true,
        gpu: Some(crate::proto::wire::SourceGpu { uuid_hash: u32::MAX, pid: u32::MAX }),
    };
    let rts = Rts {
        source,
        len: usize::MAX,
        key: Some(Box::new(crate::proto::wire::SourceRegion {
            packed_key: vec![0; 20_000],
            offset: u64::MAX,
        })),
        location: None,
        is_synchronous: true,
    };
    let control = Control::Rts(
        MessageHeader { tag: u64::MAX, immediate: u64::MAX, context: TagContext(u32::MAX) },
        rts,
    );
    assert!(postcard::to_vec(&control).unwrap().len() <= control.max_encoded_len());
}

#[test]
fn poll_that_completes_the_last_receive_stores_no_further_message() {
    let [mut a, mut b] = [(); 2].map(|()| create_worker("shm", "yes"));
    let (to_b, to_a) = (a.add_peer(b.address()).unwrap(), b.add_peer(a.address()).unwrap());
    a.connect(to_b).unwrap();
    progress_until(&mut a, &mut b, |a, b| a.is_connected(to_b) && b.is_connected(to_a));
    for _ in 0..9 {
        drop(a.send(to_b, 0, &[7; 8]).unwrap());
    }
    for index in 0..9 {
        let receive = match index % 3 {
            0 => b.receive(Filter::ANY, crate::Target::any_size()),
            1 => b.receive(Filter::ANY.truncate(), vec![0; 4]),
            _ => b.receive(Filter::ANY, vec![0; 8]),
        };
        assert_eq!(b.wait(receive.unwrap()).unwrap().message_len, 8);
        assert_eq!(get_connection(&b, to_a).matching.unexpected_count, 0, "index={index}");
    }
}

#[test]
fn short_messages_use_rendezvous_only_while_unexpected_ones_hold_the_credits() {
    let [mut a, mut b] = create_tcp_workers();
    let peer = a.add_peer(b.address()).unwrap();
    let count = 3 * CREDIT_WINDOW / 4000;
    let post_sends =
        |a: &mut Worker| Vec::from_iter((0..count).map(|_| a.send(peer, 0, &[7; 4000]).unwrap()));
    let post_receives = |b: &mut Worker| {
        Vec::from_iter((0..count).map(|_| b.receive(Filter::ANY, vec![0; 4000]).unwrap()))
    };
    for _ in 0..2 {
        let (_sends, receives) = (post_sends(&mut a), post_receives(&mut b));
        progress_until(&mut a, &mut b, |a, b| {
            assert_eq!(count_rendezvous(a, peer), 0);
            b.is_done(&receives[count - 1])
        });
        receives.into_iter().for_each(|receive| drop(b.wait(receive).unwrap()));

        let _sends = post_sends(&mut a);
        progress_until(&mut a, &mut b, |a, _| count_rendezvous(a, peer) > count / 2);
        let receives = post_receives(&mut b);
        progress_until(&mut a, &mut b, |a, b| {
            receives.iter().all(|receive| b.is_done(receive))
                && !get_connection(a, peer).tx_credits.peer_has_backlog
        });
        receives.into_iter().for_each(|receive| drop(b.wait(receive).unwrap()));
    }
}

/// Returns two workers on TCP. The first has more sends posted than credits, and the second has not seen any.
fn create_credit_blocked_pair() -> (Worker, Worker, Peer) {
    let [mut a, mut b] = create_tcp_workers();
    let peer = a.add_peer(b.address()).unwrap();
    a.connect(peer).unwrap();
    progress_until(&mut a, &mut b, |a, _| a.is_connected(peer));
    while !get_connection(&a, peer).send_queue.is_credit_blocked {
        drop(a.send(peer, 0, &[7; 4000]).unwrap());
        a.progress();
    }
    (a, b, peer)
}

#[test]
fn only_sends_wait_behind_a_credit_blocked_send() {
    let (mut a, _b, peer) = create_credit_blocked_pair();
    drop(a.fence(peer).unwrap());
    assert_eq!(get_connection(&a, peer).send_queue.len(), 0);
}

#[test]
fn sender_that_only_posts_gets_its_credits_back() {
    let (mut a, mut b, peer) = create_credit_blocked_pair();
    let _receives =
        Vec::from_iter((0..CREDIT_WINDOW / 2000).map(|_| b.receive(Filter::ANY, vec![0; 4000])));
    for _ in 0..5_000 {
        b.sleep(Some(Duration::from_millis(2)));
        b.progress();
        drop(a.send(peer, 0, &[]).unwrap());
        if get_connection(&a, peer).send_queue.len() == 0 {
            return;
        }
    }
    panic!("the send queue never emptied");
}

#[test]
fn finished_one_sided_operation_forces_no_rendezvous() {
    for should_cancel in [false, true] {
        let [mut a, mut b] = create_tcp_workers();
        let (peer, count) = (a.add_peer(b.address()).unwrap(), 2 * CREDIT_WINDOW / 4000);
        let _receives =
            Vec::from_iter((0..count).map(|_| b.receive(Filter::tag(0), vec![0; 4000])));
        let fence = a.fence(peer).unwrap();
        (0..count).for_each(|_| drop(a.send(peer, 0, &[7; 4000]).unwrap()));
        let unexpected = a.send(peer, 1, &[7; 4000]).unwrap();
        assert!(!should_cancel || a.cancel(&fence));
        progress_until(&mut a, &mut b, |a, _| {
            assert_eq!(count_rendezvous(a, peer), 0);
            a.is_done(&unexpected)
        });
    }
}

#[test]
fn worker_does_not_sleep_on_a_request_that_a_post_has_completed() {
    let (mut a, _b, peer) = create_credit_blocked_pair();
    let mut c = create_worker("tcp", "yes");
    let (to_a, receive) =
        (c.add_peer(a.address()).unwrap(), a.receive(Filter::ANY, vec![]).unwrap());
    c.connect(to_a).unwrap();
    progress_until(&mut a, &mut c, |_, c| c.is_connected(to_a));
    while !a.arm() {
        a.progress();
    }
    c.send_and_wait(to_a, 0, &[], None).unwrap();
    let mut sends = Vec::new();
    while !a.is_done(&receive) {
        sends.push(a.send(peer, 0, &[]).unwrap());
    }
    assert!(!a.arm());
}
