//! Skipping a test whose prerequisite is missing. `tests/skip` does the same for shell scripts.
//!
//! `UCT_TEST_REQUIRE` is a comma-separated list of the [`Requirement`]s whose absence fails a test, or `all`.
//! `UCT_TEST_SKIP_LOG` names a file that receives one line for each skip, from which `tests/run` builds its summary.

use std::io::Write;

/// The class of a missing prerequisite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requirement {
    /// A package, a program or user namespaces, all of which CI has. Its name is `1` in `UCT_TEST_REQUIRE`.
    Software,
    /// A real GPU, and the libraries that need one. Its name is `gpu` in `UCT_TEST_REQUIRE`.
    Gpu,
    /// A kernel version, kernel setting or CPU feature. Its name is `platform` in `UCT_TEST_REQUIRE`.
    Platform,
}

impl Requirement {
    /// Returns whether `UCT_TEST_REQUIRE` lists this requirement.
    pub fn is_required(self) -> bool {
        let list = std::env::var("UCT_TEST_REQUIRE").unwrap_or_default();
        let mut is_listed = false;
        for word in list.split(',') {
            is_listed |= match word {
                "" | "0" => false,
                "1" => self == Self::Software,
                "gpu" => self == Self::Gpu,
                "platform" => self == Self::Platform,
                "all" => true,
                _ => panic!("UCT_TEST_REQUIRE={list}: expected a list of 1, gpu, platform or all"),
            };
        }
        is_listed
    }
}

/// Reports that `test` is skipped because of `reason`. Panics if `UCT_TEST_REQUIRE` lists `requirement`.
#[track_caller]
pub fn skip(requirement: Requirement, test: &str, reason: &str) {
    record_skip(requirement, test, reason);
    // libtest captures `eprintln!`, but not direct writes.
    let _ = writeln!(std::io::stderr(), "skipped {test}: {reason}");
}

/// Does the work of [`skip`] except printing, for callers that show the reason themselves.
#[track_caller]
pub(crate) fn record_skip(requirement: Requirement, test: &str, reason: &str) {
    assert!(!requirement.is_required(), "UCT_TEST_REQUIRE forbids skipping {test}: {reason}");
    if let Some(path) = std::env::var_os("UCT_TEST_SKIP_LOG") {
        let log = std::fs::OpenOptions::new().create(true).append(true).open(&path);
        // A single write keeps the lines of concurrent processes whole.
        log.and_then(|mut log| log.write_all(format!("{test}\t{reason}\n").as_bytes()))
            .unwrap_or_else(|error| panic!("cannot append to UCT_TEST_SKIP_LOG={path:?}: {error}"));
    }
}
