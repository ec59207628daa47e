//! One process of the chaos test, which is both a `client` and a `server` of every peer. `pending` tracks each
//! operation until its completion. An idle process sleeps without a timeout, so a lost wake-up shows as a hang.

mod client;
mod pending;
mod server;

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use client::Client;
use pending::CompletionCounts;
use rustix::process::{Signal, set_parent_process_death_signal};
use server::Server;
use uct::{Context, Worker};
use uct_test_support::{Random, TIMEOUT, static_pattern};

use crate::protocol::{RankCommand, Report};
use crate::usage::ResourceUsage;

/// The low 40 bits of a tag are the message's sequence number on its connection. The top bits are these flags.
const REPLY: u64 = 1 << 63;
const ECHO_REQUEST: u64 = 1 << 62;
const KEY_REQUEST: u64 = 1 << 61;
const SEQUENCE_MASK: u64 = (1 << 40) - 1;

/// The offsets in a served region: a signal, an atomic sum, a ring of `RING_LEN` words for the puts of signals, and
/// data.
const SIGNAL_OFFSET: u64 = 0;
const SUM_OFFSET: u64 = 8;
const RING_LEN: u64 = 4096;
const DATA_OFFSET: u64 = 16 + 8 * RING_LEN;

/// Returns the offset of the word that the put of signal number `count` writes.
fn get_signal_data_offset(count: u64) -> u64 {
    16 + 8 * (count % RING_LEN)
}

/// The heap memory that a worker may keep cached after all its peers are removed.
const MAX_CACHED_HEAP: usize = 16 << 20;

pub fn run_process(seed: u64) {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    // The pattern buffer is allocated on first use, and must not count as a leak.
    static_pattern(0, 0);
    let (context, initial) = (Context::from_env().unwrap(), ResourceUsage::measure());
    let mut worker = context.worker().unwrap();
    let (commands, before) = (spawn_command_reader(&worker), ResourceUsage::measure());
    Report::Started { address: worker.address().into() }.send();
    run_event_loop(&mut worker, &commands, Random(seed));

    worker.peers().collect::<Vec<_>>().into_iter().for_each(|peer| worker.remove_peer(peer));
    let (deadline, mut after) = (Instant::now() + TIMEOUT / 2, ResourceUsage::measure());
    while !after.has_returned_to(&before, MAX_CACHED_HEAP) {
        assert!(Instant::now() < deadline, "worker leak: usage is {after:?}, initially {before:?}");
        worker.wait_until(Some(Duration::from_millis(10)), |_| None::<()>);
        while let Some((peer, _)) = worker.next_ended() {
            worker.remove_peer(peer);
        }
        after = ResourceUsage::measure();
    }
    drop(worker);
    // The command thread keeps the waker's file descriptor open.
    let (initial, last) = (
        ResourceUsage { descriptors: initial.descriptors + 1, ..initial },
        ResourceUsage::measure(),
    );
    assert!(
        last.has_returned_to(&initial, 64 << 10),
        "process leak: usage is {last:?}, initially {initial:?}"
    );
    Report::Exited { before, after }.send();
}

fn spawn_command_reader(worker: &Worker) -> Receiver<RankCommand> {
    let ((sender, commands), waker) = (channel(), worker.waker());
    std::thread::spawn(move || {
        for line in std::io::stdin().lines() {
            let _ = sender.send(serde_json::from_str(&line.unwrap()).unwrap());
            waker.wake();
        }
        std::process::exit(1);
    });
    commands
}

fn run_event_loop(worker: &mut Worker, commands: &Receiver<RankCommand>, mut random: Random) {
    let (mut clients, mut server) = (BTreeMap::<usize, Client>::new(), Server::default());
    let (mut counts, mut is_checking, mut is_draining, mut is_drained) =
        (CompletionCounts::default(), false, false, false);
    loop {
        for command in commands.try_iter() {
            match command {
                RankCommand::SetPeer { rank, incarnation, address } => {
                    clients.entry(rank).or_default().set_target(incarnation, address)
                }
                RankCommand::Abort { rank } => clients[&rank].abort(worker),
                RankCommand::CheckHealth => {
                    clients.values_mut().for_each(Client::start_health_check);
                    is_checking = true;
                }
                RankCommand::Drain => is_draining = true,
                RankCommand::Exit => {
                    assert!(
                        server.drain(worker, &mut counts),
                        "a served operation never completed"
                    );
                    return counts.report(true);
                }
            }
        }
        let mut is_busy = worker.progress();
        is_busy |= server.poll(worker, &mut counts);
        for client in clients.values_mut() {
            is_busy |= client.poll(worker, &mut random, &mut counts, !is_draining);
        }
        counts.report(false);
        if is_checking
            && let Some(transports) =
                clients.values().map(|client| client.get_healthy_transport(worker)).collect()
        {
            Report::Healthy { transports }.send();
            is_checking = false;
        }
        if is_draining && !is_drained && clients.values().all(Client::is_idle) {
            Report::Drained.send();
            is_drained = true;
        }
        if !is_busy {
            let retry_time =
                clients.values().filter_map(Client::retry_time).min().filter(|_| !is_draining);
            worker.sleep(retry_time.map(|time| time.saturating_duration_since(Instant::now())));
        }
    }
}
