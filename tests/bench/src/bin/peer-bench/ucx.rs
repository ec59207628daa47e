//! Runs `ucx_perftest` as a server and a client. It takes a second to start, so all sizes go into one batch file.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ucs::{Context, Error, Result};

use crate::command::{RunParameters, capture_output};

/// The first run only estimates the time per operation, with at most this many bytes and iterations.
const TRIAL_BYTES: u64 = 16 << 20;
const TRIAL_ITERATIONS: u64 = 2000;
/// The fewest iterations of a timed run.
const MIN_ITERATIONS: u64 = 3;

#[derive(Default)]
pub struct UcxPerftest {
    /// The time per operation at each size in the previous run, in nanoseconds.
    operation_ns: Vec<f64>,
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

impl UcxPerftest {
    pub fn measure(
        &mut self,
        command: impl Fn() -> Command,
        parameters: &RunParameters<'_>,
    ) -> Result<Vec<f64>> {
        if self.operation_ns.is_empty() {
            let get_trial_count =
                |size: &u64| (TRIAL_BYTES / size.max(&1)).clamp(1, TRIAL_ITERATIONS);
            self.operation_ns =
                run_batch(&command, parameters, parameters.sizes.iter().map(get_trial_count))?;
        }
        let get_timed_count = |operation_ns: &f64| {
            MIN_ITERATIONS.max((parameters.time.as_nanos() as f64 / operation_ns).ceil() as u64)
        };
        self.operation_ns =
            run_batch(&command, parameters, self.operation_ns.iter().map(get_timed_count))?;
        let value =
            |(&size, &operation_ns)| parameters.metric.convert_from_time(size, operation_ns);
        Ok(std::iter::zip(parameters.sizes, &self.operation_ns).map(value).collect())
    }
}

fn run_batch(
    command: impl Fn() -> Command,
    parameters: &RunParameters<'_>,
    counts: impl Iterator<Item = u64>,
) -> Result<Vec<f64>> {
    let mut file = tempfile::NamedTempFile::new().context("batch file")?;
    for (size, count) in parameters.sizes.iter().zip(counts) {
        let warmup = count.div_ceil(10);
        writeln!(file, "case -s {size} -n {count} -w {warmup}").context("batch file")?;
    }
    let free_address =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|probe| probe.local_addr());
    let port = free_address.context("finding a free port")?.port();
    let create_process = |cpu| {
        let mut process = command();
        process.args(["-f", "-v", "-p", &port.to_string(), "-c", cpu, "-b"]).arg(file.path());
        process
    };
    let (client_cpu, server_cpu) =
        parameters.cpus.split_once(',').unwrap_or((parameters.cpus, parameters.cpus));
    let mut server =
        Server(create_process(server_cpu).stdout(Stdio::null()).spawn().context("ucx_perftest")?);
    while !is_listening(port) {
        if let Some(status) = server.0.try_wait().context("ucx_perftest")? {
            return Err(Error::failed("the server of ucx_perftest", status));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let table = capture_output(create_process(client_cpu).arg("127.0.0.1"))?;
    Ok(table.lines().filter_map(parse_nanoseconds).collect())
}

/// Checks `/proc/net/tcp`, since the server would take a test connection for its client.
fn is_listening(port: u16) -> bool {
    let entry = format!(":{port:04X} 00000000:0000 0A");
    std::fs::read_to_string("/proc/net/tcp").is_ok_and(|table| table.contains(&entry))
}

/// Parses the time per operation from a line of the result table. The table has three decimals of a microsecond and
/// whole messages per second, so the more precise one is used.
fn parse_nanoseconds(line: &str) -> Option<f64> {
    let numbers = line.strip_prefix("case,")?.split(',').map(|field| field.trim().parse().ok());
    let [_, _, _, microseconds, _, _, _, rate] = numbers.collect::<Option<Vec<f64>>>()?[..] else {
        return None;
    };
    Some(if microseconds < 10.0 { 1e9 / rate } else { 1e3 * microseconds })
}
