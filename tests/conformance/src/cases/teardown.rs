//! Tests of aborting an endpoint, cancelling an operation, and the exit of a peer.

use std::time::{Duration, Instant};

use rustix::process::{Signal, getpid, kill_process};
use uct_core::Direction::{Get, Put};
use uct_core::{Endpoint, OpError};
use uct_test_support::{MIB, assert_bytes, pattern, read_region};

use crate::buffers::{MEMORY_KINDS, MemoryKind, RmaBuffers};
use crate::layout::{Block, scatter_blocks};
use crate::side::Side;

cases! {
    [] => [abort_closes_both_endpoints],
    [Messages] => [
        dropping_an_interface_closes_peer_endpoints,
        abort_in_handler_keeps_message_valid,
        messages_sent_before_abort_are_intact,
    ],
    [Memory] => [abort_completes_each_operation_once, only_unstarted_operations_are_cancelled],
    [Kill] => [idle_peer_exit_closes_endpoints, connect_to_dead_peer_fails],
    [Memory, Kill] => [peer_exit_during_rma_closes_endpoint, close_does_not_wait_for_stopped_peer],
    [Messages, Kill] => [
        peer_exit_with_full_queue_frees_buffers,
        peer_exit_during_large_message_fails_receive,
    ],
}

pub fn kill_self() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!()
}

fn wait_for_kill() -> ! {
    loop {
        std::thread::park();
    }
}

#[track_caller]
fn assert_closed_by_peer(side: &mut Side, endpoint: Endpoint) {
    let closed = side.wait_closed(endpoint);
    assert!(matches!(closed.error, OpError::PeerLost | OpError::PeerClosed), "{closed:?}");
    assert_eq!(side.poster(endpoint).flush(endpoint, None, 0), Err(OpError::Disconnected));
}

/// Posts puts and gets of 32 MiB in all, which is more than any transport buffers for a peer that makes no progress.
fn post_large_transfers(side: &mut Side, buffers: &mut RmaBuffers) {
    for n in 0..64 {
        let (direction, start) = [(Put, 0), (Get, MIB / 2)][n % 2];
        buffers.post_transfer(side, direction, Block { local: start, remote: start, len: MIB / 2 });
    }
}

/// Checks that the transport still works between two interfaces of this process.
fn assert_transport_works(side: &mut Side) {
    let other = side.add_interface();
    let (active, _) = side.connect_interfaces(0, other);
    side.flush(active);
}

fn abort_closes_both_endpoints(side: &mut Side) {
    let (surviving, aborted) = (side.endpoint, side.add_endpoint());
    side.allow_close();
    side.barrier();
    if side.is_initiator {
        side.poster(aborted).abort(aborted);
        side.poster(aborted).abort(aborted);
        assert_eq!(side.poster(aborted).fence(aborted), Err(OpError::Disconnected));
        assert_eq!(side.wait_closed(aborted).error, OpError::Aborted);
    } else if side.is_bidirectional() {
        assert_closed_by_peer(side, aborted);
    }
    let new_endpoint = side.add_endpoint();
    assert_ne!(new_endpoint, aborted);
    if side.is_initiator {
        side.poster(aborted).abort(aborted);
    }
    side.flush(surviving);
    side.flush(new_endpoint);
}

fn dropping_an_interface_closes_peer_endpoints(side: &mut Side) {
    let endpoint = side.endpoint;
    side.allow_close();
    side.barrier();
    if side.is_initiator {
        side.send(endpoint, 1, b"final message");
        side.flush(endpoint);
        side.worker = uct_core::Worker::new().unwrap();
    } else {
        side.expect_message(endpoint, 1, b"final message");
        assert_closed_by_peer(side, endpoint);
    }
}

fn abort_in_handler_keeps_message_valid(side: &mut Side) {
    let (endpoint, len) = (side.endpoint, side.capabilities.max_message);
    side.handler = Some(Box::new(move |poster, event, _| {
        let uct_core::Event::Message { endpoint, id, bytes } = *event else { return false };
        assert_eq!(id, 1, "a second message arrived after the abort");
        poster.abort(endpoint);
        assert_bytes(bytes, &pattern(1, len), "the message after the abort");
        true
    }));
    side.allow_close();
    side.barrier();
    if side.is_initiator {
        assert_eq!(side.wait_closed(endpoint).error, OpError::Aborted);
    } else {
        side.send(endpoint, 1, &pattern(1, len));
        let _ = side.poster(endpoint).send(endpoint, 2, &[]);
        assert_closed_by_peer(side, endpoint);
    }
}

