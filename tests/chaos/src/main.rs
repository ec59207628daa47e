//! Tests the `uct` crate under production faults, inside namespaces that have no external network.
//!
//! - `rank` is a process that generates verified traffic to every peer, and `protocol` holds its commands and
//!   reports.
//! - `cluster` starts the ranks and collects their reports; `usage` measures the resources of a process.
//! - `faults` kills, stops and partitions ranks; `containers` runs them in separate namespaces; `shortage` lowers the
//!   limits on file descriptors and memory.

mod cluster;
mod containers;
mod faults;
mod protocol;
mod rank;
mod shortage;
mod usage;

use std::os::unix::process::CommandExt;

use clap::Parser;
use uct_test_support::{NO_MODULE_DIR, is_isolated, isolate_command};

/// Tests of the `uct` crate under faults. The tests need `unshare`, `ip`, user namespaces and veth.
#[derive(Parser)]
enum Mode {
    /// Kill, stop, restart and partition eight ranks on two hosts
    Faults(faults::FaultOptions),
    /// Check that two ranks in separate namespaces select the best usable transport
    Containers,
    /// Exhaust file descriptors and memory
    Shortage,
    #[command(hide = true)]
    Rank { seed: u64 },
}

fn main() {
    let mode = Mode::parse();
    if !is_isolated() {
        // A tiny /dev/shm shows that nothing depends on it, and makes leftover files visible.
        let script = r#"mount -t tmpfs -o size=4k tiny /dev/shm && exec "$@""#;
        let error = isolate_command("sh")
            .args(["-c", script, "sh"])
            .arg(std::env::current_exe().unwrap())
            .args(std::env::args_os().skip(1))
            .env("UCT_MODULE_DIR", NO_MODULE_DIR)
            // Rust aborts when a heap allocation fails, so the heap is grown before any limit is lowered.
            .env("MALLOC_TOP_PAD_", (32 << 20).to_string())
            .exec();
        panic!("cannot execute unshare: {error}");
    }
    match mode {
        Mode::Faults(options) => faults::run_test(&options),
        Mode::Containers => containers::run_test(),
        Mode::Shortage => shortage::run_test(),
        Mode::Rank { seed } => rank::run_process(seed),
    }
}
