//! Tests of exchanges: persistent sets of sends and receives, such as a halo exchange, that are enqueued on a stream in
//! each round. Each round has its own data, which the stream loads before the round and saves after it.
//!
//! The *proxy* is a host thread that performs transfers on behalf of GPU streams. An `Any` case runs on a GPU or else
//! on the mock driver, with the listed environment variables. `run_ranks(n, configs, body)` runs `body` in `n`
//! processes for each configuration: `MAPPED` is shared memory and CUDA IPC, `NETWORK` maps nothing, and `HOST_*` has
//! no GPU. `allocate(seed, len)` fills a region with `pattern(seed, len)`.

use std::time::Duration;

use uct::{Access, ErrorKind, Exchange, Part, Proxy, Region};
use uct_cuda_tests::*;
use uct_test_support::worker::TIMEOUT;
use uct_test_support::{
    assert_bytes, assert_contains, assert_error, pattern, read_region, wait_until,
};

crate::declare_cases! {
    Any(&[]) => [
        exchanges_of_equal_size_run_in_any_order, rank_exchanges_with_itself, ranks_only_send_or_only_receive,
        host_and_gpu_fields_mix, mismatched_plans_fail_on_both_sides, sender_can_finish_before_its_receiver_starts,
        peer_death_fails_an_exchange, calls_out_of_order_are_rejected, exchange_id_can_be_reused,
    ],
    // Streams that wait for each other need separate hardware queues.
    Any(&[("CUDA_DEVICE_MAX_CONNECTIONS", "32")]) => [each_thread_has_a_worker],
    Any(&[crate::WAIT_ON_SYNC]) => [exchange_is_dropped_and_built_while_a_stream_waits],
}

const ROUND_COUNT: usize = 12;
const LEN: usize = 2000;

#[track_caller]
fn schedule_round(exchange: &mut Exchange, stream: &mut uct::Stream) {
    exchange.schedule_exchange(stream).unwrap();
    exchange.schedule_wait(stream).unwrap();
}

/// The source and target regions of an exchange, and the history of their contents in every round.
struct RoundData {
    source: Region,
    target: Region,
    sent_history: Region,
    received_history: Region,
}

impl RoundData {
    fn new(rank: &Rank, seed: u64) -> Self {
        let [source, target] = [(); 2].map(|()| rank.allocate(0, LEN));
        Self {
            source,
            target,
            sent_history: rank.allocate(seed, ROUND_COUNT * LEN),
            received_history: rank.allocate(0, ROUND_COUNT * LEN),
        }
    }

    fn load_round(&self, rank: &Rank, round: usize) {
        rank.enqueue_copy((&self.source, 0), (&self.sent_history, round * LEN), LEN);
    }

    fn save_round(&self, rank: &Rank, round: usize) {
        rank.enqueue_copy((&self.received_history, round * LEN), (&self.target, 0), LEN);
    }

    fn run_rounds(&self, rank: &mut Rank, exchange: &mut Exchange) {
        for round in 0..ROUND_COUNT {
            self.load_round(rank, round);
            schedule_round(exchange, &mut rank.stream);
            self.save_round(rank, round);
        }
        rank.synchronize();
    }

    #[track_caller]
    fn assert_received(&self, seed: u64) {
        assert_bytes(
            &read_region(&self.received_history),
            &pattern(seed, ROUND_COUNT * LEN),
            "the received history",
        );
    }
}

fn exchanges_of_equal_size_run_in_any_order() {
    run_ranks(2, &JobConfig::ALL, |mut rank| {
        let (peer, own_index) = (rank.other_peer(), rank.index as u64);
        // The ranks build exchanges 0 and 1 in opposite orders. The seed of the data is `10 * id + sender_rank`.
        let [(first_data, mut first), (second_data, mut second)] =
            [own_index, 1 - own_index].map(|id| {
                let (data, mut plan) =
                    (RoundData::new(&rank, 10 * id + own_index), rank.proxy.exchange(id as u32));
                plan.send(peer, 0, data.source.slice(..))
                    .unwrap()
                    .receive(peer, 0, data.target.slice(..))
                    .unwrap();
                (data, plan.build().unwrap())
            });
        for round in 0..ROUND_COUNT {
            [&first_data, &second_data].iter().for_each(|data| data.load_round(&rank, round));
            let stream = &mut rank.stream;
            if round % 2 == 0 {
                first
                    .schedule_exchange(stream)
                    .and_then(|()| second.schedule_exchange(stream))
                    .unwrap();
                first.schedule_wait(stream).and_then(|()| second.schedule_wait(stream)).unwrap();
            } else {
                Exchange::schedule_exchanges(&mut [&mut second, &mut first], stream).unwrap();
                Exchange::schedule_waits(&mut [&mut first, &mut second], stream).unwrap();
            }
            [&first_data, &second_data].iter().for_each(|data| data.save_round(&rank, round));
        }
        rank.synchronize();
        first_data.assert_received(10 * own_index + 1 - own_index);
        second_data.assert_received(10 * (1 - own_index) + 1 - own_index);
        let staged = rank.config.has_gpu && !rank.config.maps_gpu_memory();
        assert_eq!(first.staged_bytes(), if staged { 2 * LEN } else { 0 });
    });
}