/// The sender must not reuse the buffers of messages that the receiver has not yet read.
fn messages_sent_before_abort_are_intact(side: &mut Side) {
    let (endpoint, len) = (side.endpoint, side.capabilities.max_message);
    side.allow_close();
    side.quiescent_barrier();
    if side.is_initiator {
        (0..4).for_each(|n| side.send(endpoint, n, &pattern(n.into(), len)));
        side.poster(endpoint).abort(endpoint);
        side.wait_closed(endpoint);
        let (active, passive) = side.connect_interfaces(0, 0);
        for _ in 0..side.scale_count(300) {
            side.send(active, 9, &vec![9; len]);
            side.expect_message(passive, 9, &vec![9; len]);
        }
        side.send_control(&[]);
    } else {
        side.recv_control_without_progress();
        assert_closed_by_peer(side, endpoint);
        (0..side.log.messages.len() as u8)
            .for_each(|n| side.expect_message(endpoint, n, &pattern(n.into(), len)));
    }
}

fn abort_completes_each_operation_once(side: &mut Side) {
    side.allow_close();
    for memory_kind in MEMORY_KINDS {
        let endpoint = side.add_endpoint();
        side.endpoint = endpoint;
        let mut buffers = RmaBuffers::new(side, memory_kind, MIB);
        if side.is_initiator {
            post_large_transfers(side, &mut buffers);
            side.progress();
            side.poster(endpoint).abort(endpoint);
            assert_eq!(side.wait_closed(endpoint).error, OpError::Aborted);
            let mut quarantined = false;
            for (_, completion) in side.log.completions.drain() {
                assert!(
                    matches!(completion.result, Ok(0) | Err(OpError::Aborted)),
                    "{:?}",
                    completion.result
                );
                quarantined |= completion.quarantined;
            }
            if !quarantined {
                buffers.local.write(0, &vec![0; MIB]).unwrap();
                side.progress_for(Duration::from_millis(30));
                assert_bytes(
                    &read_region(&buffers.local),
                    &vec![0; MIB],
                    "the local region after the aborted operations completed",
                );
            }
            let late_put =
                side.poster(endpoint).put_from(buffers.local.slice(..8), buffers.key.at(0), 0);
            assert_eq!(late_put.unwrap_err().error, OpError::Disconnected);
        }
        side.barrier();
    }
}

/// The transport decides which operations have started. Each one must then take effect completely or not at all.
fn only_unstarted_operations_are_cancelled(side: &mut Side) {
    let (endpoint, (blocks, len)) = (side.endpoint, scatter_blocks([3000; 900]));
    let mut buffers = RmaBuffers::new(side, MemoryKind::Registered, len + MIB);
    side.quiescent_barrier();
    for _ in 0..side.scale_count(20) {
        buffers.post_transfer(side, Put, Block { local: len, remote: len, len: MIB });
    }
    side.post_untracked(endpoint, |poster| poster.fence(endpoint));
    let put = |&block: &Block| {
        side.post(endpoint, |poster, token| {
            poster.put_from(buffers.local_slice(block), buffers.remote_address(block), token)
        })
    };
    let tokens: Vec<_> = blocks.iter().map(put).collect();
    let cancel = |(n, &token): (usize, &u64)| {
        u8::from(n % 3 != 1 && side.poster(endpoint).cancel(endpoint, token))
    };
    let cancelled: Vec<_> = tokens.iter().enumerate().map(cancel).collect();
    for (&token, &cancelled) in std::iter::zip(&tokens, &cancelled) {
        assert!(
            cancelled == 0 || !side.poster(endpoint).cancel(endpoint, token),
            "cancelled twice"
        );
        assert_eq!(
            side.wait_completion(token).result,
            if cancelled == 1 { Err(OpError::Cancelled) } else { Ok(0) }
        );
    }
    let peer_cancelled = side.exchange_control(&cancelled);
    std::iter::zip(blocks, peer_cancelled)
        .filter(|(_, is_cancelled)| *is_cancelled == 0)
        .for_each(|(block, _)| buffers.expect_transfer(Put, block));
    buffers.verify(side);
}

fn idle_peer_exit_closes_endpoints(side: &mut Side) {
    let endpoints = [side.endpoint, side.add_endpoint()];
    side.allow_peer_exit();
    if !side.is_initiator {
        side.progress_for(Duration::from_millis(30));
        kill_self();
    }
    endpoints.into_iter().for_each(|endpoint| assert_closed_by_peer(side, endpoint));
    assert_transport_works(side);
}

