//! The uct side of the GPU benchmark against NIXL and UCX. Each argument names a case, which prints one line of JSON.
//!
//! | Case | |
//! |---|---|
//! | `put:100000:mixed`, `get:4096:32768` | `<operation>:<block count>:<block bytes>`: scattered blocks, selected by index from tables that are prepared once |
//! | `busy:put:4096:4096` | the same, while the other process saturates the GPU with kernels |
//! | `window:4096` | separate puts, 32 at a time, as `ucx_perftest` posts them |
//! | `put:gpu-host:65536`, `get:…`, `send:…` | one transfer between this side's memory and the peer's, each `gpu`, `host`, `heap` or `pool`; a message can also use unregistered `raw` GPU or `vec` host memory |
//! | `stream_signal` | two streams signal each other in a ping-pong |
//! | `stream_message:65536` | two streams send a message back and forth |
//! | `halo:128` | the exchange of the six faces of a 128×128×128 grid of `f64` |
//!
//! The stream cases enqueue their operations on CUDA streams. An *inbox* is the target of a put-with-signal: a counter
//! (the signal) and an optional region. An *outbox* is the initiator's handle to it.

use std::collections::VecDeque;
use std::time::Instant;

use serde_json::{Value, json};
use uct::{
    Access, Batch, Direction, LocalTable, Part, Region, RemoteKey, RemoteTable, Source, Target,
    Worker,
};
use uct_cuda_tests::*;
use uct_test_support::worker::TIMEOUT;
use uct_test_support::{MIB, Random, pattern};

/// The distance between the starts of `mixed` blocks.
const MIXED_STRIDE: usize = 45_056;
/// The minimum and maximum length of a `mixed` block.
const MIXED_SIZES: (usize, usize) = (4_000, 45_000);

/// Runs `count` warm-up rounds and `count` measured ones. Each round returns its posting time and its total time in
/// seconds, and the result is the median of each.
fn measure_medians(count: usize, mut round: impl FnMut() -> [f64; 2]) -> [f64; 2] {
    let mut rounds = (0..2 * count).map(|_| round()).collect::<Vec<_>>().split_off(count);
    [0, 1].map(|column| {
        rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
        rounds[count / 2][column]
    })
}

/// Returns the median seconds that `post` takes, and the median seconds until its operation completes.
fn time_requests(
    worker: &mut Worker,
    count: usize,
    mut post: impl FnMut(&mut Worker) -> uct::Request,
) -> [f64; 2] {
    measure_medians(count, || {
        let start = Instant::now();
        let request = post(worker);
        let posted = start.elapsed();
        worker.wait(request).unwrap();
        [posted, start.elapsed()].map(|time| time.as_secs_f64())
    })
}

/// Measures the time per operation, where `enqueue` adds `operation_count` operations to the stream of each rank.
fn time_stream_operations(
    rank: &mut Rank,
    operation_count: usize,
    mut enqueue: impl FnMut(&mut Rank),
) -> Value {
    let [post_time, total_time] = measure_medians(7, || {
        rank.barrier();
        let start = Instant::now();
        enqueue(rank);
        let queued = start.elapsed();
        rank.synchronize();
        [queued, start.elapsed()].map(|time| time.as_secs_f64() / operation_count as f64)
    });
    json!({"post_ns": post_time * 1e9, "latency_ns": total_time * 1e9})
}

/// Exchanges the keys of both ranks' regions. Returns the unpacked key on rank 0, and `None` on rank 1.
fn exchange_keys(rank: &mut Rank, region: &Region) -> Option<RemoteKey> {
    let key = rank.exchange_bytes(region.key());
    (rank.index == 0).then(|| rank.worker.unpack(rank.world.peer(1), &key, TIMEOUT).unwrap())
}

/// Allocates a GPU region of pseudo-random bytes.
fn allocate_random_region(rank: &Rank, len: usize) -> Region {
    let (region, random_bytes) = (
        rank.proxy.context().allocate_on_gpu(0, len, Access::all()).unwrap(),
        pattern(1, len.min(64 * MIB)),
    );
    for offset in (0..len).step_by(random_bytes.len()) {
        region.write(offset, &random_bytes[..random_bytes.len().min(len - offset)]).unwrap();
    }
    region
}

