//! Settings and their precedence: a value set in code, then the `UCT_*` environment variable, then
//! the file named by `UCT_CONFIG_FILE`, then the default.
//!
//! `schema` defines a setting and the syntax of its values, and `file` reads the TOML file.

mod file;
mod schema;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

pub use schema::{Kind, NameFilter, Setting, Switch};

use crate::{Error, ErrorKind, Result};

/// The path of the settings file.
pub const CONFIG_FILE: Setting = Setting {
    name: "UCT_CONFIG_FILE",
    kind: Kind::Text,
    default: "",
    doc: "A TOML file of settings. Keys are these names in any letter case, with or without `UCT_`.",
};

/// The source of a value, in increasing order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub enum Origin {
    /// The default in the schema.
    Default,
    /// The settings file.
    File,
    /// An environment variable.
    Environment,
    /// A call by the program.
    Code,
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Default => "default",
            Self::File => "file",
            Self::Environment => "environment",
            Self::Code => "code",
        })
    }
}

/// Explicitly set values. Each is validated when it is read against its [`Setting`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    values: BTreeMap<String, (String, Origin)>,
}

impl Settings {
    /// Reads the environment variables and the settings file.
    pub fn from_env() -> Result<Self> {
        Self::default().merge_env()
    }

    /// Adds the environment variables and the settings file, both at lower precedence than values
    /// set in code.
    pub fn merge_env(mut self) -> Result<Self> {
        for (name, value) in std::env::vars_os() {
            if let Some(name) =
                name.to_str().filter(|name| name.to_ascii_uppercase().starts_with("UCT_"))
            {
                self.insert(name, &value.to_string_lossy(), Origin::Environment);
            }
        }
        if let Some(path) = self.text(&CONFIG_FILE)? {
            let values = file::read_values(path.as_ref());
            for (name, value) in values
                .map_err(|e| e.with_context(CONFIG_FILE.name).with_kind(ErrorKind::Setting))?
            {
                self.insert(&name, &value, Origin::File);
            }
        }
        Ok(self)
    }

    /// Sets a value with [`Origin::Code`]. `ib_sl` and `UCT_IB_SL` are the same name.
    pub fn set(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.insert(name, &value.to_string(), Origin::Code);
        self
    }

    /// The builder form of [`set`](Self::set).
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.set(name, value);
        self
    }

    /// Records a value, unless it is empty or a value of higher precedence exists.
    pub fn insert(&mut self, name: &str, value: &str, origin: Origin) {
        let name = to_full_name(name);
        if !value.trim().is_empty()
            && self.values.get(&name).is_none_or(|(_, existing)| *existing <= origin)
        {
            self.values.insert(name, (value.trim().into(), origin));
        }
    }

    /// Returns the name, unparsed value and origin of every setting that was set explicitly.
    pub fn explicit_values(&self) -> impl Iterator<Item = (&str, &str, Origin)> {
        self.values.iter().map(|(name, (value, origin))| (name.as_str(), value.as_str(), *origin))
    }

    /// Returns the effective value of `setting`, unparsed, and its origin.
    pub fn raw(&self, setting: &Setting) -> (&str, Origin) {
        self.values
            .get(setting.name)
            .map_or((setting.default, Origin::Default), |(value, origin)| (value, *origin))
    }

    /// Returns the effective value in canonical form: keywords in lower case, numbers in decimal, and
    /// durations in nanoseconds.
    pub fn canonical(&self, setting: &Setting) -> Result<String> {
        match self.raw(setting).0 {
            "" => Ok(String::new()),
            text => setting.canonicalize(text).map_err(|cause| self.reject(setting, cause)),
        }
    }

    /// Returns an error that rejects the value of `setting`, and names the setting and its origin.
    pub fn reject(&self, setting: &Setting, cause: impl Display) -> Error {
        Error::new(
            ErrorKind::Setting,
            format_args!("{} (from {})", setting.name, self.raw(setting).1),
            cause,
        )
    }

    /// Returns a string value, or `None` if it is empty or `auto`.
    pub fn text(&self, setting: &Setting) -> Result<Option<String>> {
        Ok(Some(self.canonical(setting)?).filter(|text| !text.is_empty() && text != "auto"))
    }

    /// Returns a value as an allow list or a deny list.
    pub fn name_filter(&self, setting: &Setting) -> NameFilter {
        NameFilter::parse(self.raw(setting).0)
    }

    /// Returns the reason for a name that the [filter](Self::name_filter) of `setting` does not allow.
    pub fn describe_exclusion(&self, setting: &Setting) -> String {
        format!("excluded by {}={}", setting.name, self.raw(setting).0)
    }

    /// Returns an integer or a size, or `None` if it is `auto`.
    pub fn number<T: std::str::FromStr<Err: Display>>(
        &self,
        setting: &Setting,
    ) -> Result<Option<T>> {
        self.text(setting)?
            .map(|text| text.parse().map_err(|cause| self.reject(setting, cause)))
            .transpose()
    }

    /// Returns a duration, or `None` if it is `auto`.
    pub fn duration(&self, setting: &Setting) -> Result<Option<Duration>> {
        let parse = |text: String| {
            humantime::parse_duration(&text).map_err(|cause| self.reject(setting, cause))
        };
        self.text(setting)?.map(parse).transpose()
    }

    /// Returns a choice among `yes`, `no`, `try` and `auto`.
    pub fn switch(&self, setting: &Setting) -> Result<Switch> {
        Ok(match self.canonical(setting)?.as_str() {
            "yes" => Switch::Yes,
            "no" => Switch::No,
            "try" => Switch::Try,
            _ => Switch::Auto,
        })
    }

    /// Validates every value against `schema`, and returns a warning for each unknown name.
    /// Names that start with `UCT_TEST_` are reserved for tests, and are ignored.
    pub fn validate(&self, schema: &[Setting]) -> Result<Vec<String>> {
        for setting in schema {
            self.canonical(setting)?;
        }
        let known_names = || schema.iter().map(|setting| setting.name);
        let unknown = self.explicit_values().filter(|(name, ..)| {
            !name.starts_with("UCT_TEST_") && known_names().all(|k| k != *name)
        });
        Ok(unknown
            .map(|(name, _, origin)| {
                format!(
                    "{name} (from {origin}) is not a known setting{}",
                    suggest_name(name, known_names())
                )
            })
            .collect())
    }
}

/// Returns `; did you mean X?`, where X is the most similar of `known_names`. Returns an empty string
/// if no name is similar enough for `name` to be a misspelling of it.
pub fn suggest_name<'a>(name: &str, known_names: impl IntoIterator<Item = &'a str>) -> String {
    let name = name.to_lowercase();
    let distance = |candidate: &&str| strsim::osa_distance(&name, &candidate.to_lowercase());
    let is_similar = |candidate: &&str| distance(candidate) <= (candidate.len() / 3).max(1);
    let nearest = known_names.into_iter().filter(is_similar).min_by_key(distance);
    nearest.map(|nearest| format!("; did you mean {nearest}?")).unwrap_or_default()
}

fn to_full_name(name: &str) -> String {
    let upper = name.trim().to_ascii_uppercase().replace('-', "_");
    if upper.starts_with("UCT_") { upper } else { format!("UCT_{upper}") }
}
