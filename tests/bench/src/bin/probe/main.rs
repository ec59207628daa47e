//! The benchmarks that `peer-bench` needs besides `uct_perftest` and UCX. `memory` and `socket` measure the hardware
//! limits without any library, `idle` and `blocked` the cost of idle endpoints and of a waiting worker, `tasks` the
//! async API, `local` single calls, and `scaling` calls on many requests. `messages`, `strided` and `delay` run between
//! the processes that `ranks` forks. The program prints one line of JSON per size.

mod blocked;
mod delay;
mod idle;
mod local;
mod memory;
mod messages;
mod ranks;
mod scaling;
mod socket;
mod strided;
mod tasks;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, Subcommand};
use ranks::run_ranks;
use serde_json::json;
use ucs::Result;

/// Measures hardware limits, and the parts of the Rust API that uct_perftest does not cover.
#[derive(Debug, Parser)]
struct Options {
    #[command(subcommand)]
    probe: Probe,
    /// The sizes in bytes, separated by commas
    #[arg(short, global = true, default_value = "8", value_delimiter = ',')]
    #[arg(value_parser = ucs::units::parse_size)]
    sizes: Vec<u64>,
    /// The CPUs of the two threads, or of each rank
    #[arg(short, global = true, value_delimiter = ',')]
    cpus: Vec<u16>,
    /// The measurement time per size
    #[arg(long, global = true, default_value = "200ms", value_parser = humantime::parse_duration)]
    time: Duration,
    /// A fixed number of iterations for `local`, instead of --time
    #[arg(short = 'n', global = true)]
    iterations: Option<u64>,
    /// Ignored: the output is always JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Probe {
    /// Ping-pong of one word, with one cache line per direction
    CacheLine,
    /// Records of 8 or 64 bytes through a packed ring
    Ring,
    /// One thread copies one buffer to another
    Memcpy,
    /// One thread copies into a ring of 256 KiB while the other copies out
    TwoCopies,
    /// The receiver copies each message by cross-memory attach
    AttachRead,
    /// Each side copies half of each message by cross-memory attach
    AttachHalves,
    /// Message ping-pong over loopback TCP
    SocketLatency,
    /// A stream over loopback TCP
    SocketStream(socket::StreamTuning),
    /// The time of a progress call, and the resident bytes of each of this many idle endpoints
    Idle { transport: String, endpoints: usize },
    /// The CPU utilization of a worker that waits for a message that never arrives
    Blocked,
    /// A uct_perftest test through the async API
    Async { test: tasks::Test },
    /// A stream of messages through one of the worker's calls
    Stream { call: messages::Call },
    /// Ping-pong of the worker's active messages
    ActiveLatency,
    /// All other ranks send to rank 0
    ManyToOne,
    /// Every rank sends to every other rank
    AllToAll,
    /// Calls between two workers in one thread. The size must be eager
    Local {
        test: local::Test,
        /// The number of other receives that wait meanwhile
        #[arg(long, default_value_t = 0)]
        waiting: u64,
    },
    /// The cost per request of an operation on this many waiting receives
    Scaling { test: scaling::Test, request_count: u64 },
    /// 1,024 strided blocks of 8 bytes into registered memory
    Strided { test: strided::Test },
    /// The time until a number of posted messages have arrived
    Overlap { activity: delay::SenderActivity, message_count: usize },
    /// The time until a signal wakes a sleeping waiter
    SignalWakeup,
}

/// One thread's side of a benchmark. It performs the given number of operations, and returns when they have taken
/// effect.
trait Side: FnMut(u64) + Send {}
impl<T: FnMut(u64) + Send> Side for T {}

impl Options {
    /// Returns the nanoseconds per operation of `first`, while `second` runs its side on the other CPU.
    fn time_threads(&self, mut first: impl Side, mut second: impl Side) -> f64 {
        let pin =
            |index: usize| self.cpus.get(index).map(|&cpu| uct_tools::pin_to_cpu(cpu).unwrap());
        let (count_sender, count_receiver) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                pin(1);
                count_receiver.into_iter().for_each(&mut second);
            });
            pin(0);
            let mut run_round = move |count| {
                count_sender.send(count).unwrap();
                let start = Instant::now();
                first(count);
                start.elapsed()
            };
            let mut count = 1;
            let trial_time = loop {
                match run_round(count) {
                    time if time > self.time / 10 && count > 1 => break time,
                    _ => count *= 2,
                }
            };
            let count = (count as f64 * self.time.div_duration_f64(trial_time)).ceil() as u64;
            run_round(count).as_nanos() as f64 / count as f64
        })
    }
}

fn main() -> ExitCode {
    uct_tools::report_exit("probe", run_probe(&Options::parse()))
}

fn run_probe(options: &Options) -> Result<ExitCode> {
    for &size in &options.sizes {
        let (size, mut resident) = (size as usize, None);
        let nanoseconds = match &options.probe {
            Probe::CacheLine => memory::time_cache_line(options),
            Probe::Ring if size == 8 => memory::time_ring::<8>(options),
            Probe::Ring if size == 64 => memory::time_ring::<64>(options),
            Probe::Ring => {
                return Err(uct_tools::create_usage_error(
                    "ring",
                    format_args!("size={size}, expected 8 or 64"),
                ));
            }
            Probe::Memcpy => memory::time_memcpy(options, size),
            Probe::TwoCopies => memory::time_two_copies(options, size),
            Probe::AttachRead => memory::time_attach(options, size, 0),
            Probe::AttachHalves => memory::time_attach(options, size, size / 2),
            Probe::SocketLatency => socket::time_latency(options, size)?,
            Probe::SocketStream(tuning) => socket::time_stream(options, tuning, size)?,
            Probe::Stream { call } => {
                run_ranks(options, |rank| messages::time_stream(rank, *call, size))?
            }
            Probe::ActiveLatency => {
                run_ranks(options, |rank| messages::time_active_latency(rank, size))?
            }
            Probe::ManyToOne => run_ranks(options, |rank| messages::time_many_to_one(rank, size))?,
            Probe::AllToAll => run_ranks(options, |rank| messages::time_all_to_all(rank, size))?,
            Probe::Local { test, waiting } => local::time_test(options, *test, *waiting, size)?,
            Probe::Scaling { test, request_count } => {
                scaling::time_test(options, *test, *request_count)?
            }
            Probe::Strided { test } => run_ranks(options, |rank| strided::time_test(rank, *test))?,
            Probe::Overlap { activity, message_count } => run_ranks(options, |rank| {
                delay::time_overlap(rank, *activity, *message_count, size)
            })?,
            Probe::SignalWakeup => run_ranks(options, delay::time_signal_wakeup)?,
            Probe::Async { test } => tasks::time_test(options, *test, size)?,
            Probe::Blocked => {
                uct_tools::print_line(json!({"percent": blocked::measure_cpu_percent()?}))?;
                continue;
            }
            Probe::Idle { transport, endpoints } => {
                let (nanoseconds, bytes) = idle::measure_cost(options, transport, *endpoints)?;
                resident = Some(bytes);
                nanoseconds
            }
        };
        uct_tools::print_line(json!({
            "size": size,
            "latency_ns": nanoseconds,
            "messages_per_s": 1e9 / nanoseconds,
            "bytes_per_s": 1e9 / nanoseconds * size as f64,
            "bytes": resident,
        }))?;
    }
    Ok(ExitCode::SUCCESS)
}
