//! Measures the time until an operation takes effect at its peer, while one side makes no library call or sleeps.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use clap::ValueEnum;
use rustix::time::{ClockId, clock_gettime};
use ucs::Result;
use uct::Access;

use crate::messages::Buffer;
use crate::ranks::Rank;

const SAMPLE_COUNT: u64 = 15;
/// The longest time for which the sender computes. A message that needs the sender's next call takes at least this long.
const COMPUTE_TIME_NS: u64 = 20_000_000;
/// The time before each signal, in which the waiter falls asleep. It grows with each sample, so that the signals do
/// not all have the same phase against a timer of the waiter.
const IDLE_TIME: Duration = Duration::from_millis(10);
const IDLE_TIME_STEP: Duration = Duration::from_micros(137);
const TAG: u64 = 0;

/// What the sender does after it has posted its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SenderActivity {
    /// Spins without calling the library
    Compute,
    /// Waits for its requests
    Wait,
}

fn get_time_ns() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Returns the median time between `post_time_ns` and `arrival_time_ns`, which each call of `run_sample` sets.
fn measure_median(
    rank: &mut Rank,
    mut run_sample: impl FnMut(&mut Rank, u64) -> Result<()>,
) -> Result<f64> {
    let (shared, mut delays) = (rank.shared, Vec::new());
    for sample_index in 0..SAMPLE_COUNT {
        run_sample(rank, sample_index)?;
        rank.wait_barrier()?;
        delays.push(shared.arrival_time_ns.load(SeqCst) - shared.post_time_ns.load(SeqCst));
        rank.wait_barrier()?;
    }
    delays.sort_unstable();
    Ok(delays[delays.len() / 2] as f64)
}

/// Returns the nanoseconds from the first of `message_count` sends until the last one has been received.
pub fn time_overlap(
    rank: &mut Rank,
    activity: SenderActivity,
    message_count: usize,
    size: usize,
) -> Result<f64> {
    let (peer, shared, buffer) = (rank.peers[0], rank.shared, Buffer::allocate(size));
    measure_median(rank, |rank, _| {
        let mut requests = Vec::new();
        if rank.index == 0 {
            rank.wait_barrier()?;
            let start_ns = get_time_ns();
            shared.post_time_ns.store(start_ns, SeqCst);
            for _ in 0..message_count {
                requests.push(rank.worker.send(peer, TAG, buffer.to_source())?);
            }
            while activity == SenderActivity::Compute
                && shared.arrival_time_ns.load(SeqCst) < start_ns
                && get_time_ns() < start_ns + COMPUTE_TIME_NS
            {
                std::hint::spin_loop();
            }
        } else {
            for _ in 0..message_count {
                requests.push(rank.worker.receive((peer, TAG), buffer.to_target())?);
            }
            rank.wait_barrier()?;
        }
        for request in requests {
            rank.worker.wait(request)?;
        }
        if rank.index == 1 {
            shared.arrival_time_ns.store(get_time_ns(), SeqCst);
        }
        Ok(())
    })
}

/// Returns the nanoseconds from a signal to allocated memory until a sleeping `wait_signal` returns.
pub fn time_signal_wakeup(rank: &mut Rank) -> Result<f64> {
    let (peer, shared) = (rank.peers[0], rank.shared);
    let region = rank.worker.context().allocate(size_of::<u64>(), Access::all())?;
    let key = rank.exchange_keys(&region)?;
    measure_median(rank, |Rank { index, worker, .. }, sample_index| {
        if *index == 0 {
            std::thread::sleep(IDLE_TIME + IDLE_TIME_STEP * sample_index as u32);
            shared.post_time_ns.store(get_time_ns(), SeqCst);
            let request = worker.signal(key.at(0))?;
            worker.wait(request)?;
        } else {
            worker.wait_signal(peer, &region, 0, sample_index + 1, None)?;
            shared.arrival_time_ns.store(get_time_ns(), SeqCst);
        }
        Ok(())
    })
}
