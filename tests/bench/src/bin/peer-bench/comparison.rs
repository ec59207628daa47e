//! Computes medians, ratios and performance cliffs, and outputs them as text, JSON and plots.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;

use serde::Serialize;
use ucs::units::format_size;
use ucs::{Context, Result};
use uct_tools::chart::{self, Panel};
use uct_tools::{format_scaled, print_line};

use crate::Options;
use crate::rows::{Metric, Row};

/// A size is flagged as a cliff if, compared with the previous size, its time per byte is this many times longer, or
/// its time per operation is this many times shorter.
const CLIFF_FACTOR: f64 = 1.5;
/// `--brief` shows uct's own value only in rows with at most this many sizes.
const MAX_SIZES_WITH_VALUES: usize = 2;

/// The result of a row at one size.
#[derive(Serialize)]
struct SizeResult<'a> {
    row: &'a str,
    /// The name of uct's command, if the row has several.
    variant: Option<&'a str>,
    size: Option<u64>,
    metric: Metric,
    ours: f64,
    against: BTreeMap<&'a str, BaselineResult<'a>>,
    met: Option<bool>,
    cliff: bool,
}

#[derive(Serialize)]
struct BaselineResult<'a> {
    value: f64,
    /// The name of the best command, if the baseline has several.
    design: Option<&'a str>,
    ratio: f64,
    /// The minimum and maximum ratio among the rounds.
    spread: [f64; 2],
    target: Option<f64>,
}

/// Returns the minimum, the median and the maximum.
fn summarize(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]]
}

/// The values of one command, indexed by round and then by size.
pub type Runs = Vec<Vec<f64>>;

/// Compares one of uct's commands with the baselines at each size. `baseline_runs` follows the order of `row.against`.
fn compare_runs<'a>(
    row: &'a Row,
    variant: Option<&'a str>,
    sizes: &[u64],
    uct_runs: &Runs,
    baseline_runs: &[Runs],
) -> Vec<SizeResult<'a>> {
    let mut results = Vec::<SizeResult<'_>>::new();
    for size_index in 0..sizes.len().max(1) {
        let size = sizes.get(size_index).copied();
        let get_median = |runs: &Runs| summarize(runs.iter().map(|run| run[size_index]))[1];
        let (mut remaining_runs, mut against) = (baseline_runs.iter(), BTreeMap::new());
        for (name, commands) in &row.against {
            let candidates = commands.list().into_iter().zip(&mut remaining_runs);
            let candidates = candidates.map(|((design, _), runs)| {
                let pairs = std::iter::zip(uct_runs, runs);
                let [min, ratio, max] = summarize(
                    pairs.map(|(uct, other)| row.metric.ratio(uct[size_index], other[size_index])),
                );
                let (value, target) = (get_median(runs), row.get_target(name, size));
                BaselineResult { value, design, ratio, spread: [min, max], target }
            });
            let best = candidates.min_by(|a, b| a.ratio.total_cmp(&b.ratio));
            against.extend(best.map(|best| (name.as_str(), best)));
        }
        let ours = get_median(uct_runs);
        let checks =
            against.values().filter_map(|baseline| Some(baseline.ratio >= baseline.target?));
        let checks = checks.chain(row.at_most.map(|limit| ours <= limit));
        let met = checks.reduce(|a, b| if row.either { a || b } else { a && b });
        let cliff = results.last().is_some_and(|last| last.is_cliff_before(size, ours));
        let metric = row.metric;
        results.push(SizeResult {
            row: &row.name,
            variant,
            size,
            metric,
            ours,
            against,
            met,
            cliff,
        });
    }
    results
}

/// Prints, saves and plots a row. `runs` follows the order of [`Row::list_command_lines`].
pub fn print_results(options: &Options, row: &Row, sizes: &[u64], runs: &[Runs]) -> Result<()> {
    let variants = row.ours.list();
    let (uct_runs, baseline_runs) = runs.split_at(variants.len());
    let results: Vec<_> = std::iter::zip(variants, uct_runs)
        .map(|((variant, _), runs)| compare_runs(row, variant, sizes, runs, baseline_runs))
        .collect();
    let json_lines = results.iter().flatten().map(serde_json::to_string);
    let json = json_lines.collect::<Result<Vec<_>, _>>().context("the report")?.join("\n");
    if let Some(path) = &options.save {
        let file = File::options().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(format!("{json}\n").as_bytes()))
            .context(path.display())?;
    }
    // One call prints the whole row, so that concurrent rows do not interleave.
    print_line(if options.json {
        json
    } else if options.brief {
        format_brief(row, &results)
    } else {
        let lines = results.iter().flatten().map(|result| format!("\n{}", result.format_text(row)));
        format!("{}: {}{}", row.name, row.about, lines.collect::<String>())
    })?;
    match options.svg.as_ref().filter(|_| sizes.len() > 1) {
        Some(directory) => chart::save(
            &directory.join(format!("{}.svg", row.name)),
            &[create_panel(row, &results)],
        ),
        None => Ok(()),
    }
}

