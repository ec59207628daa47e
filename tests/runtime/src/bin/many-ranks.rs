//! `many-ranks N` starts N ranks on this machine, each limited to 1,024 file descriptors. Rank 0 reports the time and
//! memory of start-up, which is the join and one barrier. Up to 256 ranks then exchange a message between every pair.
//!
//! Without an argument, the program is one rank of the job that launched it.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use uct::bootstrap::UniqueId;
use uct::{Context, Settings, Target, Worker, World};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RANK_FD_LIMIT: u64 = 1024;

/// Larger worlds skip the all-pairs exchange, whose cost grows with the square of the size.
const MAX_ALL_PAIRS_SIZE: usize = 256;

/// The memory limit of all ranks together, for each [`MAX_ALL_PAIRS_SIZE`] ranks.
const MAX_MEMORY_KIB: u64 = 4 << 20;

const TIMEOUT: Duration = Duration::from_secs(600);

fn main() -> Result<()> {
    std::env::args().nth(1).map_or_else(run_rank, |size| launch_ranks(size.parse()?))
}

fn launch_ranks(size: usize) -> Result<()> {
    let start_time = Instant::now();
    let id = UniqueId::create(&Settings::default().with("net_devices", "lo"))?;
    let mut command = Command::new(std::env::current_exe()?);
    command.env("UCT_BOOTSTRAP_ID", id.to_string()).env("UCT_NET_DEVICES", "lo");
    command
        .env("UCT_SIZE", size.to_string())
        .env("UCT_BOOTSTRAP_TIMEOUT", format!("{}s", TIMEOUT.as_secs()));
    let children: Vec<_> =
        (0..size).map(|rank| command.env("UCT_RANK", rank.to_string()).spawn()).collect();
    let statuses = children.into_iter().map(|child| child?.wait());
    let failed_count =
        statuses.filter(|status| !status.as_ref().is_ok_and(|status| status.success())).count();
    if failed_count > 0 {
        return Err(format!("{failed_count} of {size} ranks failed").into());
    }
    println!("launch to exit: {:.2?}", start_time.elapsed());
    Ok(())
}

fn run_rank() -> Result<()> {
    let limit =
        getrlimit(Resource::Nofile).current.map_or(RANK_FD_LIMIT, |limit| limit.min(RANK_FD_LIMIT));
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    let start_time = Instant::now();
    let mut worker = Context::from_env()?.worker()?;
    let mut world = World::from_env(&mut worker)?;
    world.barrier(&mut worker)?;
    let startup_time = start_time.elapsed();
    if world.rank() == 0 {
        println!("ranks: {}", world.size());
        if world.size() <= 16 {
            println!("nodes: {:?}", world.nodes().parts());
            println!("IPC domains: {:?}", world.ipc_domains().parts());
            println!("fabric: {:?}", world.fabric());
        }
    }
    report_phase(&mut world, &mut worker, "start-up", startup_time)?;
    if world.size() <= MAX_ALL_PAIRS_SIZE {
        let start_time = Instant::now();
        exchange_with_all_ranks(&mut worker, &world)?;
        world.barrier(&mut worker)?;
        report_phase(&mut world, &mut worker, "all pairs", start_time.elapsed())?;
    }
    Ok(())
}

/// Gathers the resource usage of all ranks, prints it on rank 0, and checks the memory limit.
fn report_phase(world: &mut World, worker: &mut Worker, phase: &str, time: Duration) -> Result<()> {
    // Pss divides each shared page among the processes that map it.
    let memory_kib = read_proc_kib("smaps_rollup", "Pss:")? + read_proc_kib("status", "VmPTE:")?;
    let fd_count = std::fs::read_dir("/proc/self/fd")?.count() as u64;
    let connection_count =
        world.peers().iter().filter(|peer| worker.is_connected(**peer)).count() as u64;
    let mut gather = |value: u64| -> Result<Vec<u64>> {
        let values = world.all_gather(worker, &value.to_le_bytes())?;
        Ok(values.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    };
    let total_kib: u64 = gather(memory_kib)?.iter().sum();
    let max_fd_count = gather(fd_count)?.into_iter().fold(0, u64::max);
    let max_connection_count = gather(connection_count)?.into_iter().fold(0, u64::max);
    if world.rank() == 0 {
        println!(
            "{phase}: {time:.2?}, {} MiB in total, at most {max_connection_count} connections and {max_fd_count} \
             descriptors per rank",
            total_kib >> 10
        );
    }
    let limit_kib = MAX_MEMORY_KIB * world.size().div_ceil(MAX_ALL_PAIRS_SIZE) as u64;
    if total_kib >= limit_kib {
        return Err(
            format!("the ranks use {total_kib} KiB, and the limit is {limit_kib} KiB").into()
        );
    }
    Ok(())
}

/// Sends to every other rank at once, so that both sides of each pair connect simultaneously.
fn exchange_with_all_ranks(worker: &mut Worker, world: &World) -> Result<()> {
    let (local_rank, mut requests) = (world.rank(), Vec::new());
    for (rank, &peer) in world.peers().iter().enumerate().filter(|(rank, _)| *rank != local_rank) {
        requests.push((worker.send(peer, 0, &format!("{local_rank} to {rank}"))?, String::new()));
        requests.push((
            worker.receive((peer, 0), Target::any_size())?,
            format!("{rank} to {local_rank}"),
        ));
    }
    for (request, expected) in requests {
        if !worker.wait_for(&request, Some(TIMEOUT)) {
            return Err(format!(
                "rank {local_rank} timed out after {TIMEOUT:?} in the all-pairs exchange"
            )
            .into());
        }
        assert_eq!(worker.wait(request)?.bytes(), expected.as_bytes());
    }
    Ok(())
}

/// Reads the value after `label` in `/proc/self/{file}`.
fn read_proc_kib(file: &str, label: &str) -> Result<u64> {
    let text = std::fs::read_to_string(format!("/proc/self/{file}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(label));
    let value = value.ok_or_else(|| format!("/proc/self/{file} has no `{label}` line"))?;
    Ok(value.trim_end_matches("kB").trim().parse()?)
}
