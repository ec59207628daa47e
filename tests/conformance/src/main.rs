//! One conformance suite for every transport, as one program. `docs/testing.md` describes its command line.
//!
//! A case is a function that two processes run concurrently. In most cases both post the same operations to each other.
//!
//! - `cases`: the cases, by topic.
//! - `runner`: starts and supervises the processes of each case; `options`: the command line.
//! - `side`: the argument of a case, which is a `uct_test_support::Node` connected to the other process.
//! - `buffers`: regions for puts and gets, with a copy of their expected contents; `layout`: sizes and offsets.

mod buffers;
mod cases;
mod layout;
mod options;
mod runner;
mod side;

use std::process::ExitCode;

use clap::Parser;
use uct_test_support::{get_role, run_trials};

#[cfg(feature = "shm")]
uct_core::provide!(built_in uct_shm::Shm);
#[cfg(feature = "tcp")]
uct_core::provide!(built_in uct_tcp::Tcp);
#[cfg(feature = "ib")]
uct_core::provide!(built_in uct_ib::Ib);
#[cfg(feature = "cuda-ipc")]
uct_core::provide!(built_in uct_cuda_ipc::CudaIpc);

fn main() -> ExitCode {
    let options = options::Options::parse();
    if let Some(role) = get_role() {
        runner::run_side(&role, &options);
        return ExitCode::SUCCESS;
    }
    match runner::list_trials(&options) {
        Ok(trials) => run_trials(&options.harness, trials),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
