//! Prints results as a table or as JSON, shows progress, and plots size sweeps.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use ucs::units::format_size;
use ucs::{Context, Result};
use uct::transport::MemoryType;
use uct_tools::chart::{self, Panel};
use uct_tools::{BANDWIDTH_UNITS, RATE_UNITS, TIME_UNITS, format_scaled, print_line};

use crate::job::{Job, Layout, Test};
use crate::options::Options;
use crate::rounds::{Measurement, RoundStats};

/// The result of one measurement, as `--json` prints it.
#[derive(Debug, Serialize)]
struct Report {
    test: Test,
    transport: String,
    device: String,
    memory: [&'static str; 2],
    layout: Layout,
    size: usize,
    blocks: usize,
    streams: usize,
    iterations: u64,
    latency_ns: Latency,
    messages_per_s: f64,
    bytes_per_s: f64,
    verified: bool,
}

#[derive(Debug, Serialize)]
struct Latency {
    mean: f64,
    p50: f64,
    p99: f64,
}

impl Report {
    fn new(
        job: &Job,
        [transport, device]: [&str; 2],
        Measurement { total, percentiles }: &Measurement,
    ) -> Self {
        let transfer_count = transfers_per_iteration(job);
        let messages_per_s = compute_rate(job, *total);
        Self {
            test: job.test,
            transport: transport.into(),
            device: device.into(),
            memory: job
                .memory
                .map(|memory| if memory == MemoryType::Host { "host" } else { "cuda" }),
            layout: job.layout,
            size: job.size,
            blocks: job.blocks,
            streams: job.stream_count(),
            iterations: total.count,
            latency_ns: Latency {
                mean: total.time.as_nanos() as f64 / total.count as f64 / transfer_count,
                p50: percentiles.p50 / transfer_count,
                p99: percentiles.p99 / transfer_count,
            },
            messages_per_s,
            bytes_per_s: messages_per_s * job.bytes_per_operation() as f64,
            verified: job.verify,
        }
    }

    fn format_row(&self) -> String {
        let Latency { mean, p50, p99 } = self.latency_ns;
        let blocks = if self.blocks > 1 { format!("{} x ", self.blocks) } else { String::new() };
        let row = format_columns([
            &self.test.to_string(),
            &(blocks + &format_size(self.size as u64)),
            &format_scaled(mean, TIME_UNITS),
            &format_scaled(p50, TIME_UNITS),
            &format_scaled(p99, TIME_UNITS),
            &format_scaled(self.messages_per_s, RATE_UNITS),
            &format_scaled(self.bytes_per_s, BANDWIDTH_UNITS),
        ]);
        row + if self.verified { "  verified" } else { "" }
    }
}

/// Returns the number of one-way transfers in one iteration.
fn transfers_per_iteration(job: &Job) -> f64 {
    if job.test.is_ping_pong() { 2.0 } else { 1.0 }
}

/// Returns the transfers per second, summed over all initiators.
fn compute_rate(job: &Job, stats: RoundStats) -> f64 {
    stats.count as f64 * transfers_per_iteration(job) * job.stream_count() as f64
        / stats.time.as_secs_f64()
}

fn format_columns([test, size, mean, p50, p99, rate, bandwidth]: [&str; 7]) -> String {
    format!("  {test:<10} {size:>14} {mean:>10} {p50:>10} {p99:>10} {rate:>11} {bandwidth:>12}")
}

/// The progress bar appears once a measurement has run for this long.
const PROGRESS_DELAY: Duration = Duration::from_secs(1);
const PROGRESS_STEPS: u64 = 1000;

pub struct Printer<'a> {
    /// `None` in the processes that do not print.
    options: Option<&'a Options>,
    reports: Vec<Report>,
    /// The start time of the current measurement.
    start_time: Instant,
    bar: Option<ProgressBar>,
}

impl<'a> Printer<'a> {
    pub fn new(options: &'a Options, is_enabled: bool) -> Result<Self> {
        let options = is_enabled.then_some(options);
        let printer = Self { options, reports: Vec::new(), start_time: Instant::now(), bar: None };
        // Writing the empty plot reports an unwritable path before a long run.
        printer.write_plot().map(|()| printer)
    }

    /// Shows the `fraction` of a long measurement that is complete, and the rate of its last round, if standard error
    /// is a terminal.
    pub fn show_progress(&mut self, job: &Job, fraction: f64, last_round: RoundStats) {
        if self.options.is_none() || self.start_time.elapsed() < PROGRESS_DELAY {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("  {prefix} {wide_bar} {percent}%  {msg}");
            ProgressBar::new(PROGRESS_STEPS)
                .with_style(style.expect("the template is constant"))
                .with_prefix(format!("{} {}", job.test, format_size(job.size as u64)))
        });
        let rate = compute_rate(job, last_round);
        let bandwidth = format_scaled(rate * job.bytes_per_operation() as f64, BANDWIDTH_UNITS);
        bar.set_position((fraction * PROGRESS_STEPS as f64) as u64);
        bar.set_message(format!("{}, {bandwidth}", format_scaled(rate, RATE_UNITS)));
    }

    pub fn print_result(
        &mut self,
        job: &Job,
        transport_and_device: [&str; 2],
        measurement: &Measurement,
    ) -> Result<()> {
        let Some(options) = self.options else { return Ok(()) };
        self.bar.take().inspect(|bar| bar.finish_and_clear());
        let (report, last) =
            (Report::new(job, transport_and_device, measurement), self.reports.last());
        if options.json {
            print_line(serde_json::to_string(&report).context("the report")?)?;
        } else {
            if last.is_none_or(|last| last.transport != report.transport) {
                let separator = if last.is_some() { "\n" } else { "" };
                print_line(format_args!("{separator}{} on {}", report.transport, report.device))?;
                print_line(format_columns([
                    "test",
                    "size",
                    "mean",
                    "median",
                    "99%",
                    "rate",
                    "bandwidth",
                ]))?;
            }
            print_line(report.format_row())?;
        }
        self.reports.push(report);
        self.start_time = Instant::now();
        self.write_plot()
    }

    /// Plots all results so far, so that an interrupted sweep also leaves a plot.
    fn write_plot(&self) -> Result<()> {
        let Some(path) = self.options.and_then(|options| options.svg.as_ref()) else {
            return Ok(());
        };
        let panel = |title: &str, units, get_value: fn(&Report) -> f64| {
            let sweeps =
                self.reports.chunk_by(|a, b| (a.test, &a.transport) == (b.test, &b.transport));
            let create_series = |sweep: &[Report]| {
                let mut points: Vec<_> =
                    sweep.iter().map(|report| (report.size as u64, get_value(report))).collect();
                points.sort_by_key(|point| point.0);
                (format!("{} over {}", sweep[0].test, sweep[0].transport), points)
            };
            Panel { title: title.into(), units, series: sweeps.map(create_series).collect() }
        };
        let time = panel("Time per operation", TIME_UNITS, |report| report.latency_ns.mean);
        chart::save(path, &[time, panel("Bandwidth", BANDWIDTH_UNITS, |report| report.bytes_per_s)])
    }
}
