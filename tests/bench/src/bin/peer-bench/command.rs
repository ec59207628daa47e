//! Runs one command of a row: optional `NAME=value` environment variables, then the program and its arguments,
//! separated by spaces.
//!
//! The program prints one line of JSON per size, with the row's metric as a key. `probe` and each `*_perftest` also
//! get the sizes, the time and the CPUs as arguments, also behind a wrapper script. `ucx_perftest` runs as a server
//! and a client. A program that lacks a prerequisite prints the reason and exits with [`SKIP_STATUS`].
//!
//! A *row* is one benchmark case of `peer-bench`, which compares uct with baselines such as UCX.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ucs::{Error, Result};

use crate::rows::Metric;
use crate::ucx::UcxPerftest;

/// The exit status of a program or environment script whose prerequisites are missing.
pub const SKIP_STATUS: i32 = 77;

/// The parameters that all commands of a row share.
pub struct RunParameters<'a> {
    pub sizes: &'a [u64],
    pub time: Duration,
    pub cpus: &'a str,
    pub metric: Metric,
}

pub struct BenchCommand<'a> {
    text: &'a str,
    parameters: &'a RunParameters<'a>,
    ucx: UcxPerftest,
}

impl<'a> BenchCommand<'a> {
    pub fn new(text: &'a str, parameters: &'a RunParameters<'a>) -> Self {
        Self { text, parameters, ucx: UcxPerftest::default() }
    }

    /// Runs the command once, and returns one value per size, or one value if the row has no sizes.
    pub fn measure(&mut self) -> Result<Vec<f64>> {
        let (text, RunParameters { sizes, time, cpus, metric }) = (self.text, self.parameters);
        let mut command = parse_command(text);
        let is_driver = |word: &str| word == "probe" || word.ends_with("_perftest");
        let values = match command.get_program().to_str() {
            _ if *metric == Metric::WallNs => {
                let start = Instant::now();
                capture_output(&mut command)?;
                return Ok(vec![start.elapsed().as_nanos() as f64]);
            }
            Some("ucx_perftest") => self.ucx.measure(|| parse_command(text), self.parameters)?,
            _ if text.split_whitespace().any(is_driver) => {
                let size_texts: Vec<_> = sizes.iter().map(u64::to_string).collect();
                command.args(["--json", "-c", cpus, &format!("--time={}us", time.as_micros())]);
                command.args((!sizes.is_empty()).then(|| format!("-s{}", size_texts.join(","))));
                parse_values(&capture_output(&mut command)?, *metric)
            }
            _ => parse_values(&capture_output(&mut command)?, *metric),
        };
        if values.len() != sizes.len().max(1) {
            return Err(Error::failed(
                text,
                format_args!("printed {} values, expected {}", values.len(), sizes.len().max(1)),
            ));
        }
        Ok(values)
    }
}

fn parse_command(text: &str) -> Command {
    let variables: Vec<_> =
        text.split_whitespace().map_while(|word| word.split_once('=')).collect();
    let mut words = text.split_whitespace().skip(variables.len());
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).envs(variables);
    command
}

/// Returns the standard output of `command`. The error is `Unavailable` only if it exits with [`SKIP_STATUS`].
pub fn capture_output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.map_err(|error| Error::failed(format_args!("{command:?}"), error))?;
    let text = String::from_utf8_lossy(&output.stdout);
    if output.status.code() == Some(SKIP_STATUS) {
        return Err(Error::unavailable(command.get_program().display(), text.trim()));
    } else if !output.status.success() {
        return Err(Error::failed(
            format_args!("{command:?}"),
            format_args!("{}\n{text}", output.status),
        ));
    }
    Ok(text.into())
}

fn parse_values(output: &str, metric: Metric) -> Vec<f64> {
    let value = |line| {
        let object: Value = serde_json::from_str(line).ok()?;
        let value = object.get(json!(metric).as_str()?)?;
        value.get("mean").unwrap_or(value).as_f64()
    };
    output.lines().filter_map(value).collect()
}