/// Formats a row as a heading with the baselines and their targets, and one line of ratios for each variant.
fn format_brief(row: &Row, results: &[Vec<SizeResult<'_>>]) -> String {
    let format_baseline = |name: &String| {
        let targets = results[0].iter().filter_map(|result| row.get_target(name, result.size));
        let mut targets: Vec<_> = targets.map(|target| format!(" >={target}")).collect();
        targets.dedup();
        format!("{name}{}", targets.concat())
    };
    let mut baselines: Vec<_> = row.against.keys().map(format_baseline).collect();
    baselines
        .extend(row.at_most.map(|limit| format!("<={}", format_scaled(limit, row.metric.units()))));
    let mut text =
        format!("{} [{}]", row.name, baselines.join(if row.either { " or " } else { ", " }));
    for variant_results in results {
        text.extend(variant_results[0].variant.map(|variant| format!("\n  {variant}:")));
        for result in variant_results {
            let ratios = result.against.values().map(|baseline| format!("{:.2}", baseline.ratio));
            text += " ";
            text.extend(result.size.map(|size| format!("{}=", format_size(size).replace(' ', ""))));
            text += &ratios.collect::<Vec<_>>().join("/");
            if variant_results.len() <= MAX_SIZES_WITH_VALUES {
                text += &format!("({})", format_scaled(result.ours, row.metric.units()));
            }
            text.extend((result.met == Some(false)).then_some('!'));
        }
    }
    text
}

fn create_panel(row: &Row, results: &[Vec<SizeResult<'_>>]) -> Panel {
    let uct_series = results.iter().map(|results| {
        let points = results.iter().map(|result| (result.size.unwrap_or(0), result.ours));
        (results[0].variant.unwrap_or("uct").into(), points.collect())
    });
    let baseline_series = row.against.keys().map(|name| {
        let get_point = |result: &SizeResult<'_>| {
            (result.size.unwrap_or(0), result.against[name.as_str()].value)
        };
        (name.clone(), results[0].iter().map(get_point).collect())
    });
    Panel {
        title: row.about.clone(),
        units: row.metric.units(),
        series: uct_series.chain(baseline_series).collect(),
    }
}

impl SizeResult<'_> {
    fn is_cliff_before(&self, size: Option<u64>, value: f64) -> bool {
        let growth = size.unwrap_or(0) as f64 / self.size.unwrap_or(0) as f64;
        let slowdown = self.metric.ratio(self.ours, value)
            * if self.metric == Metric::BytesPerS { growth } else { 1.0 };
        slowdown > CLIFF_FACTOR * growth || slowdown < 1.0 / CLIFF_FACTOR
    }

    fn format_text(&self, row: &Row) -> String {
        let format_value = |value| format_scaled(value, self.metric.units());
        let size = self.size.map(format_size).unwrap_or_default();
        let variant = self.variant.unwrap_or("ours");
        let mut text = format!("  {size:>10}  {variant:<4} {:>10}", format_value(self.ours));
        text.extend(row.at_most.map(|limit| format!(" (at most {})", format_value(limit))));
        for (name, BaselineResult { value, design, ratio, spread: [min, max], target }) in
            &self.against
        {
            let design = design.map(|design| format!(" ({design})")).unwrap_or_default();
            let target = target.map(|target| format!("; target {target}")).unwrap_or_default();
            let value = format_value(*value);
            text += &format!(
                " | {name}{design} {value:>10} {ratio:6.2}x ({min:.2} to {max:.2}{target})"
            );
        }
        text.extend(self.met.map(|met| if met { "  met" } else { "  MISSED" }));
        text + if self.cliff { "  CLIFF" } else { "" }
    }
}
