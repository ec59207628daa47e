//! Runs uct and each baseline alternately for several rounds, and prints the median of the paired ratios with its
//! target.
//!
//! `rows` reads the benchmark cases from `rows/*.toml`, `command` runs one program, `ucx` runs a pair of
//! `ucx_perftest` processes, `cpus` assigns CPUs to concurrent rows, `distance` filters the runs by CPU placement,
//! and `comparison` prints and plots the results.
//!
//! A *row* is one benchmark case, and a *group* is one file of rows, which run in the environment that its script sets
//! up.

mod command;
mod comparison;
mod cpus;
mod distance;
mod rows;
mod ucx;

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use clap::Parser;
use command::{BenchCommand, SKIP_STATUS};
use distance::Distance;
use rows::{Group, Row};
use ucs::{Context, Error, ErrorKind, Result};
use uct_tools::{create_usage_error, print_line};

/// Benchmarks uct against UCX and the bare hardware limit. A ratio above 1 means that uct is better.
#[derive(Debug, Parser)]
#[command(name = "peer-bench", args_override_self = true)]
pub struct Options {
    /// Row names, prefixes of row names, or file names in `rows` [default: all rows that are not `explicit_only`]
    names: Vec<String>,
    /// List the rows without running them
    #[arg(long)]
    list: bool,
    /// The number of runs of each command
    #[arg(short, long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of one run at one size [default: the row's, or 200ms]
    #[arg(long, value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// Sizes that replace the row's
    #[arg(short, long, value_delimiter = ',', value_parser = ucs::units::parse_size)]
    sizes: Vec<u64>,
    /// The two CPUs
    #[arg(short, long, default_value = "0,1")]
    cpus: String,
    /// Run up to this many rows at once, each on its own pair of cores
    #[arg(short, long, conflicts_with = "cpus")]
    jobs: Option<NonZeroUsize>,
    /// Keep only runs before and after which a cache-line transfer between the CPUs takes this many nanoseconds, such
    /// as 0:100
    #[arg(long, value_name = "MIN:MAX")]
    distance: Option<Distance>,
    /// Print one JSON object for each row and size
    #[arg(long)]
    json: bool,
    /// Print only the ratios, with all sizes on one line. `!` marks a missed target
    #[arg(long, conflicts_with = "json")]
    brief: bool,
    /// Also append the JSON objects to this file
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Plot each row that has several sizes into this directory
    #[arg(long, value_name = "DIRECTORY")]
    svg: Option<PathBuf>,
    /// The name of the group in whose environment this process already runs
    #[arg(long, hide = true)]
    inside: Option<String>,
}

fn main() -> ExitCode {
    uct_tools::report_exit("peer-bench", run_benchmarks(&Options::parse()))
}

/// Returns the root of the checkout, or of the bundle that has set `PEER_BENCH_ROOT`.
fn get_repository_root() -> PathBuf {
    let checkout = || [env!("CARGO_MANIFEST_DIR"), "../.."].iter().collect();
    std::env::var_os("PEER_BENCH_ROOT").map_or_else(checkout, PathBuf::from)
}