fn measure_scattered(
    rank: &mut Rank,
    busy: bool,
    [operation, blocks, size]: [&str; 3],
) -> Option<Value> {
    let (blocks, fixed_len): (usize, Option<usize>) = (blocks.parse().unwrap(), size.parse().ok());
    let (stride, mut random) = (fixed_len.unwrap_or(MIXED_STRIDE), Random(1));
    let random_len = || MIXED_SIZES.0 + random.next_below(MIXED_SIZES.1 - MIXED_SIZES.0);
    let sizes: Vec<_> = std::iter::repeat_with(random_len)
        .take(blocks)
        .map(|len| fixed_len.unwrap_or(len))
        .collect();
    let [local_blocks, remote_blocks] = [(); 2].map(|()| {
        let starts =
            random.next_permutation(blocks).into_iter().map(|index| index as usize * stride);
        let misaligned =
            starts.map(|start| start + fixed_len.map_or_else(|| random.next_below(16), |_| 0));
        misaligned
            .zip(&sizes)
            .map(|(start, &len)| (0, start as u64, len as u64))
            .collect::<Vec<_>>()
    });
    let (region, indices) =
        (allocate_random_region(rank, blocks * stride), random.next_permutation(blocks));
    let key = exchange_keys(rank, &region);
    rank.barrier();
    if busy && rank.index == 1 {
        // SAFETY: the kernel accesses no memory. Each launch takes about 5 ms.
        (0..200).for_each(|_| unsafe {
            cuda::launch_kernel(c"busy", (264, 1024), rank.stream.handle().unwrap(), &[10_000_000])
        });
    }
    rank.barrier();
    let result = key.map(|key| {
        let direction = if operation == "get" { Direction::Get } else { Direction::Put };
        let mut batch = Batch::new(key.peer(), direction);
        let local_table = LocalTable::new(vec![region.clone()], local_blocks).unwrap();
        let remote_table = RemoteTable::new(vec![key], remote_blocks).unwrap();
        let [post_time, total_time] =
            time_requests(&mut rank.worker, if busy { 9 } else { 51 }, |worker| {
                batch.clear();
                batch.select(&local_table, &indices, &remote_table, &indices).unwrap();
                worker.post(&batch).unwrap()
            });
        json!({
            "bytes_per_s": batch.bytes() as f64 / total_time,
            "post_ns": post_time * 1e9,
            "latency_ns": total_time * 1e9,
        })
    });
    rank.barrier();
    rank.synchronize();
    result
}

fn measure_window(rank: &mut Rank, len: usize) -> Option<Value> {
    const WINDOW: usize = 32;
    const PUT_COUNT: usize = 10_000;
    let region = allocate_random_region(rank, WINDOW * len);
    let result = exchange_keys(rank, &region).map(|key| {
        let [seconds, _] = measure_medians(9, || {
            let (start, mut window) = (Instant::now(), VecDeque::new());
            for offset in (0..PUT_COUNT).map(|put| put % WINDOW * len) {
                if window.len() == WINDOW {
                    rank.worker.wait(window.pop_front().unwrap()).unwrap();
                }
                window.push_back(
                    rank.worker
                        .put(region.slice(offset..offset + len), key.at(offset as u64))
                        .unwrap(),
                );
            }
            window.into_iter().for_each(|put| drop(rank.worker.wait(put).unwrap()));
            [start.elapsed().as_secs_f64(); 2]
        });
        json!({"bytes_per_s": (PUT_COUNT * len) as f64 / seconds})
    });
    rank.barrier();
    result
}

/// A put is timed until it is flushed. For messages rank 1 sends, so that rank 0 times them until they are received.
fn measure_transfer(rank: &mut Rank, operation: &str, kinds: &str, len: usize) -> Option<Value> {
    let side = if operation == "send" { 1 - rank.index } else { rank.index };
    let (context, pool) =
        (rank.proxy.context().clone(), GpuMemory::allocate(Allocator::DefaultPool, len));
    let kind = kinds.split('-').nth(side);
    let region = match kind {
        Some("gpu" | "raw") => allocate_random_region(rank, len),
        Some("host") => rank.allocate_on_host(1, len),
        Some("heap" | "vec") => context.share(pattern(1, len), Access::all()).unwrap(),
        // SAFETY: the region is dropped before `pool`.
        _ => unsafe { context.register(pool.address as _, len, Access::all(), None) }.unwrap(),
    };
    let (key, peer) = (exchange_keys(rank, &region), rank.world.peer(1 - rank.index));
    let (start, raw) = (region.as_ptr(), matches!(kind, Some("raw" | "vec")));
    let [_, total_time] = match (operation, &key) {
        ("send", None) if raw => time_requests(&mut rank.worker, 21, |worker| {
            // SAFETY: the region outlives the wait.
            worker.send(peer, 0, unsafe { Source::raw(&context, start, len, None) }).unwrap()
        }),
        ("send", _) if raw => time_requests(&mut rank.worker, 21, |worker| {
            // SAFETY: the region outlives the wait.
            let target = unsafe { Target::raw(&context, start, len, None) };
            worker.receive((peer, 0), target).unwrap()
        }),
        ("send", None) => time_requests(&mut rank.worker, 21, |worker| {
            worker.send(peer, 0, region.slice(..)).unwrap()
        }),
        ("send", _) => time_requests(&mut rank.worker, 21, |worker| {
            worker.receive((peer, 0), region.slice(..)).unwrap()
        }),
        ("get", Some(key)) => time_requests(&mut rank.worker, 21, |worker| {
            worker.get(region.slice(..), key.at(0)).unwrap()
        }),
        (_, Some(key)) => time_requests(&mut rank.worker, 21, |worker| {
            drop(worker.put(region.slice(..), key.at(0)).unwrap());
            worker.flush(peer).unwrap()
        }),
        _ => [0.0; 2],
    };
    rank.barrier();
    key.map(|_| json!({"bytes_per_s": len as f64 / total_time}))
}

