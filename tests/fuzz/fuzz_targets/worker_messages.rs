//! Injects arbitrary worker messages between real operations. Each of those operations must still complete.
#![no_main]

use std::cell::RefCell;

use arbitrary::Arbitrary;
use serde::Serialize;
use ucs::blob::Format;
use uct::{Filter, SendOptions, Worker};
use uct_core::{Event, Interface};
use uct_fuzz::{get_context, open_interface};

// These definitions mirror `uct/src/wireup/address.rs` and `uct/src/proto/wire.rs`.
const ADDRESS_FORMAT: Format = Format { name: "worker address", tag: *b"wrk", version: 3 };
const AM_EAGER_EXTENDED: u8 = 1;
const AM_CONTROL: u8 = 16;
const AM_DATA: u8 = 17;
const AM_SETUP: u8 = 18;

/// The transport, the device, the domain index, the cost, whether the interface is auxiliary, and its address.
type InterfaceAddress = (String, String, usize, u32, bool, Vec<u8>);
/// The worker id, the context id, the name, `UCT_MAX_PENDING`, and the interfaces.
type WorkerAddress = (u64, u64, String, usize, Vec<InterfaceAddress>);

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    Message { am_id: u8, bytes: &'a [u8] },
    Eager { tag: u8, context: u8, payload: &'a [u8] },
    RawControl(&'a [u8]),
    Rts { transfer: u8, len: u16, is_synchronous: bool },
    Rtr { transfer: u8, offset: u16, len: u16 },
    Data { target_kind: u8, target_index: u8, len: u16 },
    Setup(&'a [u8]),
    Send { len: u16, synchronous: bool },
    Receive { len: u16, truncates: bool },
    Flush,
    Cancel(u8),
    Drop(u8),
    Withdraw(u8),
    Progress,
}

fn encode(value: impl Serialize) -> Vec<u8> {
    postcard::to_vec(&value).unwrap()
}

fn run_steps(worker: &mut Worker, injector: &mut Interface, steps: Vec<Step<'_>>) {
    let (worker_id, context_id, _, max_pending, interfaces): WorkerAddress =
        ADDRESS_FORMAT.decode(worker.address()).unwrap();
    let (endpoint, _) = injector.connect(&interfaces[0].5).unwrap();
    let address: WorkerAddress =
        (!worker_id, context_id, "injector".into(), max_pending, Vec::new());
    let address = ADDRESS_FORMAT.encode(&address);
    // `Setup::ConnectRequest` for domain 0 and a primary connection, with credits.
    let connect_request = encode((0_u8, &address, 0_usize, false, true));
    let mut is_closed = false;
    let mut progress = |worker: &mut Worker, injector: &mut Interface| {
        worker.progress();
        injector.progress(|_, event| is_closed |= matches!(event, Event::Closed { .. }));
        is_closed
    };
    while injector.send_large(endpoint, AM_SETUP, &[], connect_request.clone(), 0).is_err() {
        progress(worker, injector);
    }
    while worker.peers().next().is_none() {
        progress(worker, injector);
    }
    let (peer, mut requests) = (worker.add_peer(&address).unwrap(), Vec::new());
    for step in steps {
        match step {
            Step::Message { am_id, bytes } => _ = injector.send(endpoint, am_id, bytes),
            Step::Eager { tag, context, payload } => {
                let header = [tag, 0, context].map(|word| u64::from(word).to_le_bytes());
                let bytes = [header.as_flattened(), payload].concat();
                _ = injector.send(endpoint, AM_EAGER_EXTENDED, &bytes);
            }
            Step::RawControl(bytes) => _ = injector.send(endpoint, AM_CONTROL, bytes),
            Step::Rts { transfer, len, is_synchronous } => {
                let (header, source) = ((0_u64, 0_u64, 0_u32), (u32::from(transfer), 0_u8, false));
                let rts = encode((3_u8, header, source, len, None::<()>, is_synchronous));
                _ = injector.send(endpoint, AM_CONTROL, &rts);
            }
            Step::Rtr { transfer, offset, len } => {
                let rtr = encode((4_u8, u32::from(transfer), (0_u8, 0_u32), offset, len));
                _ = injector.send(endpoint, AM_CONTROL, &rtr);
            }
            Step::Data { target_kind, target_index, len } => {
                let target = (u64::from(target_kind) << 32 | u64::from(target_index)).to_le_bytes();
                _ = injector.send_large(endpoint, AM_DATA, &target, vec![1; len.into()], 0);
            }
            Step::Setup(bytes) => {
                _ = injector.send_large(endpoint, AM_SETUP, &[], bytes.to_vec(), 0);
            }
            Step::Send { len, synchronous } => {
                let options = SendOptions { synchronous, ..SendOptions::default() };
                requests.extend(worker.send_with(peer, 0, vec![2; len.into()], options).ok());
            }
            Step::Receive { len, truncates } => {
                let filter = if truncates { Filter::ANY.truncate() } else { Filter::ANY };
                requests.extend(worker.receive(filter.peer(peer), vec![0; len.into()]).ok());
            }
            Step::Flush => requests.extend(worker.flush(peer).ok()),
            Step::Cancel(index) => {
                _ = requests.get(usize::from(index)).map(|request| worker.cancel(request));
            }
            Step::Drop(index) if usize::from(index) < requests.len() => {
                drop(requests.remove(index.into()));
            }
            Step::Withdraw(index) if usize::from(index) < requests.len() => {
                let continued = worker.withdraw(requests.remove(index.into()));
                requests.extend(continued);
            }
            Step::Drop(_) | Step::Withdraw(_) | Step::Progress => _ = progress(worker, injector),
        }
    }
    progress(worker, injector);
    injector.abort(endpoint);
    while !progress(worker, injector) || worker.check(peer).is_ok() {}
    for request in requests {
        if let Ok(done) = worker.wait(request) {
            assert!(done.len <= done.buffer.len());
        }
    }
    worker.remove_peer(peer);
    while worker.next_ended().is_some() {}
}

thread_local! {
    static FIXTURE: RefCell<(Worker, Interface)> =
        (get_context().worker().unwrap(), open_interface("shm")).into();
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step<'_>>| {
    FIXTURE.with_borrow_mut(|(worker, injector)| run_steps(worker, injector, steps));
});
