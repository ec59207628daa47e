//! Measures the cost per request of operations on many waiting receives, which must not grow with their number.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use ucs::Result;
use uct::{Filter, Handle, Request};

use crate::Options;
use crate::local::WorkerPair;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Test {
    /// Messages match receives with a mask, newest first
    MaskedMatch,
    /// The receives are cancelled, newest first
    Cancel,
    /// The requests are dropped, newest first
    Drop,
    /// The worker closes
    Close,
    /// The peer of the receives ends
    PeerEnd,
    /// Each receive has a waiting task, and messages wake them one at a time
    Wake,
}

/// Returns the nanoseconds per request of the fastest round of `test` with `request_count` receives.
pub fn time_test(options: &Options, test: Test, request_count: u64) -> Result<f64> {
    options.cpus.first().copied().map(uct_tools::pin_to_cpu).transpose()?;
    let (start, mut fastest) = (Instant::now(), time_round(test, request_count)?);
    while start.elapsed() < options.time {
        fastest = fastest.min(time_round(test, request_count)?);
    }
    Ok(fastest.as_nanos() as f64 / request_count as f64)
}

fn time_round(test: Test, request_count: u64) -> Result<Duration> {
    let mut pair = WorkerPair::connect()?;
    let [(sender, to_receiver), (receiver, to_sender)] = &mut pair.0;
    let post = |index: u64| {
        receiver.receive(Filter::tag(index << 8).mask(!0xff).peer(*to_sender), Vec::new())
    };
    let mut receives = (0..request_count).map(post).collect::<Result<Vec<_>, _>>()?;
    let start = Instant::now();
    match test {
        Test::MaskedMatch => {
            while let Some(receive) = receives.pop() {
                sender.send_and_wait(*to_receiver, (receives.len() as u64) << 8, &[], None)?;
                receiver.wait(receive)?;
            }
        }
        Test::Cancel => receives.iter().rev().for_each(|receive| assert!(receiver.cancel(receive))),
        Test::Drop => {
            while receives.pop().is_some() {
                receiver.progress();
            }
        }
        Test::Close => {
            let close = receiver.start_close(Duration::from_secs(60));
            while !receiver.is_done(&close) {
                sender.progress();
                receiver.progress();
            }
            receiver.wait(close)?;
        }
        Test::PeerEnd => {
            sender.abort(*to_receiver);
            receives.iter().for_each(|receive| _ = receiver.wait_for(receive, None));
        }
        Test::Wake => return time_wakeups(&mut pair, receives),
    }
    Ok(start.elapsed())
}

/// Records that a task has been woken.
#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn time_wakeups(pair: &mut WorkerPair, receives: Vec<Request>) -> Result<Duration> {
    let [(sender, to_receiver), (receiver, to_sender)] = &mut pair.0;
    let replacement = receiver.context().worker()?;
    let handle = Handle::new(std::mem::replace(receiver, replacement));
    let flag = Arc::new(WakeFlag::default());
    let waker = Waker::from(flag.clone());
    let mut context = Context::from_waker(&waker);
    let mut tasks: Vec<Pin<Box<_>>> =
        receives.into_iter().map(|receive| Box::pin(handle.wait(receive))).collect();
    for task in &mut tasks {
        // A future wakes itself for as long as it polls the worker, and then registers its waker.
        while task.as_mut().poll(&mut context).is_pending() && flag.0.swap(false, Ordering::Relaxed)
        {
        }
    }
    let start = Instant::now();
    for (index, task) in (0..).zip(&mut tasks) {
        sender.send_and_wait(*to_receiver, index << 8, &[], None)?;
        while !flag.0.swap(false, Ordering::Relaxed) {
            handle.lock().progress();
        }
        assert!(task.as_mut().poll(&mut context).is_ready());
    }
    let elapsed = start.elapsed();
    handle.lock().abort(*to_sender);
    Ok(elapsed)
}
