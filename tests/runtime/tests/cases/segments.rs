//! Vector and strided buffers, batches of small blocks, and stated memory types.

use uct::{
    Access, Batch, Context, Direction, Filter, MemoryType, OpError, Path, Region, Segment,
    SendOptions, Source, Strides, Target,
};
use uct_test_support::{Requirement, cuda_mock};

use crate::fixture::*;

fn allocate(context: &Context, memory: MemoryType, bytes: &[u8]) -> Region {
    let region = match memory {
        MemoryType::Host => context.allocate(bytes.len(), Access::all()),
        MemoryType::Gpu => context.allocate_on_gpu(0, bytes.len(), Access::all()),
    };
    region.inspect(|region| region.write(0, bytes).unwrap()).unwrap()
}

/// Calls `check` for each transport and each pair of source and target memory types.
fn for_each_memory_pair(check: impl Fn(&mut Pair, MemoryType, MemoryType)) {
    use MemoryType::{Gpu, Host};
    for transport in get_transports() {
        let mut pair = Pair::new(&gpu_settings(&format!("{transport},cuda_ipc")));
        for (from, to) in [(Host, Host), (Host, Gpu), (Gpu, Host), (Gpu, Gpu)] {
            println!("{from:?} to {to:?} over {transport}");
            check(&mut pair, from, to);
        }
    }
}

#[test]
fn strided_blocks_are_packed_and_unpacked() {
    for_each_memory_pair(|pair, from, to| {
        for (len, count) in [(5, 3), (3, 100), (4000, 200)] {
            let bytes = pattern(1, 2 * len * count);
            let source = allocate(pair.sender.context(), from, &bytes);
            let target = allocate(pair.receiver.context(), to, &vec![0; 3 * len * count]);
            let blocks = Source::strided(source.slice(..len), count, 2 * len);
            drop(pair.sender.send(pair.to_receiver, 1, blocks).unwrap());
            source.write(0, &vec![0; bytes.len()]).unwrap();
            let blocks = Target::strided(target.slice(..len), count, 3 * len);
            assert_eq!(pair.receive_into(Filter::ANY, blocks).unwrap().len, len * count);
            let pad = |chunk: &[u8]| [&chunk[..len], &vec![0; 2 * len]].concat();
            let expected: Vec<_> = bytes.chunks(2 * len).map(pad).collect();
            assert_bytes(&read_region(&target), &expected.concat(), format_args!("count={count}"));
        }
    });
}

#[test]
fn vectors_mix_memory_types_and_a_short_message_leaves_the_rest_unchanged() {
    for_each_memory_pair(|pair, first, second| {
        for len in [50, RENDEZVOUS_LEN] {
            let bytes = pattern(1, 2 * len);
            let sources = [(first, &bytes[..len]), (second, &bytes[len..])]
                .map(|(memory, bytes)| allocate(pair.sender.context(), memory, bytes));
            let targets = [second, first]
                .map(|memory| allocate(pair.receiver.context(), memory, &vec![7; len + 9]));
            let slices = [sources[0].slice(..), sources[0].slice(..0), sources[1].slice(..)];
            drop(pair.sender.send(pair.to_receiver, 1, Source::gather(&slices)).unwrap());
            let target = Target::scatter(&targets.each_ref().map(|region| region.slice(..)));
            assert_eq!(pair.receive_into(Filter::ANY, target).unwrap().len, 2 * len);
            let actual = targets.each_ref().map(read_region).concat();
            assert_bytes(&actual, &[&bytes[..], &[7; 18]].concat(), len);
        }
    });
}

#[test]
fn raw_segments_can_have_a_negative_stride() {
    for_each_memory_pair(|pair, from, to| {
        let (context, mut bytes) = (pair.sender.context().clone(), pattern(1, 40));
        let (source, target) = (allocate(&context, from, &bytes), allocate(&context, to, &[0; 40]));
        let reversed =
            Segment { address: source.as_ptr().wrapping_add(39), len: 1, count: 40, stride: -1 };
        let halves = [0, 20].map(|offset| Segment {
            address: target.as_ptr().wrapping_add(offset),
            len: 20,
            count: 1,
            stride: 0,
        });
        // SAFETY: the segments lie inside regions that outlive both operations.
        let (blocks, vector) = unsafe {
            let blocks = Source::segments(&context, &[reversed], Some(from), None);
            (blocks, Target::segments(&context, &halves, None, None))
        };
        drop(pair.sender.send(pair.to_receiver, 1, blocks).unwrap());
        pair.receive_into(Filter::ANY, vector).unwrap();
        bytes.reverse();
        assert_eq!(read_region(&target), bytes);
    });
}

