//! Kills, stops and partitions ranks while they exchange verified traffic. There are four ranks on each of two hosts,
//! with shared memory within a host and TCP between the hosts.
//!
//! The seed determines the sequence of faults and each rank's workload. Their interleaving depends on the scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use uct_test_support::{NetworkNamespace, Random, TIMEOUT};

use crate::cluster::Cluster;
use crate::protocol::{RankCommand, Report, get_monotonic_time};

const RANK_COUNT: usize = 8;
const ADDRESSES: [&str; 2] = ["10.0.0.1", "10.0.0.2"];
const LAUNCHER: &[&str] = &["env", "UCT_TCP_TIMEOUT=2s"];

#[derive(clap::Args)]
pub struct FaultOptions {
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The minimum number of faults
    #[arg(long, default_value_t = 20)]
    faults: usize,
    /// The minimum number of successful operations
    #[arg(long, default_value_t = 0)]
    operations: u64,
    /// Stop after this many seconds, even if the minimums have not been reached
    #[arg(long)]
    seconds: Option<u64>,
}

struct ChaosRun {
    cluster: Cluster,
    hosts: [NetworkNamespace; 2],
    random: Random,
    stopped_rank: Option<usize>,
    /// The detection latencies of each kind of connection failure.
    latencies: BTreeMap<&'static str, Vec<Duration>>,
}

fn get_host_index(rank: usize) -> usize {
    rank * 2 / RANK_COUNT
}

pub fn run_test(options: &FaultOptions) {
    let hosts = [(); 2].map(|()| NetworkNamespace::create());
    let [first_address, second_address] = ADDRESSES.map(|address| format!("{address}/24"));
    NetworkNamespace::connect_veth(
        "eth0",
        [(&hosts[0], &[&first_address]), (&hosts[1], &[&second_address])],
    );
    let (cluster, random) = (Cluster::new(options.seed), Random(options.seed));
    let mut run =
        ChaosRun { cluster, hosts, random, stopped_rank: None, latencies: BTreeMap::new() };
    (0..RANK_COUNT).for_each(|rank| run.start_rank(rank));
    run.check_health();

    let (start_time, mut counts, mut faults) = (Instant::now(), BTreeMap::<_, usize>::new(), 0);
    let limit = Duration::from_secs(options.seconds.unwrap_or(u64::MAX));
    while (faults < options.faults || run.cluster.succeeded < options.operations)
        && start_time.elapsed() < limit
    {
        // A long partition takes seconds, so it is rare, but every run has one.
        let kind = match if faults == 3 { 0 } else { run.random.next_below(100) } {
            0 => run.inject_long_partition(),
            1..3 => run.inject_short_partition(),
            3..45 => run.kill_rank(),
            45..80 => run.stop_rank(),
            _ => run.abort_connection(),
        };
        *counts.entry(kind).or_default() += 1;
        faults += 1;
        run.run_traffic();
    }
    run.check_health();
    let usage = run.cluster.shut_down();
    assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0, "files remain in /dev/shm");

    let Cluster { succeeded, failed, .. } = run.cluster;
    println!("seed {}: {faults} faults in {:.0?}: {counts:?}", options.seed, start_time.elapsed());
    println!("{succeeded} operations succeeded, and {failed} failed with their peer");
    println!("resource usage of rank 0, which is never killed: {usage}");
    for (kind, mut latencies) in run.latencies {
        latencies.sort_unstable();
        let [median, p99, max] =
            [50, 99, 100].map(|percentile| latencies[(latencies.len() - 1) * percentile / 100]);
        println!(
            "{kind}: {} reports, median {median:.1?}, p99 {p99:.1?}, max {max:.1?}",
            latencies.len()
        );
    }
}

impl ChaosRun {
    fn start_rank(&mut self, rank: usize) {
        self.hosts[get_host_index(rank)].enter();
        self.cluster.start_rank(rank, LAUNCHER);
    }

    /// Lets traffic run for a random time of up to 60 ms.
    fn run_traffic(&mut self) {
        let deadline = Instant::now() + Duration::from_millis(self.random.next_below(60) as u64);
        while self.cluster.next_report(deadline).is_some() {}
    }

    /// Resumes the stopped rank, if any, and returns it.
    fn resume_stopped_rank(&mut self) -> Option<usize> {
        self.stopped_rank.take().inspect(|rank| self.cluster.ranks[*rank].send_signal(Signal::CONT))
    }

