//! Posts a fixed workload on uct's mlx5 transports, for comparing WQE traces and instruction counts with UCX.
//! `ucx_driver.c` posts the same workload through UCX, and takes the same arguments.

use std::time::Duration;

use uct_core::{
    Atomic, AtomicKind, Batch, Direction, Endpoint, Interface, Region, RemoteKey, Width,
};
use uct_test_support::{Node, connect_nodes};

use crate::fixture::open_pair;

const BUFFER_LEN: usize = 1024;

/// Runs `TRANSPORT operations` or `TRANSPORT send|put|list BATCH_SIZE ROUNDS`, and exits.
pub fn run_workload(arguments: &[&str]) -> ! {
    let [transport, workload @ ..] = arguments else { panic!("expected a transport name") };
    let [mut client, mut server] = open_pair(transport, &[("ib_keepalive", "0")]);
    let [endpoint, _] = connect_nodes(&mut client, &mut server).unwrap();
    let (source, target) =
        (client.allocate(BUFFER_LEN).unwrap(), server.allocate(BUFFER_LEN).unwrap());
    let key = client.unpack(endpoint, &target.key());
    match *workload {
        ["operations"] => post_each_operation(&mut client, endpoint, &source, &key),
        [kind, batch_size, round_count] => {
            let mut list = client.interface().batch(endpoint, Direction::Put);
            let batch_size: u64 = batch_size.parse().unwrap();
            for offset in (0..batch_size as usize).map(|i| 16 * i) {
                list.push(source.slice(offset..offset + 8), key.at(offset as u64)).unwrap();
            }
            let post = |interface: &mut Interface| match kind {
                "send" if batch_size == 1 => counted_one_send(interface, endpoint),
                "put" if batch_size == 1 => counted_one_put(interface, &key),
                "send" => counted_send(interface, endpoint, batch_size),
                "put" => counted_put(interface, &key, batch_size),
                _ => counted_list(interface, &list),
            };
            run_counted_rounds(
                post,
                [&mut client, &mut server],
                batch_size,
                round_count.parse().unwrap(),
            );
        }
        _ => panic!(
            "expected `operations`, or `send|put|list BATCH_SIZE ROUNDS`, but got {workload:?}"
        ),
    }
    // Like the C program, this exits without disconnecting, which would add WQEs to the trace.
    std::process::exit(0);
}

/// Posts one operation of each kind, for the mock HCA's trace.
fn post_each_operation(node: &mut Node, endpoint: Endpoint, source: &Region, key: &RemoteKey) {
    use AtomicKind::{Add, And, Or, Swap, Xor};
    let put_zero_copy = |node: &mut Node| {
        let token = node
            .post(endpoint, |poster, token| poster.put_from(source.slice(..), key.at(0), token));
        node.wait_success(token);
    };
    node.interface().send(endpoint, 1, &[7; 8]).unwrap();
    node.interface().send(endpoint, 1, &[0; BUFFER_LEN]).unwrap();
    node.interface().put(&[0; 8], key.at(0)).unwrap();
    put_zero_copy(node);
    let token =
        node.post(endpoint, |poster, token| poster.get_into(source.slice(..), key.at(0), token));
    node.wait_success(token);
    let widths = [Width::U64, Width::U32];
    let fetches =
        [Add, And, Or, Xor, Swap].map(|kind| widths.map(|width| Atomic::new(kind, width, 0x35)));
    let compare_swaps = widths.map(|width| Atomic::compare_swap(width, 0x17, 0x35));
    for atomic in fetches.into_iter().flatten().chain(compare_swaps) {
        let token = node.post(endpoint, |poster, token| poster.fetch(key.at(0), atomic, token));
        node.wait_success(token);
    }
    node.interface().fence(endpoint).unwrap();
    put_zero_copy(node);
}

/// Callgrind counts the instructions of the functions whose names start with `counted_`.
#[unsafe(no_mangle)]
#[inline(never)]
fn counted_one_send(interface: &mut Interface, endpoint: Endpoint) {
    interface.send(endpoint, 1, &[0; 8]).unwrap();
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_one_put(interface: &mut Interface, key: &RemoteKey) {
    interface.put(&[0; 8], key.at(0)).unwrap();
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_send(interface: &mut Interface, endpoint: Endpoint, batch_size: u64) {
    post_corked(interface, batch_size, |interface, i| {
        interface.send(endpoint, 1, &i.to_le_bytes()).unwrap()
    });
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_put(interface: &mut Interface, key: &RemoteKey, batch_size: u64) {
    post_corked(interface, batch_size, |interface, i| {
        interface.put(&i.to_le_bytes(), key.at(8 * i)).unwrap()
    });
}

/// Posts the puts as one prepared [`Batch`], for which UCX's transports have no equivalent.
#[unsafe(no_mangle)]
#[inline(never)]
fn counted_list(interface: &mut Interface, list: &Batch) {
    interface.post(list, 0).unwrap();
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_progress(interface: &mut Interface) -> usize {
    interface.progress(|_, _| {})
}

#[inline(always)]
fn post_corked(interface: &mut Interface, batch_size: u64, post: impl Fn(&mut Interface, u64)) {
    interface.cork();
    for i in 0..batch_size {
        post(interface, i);
    }
    interface.uncork();
}

/// Sleeps between the counted calls until the mock HCA and the peer are idle, so that no counted call busy-polls.
fn run_counted_rounds(
    post: impl Fn(&mut Interface),
    [client, server]: [&mut Node; 2],
    batch_size: u64,
    round_count: u32,
) {
    for _ in 0..round_count {
        post(client.interface());
        while {
            std::thread::sleep(Duration::from_millis(2 + batch_size));
            server.progress() > 0 && batch_size > 1
        } {}
        while counted_progress(client.interface()) > 0 && batch_size > 1 {}
    }
}
