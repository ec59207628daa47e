//! Measures the cost of endpoints that have carried one message in each direction and are now idle.

use std::hint::black_box;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucs::{Context, Error, Result};
use uct::transport::{Event, Interface, Registry};

use crate::Options;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The longest time that a transport takes to treat an endpoint as idle.
const IDLE_DELAY: Duration = Duration::from_millis(200);

/// Returns the nanoseconds per progress call and the resident bytes per endpoint. Both interfaces are in this
/// process, so it has `2 * count` endpoints, and a shared page counts once for each side.
pub fn measure_cost(options: &Options, transport: &str, count: usize) -> Result<(f64, f64)> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("descriptor limit")?;
    let registry = Registry::from_env()?;
    let resource = registry.find(transport, None)?;
    let (mut local, mut remote) = (resource.open()?, resource.open()?);
    let before = read_resident_bytes()?;
    (0..count).try_for_each(|_| connect_and_exchange(&mut local, &mut remote))?;
    let idle_start = Instant::now();
    while idle_start.elapsed() < IDLE_DELAY {
        local.progress(|_, _| {});
    }
    let poll = |calls| (0..calls).for_each(|_| _ = black_box(local.progress(|_, _| {})));
    let nanoseconds = options.time_threads(poll, |_| {});
    Ok((nanoseconds, (read_resident_bytes()? - before) / (2 * count) as f64))
}

fn connect_and_exchange(local: &mut Interface, remote: &mut Interface) -> Result<()> {
    local.connect(&remote.address())?;
    let (start, mut messages) = (Instant::now(), 0);
    while messages < 2 {
        for side in [&mut *local, &mut *remote] {
            side.progress(|poster, event| match event {
                Event::Connected(endpoint) | Event::Accepted(endpoint) => {
                    poster.send(endpoint, 0, &[0; 8]).unwrap()
                }
                Event::Message { .. } => messages += 1,
                _ => {}
            });
        }
        if start.elapsed() > CONNECT_TIMEOUT {
            return Err(Error::failed(
                "connecting an endpoint",
                format_args!("timed out after {CONNECT_TIMEOUT:?}"),
            ));
        }
    }
    Ok(())
}

fn read_resident_bytes() -> Result<f64> {
    let pages = std::fs::read_to_string("/proc/self/statm").context("statm")?;
    let pages: f64 = pages.split(' ').nth(1).unwrap_or_default().parse().context("statm")?;
    Ok(pages * rustix::param::page_size() as f64)
}