fn rank_exchanges_with_itself() {
    run_ranks(1, &JobConfig::ALL, |mut rank| {
        let (self_peer, field, indices) =
            (rank.peers[0], rank.allocate(1, 8000), [77, 3, 4, 5, 60, 9]);
        let mut plan = rank.proxy.exchange(0);
        // A face of 3 by 4 cells is sent to a row, and indexed elements to a face. The tags are added out of order.
        plan.send(self_peer, 9, Part::strided(field.slice(1001..1009), &[(3, 80), (4, 800)]))
            .unwrap();
        plan.send(self_peer, 2, Part::indexed(&field, 12, indices)).unwrap();
        plan.receive(self_peer, 2, Part::strided(field.slice(6000..6008), &[(9, 16)])).unwrap();
        plan.receive(self_peer, 9, field.slice(7000..7096)).unwrap();
        let mut exchange = plan.build().unwrap();
        schedule_round(&mut exchange, &mut rank.stream);
        rank.synchronize();

        let mut expected = pattern(1, 8000);
        for cell in 0..12 {
            let from = 1001 + cell % 3 * 80 + cell / 3 * 800;
            expected.copy_within(from..from + 8, 7000 + 8 * cell);
        }
        for byte in 0..72 {
            expected[6000 + byte / 8 * 16 + byte % 8] =
                expected[indices[byte / 12] * 12 + byte % 12];
        }
        assert_bytes(&read_region(&field), &expected, "the field");
    });
}

fn ranks_only_send_or_only_receive() {
    run_ranks(2, &JobConfig::ALL, |mut rank| {
        let (data, mut plan) = (RoundData::new(&rank, 1), rank.proxy.exchange(0));
        match rank.index {
            0 => plan.receive(rank.other_peer(), 0, data.target.slice(..)),
            _ => plan.send(rank.other_peer(), 0, data.source.slice(..)),
        }
        .unwrap();
        let mut exchange = plan.build().unwrap();
        exchange.connect(TIMEOUT).unwrap();
        if rank.index == 1 {
            return data.run_rounds(&mut rank, &mut exchange);
        }
        // The sender runs ahead at the start, and has exited before the last two rounds are received.
        std::thread::sleep(Duration::from_millis(30));
        for round in 0..ROUND_COUNT {
            if round == ROUND_COUNT - 2 {
                wait_for_peer_exit(&rank);
            }
            schedule_round(&mut exchange, &mut rank.stream);
            data.save_round(&rank, round);
        }
        rank.synchronize();
        data.assert_received(1);
    });
}

/// The first round starts after the sender has dropped its exchange, and the second after the sender has exited.
fn sender_can_finish_before_its_receiver_starts() {
    run_ranks(2, &[JobConfig::HOST_SHM, JobConfig::HOST_NETWORK], |mut rank| {
        for id in 0..2 {
            let (field, mut plan) =
                (rank.allocate(id + 10 * rank.index as u64, LEN), rank.proxy.exchange(id as u32));
            match rank.index {
                0 => plan.receive(rank.other_peer(), 0, field.slice(..)),
                _ => plan.send(rank.other_peer(), 0, field.slice(..)),
            }
            .unwrap();
            let mut exchange = plan.build().unwrap();
            match (rank.index, id) {
                (0, 0) => rank.barrier(),
                (0, _) => wait_for_peer_exit(&rank),
                (_, 1) => rank.barrier(),
                _ => {}
            }
            schedule_round(&mut exchange, &mut rank.stream);
            rank.synchronize();
            assert_bytes(&read_region(&field), &pattern(id + 10, LEN), "the field");
        }
    });
}

fn wait_for_peer_exit(rank: &Rank) {
    wait_until("rank 1 to exit", || {
        rank.proxy.with_worker(|worker| worker.check(rank.peers[1])).is_err()
    });
}