fn connect_to_dead_peer_fails(side: &mut Side) {
    side.allow_peer_exit();
    if !side.is_initiator {
        kill_self();
    }
    assert_closed_by_peer(side, side.endpoint);
    side.wait_peer_exit();
    let address = side.peer_address.clone();
    // A transport with offers sends nothing until it gets an answer, so it cannot notice the exit.
    if let Ok((endpoint, offer)) = side.worker[0].connect(&address) {
        if offer.is_some() {
            side.poster(endpoint).abort(endpoint);
        }
        side.wait_closed(endpoint);
        assert!(!side.log.connected.contains(&endpoint));
    }
    assert_transport_works(side);
}

fn peer_exit_during_rma_closes_endpoint(side: &mut Side) {
    let endpoint = side.endpoint;
    let mut all_buffers = MEMORY_KINDS.map(|memory_kind| RmaBuffers::new(side, memory_kind, MIB));
    side.allow_peer_exit();
    if !side.is_initiator {
        side.poll_until("SIGKILL", |_| false);
    }
    all_buffers.iter_mut().for_each(|buffers| post_large_transfers(side, buffers));
    side.progress();
    side.signal_peer(Signal::KILL);
    for buffers in all_buffers.iter().cycle().take(64) {
        let _ = side.try_post(endpoint, |poster, token| {
            poster.put_from(buffers.local.slice(..), buffers.key.at(0), token)
        });
    }
    // The kernel destroys an exiting process's memory registrations one by one, so a NIC may first report a stale key.
    let enforces_keys = side.poster(endpoint).capabilities().has(uct_core::Features::ENFORCES_KEYS);
    if !(enforces_keys && side.wait_closed(endpoint).error == OpError::AccessDenied) {
        assert_closed_by_peer(side, endpoint);
    }
    assert_transport_works(side);
}

fn close_does_not_wait_for_stopped_peer(side: &mut Side) {
    let endpoint = side.endpoint;
    let mut buffers = RmaBuffers::new(side, MemoryKind::Registered, MIB);
    side.allow_peer_exit();
    if !side.is_initiator {
        wait_for_kill();
    }
    side.stop_peer();
    post_large_transfers(side, &mut buffers);
    side.post(endpoint, |poster, token| poster.flush(endpoint, None, token));
    let start = Instant::now();
    side.poster(endpoint).abort(endpoint);
    assert_eq!(side.wait_closed(endpoint).error, OpError::Aborted);
    side.worker = uct_core::Worker::new().unwrap();
    assert!(start.elapsed() < side.timeout / 2, "closing took {:?}", start.elapsed());
    side.signal_peer(Signal::KILL);
}

fn peer_exit_with_full_queue_frees_buffers(side: &mut Side) {
    let (endpoint, bytes) = (side.endpoint, pattern(1, side.capabilities.max_message));
    side.allow_peer_exit();
    if !side.is_initiator {
        wait_for_kill();
    }
    while side.poster(endpoint).send(endpoint, 1, &bytes).is_ok() {}
    side.post(endpoint, |poster, token| poster.flush(endpoint, None, token));
    side.signal_peer(Signal::KILL);
    assert_closed_by_peer(side, endpoint);
    // The messages that the dead peer never read must not block other endpoints.
    let other = side.add_interface();
    let (active, passive) = side.connect_interfaces(0, other);
    for _ in 0..side.scale_count(300) {
        side.send(active, 1, &bytes);
        side.expect_message(passive, 1, &bytes);
    }
}

fn peer_exit_during_large_message_fails_receive(side: &mut Side) {
    let (endpoint, len) = (side.endpoint, 64 * MIB);
    side.allow_peer_exit();
    if !side.is_initiator {
        side.post_owned(endpoint, vec![0; len], |poster, payload, token| {
            poster.send_large(endpoint, 1, &[], payload, token)
        });
        side.poster(endpoint).uncork();
        wait_for_kill();
    }
    let receive_token = side.recv_message().payload_token.unwrap();
    side.signal_peer(Signal::KILL);
    assert_closed_by_peer(side, endpoint);
    let completion = side.wait_completion(receive_token);
    assert!(
        completion.result.is_err()
            && (completion.quarantined || completion.buffer.unwrap().len() == len)
    );
}
