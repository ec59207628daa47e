//! Runs a benchmark in one forked process for each CPU of `-c`. The ranks synchronize through shared memory, outside
//! the library under test.

use std::hint::black_box;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Signal, WaitOptions, set_parent_process_death_signal, wait};
use ucs::{Context as _, Error, Result};
use uct::{Context, Peer, Region, RemoteKey, Worker};

use crate::Options;

const MAX_RANKS: usize = 64;
const MAX_GATHER_LEN: usize = 16 << 10;
/// The number of progress calls between two yields in a barrier.
const POLLS_PER_YIELD: u32 = 1024;

/// The memory that all ranks share. Zero bytes are its initial state.
pub struct SharedState {
    arrival_count: AtomicUsize,
    /// The number of iterations of the next round, or 0 after the last round.
    next_count: AtomicU64,
    /// When the measured operation was posted and when it took effect, in nanoseconds of the monotonic clock.
    pub post_time_ns: AtomicU64,
    pub arrival_time_ns: AtomicU64,
    gathered: [(AtomicUsize, [AtomicU8; MAX_GATHER_LEN]); MAX_RANKS],
}

/// One process of a benchmark.
pub struct Rank {
    pub index: usize,
    pub worker: Worker,
    /// The other ranks, starting with the next one.
    pub peers: Vec<Peer>,
    pub shared: &'static SharedState,
    time: Duration,
    rank_count: usize,
    barrier_count: usize,
}

/// Runs `measure` on every rank, and returns the result of rank 0, which is the calling process. That process must
/// have no other thread.
pub fn run_ranks(options: &Options, measure: impl FnOnce(&mut Rank) -> Result<f64>) -> Result<f64> {
    let rank_count = options.cpus.len().max(2);
    if rank_count > MAX_RANKS {
        return Err(Error::invalid("-c", format_args!("{rank_count} CPUs, at most {MAX_RANKS}")));
    }
    let (len, protection) = (size_of::<SharedState>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the new mapping is never unmapped, and zero bytes are a valid `SharedState`, which has only atomics.
    let shared = unsafe {
        let address = mmap_anonymous(std::ptr::null_mut(), len, protection, MapFlags::SHARED);
        &*address.context("mapping the shared state")?.cast::<SharedState>()
    };
    let mut index = 0;
    for child_index in 1..rank_count {
        // SAFETY: this process has one thread, so the child inherits no held lock.
        match unsafe { libc::fork() } {
            -1 => return Err(std::io::Error::last_os_error()).context("fork"),
            0 => {
                index = child_index;
                break;
            }
            _ => {}
        }
    }
    let result = (|| {
        set_parent_process_death_signal((index > 0).then_some(Signal::KILL)).context("prctl")?;
        options.cpus.get(index).copied().map(uct_tools::pin_to_cpu).transpose()?;
        let (worker, time) = (Context::from_env()?.worker()?, options.time);
        let mut rank =
            Rank { index, worker, peers: Vec::new(), shared, time, rank_count, barrier_count: 0 };
        rank.connect_all()?;
        let value = measure(&mut rank)?;
        rank.wait_barrier()?;
        rank.peers.iter().for_each(|&peer| rank.worker.abort(peer));
        Ok(value)
    })();
    if index > 0 {
        let result = result.inspect_err(|error: &Error| eprintln!("probe: rank {index}: {error}"));
        std::process::exit(result.is_err().into());
    }
    let value = result?;
    while check_children(WaitOptions::empty())? {}
    Ok(value)
}

/// Reaps one child, and returns whether there was one. Fails if it has failed.
fn check_children(options: WaitOptions) -> Result<bool> {
    match wait(options) {
        Ok(Some((pid, status))) if status.exit_status() != Some(0) => {
            Err(Error::failed(format_args!("process {pid}"), format_args!("{status:?}")))
        }
        result => Ok(matches!(result, Ok(Some(_)))),
    }
}

/// Returns the iteration count of the next round, or 0 if a round of `count` iterations that took `elapsed` is the
/// last one.
pub fn compute_next_count(count: u64, elapsed: Duration, min_time: Duration) -> u64 {
    if elapsed >= min_time && count > 2 {
        return 0;
    }
    // The count aims at 20% more than `min_time`, and grows at most eightfold. It exceeds 2, the first round's count.
    3 + (count as f64 * (1.2 * min_time.div_duration_f64(elapsed)).min(8.0)) as u64
}

impl Rank {
    fn connect_all(&mut self) -> Result<()> {
        let addresses = self.all_gather(&Vec::from(self.worker.address()))?;
        for offset in 1..self.rank_count {
            let address = &addresses[(self.index + offset) % self.rank_count];
            self.peers.push(self.worker.add_peer(address)?);
        }
        self.wait_barrier()?;
        for &peer in &self.peers {
            while !self.worker.is_connected(peer) {
                self.worker.connect(peer)?;
                self.worker.sleep(Some(Duration::from_millis(1)));
                self.worker.progress();
            }
        }
        self.wait_barrier()
    }

    /// Makes progress until every rank has called this function.
    pub fn wait_barrier(&mut self) -> Result<()> {
        self.barrier_count += 1;
        self.shared.arrival_count.fetch_add(1, SeqCst);
        let mut poll_count = 0u32;
        while self.shared.arrival_count.load(SeqCst) < self.barrier_count * self.rank_count {
            black_box(self.worker.progress());
            poll_count = poll_count.wrapping_add(1);
            if poll_count.is_multiple_of(POLLS_PER_YIELD) {
                check_children(WaitOptions::NOHANG)?;
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (len, entry) = &self.shared.gathered[self.index];
        len.store(bytes.len(), Relaxed);
        entry[..bytes.len()].iter().zip(bytes).for_each(|(to, &byte)| to.store(byte, Relaxed));
        self.wait_barrier()?;
        let entries = self.shared.gathered[..self.rank_count].iter().map(|(len, entry)| {
            entry[..len.load(Relaxed)].iter().map(|byte| byte.load(Relaxed)).collect()
        });
        let entries = entries.collect();
        self.wait_barrier().map(|()| entries)
    }

    /// Returns the key of the next rank's `region`.
    pub fn exchange_keys(&mut self, region: &Region) -> Result<RemoteKey> {
        let keys = self.all_gather(region.key())?;
        let key =
            self.worker.unpack(self.peers[0], &keys[(self.index + 1) % self.rank_count], None)?;
        self.wait_barrier().map(|()| key)
    }

    /// Calls `run_round` with growing iteration counts until a round lasts `--time`, and returns its nanoseconds per
    /// iteration. A round ends when every rank has finished.
    pub fn time_rounds(
        &mut self,
        mut run_round: impl FnMut(&mut Self, u64) -> Result<()>,
    ) -> Result<f64> {
        let mut count = 2;
        loop {
            let start = Instant::now();
            run_round(self, count)?;
            self.wait_barrier()?;
            let elapsed = start.elapsed();
            if self.index == 0 {
                self.shared.next_count.store(compute_next_count(count, elapsed, self.time), SeqCst);
            }
            self.wait_barrier()?;
            match self.shared.next_count.load(SeqCst) {
                0 => return Ok(elapsed.as_nanos() as f64 / count as f64),
                next_count => count = next_count,
            }
        }
    }
}
