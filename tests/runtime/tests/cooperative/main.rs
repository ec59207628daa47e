//! Tests of cooperative rendezvous over shared memory. They are a program of their own, because they intercept the
//! system calls of cross-memory attach.

#[expect(dead_code, unused_imports, reason = "the other tests of the runtime use the rest")]
#[path = "../cases/fixture.rs"]
mod fixture;
mod interpose;
mod revocation;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fixture::*;
use interpose::set_hook;
use uct::{Access, Filter, Region, Target};

const LENGTHS: [usize; 5] = [32_769, 65_536, 300_001, MIB, 9 * MIB + 3];
const CANARY: u8 = 0xca;

fn create_pair() -> Pair {
    Pair::new(&host_settings("shm"))
}

/// Creates a source region with `bytes`, which the receiver can map if `is_allocated`.
fn create_source(pair: &Pair, bytes: &[u8], is_allocated: bool) -> Region {
    let context = pair.sender.context();
    if !is_allocated {
        return context.share(bytes.into(), Access::LOCAL_WRITE).unwrap();
    }
    let region = context.allocate(bytes.len(), Access::all()).unwrap();
    region.write(0, bytes).unwrap();
    region
}

/// Receives a message of `len` bytes, with no progress of its sender.
fn receive_alone(pair: &mut Pair, len: usize) -> Result<uct::Done, uct::Failure> {
    let receive = pair.receiver.receive(Filter::ANY, vec![0; len]).unwrap();
    wait_on_first(&mut [&mut pair.receiver], receive)
}

#[test]
fn posted_messages_arrive_while_their_sender_makes_no_call() {
    for is_allocated in [false, true] {
        let mut pair = create_pair();
        // The count is enough for the selector to try both of its ways.
        for (len, count) in LENGTHS.map(|len| (len, (40 * MIB / len).min(100))) {
            let bytes = pattern(len as u64, len);
            let source = create_source(&pair, &bytes, is_allocated);
            let post = |_| pair.sender.send(pair.to_receiver, 1, source.slice(..)).unwrap();
            let sends = Vec::from_iter((0..count).map(post));
            for _ in &sends {
                assert_bytes(&receive_alone(&mut pair, len).unwrap().buffer, &bytes, len);
            }
            sends.into_iter().for_each(|send| _ = pair.wait_sender(send).unwrap());
        }
    }
}

#[test]
fn receiver_finishes_a_stream_that_its_sender_has_left() {
    let mut pair = create_pair();
    for seed in 0..6 {
        let bytes = pattern(seed, 2 * MIB);
        let send = pair.sender.send(pair.to_receiver, 1, &bytes).unwrap();
        pair.wait_for_message(1);
        let receive = pair.receiver.receive(Filter::ANY, Target::any_size()).unwrap();
        (0..=seed).for_each(|_| _ = (pair.sender.progress(), pair.receiver.progress()));
        let done = wait_on_first(&mut [&mut pair.receiver], receive).unwrap();
        assert_bytes(&done.buffer, &bytes, seed);
        // The send needs nothing more from the receiver.
        wait_on_first(&mut [&mut pair.sender], send).unwrap();
    }
}

#[test]
fn flush_succeeds_if_the_receiver_has_taken_the_message_and_closed() {
    let mut pair = create_pair();
    let send = pair.sender.send(pair.to_receiver, 1, pattern(1, MIB)).unwrap();
    let flush = pair.sender.flush(pair.to_receiver).unwrap();
    receive_alone(&mut pair, MIB).unwrap();
    pair.receiver.close(TIMEOUT.unwrap()).unwrap();
    // The transport then reports the disconnect in the same poll as the ATS.
    std::thread::sleep(SHORT_TIMEOUT.unwrap());
    pair.sender.wait(flush).unwrap();
    pair.sender.wait(send).unwrap();
}

