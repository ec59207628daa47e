//! Measures the cost of single calls, between two connected workers in one thread. `c/local.h` does the same work in C.
//!
//! Messages alternate in direction, because the shm transport delays a worker that only receives, on purpose.

use std::hint::black_box;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use ucs::Result;
use uct::{Context, Peer, Worker};

use crate::Options;
use crate::messages::Buffer;
use crate::ranks::compute_next_count;

/// The tag of the measured messages. No message has any other tag.
const TAG: u64 = 0;
const WARMUP_COUNT: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Test {
    /// A receive, a send and both completions
    Message,
    /// The same with the completion queue, behind `--waiting` other receives
    Completion,
    /// A progress call that finds nothing
    Progress,
    /// A progress call and a probe that finds nothing
    EmptyProbe,
    /// A wait with timeout 0 for an incomplete request
    ZeroTimeout,
}

/// Two workers, each with its peer for the other one.
pub struct WorkerPair(pub [(Worker, Peer); 2]);

impl WorkerPair {
    pub fn connect() -> Result<Self> {
        let context = Context::from_env()?;
        let (mut first, mut second) = (context.worker()?, context.worker()?);
        let to_second = first.add_peer(second.address())?;
        let to_first = second.add_peer(first.address())?;
        while !first.is_connected(to_second) || !second.is_connected(to_first) {
            first.connect(to_second)?;
            first.progress();
            second.progress();
        }
        Ok(Self([(first, to_second), (second, to_first)]))
    }

    /// Calls `transfer` with the sender and the receiver of each of `count` messages.
    #[inline(always)]
    fn alternate_directions(
        &mut self,
        count: u64,
        mut transfer: impl FnMut(&mut (Worker, Peer), &mut (Worker, Peer)) -> Result<()>,
    ) -> Result<()> {
        let [mut sender, mut receiver] = self.0.each_mut();
        for _ in 0..count {
            transfer(sender, receiver)?;
            (sender, receiver) = (receiver, sender);
        }
        Ok(())
    }

    fn run_round(&mut self, test: Test, [source, target]: [Buffer; 2], count: u64) -> Result<()> {
        let (worker, peer) = &mut self.0[0];
        let filter = (*peer, TAG);
        match test {
            Test::Message => {
                self.alternate_directions(count, |(sender, to_receiver), (receiver, to_sender)| {
                    let receive = receiver.receive((*to_sender, TAG), target.to_target())?;
                    let send = sender.send(*to_receiver, TAG, source.to_source())?;
                    sender.wait(send)?;
                    receiver.wait(receive)?;
                    Ok(())
                })?
            }
            Test::Completion => {
                self.alternate_directions(count, |(sender, to_receiver), (receiver, to_sender)| {
                    let receive = receiver.receive((*to_sender, TAG), target.to_target())?;
                    receiver.track(receive, TAG);
                    let send = sender.send(*to_receiver, TAG, source.to_source())?;
                    sender.wait(send)?;
                    receiver.wait_completion(None).expect("no timeout and no waker").result?;
                    Ok(())
                })?
            }
            Test::Progress => (0..count).for_each(|_| _ = black_box(worker.progress())),
            Test::EmptyProbe => {
                for _ in 0..count {
                    worker.progress();
                    black_box(worker.probe(filter)?);
                }
            }
            Test::ZeroTimeout => {
                let receive = worker.receive(filter, target.to_target())?;
                for _ in 0..count {
                    black_box(worker.wait_for(&receive, Some(Duration::ZERO)));
                }
                worker.withdraw(receive);
            }
        }
        Ok(())
    }

    /// `count-instructions` collects only in functions whose names start with `counted_`.
    #[inline(never)]
    fn counted_round(&mut self, test: Test, buffers: [Buffer; 2], count: u64) -> Result<()> {
        black_box(self.run_round(test, buffers, count))
    }
}

impl Drop for WorkerPair {
    fn drop(&mut self) {
        // A graceful close would wait for the other worker, which has no thread to serve it.
        self.0.iter_mut().for_each(|(worker, peer)| worker.abort(*peer));
    }
}

/// Returns the nanoseconds per iteration of `test`, while `waiting_count` other receives are posted and tracked.
pub fn time_test(options: &Options, test: Test, waiting_count: u64, size: usize) -> Result<f64> {
    options.cpus.first().copied().map(uct_tools::pin_to_cpu).transpose()?;
    let mut pair = WorkerPair::connect()?;
    let buffers = [Buffer::allocate(size), Buffer::allocate(size)];
    for (worker, peer) in &mut pair.0 {
        for tag in TAG + 1..=TAG + waiting_count {
            let receive = worker.receive((*peer, tag), buffers[1].to_target())?;
            worker.track(receive, tag);
        }
    }
    pair.run_round(test, buffers, WARMUP_COUNT)?;
    let mut count = options.iterations.unwrap_or(WARMUP_COUNT);
    loop {
        let start = Instant::now();
        pair.counted_round(test, buffers, count)?;
        let elapsed = start.elapsed();
        let next_count = compute_next_count(count, elapsed, options.time);
        if next_count == 0 || options.iterations.is_some() {
            return Ok(elapsed.as_nanos() as f64 / count as f64);
        }
        count = next_count;
    }
}
