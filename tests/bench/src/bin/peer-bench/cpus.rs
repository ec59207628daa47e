//! Selects the CPUs on which rows run.
//!
//! A *row* is one benchmark case of `peer-bench`, which compares uct with baselines such as UCX.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use ucs::{Context, Error, Result};

/// Returns the CPUs on which this thread may run.
pub fn list_allowed() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None).context("reading the CPU affinity")?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

/// Formats `cpus` as the argument of `-c`.
pub fn format_list(cpus: &[usize]) -> String {
    cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

/// Returns up to `max_count` disjoint pairs, with one hardware thread of each core.
pub fn select_pairs(max_count: usize) -> Result<Vec<String>> {
    let (mut cpus, mut cores) = (list_allowed()?, std::collections::HashSet::new());
    cpus.retain(|cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        std::fs::read_to_string(path).map_or(true, |siblings| cores.insert(siblings))
    });
    if cpus.len() < 2 {
        return Err(Error::invalid("--jobs", "needs two cores, and only one is available"));
    }
    Ok(cpus.as_chunks::<2>().0.iter().take(max_count).map(|pair| format_list(pair)).collect())
}

/// Restricts the calling thread to the CPUs in `list`, which has the format of [`format_list`].
pub fn set_affinity(list: &str) -> Result<()> {
    let mut cpu_set = CpuSet::new();
    for cpu in list.split(',') {
        cpu_set.set(cpu.parse().context(list)?);
    }
    sched_setaffinity(None, &cpu_set).context(format_args!("setting the affinity to CPUs {list}"))
}