fn run_benchmarks(options: &Options) -> Result<ExitCode> {
    let mut groups = Group::read_all()?;
    for name in &options.names {
        if !groups
            .iter()
            .any(|group| group.rows.iter().any(|row| row.matches_filter(&group.name, name)))
        {
            return Err(create_usage_error(name, "no such row").with_hint("see --list"));
        }
    }
    for Group { name: group, rows, explicit_only, .. } in &mut groups {
        let selects_all = options.names.is_empty() && (options.list || !*explicit_only);
        rows.retain(|row| {
            selects_all || options.names.iter().any(|name| row.matches_filter(group, name))
        });
    }
    for group in groups.iter().filter(|group| !group.rows.is_empty()) {
        match &options.inside {
            _ if options.list => group.rows.iter().try_for_each(|row| {
                print_line(format_args!("{:<10} {:<26} {}", group.name, row.name, row.about))
            })?,
            None => run_in_environment(group)?,
            Some(inside) if *inside == group.name => measure_rows(options, &group.rows)?,
            Some(_) => {}
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs this program again through the group's environment script, with uct's and UCX's programs first on the `PATH`.
fn run_in_environment(group: &Group) -> Result<()> {
    let program = std::env::current_exe().context("finding this program")?;
    let mut path = vec![program.with_file_name("")];
    if group
        .rows
        .iter()
        .flat_map(Row::list_command_lines)
        .any(|command_line| command_line.contains("ucx_"))
    {
        let prefix = command::capture_output(&mut Command::new(
            get_repository_root().join("tests/install-ucx"),
        ))?;
        path.push(PathBuf::from(prefix.trim()).join("bin"));
    }
    path.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
    let mut command = Command::new(get_repository_root().join(&group.within));
    command.arg(program).arg(format!("--inside={}", group.name)).args(std::env::args_os().skip(1));
    let status = command.env("PATH", std::env::join_paths(path).context("PATH")?).status();
    match status.context(&group.within)? {
        status if status.code() == Some(SKIP_STATUS) => report_skip(
            "software",
            &group.name,
            format_args!("{} lacks a prerequisite", group.within),
        )?,
        status if !status.success() => return Err(Error::failed(&group.name, status)),
        _ => {}
    }
    Ok(())
}

/// Reports a skipped group or row. Fails if `UCT_TEST_REQUIRE` lists `requirement`.
fn report_skip(requirement: &str, name: &str, reason: impl Display) -> Result<()> {
    let mut command = Command::new(get_repository_root().join("tests/skip"));
    command::capture_output(command.args([requirement, name, &reason.to_string()])).map(drop)
}

/// Measures the rows that need a pair of CPUs, `--jobs` at a time, and then the others one by one. A row that fails
/// does not stop the remaining ones.
fn measure_rows(options: &Options, rows: &[Row]) -> Result<()> {
    let failure_count = AtomicUsize::new(0);
    let record_failure = |row: &Row, result: Result<()>| {
        if let Err(error) = result {
            eprintln!("FAILED {}: {error}", row.name);
            failure_count.fetch_add(1, Relaxed);
        }
    };
    let measure_or_skip = |row: &Row, cpus: &str| match measure_row(options, row, cpus) {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            report_skip("software", &row.name, error)
        }
        result => result,
    };
    let pairs = match options.jobs {
        Some(jobs) => cpus::select_pairs(jobs.get())?,
        None => vec![options.cpus.clone()],
    };
    let queue = Mutex::new(rows.iter().filter(|row| row.cpu_count.is_none()));
    let take_row = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        for pair in &pairs {
            scope.spawn(|| {
                // The commands inherit the affinity, so their start-up does not disturb another pair.
                let affinity = options.jobs.map_or(Ok(()), |_| cpus::set_affinity(pair));
                while let Some(row) = take_row() {
                    record_failure(row, affinity.clone().and_then(|()| measure_or_skip(row, pair)));
                }
            });
        }
    });
    let allowed = cpus::list_allowed()?;
    for (row, cpu_count) in rows.iter().filter_map(|row| Some((row, row.cpu_count?))) {
        let result = match allowed.get(..cpu_count) {
            Some(cpus) => measure_or_skip(row, &cpus::format_list(cpus)),
            None => {
                let reason = format!("needs {cpu_count} CPUs, and {} are available", allowed.len());
                report_skip("platform", &row.name, reason)
            }
        };
        record_failure(row, result);
    }
    match failure_count.into_inner() {
        0 => Ok(()),
        count => {
            Err(Error::failed("measuring", format_args!("{count} of {} rows failed", rows.len())))
        }
    }
}

fn measure_row(options: &Options, row: &Row, cpus: &str) -> Result<()> {
    let mut sizes = row.sizes()?;
    if !sizes.is_empty() && !options.sizes.is_empty() {
        sizes.clone_from(&options.sizes);
    }
    // The CPUs would not stay at one distance during a run of all sizes.
    let size_groups = match options.distance {
        Some(_) if sizes.len() > 1 => sizes.chunks(1).collect(),
        _ => vec![&sizes[..]],
    };
    let time = options.time.unwrap_or(Duration::from_millis(row.milliseconds.unwrap_or(200)));
    let round_count = row.rounds.unwrap_or(options.rounds) as usize;
    let command_lines = row.list_command_lines();
    let mut values = vec![vec![Vec::new(); round_count]; command_lines.len()];
    for sizes in size_groups {
        let parameters = command::RunParameters { sizes, time, cpus, metric: row.metric };
        let mut commands: Vec<_> =
            command_lines.iter().map(|text| BenchCommand::new(text, &parameters)).collect();
        for round in 0..round_count {
            for (command, runs) in std::iter::zip(&mut commands, &mut values) {
                runs[round].extend(match options.distance {
                    Some(distance) => distance.measure(command, cpus)?,
                    None => command.measure()?,
                });
            }
        }
    }
    comparison::print_results(options, row, &sizes, &values)
}
