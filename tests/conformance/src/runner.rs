//! Runs each case in its own processes, so that a crash or a hang fails only that case.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use libtest_mimic::{Completion, Failed, Trial};
use uct_core::{MemoryType, Result};
use uct_test_support::{ChildProcess, ControlChannel, Requirement, self_command, skip_trial};

use crate::cases::{Case, Precondition, list_cases};
use crate::options::{Options, is_loaded_module};
use crate::side::Side;

const INITIATOR: &str = "initiator";
const RESPONDER: &str = "responder";

/// How long one side may keep running after the other has failed.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// Returns one trial for each transport, case and memory type.
pub fn list_trials(options: &Options) -> Result<Vec<Trial>> {
    let registry = options.load_registry()?;
    let has_gpu = || registry.accelerator().is_some_and(|gpu| gpu.identity(0).is_ok());
    let mut trials = Vec::new();
    for transport in options.list_transports(&registry) {
        let resource = options.find_resource(&registry, &transport)?;
        let linkage = if is_loaded_module(&registry, &resource) { "loaded" } else { "linked in" };
        eprintln!("{resource}, {linkage}");
        for (case_name, case, memory_type) in list_cases() {
            let name = format!("{transport}::{case_name}");
            let trial = if let Some(reason) = case.find_unmet_need(memory_type, &resource, options)
            {
                // The case does not apply to this transport, which is not a skip.
                Trial::ignorable_test(name, || Ok(Completion::ignored_with(reason)))
            } else if memory_type == MemoryType::Gpu && !has_gpu() {
                skip_trial(Requirement::Gpu, name, "no GPU is available")
            } else {
                let (job, options) = (format!("{transport} {case_name}"), options.clone());
                Trial::test(name, move || run_case(&job, case, &options))
            };
            trials.push(trial);
        }
    }
    Ok(trials)
}

/// Starts the processes of one case, waits for them, and returns their output if the case fails.
fn run_case(job: &str, case: &Case, options: &Options) -> Result<(), Failed> {
    let spawn_side = |side_name, channel| {
        let mut command = self_command(&[], &format!("{side_name} {job}"));
        command.args(std::env::args_os().skip(1));
        (side_name, ChildProcess::spawn_captured(command, channel))
    };
    let (initiator_channel, responder_channel) = ControlChannel::pair();
    let mut sides = vec![spawn_side(INITIATOR, initiator_channel)];
    if !options.same_process {
        sides.push(spawn_side(RESPONDER, responder_channel));
    }

    let is_expected = |status: ExitStatus| {
        status.success()
            || case.has_precondition(Precondition::Kill) && status.signal() == Some(libc::SIGKILL)
    };
    let mut deadline = Instant::now() + 4 * options.timeout();
    let mut statuses = vec![None; sides.len()];
    while statuses.contains(&None) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
        statuses = sides.iter_mut().map(|(_, process)| process.try_wait()).collect();
        if statuses.iter().flatten().any(|status| !is_expected(*status)) {
            deadline = deadline.min(Instant::now() + GRACE_PERIOD);
        }
    }

    let mut report = String::new();
    for ((side_name, process), status) in std::iter::zip(&sides, &statuses) {
        let status = status.map_or("timed out".into(), |status| status.to_string());
        report += &format!("{side_name}: {status}\n{}", process.read_output());
    }
    if options.harness.nocapture {
        eprint!("{report}");
    }
    let passed = statuses.iter().all(|status| status.is_some_and(is_expected))
        && statuses.iter().flatten().any(ExitStatus::success);
    if passed { Ok(()) } else { Err(report.into()) }
}

/// Runs one side of a case in a process that [`run_case`] started, or both sides under `--same-process`.
///
/// `role` is the side's name, the transport and the case's name, separated by spaces.
pub fn run_side(role: &str, options: &Options) {
    let [side_name, transport, case_name] = role.split(' ').collect::<Vec<_>>().try_into().unwrap();
    let (_, case, memory_type) = list_cases().find(|(name, ..)| name == case_name).unwrap();
    let run = |is_initiator, control| {
        let mut side = Side::new(is_initiator, control, transport, memory_type, options);
        (case.run)(&mut side);
        side.finish();
    };
    let control = ControlChannel::from_stdin();
    if options.same_process {
        let (initiator_channel, responder_channel) = ControlChannel::pair();
        std::thread::scope(|scope| {
            scope.spawn(|| run(false, responder_channel));
            run(true, initiator_channel);
        });
    } else {
        run(side_name == INITIATOR, control);
    }
}