    fn check_health(&mut self) {
        self.resume_stopped_rank();
        for (rank, transports) in self.cluster.check_health() {
            let get_best_transport =
                |peer| if get_host_index(peer) == get_host_index(rank) { "shm" } else { "tcp" };
            let expected: Vec<_> =
                (0..RANK_COUNT).filter(|peer| *peer != rank).map(get_best_transport).collect();
            assert_eq!(transports, expected, "the transports of rank {rank}");
        }
    }

    /// Stops a random rank with SIGSTOP, until the next fault.
    fn stop_rank(&mut self) -> &'static str {
        self.resume_stopped_rank();
        let rank = self.random.next_below(RANK_COUNT);
        self.cluster.ranks[rank].send_signal(Signal::STOP);
        self.stopped_rank = Some(rank);
        "stop"
    }

    fn kill_rank(&mut self) -> &'static str {
        let victim = 1 + self.random.next_below(RANK_COUNT - 1);
        let (incarnation, start_time) =
            (self.cluster.ranks[victim].incarnation, get_monotonic_time());
        self.cluster.terminated.push(incarnation);
        self.cluster.ranks[victim].send_signal(Signal::KILL);
        let stopped_rank = self.resume_stopped_rank();
        let survivors = (0..RANK_COUNT).filter(|rank| *rank != victim);
        let reports =
            self.cluster.collect_reports("detection of a killed peer", survivors, |report| {
                match report {
                    Report::Disconnected { incarnation: closed, time, was_open, .. }
                        if closed == incarnation =>
                    {
                        Some((time, was_open))
                    }
                    _ => None,
                }
            });
        for (rank, (time, was_open)) in reports {
            let is_same_host = get_host_index(rank) == get_host_index(victim);
            let kind = if is_same_host {
                "peer killed on the same host"
            } else {
                "peer killed on the other host"
            };
            if was_open && stopped_rank != Some(rank) {
                self.latencies.entry(kind).or_default().push(time.saturating_sub(start_time));
            }
        }
        self.start_rank(victim);
        "kill and restart"
    }

    fn abort_connection(&mut self) -> &'static str {
        let rank = self.random.next_below(RANK_COUNT);
        let peer = (rank + 1 + self.random.next_below(RANK_COUNT - 1)) % RANK_COUNT;
        self.cluster.may_disconnect =
            Box::new(move |a, b| [(a, b), (b, a)].contains(&(rank, peer)));
        self.cluster.ranks[rank].send_command(&RankCommand::Abort { rank: peer });
        self.run_traffic();
        self.check_health();
        "abort"
    }

    /// Starts or ends a network partition. A wrong neighbour entry makes each host's packets to the other disappear
    /// silently.
    fn set_partition(&mut self, is_partitioned: bool) {
        self.cluster.may_disconnect = Box::new(|a, b| get_host_index(a) != get_host_index(b));
        for (host, other) in std::iter::zip(&self.hosts, ADDRESSES.iter().rev()) {
            host.run_ip(&if is_partitioned {
                format!("neigh replace {other} lladdr 02:00:00:00:00:99 nud permanent dev eth0")
            } else {
                format!("neigh del {other} dev eth0")
            });
        }
    }

    fn inject_short_partition(&mut self) -> &'static str {
        self.set_partition(true);
        self.run_traffic();
        self.set_partition(false);
        self.check_health();
        "short partition"
    }

    fn inject_long_partition(&mut self) -> &'static str {
        self.check_health();
        self.set_partition(true);
        let (start_time, deadline) = (get_monotonic_time(), Instant::now() + TIMEOUT);
        let pairs = (0..RANK_COUNT).flat_map(|rank| (0..RANK_COUNT).map(move |peer| (rank, peer)));
        let pairs = pairs.filter(|(rank, peer)| get_host_index(*rank) != get_host_index(*peer));
        let mut undetected: BTreeSet<_> =
            pairs.map(|(rank, peer)| (rank, self.cluster.ranks[peer].incarnation)).collect();
        while !undetected.is_empty() {
            match self.cluster.next_report(deadline) {
                Some((rank, Report::Disconnected { incarnation, time, .. }))
                    if undetected.remove(&(rank, incarnation)) =>
                {
                    let latencies = self.latencies.entry("silent partition, with a timeout of 2 s");
                    latencies.or_default().push(time.saturating_sub(start_time));
                }
                Some(_) => {}
                None => panic!(
                    "these (rank, peer incarnation) pairs did not detect the partition: {undetected:?}"
                ),
            }
        }
        self.set_partition(false);
        self.check_health();
        "long partition"
    }
}