/// Rank 0 has one host field and one GPU field. Rank 1 has two host fields, first on a GPU stream and then on a
/// host stream.
fn host_and_gpu_fields_mix() {
    run_ranks(2, &[JobConfig::MAPPED, JobConfig::NETWORK], |mut rank| {
        let (peer, own_index) = (rank.other_peer(), rank.index as u64);
        for on_gpu in [true, false] {
            let heap = rank
                .proxy
                .context()
                .share(pattern(own_index, 2 * LEN), Access::LOCAL_WRITE)
                .unwrap();
            let fields = [
                heap,
                if own_index == 0 {
                    rank.allocate(2, 2 * LEN)
                } else {
                    rank.allocate_on_host(3, 2 * LEN)
                },
            ];
            let mut plan = rank.proxy.exchange(0);
            for (tag, field) in std::iter::zip(0.., &fields) {
                plan.send(peer, tag, field.slice(..LEN))
                    .unwrap()
                    .receive(peer, tag, field.slice(LEN..))
                    .unwrap();
            }
            let mut host_stream = rank.proxy.host_stream().unwrap();
            let stream = if on_gpu || own_index == 0 {
                plan.on_gpu(0).map(|_| &mut rank.stream).unwrap()
            } else {
                &mut host_stream
            };
            let mut exchange = plan.build().unwrap();
            for _ in 0..3 {
                schedule_round(&mut exchange, stream);
            }
            stream.synchronize(TIMEOUT).unwrap();
            for (field, seeds) in std::iter::zip(
                &fields,
                [[own_index, 1 - own_index], [2 + own_index, 3 - own_index]],
            ) {
                assert_bytes(
                    &read_region(field),
                    &seeds.map(|seed| pattern(seed, LEN)).concat(),
                    "the field",
                );
            }
        }
    });
}

fn each_thread_has_a_worker() {
    const THREAD_COUNT: usize = 3;
    for config in JobConfig::ALL {
        let (context, all_queued) =
            (config.create_context(), std::sync::Barrier::new(THREAD_COUNT));
        let mut workers = [(); THREAD_COUNT].map(|()| context.worker().unwrap());
        let addresses = workers.each_ref().map(|worker| worker.address().to_vec());
        let peers = workers
            .each_mut()
            .map(|worker| addresses.each_ref().map(|address| worker.add_peer(address).unwrap()));
        let run_thread = |own_index: usize, worker| {
            let proxy = Proxy::start(worker).unwrap();
            let len = (THREAD_COUNT + 1) * LEN;
            let field = if config.has_gpu {
                context.allocate_on_gpu(0, len, Access::LOCAL_WRITE)
            } else {
                context.allocate(len, Access::LOCAL_WRITE)
            };
            let field = field
                .and_then(|field| field.write(0, &pattern(own_index as u64, LEN)).map(|()| field))
                .unwrap();
            // Each round shifts every block by one position, into the field of the next thread.
            let mut plan = proxy.exchange(0);
            plan.send(
                peers[own_index][(own_index + 1) % THREAD_COUNT],
                0,
                field.slice(..len - LEN),
            )
            .unwrap();
            plan.receive(
                peers[own_index][(own_index + THREAD_COUNT - 1) % THREAD_COUNT],
                0,
                field.slice(LEN..),
            )
            .unwrap();
            let mut exchange = plan.build().unwrap();
            let mut stream =
                if config.has_gpu { proxy.new_stream(0) } else { proxy.host_stream() }.unwrap();
            for _ in 0..THREAD_COUNT {
                schedule_round(&mut exchange, &mut stream);
            }
            // Unpinning memory waits for the other threads' streams, and can block their driver calls.
            all_queued.wait();
            stream.synchronize(TIMEOUT).unwrap();
            let expected: Vec<_> = (0..=THREAD_COUNT)
                .flat_map(|hops| {
                    pattern(((own_index + THREAD_COUNT - hops) % THREAD_COUNT) as u64, LEN)
                })
                .collect();
            assert_bytes(&read_region(&field), &expected, "the field");
        };
        std::thread::scope(|scope| {
            workers.into_iter().enumerate().for_each(|(own_index, worker)| {
                _ = scope.spawn(move || run_thread(own_index, worker))
            });
        });
    }
}

fn mismatched_plans_fail_on_both_sides() {
    run_ranks(2, &[JobConfig::HOST_SHM], |mut rank| {
        let field = rank.allocate(0, 100);
        let cases = [
            (5, 99, "tag 5 is sent with 100 bytes and received with 99"),
            (6, 100, "tag 5 is sent and not received"),
            (4, 100, "tag 4 is received and not sent"),
        ];
        for (tag, len, expected_text) in cases {
            let mut plan = rank.proxy.exchange(1);
            match rank.index {
                0 => plan.send(rank.other_peer(), 5, field.slice(..)),
                _ => plan.receive(rank.other_peer(), tag, field.slice(..len)),
            }
            .unwrap();
            let error = plan.build().unwrap().schedule_exchange(&mut rank.stream).unwrap_err();
            assert_contains(error, &[expected_text]);
        }
        if rank.index == 0 {
            let mut plan = rank.proxy.exchange(2);
            assert!(plan.send(rank.other_peer(), 0, field.slice(..101)).is_err());
            plan.send(rank.other_peer(), 0, field.slice(..)).unwrap();
            let result = plan.build().unwrap().connect(Some(Duration::from_millis(10)));
            assert_eq!(result.unwrap_err().kind(), ErrorKind::TimedOut);
        }
        rank.barrier();
    });
}