fn measure_stream_signal(rank: &mut Rank) -> Value {
    // The driver can queue this many rounds while the first one is blocked.
    const ROUND_COUNT: usize = 200;
    let ((inbox, outbox), mut count) = (rank.connect_mailboxes(None), 0);
    time_stream_operations(rank, 2 * ROUND_COUNT, |rank| {
        for _ in 0..ROUND_COUNT {
            count += 1;
            match rank.index {
                0 => rank
                    .stream
                    .signal(&outbox)
                    .and_then(|()| rank.stream.wait_signal(&inbox, count)),
                _ => rank
                    .stream
                    .wait_signal(&inbox, count)
                    .and_then(|()| rank.stream.signal(&outbox)),
            }
            .unwrap();
        }
    })
}

fn measure_stream_message(rank: &mut Rank, len: usize) -> Value {
    const TRIP_COUNT: usize = 20;
    let (region, peer) = (allocate_random_region(rank, len), rank.other_peer());
    time_stream_operations(rank, TRIP_COUNT, |rank| {
        for trip in 0..TRIP_COUNT {
            if trip % 2 == rank.index {
                rank.stream.send(peer, 0, region.slice(..)).unwrap();
            } else {
                rank.stream.receive(peer, 0, region.slice(..)).unwrap();
            }
        }
    })
}

fn measure_halo(rank: &mut Rank, edge: usize) -> Value {
    const ROUND_COUNT: usize = 20;
    // The byte strides of x, y and z, and the total size, of a grid of `f64` with one ghost layer on each side.
    let strides = [0, 1, 2, 3].map(|power| 8 * (edge + 2).pow(power));
    let (field, mut plan) = (allocate_random_region(rank, strides[3]), rank.proxy.exchange(0));
    for (axis, others) in [[1, 2], [0, 2], [0, 1]].into_iter().enumerate() {
        let face = |position: usize| {
            let first = position * strides[axis] + strides[others[0]] + strides[others[1]];
            Part::strided(
                field.slice(first..first + 8),
                &others.map(|other| (edge, strides[other])),
            )
        };
        for (tag, from, to) in [(axis as u32, 1, edge + 1), (3 + axis as u32, edge, 0)] {
            plan.send(rank.other_peer(), tag, face(from))
                .unwrap()
                .receive(rank.other_peer(), tag, face(to))
                .unwrap();
        }
    }
    let mut exchange = plan.build().unwrap();
    time_stream_operations(rank, ROUND_COUNT, |rank| {
        for _ in 0..ROUND_COUNT {
            exchange
                .schedule_exchange(&mut rank.stream)
                .and_then(|()| exchange.schedule_wait(&mut rank.stream))
                .unwrap();
        }
    })
}

fn main() {
    run_ranks(2, &[JobConfig::MAPPED], |mut rank| {
        cuda::select_gpu();
        for case in std::env::args().skip(1) {
            let (rank, parse_number) = (&mut rank, |text: &str| text.parse().unwrap());
            let result = match case.split(':').collect::<Vec<_>>()[..] {
                ["stream_signal"] => Some(measure_stream_signal(rank)),
                ["stream_message", len] => Some(measure_stream_message(rank, parse_number(len))),
                ["halo", edge] => Some(measure_halo(rank, parse_number(edge))),
                ["window", len] => measure_window(rank, parse_number(len)),
                ["busy", operation, blocks, size] => {
                    measure_scattered(rank, true, [operation, blocks, size])
                }
                [operation, kinds, len] if kinds.contains('-') => {
                    measure_transfer(rank, operation, kinds, parse_number(len))
                }
                [operation, blocks, size] => {
                    measure_scattered(rank, false, [operation, blocks, size])
                }
                _ => panic!("unknown benchmark case `{case}`"),
            };
            if let Some(mut result) = result.filter(|_| rank.index == 0) {
                result["case"] = case.into();
                println!("{result}");
            }
        }
    });
}