#[test]
fn blocks_outside_their_region_are_refused() {
    for mut pair in Pair::create_all() {
        let region = allocate(pair.sender.context(), MemoryType::Host, &[0; 100]);
        for (count, stride) in [(11, 10), (2, usize::MAX), (usize::MAX, 2)] {
            let (first, peer) = (region.slice(..1), pair.to_receiver);
            let send = pair.sender.send(peer, 1, Source::strided(first, count, stride));
            let receive = pair.sender.receive(Filter::ANY, Target::strided(first, count, stride));
            assert_eq!(
                [send, receive].map(|post| post.unwrap_err().code()),
                [OpError::OutOfBounds; 2]
            );
        }
    }
}

/// Returns how many calls this thread has made to the mock driver.
fn get_driver_call_count() -> u64 {
    // SAFETY: the mock has no initialization routine, and exports this function with this signature.
    unsafe {
        let library = libloading::Library::new(cuda_mock::find_library()).unwrap();
        library.get::<extern "C" fn() -> u64>(b"mock_get_call_count").unwrap()()
    }
}

#[test]
fn stated_host_memory_costs_no_driver_call() {
    if Requirement::Gpu.is_required() {
        return println!("only the mock driver counts its calls");
    }
    for transport in get_transports() {
        let mut pair = Pair::new(&gpu_settings(&format!("{transport},cuda_ipc")));
        let context = pair.sender.context().clone();
        let _gpu_region = allocate(&context, MemoryType::Gpu, &[0]);
        for len in [8, MIB] {
            let (bytes, mut buffer) = (pattern(1, len), vec![0; len]);
            let initial_count = get_driver_call_count();
            // SAFETY: both vectors are host memory that outlives the operations.
            let (source, target) = unsafe {
                (
                    Source::host(bytes.as_ptr(), len, None),
                    Target::host(buffer.as_mut_ptr(), len, None),
                )
            };
            let send = pair.sender.send(pair.to_receiver, 1, source).unwrap();
            pair.receive_into(Filter::ANY, target).unwrap();
            pair.wait_sender(send).unwrap();
            assert_eq!(get_driver_call_count(), initial_count, "len={len} on {transport}");
            assert_bytes(&buffer, &bytes, len);
            // SAFETY: the source is never posted.
            drop(unsafe { Source::raw(&context, bytes.as_ptr(), len, None) });
            assert!(get_driver_call_count() > initial_count, "a raw pointer is not classified");
        }
    }
}

/// Transfers `strides.count` blocks of `len` bytes with one batch, and checks every byte of both regions. The owner of
/// the remote region makes progress only if the key's path needs it.
fn check_batch(
    pair: &mut Pair,
    is_owned: bool,
    direction: Direction,
    len: usize,
    strides: Strides,
    is_pushed_singly: bool,
) {
    const REGION_LEN: usize = 300_000;
    let (mut expected_local, mut expected_remote) =
        (pattern(1, REGION_LEN), pattern(2, REGION_LEN));
    let mut unowned = expected_remote.clone();
    let local = pair.sender.context().share(expected_local.clone(), Access::all()).unwrap();
    let context = pair.receiver.context();
    let remote = if is_owned {
        context.share(expected_remote.clone(), Access::all())
    } else {
        // SAFETY: `unowned` outlives the region, and the batch is flushed before this function returns.
        unsafe { context.register(unowned.as_mut_ptr(), REGION_LEN, Access::all(), None) }
    };
    let (remote, peer, mut key) = (remote.unwrap(), pair.to_receiver, None);
    pair.progress_until(|sender, _| {
        key = sender.try_unpack(peer, remote.key()).unwrap();
        key.is_some()
    });
    let (key, mut batch) = (key.unwrap(), Batch::new(peer, direction));
    if !is_pushed_singly {
        batch.push_strided(local.slice(3..3 + len), key.at(5), strides).unwrap();
    }
    for index in 0..strides.count as usize {
        let (start, offset) =
            (3 + index * strides.local as usize, 5 + index * strides.remote as usize);
        if is_pushed_singly {
            batch.push(local.slice(start..start + len), key.at(offset as u64)).unwrap();
        }
        let (local, remote) =
            (&mut expected_local[start..][..len], &mut expected_remote[offset..][..len]);
        match direction {
            Direction::Put => remote.copy_from_slice(local),
            Direction::Get => local.copy_from_slice(remote),
        }
    }
    for request in [pair.sender.post(&batch).unwrap(), pair.sender.flush_rma(peer).unwrap()] {
        if key.path() == Path::Native {
            wait_on_first(&mut [&mut pair.sender], request).unwrap();
        } else {
            pair.wait_sender(request).unwrap();
        }
    }
    let subject = format!("{:?} {direction:?}, len={len}, {strides:?}", key.path());
    assert_bytes(&read_region(&local), &expected_local, &subject);
    assert_bytes(&read_region(&remote), &expected_remote, &subject);
}