fn peer_death_fails_an_exchange() {
    run_ranks(2, &[JobConfig::MAPPED, JobConfig::NETWORK], |mut rank| {
        let (data, mut plan) = (RoundData::new(&rank, 1), rank.proxy.exchange(0));
        plan.send(rank.other_peer(), 0, data.source.slice(..))
            .unwrap()
            .receive(rank.other_peer(), 0, data.target.slice(..))
            .unwrap();
        let mut exchange = plan.build().unwrap();
        data.run_rounds(&mut rank, &mut exchange);
        if rank.index == 1 {
            rank.exchange_bytes(&[]);
            rank.crash();
        }
        for _ in 0..5 {
            schedule_round(&mut exchange, &mut rank.stream);
        }
        // The other rank may die before its message has been sent.
        let _ = rank.world.send_receive(&mut rank.worker, 1, 1, 1, &[]);
        assert_eq!(rank.stream.synchronize(TIMEOUT).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(
            exchange.schedule_exchange(&mut rank.stream).unwrap_err().kind(),
            ErrorKind::Unavailable
        );
    });
}

fn calls_out_of_order_are_rejected() {
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let (self_peer, data, mut plan) =
            (rank.peers[0], RoundData::new(&rank, 1), rank.proxy.exchange(0));
        plan.send(self_peer, 0, data.source.slice(..))
            .unwrap()
            .receive(self_peer, 0, data.target.slice(..))
            .unwrap();
        let (mut exchange, mut host_stream) =
            (plan.build().unwrap(), rank.proxy.host_stream().unwrap());
        assert_error(exchange.schedule_wait(&mut rank.stream), &["no round has been started"]);
        assert_error(exchange.schedule_exchange(&mut host_stream), &["a stream on GPU 0"]);
        exchange.schedule_exchange(&mut rank.stream).unwrap();
        assert_error(exchange.schedule_exchange(&mut rank.stream), &["not been waited for"]);
        exchange.schedule_wait(&mut rank.stream).unwrap();
        data.run_rounds(&mut rank, &mut exchange);
        data.assert_received(1);
    });
}

fn build_bidirectional_exchange(rank: &Rank, peer: uct::Peer, data: &RoundData) -> Exchange {
    let mut plan = rank.proxy.exchange(0);
    plan.send(peer, 0, data.source.slice(..)).unwrap();
    plan.receive(peer, 0, data.target.slice(..)).unwrap();
    plan.build().unwrap()
}

fn exchange_id_can_be_reused() {
    run_ranks(2, &JobConfig::ALL, |mut rank| {
        let data = RoundData::new(&rank, rank.index as u64);
        drop(build_bidirectional_exchange(&rank, rank.other_peer(), &data));
        rank.barrier();
        let mut exchange = build_bidirectional_exchange(&rank, rank.other_peer(), &data);
        data.run_rounds(&mut rank, &mut exchange);
        data.assert_received(1 - rank.index as u64);
        rank.barrier();
    });
}

fn exchange_is_dropped_and_built_while_a_stream_waits() {
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let (self_peer, data) = (rank.peers[0], RoundData::new(&rank, 1));
        // The inbox is a signal counter that holds the stream until the test increments it through the outbox.
        let inbox = rank.proxy.inbox(self_peer, None).unwrap();
        let outbox = rank.proxy.outbox(self_peer, inbox.key(), TIMEOUT).unwrap();
        // When `first` is dropped, the proxy keeps its pinned signal counters.
        let mut first = build_bidirectional_exchange(&rank, self_peer, &data);
        let mut second = build_bidirectional_exchange(&rank, self_peer, &data);
        data.run_rounds(&mut rank, &mut first);
        second.connect(TIMEOUT).unwrap();
        drop(first);

        // The stream holds the last reference to `second`. It runs that round and a doorbell write, then waits again.
        rank.stream.wait_signal(&inbox, 1).unwrap();
        second.schedule_exchange(&mut rank.stream).unwrap();
        second.schedule_wait(&mut rank.stream).unwrap();
        drop(second);
        rank.stream.synchronize(Some(Duration::ZERO)).unwrap_err();
        rank.stream.wait_signal(&inbox, 2).unwrap();
        let mut host_stream = rank.proxy.host_stream().unwrap();
        host_stream.signal(&outbox).unwrap();
        std::thread::sleep(Duration::from_millis(50));
        rank.stream.check().unwrap();
        let _third = build_bidirectional_exchange(&rank, self_peer, &data);
        host_stream.signal(&outbox).unwrap();
        rank.synchronize();
    });
}