#[test]
fn allocated_source_is_copied_from_a_mapping_that_expires() {
    // No other test has a region of this length.
    const LEN: usize = 1234 << 12;
    let count_mappings = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let get_len = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
        };
        maps.lines()
            .filter(|line| line.contains("uct-region") && get_len(line) == Some(LEN))
            .count()
    };
    set_hook(|call| call.deny());
    let (mut pair, bytes) = (create_pair(), pattern(1, LEN));
    let source = create_source(&pair, &bytes, true);
    let send = pair.sender.send(pair.to_receiver, 1, source.slice(7..)).unwrap();
    assert_bytes(&receive_alone(&mut pair, LEN - 7).unwrap().buffer, &bytes[7..], "the message");
    wait_on_first(&mut [&mut pair.sender], send).unwrap();
    drop(source);
    assert_eq!(count_mappings(), 1);
    pair.receiver.wait_until(TIMEOUT, |_| (count_mappings() == 0).then_some(())).unwrap();
}

#[test]
fn message_arrives_by_active_messages_if_a_read_is_denied() {
    let denied_count = Rc::new(Cell::new(0));
    let counter = denied_count.clone();
    set_hook(move |call| {
        counter.update(|count| count + 1);
        call.deny()
    });
    let mut pair = create_pair();
    for len in LENGTHS {
        pair.post_send(1, &pattern(1, len));
        let receive = pair.receiver.receive(Filter::ANY, vec![0; len]).unwrap();
        let earlier_count = denied_count.get();
        progress_until(&mut [&mut pair.receiver], |_| denied_count.get() > earlier_count);
        assert_bytes(&pair.wait_receiver(receive).unwrap().buffer, &pattern(1, len), len);
    }
}

#[test]
fn source_that_is_reused_after_a_withdrawal_or_an_abort_is_never_delivered() {
    const LEN: usize = 9 * MIB;
    for (is_allocated, aborts) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut pair, bytes) = (create_pair(), pattern(1, LEN));
        let source = create_source(&pair, &bytes, is_allocated);
        let send = pair.sender.send(pair.to_receiver, 1, source.slice(..)).unwrap();
        let target = pair.receiver.context().allocate(LEN, Access::all()).unwrap();
        let receive = pair.receiver.receive(Filter::ANY, target.slice(..)).unwrap();
        // One progress call copies only a part of so long a message.
        progress_until(&mut [&mut pair.receiver], |_| {
            let mut start = [0; 8];
            target.read(0, &mut start).unwrap();
            start == bytes[..8]
        });
        assert!(!pair.receiver.is_done(&receive));
        if aborts {
            pair.sender.abort(pair.to_receiver);
            pair.sender.wait(send).unwrap_err();
        } else {
            drop(pair.sender.withdraw(send));
        }
        source.write(0, &vec![CANARY; LEN]).unwrap();
        assert_eq!(pair.wait_receiver(receive).is_err(), aborts);
        if !aborts {
            assert_bytes(&read_region(&target), &bytes, "the message");
        }
    }
}

/// Two threads exchange messages until each has made ten writes, which fail if `denies_writes`.
fn exchange_until_senders_write(denies_writes: bool) {
    let run_side = |side: &mut Side| {
        let write_count = Arc::new(AtomicUsize::new(0));
        let counter = write_count.clone();
        set_hook(move |call| {
            counter.fetch_add(call.is_write.into(), Ordering::Relaxed);
            if call.is_write && denies_writes { call.deny() } else { call.execute() }
        });
        let messages = LENGTHS.map(|len| pattern(len as u64, len));
        let start = std::time::Instant::now();
        for message in messages.iter().cycle() {
            assert!(Some(start.elapsed()) < TIMEOUT, "the sender never writes");
            let is_finished = write_count.load(Ordering::Relaxed) >= 10;
            let send = side.worker.send(side.peer, is_finished.into(), message).unwrap();
            let done = side.execute(|worker, _| worker.receive(Filter::ANY, Target::any_size()));
            assert_bytes(&done.buffer, message, message.len());
            side.wait(send).unwrap();
            if is_finished && done.tag == 1 {
                break;
            }
        }
    };
    run_pair_with(&host_settings("shm"), run_side, run_side);
}

#[test]
fn both_sides_copy_parts_of_a_message() {
    exchange_until_senders_write(false);
}

#[test]
fn receiver_reads_the_fragments_that_the_sender_fails_to_write() {
    exchange_until_senders_write(true);
}
