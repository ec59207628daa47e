//! Measures the CPU usage of a connected worker while it waits.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use ucs::{Context, Result};
use uct::{Filter, Target};

use crate::local::WorkerPair;

/// The length of the wait, which makes the initial spinning negligible.
const WAIT_TIME: Duration = Duration::from_secs(1);

/// Returns the CPU time of the whole process as a percentage of the wait.
pub fn measure_cpu_percent() -> Result<f64> {
    let mut pair = WorkerPair::connect()?;
    let (local, _) = &mut pair.0[0];
    let receive = local.receive(Filter::ANY, Target::any_size())?;
    let before = clock_gettime(ClockId::ProcessCPUTime);
    local.wait_for(&receive, Some(WAIT_TIME));
    let cpu_time =
        Duration::try_from(clock_gettime(ClockId::ProcessCPUTime) - before).context("clock")?;
    Ok(100.0 * cpu_time.div_duration_f64(WAIT_TIME))
}
