//! The benchmark cases, as the files in `rows` describe them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use ucs::{Context, Error, Result};
use uct_tools::{BANDWIDTH_UNITS, RATE_UNITS, TIME_UNITS};

/// The rows of one file.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    #[serde(skip)]
    pub name: String,
    /// The script that runs a command in these rows' environment, relative to the repository root.
    #[serde(default = "get_default_script")]
    pub within: String,
    /// Whether the rows run only when named.
    #[serde(default)]
    pub explicit_only: bool,
    /// The default sizes of the rows.
    sizes: Option<String>,
    milliseconds: Option<u64>,
    #[serde(rename = "row")]
    pub rows: Vec<Row>,
}

/// One benchmark case: the commands of uct and of its baselines, and the ratios to reach.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub name: String,
    pub about: String,
    pub metric: Metric,
    /// The sizes, separated by commas. Each command gets them after `-s`.
    sizes: Option<String>,
    /// The length of one run at one size.
    pub milliseconds: Option<u64>,
    /// The number of runs of each command, for a deterministic metric.
    pub rounds: Option<u32>,
    /// The number of CPUs, for a row that needs more than a pair. Such a row runs alone.
    pub cpu_count: Option<usize>,
    /// The commands that measure uct. Each one is compared with every baseline.
    pub ours: Commands,
    /// The words that replace `{}` in `ours`, to give one command each.
    #[serde(default)]
    variants: Vec<String>,
    /// The name and commands of each baseline. Of several commands, the best one at each size counts.
    #[serde(default)]
    pub against: BTreeMap<String, Commands>,
    /// The ratio to reach against each baseline.
    #[serde(default)]
    pub target: BTreeMap<String, f64>,
    /// The targets that replace `target` from a size upwards.
    large: Option<LargeTargets>,
    /// Whether reaching one of several targets is enough.
    #[serde(default)]
    pub either: bool,
    /// An upper limit for uct's own value.
    pub at_most: Option<f64>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct LargeTargets {
    min_size: u64,
    target: BTreeMap<String, f64>,
}

/// One [command](crate::command), or several with their names.
#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum Commands {
    Single(String),
    Named(BTreeMap<String, String>),
}

impl Commands {
    /// Returns each name and command line. A single command has no name.
    pub fn list(&self) -> Vec<(Option<&str>, &str)> {
        match self {
            Self::Single(line) => vec![(None, line)],
            Self::Named(lines) => {
                lines.iter().map(|(name, line)| (Some(name.as_str()), line.as_str())).collect()
            }
        }
    }
}

/// The key of the measured value in a command's JSON output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    LatencyNs,
    MessagesPerS,
    BytesPerS,
    /// The command's wall-clock time, which needs no JSON output.
    WallNs,
    Bytes,
    Instructions,
    /// The utilization of one core.
    Percent,
}

fn get_default_script() -> String {
    "tests/bench/loopback-only".into()
}

impl Group {
    pub fn read_all() -> Result<Vec<Self>> {
        let directory = crate::get_repository_root().join("tests/bench/rows");
        let mut groups = Vec::new();
        for entry in directory.read_dir().context(directory.display())? {
            let path = entry.context(directory.display())?.path();
            let text = std::fs::read_to_string(&path).context(path.display())?;
            let mut group: Self = toml::from_str(&text).context(path.display())?;
            for row in &mut group.rows {
                row.sizes = row.sizes.take().or(group.sizes.clone());
                row.milliseconds = row.milliseconds.or(group.milliseconds);
                row.sizes()?;
                row.expand_variants()?;
                let large_targets = row.large.iter().flat_map(|large| large.target.keys());
                let mut names = row.target.keys().chain(large_targets);
                if let Some(name) = names.find(|name| !row.against.contains_key(*name)) {
                    return Err(Error::invalid(
                        &row.name,
                        format_args!("target.{name} has no matching against.{name}"),
                    ));
                }
            }
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into();
            groups.push(Self { name, ..group });
        }
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(groups)
    }
}

impl Row {
    fn expand_variants(&mut self) -> Result<()> {
        match &self.ours {
            _ if self.variants.is_empty() => {}
            Commands::Single(template) if template.contains("{}") => {
                let expand = |name: &String| (name.clone(), template.replace("{}", name));
                self.ours = Commands::Named(self.variants.iter().map(expand).collect());
            }
            _ => return Err(Error::invalid(&self.name, "`variants` needs one `ours` with {}")),
        }
        Ok(())
    }

    /// Returns the command lines of uct, and then those of each baseline.
    pub fn list_command_lines(&self) -> Vec<&str> {
        let commands = [&self.ours].into_iter().chain(self.against.values());
        commands.flat_map(Commands::list).map(|(_, line)| line).collect()
    }

    /// Returns the ratio to reach against `baseline` at `size`.
    pub fn get_target(&self, baseline: &str, size: Option<u64>) -> Option<f64> {
        let large = self.large.as_ref().filter(|large| size >= Some(large.min_size));
        large.map_or(&self.target, |large| &large.target).get(baseline).copied()
    }

    pub fn matches_filter(&self, group: &str, name: &str) -> bool {
        group == name || self.name.starts_with(name)
    }

    pub fn sizes(&self) -> Result<Vec<u64>> {
        let sizes = self.sizes.iter().flat_map(|list| list.split(',')).map(ucs::units::parse_size);
        sizes.collect::<Result<_, _>>().map_err(|reason| Error::invalid(&self.name, reason))
    }
}

impl Metric {
    /// Returns the factor by which `uct_value` is better than `baseline_value`.
    pub fn ratio(self, uct_value: f64, baseline_value: f64) -> f64 {
        if matches!(self, Self::MessagesPerS | Self::BytesPerS) {
            uct_value / baseline_value
        } else {
            baseline_value / uct_value
        }
    }

    /// Returns the value of this metric for operations of `size` bytes that each take `nanoseconds`.
    pub fn convert_from_time(self, size: u64, nanoseconds: f64) -> f64 {
        match self {
            Self::MessagesPerS => 1e9 / nanoseconds,
            Self::BytesPerS => size as f64 * 1e9 / nanoseconds,
            _ => nanoseconds,
        }
    }

    pub fn units(self) -> &'static [&'static str] {
        match self {
            Self::LatencyNs | Self::WallNs => TIME_UNITS,
            Self::MessagesPerS => RATE_UNITS,
            Self::BytesPerS => BANDWIDTH_UNITS,
            Self::Bytes => &["B", "kB", "MB", "GB"],
            Self::Instructions => &["instructions"],
            Self::Percent => &["%"],
        }
    }
}