#[test]
fn batches_of_small_blocks_reach_registered_memory_and_leave_the_gaps_unchanged() {
    // Each shape is a block length, a count, a local stride and a remote stride.
    let shapes = [
        (8, 1024, 64, 8),
        (8, 1024, 8, 64),
        (4, 20_000, 12, 4),
        (13, 5000, 17, 29),
        (2048, 70, 2050, 2048),
        (8, 100, 8, 2000),
    ];
    for mut pair in Pair::create_all() {
        for (len, count, local, remote) in shapes {
            for direction in [Direction::Put, Direction::Get] {
                for (is_owned, is_pushed_singly) in
                    [(true, true), (true, false), (false, true), (false, false)]
                {
                    check_batch(
                        &mut pair,
                        is_owned,
                        direction,
                        len,
                        Strides { count, local, remote },
                        is_pushed_singly,
                    );
                }
            }
        }
    }
}

#[test]
fn receive_withdrawn_after_any_number_of_polls_returns_its_whole_message() {
    for mut pair in Pair::create_all().chain(Pair::create_all_without_attach()) {
        let region = allocate(pair.receiver.context(), MemoryType::Host, &vec![0; 2 * MIB]);
        let mut seed = 0;
        for len in [8, 128, 130, RENDEZVOUS_LEN, MIB] {
            for (poll_count, target_index) in (0..5).flat_map(|n| [(n, 0), (n, 1), (n, 2)]) {
                seed += 1;
                let (filter, target) = match target_index {
                    0 => (Filter::ANY, Target::strided(region.slice(..len / 2), 2, len)),
                    1 => (Filter::ANY.truncate(), region.slice(..3).into()),
                    _ => (Filter::ANY, Target::any_size()),
                };
                // A synchronous send uses rendezvous at every length.
                let (bytes, options) =
                    (pattern(seed, len), SendOptions { synchronous: true, ..Default::default() });
                let send = pair.sender.send_with(pair.to_receiver, 1, &bytes, options).unwrap();
                pair.wait_for_message(1);
                let receive = pair.receiver.receive(filter, target).unwrap();
                for _ in 0..poll_count {
                    pair.receiver.progress();
                    pair.sender.progress();
                }
                assert!(pair.receiver.withdraw(receive).is_none());
                region.write(0, &vec![0; 2 * len]).unwrap();
                let subject = format!("len={len}, poll_count={poll_count}, target={target_index}");
                assert_bytes(&pair.receive(1), &bytes, &subject);
                assert_bytes(&read_region(&region), &vec![0; 2 * MIB], &subject);
                pair.wait_sender(send).unwrap();
            }
        }
    }
}

#[test]
fn recycled_buffers_expose_no_bytes_of_an_earlier_message() {
    for mut pair in Pair::create_all() {
        let source = allocate(pair.sender.context(), MemoryType::Host, &vec![0; MIB]);
        let target = allocate(pair.receiver.context(), MemoryType::Host, &vec![0; MIB]);
        // Each message is shorter than the one before, so it fits the buffers of that one.
        for (seed, len) in (1..).zip([MIB, MIB - 1, 600_000, 600_000 - 1, 400_000]) {
            let bytes = pattern(seed, len);
            source.write(0, &bytes).unwrap();
            target.write(0, &vec![7; MIB]).unwrap();
            for _ in 0..2 {
                let slices = Source::gather(&[source.slice(..9), source.slice(9..len)]);
                drop(pair.sender.send(pair.to_receiver, 1, slices).unwrap());
            }
            let slices = Target::scatter(&[target.slice(..5), target.slice(5..)]);
            assert_eq!(pair.receive_into(Filter::ANY, slices).unwrap().len, len);
            assert_bytes(&read_region(&target), &[&bytes[..], &vec![7; MIB - len]].concat(), len);
            assert_bytes(&pair.receive(1), &bytes, len);
        }
    }
}
