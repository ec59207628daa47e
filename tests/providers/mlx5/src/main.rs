//! Tests of the mlx5 provider that the conformance suite cannot express. They run on the mock ConnectX HCA.
//!
//! `tests/suites/mlx5` builds the provider modules into this program's directory, and then runs it.
//!
//! - `cases`: the provider's tests. Each runs in its own process, on a mock HCA with its own switches.
//! - `fixture`: opens nodes and sends numbered messages; `mock_hca`: starts a process on the mock HCA, and parses its
//!   trace.
//! - `driver`: the workload of `ucx_driver.c` on uct's transports; `comparison`: compares the traces of the two.
//! - `violations`: checks that the mock HCA detects a driver's errors.

mod cases;
mod comparison;
mod driver;
mod fixture;
mod mock_hca;
mod violations;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use uct_test_support::{get_role, run_trials};

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    if let ["--drive", driver_arguments @ ..] = &arguments[..] {
        driver::run_workload(driver_arguments);
    }
    let Some(role) = get_role() else {
        let cases = cases::list_cases().into_iter().map(|case| {
            Trial::test(case.name.clone(), move || {
                Ok(case.mock_hca.run_role(&format!("case {}", case.name)).map(drop)?)
            })
        });
        let trials = cases.chain(violations::list_trials()).chain([comparison::create_trial()]);
        return run_trials(&Arguments::from_args(), trials.collect());
    };
    match role.split_once(' ') {
        Some(("case", name)) => {
            let case = cases::list_cases().into_iter().find(|case| case.name == name);
            (case.expect("the role names a case").body)();
        }
        Some(("server", transport)) => fixture::run_server(transport),
        Some(("violation", name)) => violations::run_faulty_driver(name),
        _ => panic!("unknown role: {role}"),
    }
    ExitCode::SUCCESS
}
