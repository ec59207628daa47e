//! Runs a measurement as a series of timed rounds. Between rounds, untimed, the processes agree on the elapsed time,
//! verify the data and show progress. All of them compute the same operation counts from the agreed times.
//!
//! A *lap* is the group of operations between two clock reads, and is one sample of the percentiles.

use std::time::{Duration, Instant};

use ucs::Result;

use crate::control::ControlChannel;
use crate::job::{Job, PhaseLength};
use crate::report::Printer;
use crate::stopwatch::{Percentiles, Stopwatch};
use crate::wait::ProgressEngine;
use crate::wireup::Role;

const MAX_ROUND_TIME: Duration = Duration::from_millis(500);
/// A round has at most this many times the operations of all earlier rounds, from which its duration is estimated.
const MAX_GROWTH_FACTOR: u64 = 16;
/// The minimum time between clock reads. Reading the clock then costs a few percent of a latency test, and 0.1% of a
/// stream.
const LATENCY_LAP_TIME: Duration = Duration::from_micros(1);
const STREAM_LAP_TIME: Duration = Duration::from_micros(30);

/// One process's side of a test.
pub trait TestSide {
    type ProgressEngine: ProgressEngine;

    fn engine(&mut self) -> &mut Self::ProgressEngine;

    /// Returns the maximum number of operations in a round.
    fn max_round_size(&self) -> u64;

    /// Prepares a round of `count` operations, while no process is running one.
    fn prepare(&mut self, count: u64) -> Result<()>;

    /// Runs this process's side of the round. On an initiator, it returns when the last byte has arrived.
    fn run_round(
        &mut self,
        count: u64,
        control: &mut ControlChannel,
        stopwatch: &mut Stopwatch,
    ) -> Result<()>;

    /// Verifies the received data, after every process has finished the round.
    fn verify_round(&mut self, count: u64) -> Result<()>;
}

/// A number of operations of one initiator, and the time that they took.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoundStats {
    pub count: u64,
    pub time: Duration,
}

/// The result of a job's timed phase.
pub struct Measurement {
    pub total: RoundStats,
    pub percentiles: Percentiles,
}

impl RoundStats {
    /// Returns the number of operations that take `time` at this rate, and at least 1.
    fn estimate_count(self, time: Duration) -> u64 {
        (u128::from(self.count) * time.as_nanos() / self.time.as_nanos().max(1)).max(1) as u64
    }

    /// Returns the fraction of `length` that is complete.
    fn completed_fraction(self, length: PhaseLength) -> f64 {
        match length {
            PhaseLength::Count(count) if self.count < count => self.count as f64 / count as f64,
            PhaseLength::Time(_) if self.count == 0 => 0.0,
            // The last round's length is an estimate, so 90% of the time counts as complete.
            PhaseLength::Time(time) if self.time < time.mul_f64(0.9) => {
                self.time.div_duration_f64(time)
            }
            _ => 1.0,
        }
    }
}

/// Runs the warm-up and the timed phase of `job`.
pub fn measure(
    job: &Job,
    test: &mut impl TestSide,
    control: &mut ControlChannel,
    printer: &mut Printer,
) -> Result<Measurement> {
    let (mut stopwatch, mut last_round, mut total) =
        (Stopwatch::new(), RoundStats::default(), RoundStats::default());
    let mut cumulative_count = 0u64;
    for (length, is_timed) in [(job.warmup, false), (job.length, true)] {
        total = RoundStats::default();
        stopwatch.clear_samples();
        let (start_time, mut fraction) = (Instant::now(), total.completed_fraction(length));
        while fraction < 1.0 {
            let remaining_count = match length {
                PhaseLength::Count(count) => count - total.count,
                PhaseLength::Time(time) => {
                    last_round.estimate_count(time.saturating_sub(total.time))
                }
            };
            let count = remaining_count
                .min(last_round.estimate_count(MAX_ROUND_TIME))
                .min(cumulative_count.saturating_mul(MAX_GROWTH_FACTOR).max(1))
                .min(test.max_round_size());
            stopwatch.lap_size = last_round.estimate_count(if job.window == 1 {
                LATENCY_LAP_TIME
            } else {
                STREAM_LAP_TIME
            });
            last_round =
                RoundStats { count, time: run_round(job, test, control, &mut stopwatch, count)? };
            (total.count, total.time) = (total.count + count, total.time + last_round.time);
            cumulative_count += count;
            // Filling and verifying can take a thousand times as long as the transfers, so they count towards
            // `--time`.
            let time = if job.verify {
                control.all_reduce_max(test.engine(), || start_time.elapsed())?
            } else {
                total.time
            };
            fraction = RoundStats { time, ..total }.completed_fraction(length);
            printer.show_progress(job, if is_timed { fraction } else { 0.0 }, last_round);
        }
    }
    Ok(Measurement { total, percentiles: control.share_percentiles(stopwatch.percentiles())? })
}

/// Runs one round of `count` operations, and returns the time on which all processes agree.
fn run_round(
    job: &Job,
    test: &mut impl TestSide,
    control: &mut ControlChannel,
    stopwatch: &mut Stopwatch,
    count: u64,
) -> Result<Duration> {
    test.prepare(count)?;
    let mut release_time = Instant::now();
    control.all_reduce_max(test.engine(), || {
        release_time = Instant::now();
        Duration::ZERO
    })?;
    stopwatch.start();
    test.run_round(count, control, stopwatch)?;
    let (local_time, role) = (stopwatch.elapsed(), control.role);
    let time = control.all_reduce_max(test.engine(), || match role {
        Role::Client => local_time,
        // Initiators that share a CPU may run one after another, so only the server sees the total time.
        Role::Server if job.stream_count() > 1 => release_time.elapsed(),
        Role::Server => Duration::ZERO,
    })?;
    test.verify_round(count).map(|()| time)
}
