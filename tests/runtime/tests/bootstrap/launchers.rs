//! Processes that get their rank and job id from a launcher's variables.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use uct_test_support::{Requirement, assert_contains, run_isolated, skip};

use crate::fixture::{RANK_PROGRAM, collect_outputs, create_command};

const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID={job} SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2";
const TORCH: &str = "RANK={rank} WORLD_SIZE=2 MASTER_PORT=29500";

/// Returns a command for `program` whose default rendezvous files are under `directory`.
fn create_launched_command(program: &str, directory: &Path) -> Command {
    let mut command = create_command(program);
    command.env("HOME", directory).env("TMPDIR", directory).env("UCT_BOOTSTRAP_TIMEOUT", "60s");
    command.current_dir(directory);
    command
}

/// Starts a rank under a wrapper script, with `variables` after substituting `{job}` and `{rank}`.
fn spawn_rank(directory: &Path, variables: &str, job: usize, rank: usize) -> Child {
    let variables =
        variables.replace("{job}", &job.to_string()).replace("{rank}", &rank.to_string());
    let mut command = create_launched_command("sh", directory);
    command.args(["-c", r#""$0"; exit $?"#, RANK_PROGRAM]);
    command.envs(variables.split(' ').filter_map(|pair| pair.split_once('='))).spawn().unwrap()
}

fn assert_no_file_remains(directory: &Path) {
    let files = Command::new("find").arg(directory).args(["-type", "f"]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&files.stdout), "");
}

fn check_two_jobs_stay_apart(variables: &str) {
    let directory = tempfile::tempdir().unwrap();
    let spawn = |(job, rank)| spawn_rank(directory.path(), variables, job, rank);
    check_ranks_stay_apart(variables, spawn);
    assert_no_file_remains(directory.path());
}

/// Starts rank 0 of one job and rank 1 of another, which must not form a world, and then their missing ranks. `spawn`
/// takes the job index and the rank.
fn check_ranks_stay_apart(description: &str, spawn: impl Fn((usize, usize)) -> Child + Copy) {
    let mut children = Vec::from([(0, 0), (1, 1)].map(spawn));
    std::thread::sleep(Duration::from_secs(1));
    assert!(
        children.iter_mut().all(|child| child.try_wait().unwrap().is_none()),
        "jobs mixed: {description}"
    );
    children.extend([(1, 0), (0, 1)].map(spawn));
    let outputs = collect_outputs(children);
    assert!(outputs[0].contains("ranks: 2") && outputs[2].contains("ranks: 2"), "{outputs:?}");
}

#[test]
fn concurrent_jobs_stay_apart_under_each_launcher() {
    for variables in [
        &format!("{SRUN} SLURM_STEP_NUM_NODES=2"),
        "TORCHELASTIC_RUN_ID=none RANK={rank} WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=2950{job}",
        "PMIX_NAMESPACE=prterun-a/b-{job}@1 OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2",
        "I_MPI_HYDRA_UUID={job} MPI_LOCALNRANKS=2 PMI_RANK={rank} PMI_SIZE=2",
        "PMI_JOBID={job} PMI_RANK={rank} PMI_SIZE=2",
        "PMIX_NAMESPACE={job} PMIX_RANK={rank} UCT_SIZE=2",
        "PALS_APID={job} PALS_RANKID={rank} PMI_SIZE=2",
    ] {
        check_two_jobs_stay_apart(variables);
    }
}

#[test]
fn jobs_with_one_master_port_stay_apart() {
    for variables in [
        format!("{TORCH} MASTER_ADDR=localhost {SRUN}"),
        format!("{TORCH} MASTER_ADDR=head {SRUN}"),
        format!("{TORCH} MASTER_ADDR=head TORCHELASTIC_RUN_ID=run{{job}}"),
        // One `srun` per node starts torchrun, so the step id differs within a job.
        format!(
            "{TORCH} MASTER_ADDR=head TORCHELASTIC_RUN_ID=none GROUP_WORLD_SIZE=2 SLURM_JOB_ID={{job}} \
             SLURM_JOB_NUM_NODES=2 SLURM_STEP_ID={{rank}} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"
        ),
    ] {
        check_two_jobs_stay_apart(&variables);
    }
}

/// Starts `program` as a rank of a job that only `MASTER_ADDR` and `MASTER_PORT` identify.
fn spawn_script_rank(directory: &Path, program: &Path, rank: usize, size: usize) -> Child {
    let mut command = create_launched_command(program.to_str().unwrap(), directory);
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
    command.env("MASTER_ADDR", "localhost").env("MASTER_PORT", "29500");
    command.stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn duplicate_rank_or_other_size_fails_jobs_with_one_master_address_and_port() {
    for (ranks, expected) in [
        (&[(0, 2), (0, 2)][..], "duplicate rank 0"),
        (&[(0, 3), (1, 3), (1, 3)], "duplicate rank 1"),
        (&[(0, 2), (1, 3)], "size mismatch"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let spawn = |&(rank, size)| {
            spawn_script_rank(directory.path(), Path::new(RANK_PROGRAM), rank, size)
        };
        for child in Vec::from_iter(ranks.iter().map(spawn)) {
            let output = child.wait_with_output().unwrap();
            assert!(!output.status.success());
            assert_contains(String::from_utf8_lossy(&output.stderr), &[expected]);
        }
    }
}

#[test]
fn jobs_with_one_explicit_file_or_id_stay_apart() {
    run_isolated(|| {
        check_two_jobs_stay_apart(&format!("{SRUN} UCT_BOOTSTRAP_FILE=job"));
        check_two_jobs_stay_apart(&format!("{SRUN} UCT_BOOTSTRAP_ID=secret@127.0.0.1:5000"));
    });
}

#[test]
fn incomplete_job_does_not_block_another_with_the_same_file() {
    let (directory, variables) =
        (tempfile::tempdir().unwrap(), format!("{SRUN} UCT_BOOTSTRAP_FILE=job"));
    let spawn = |job, rank| spawn_rank(directory.path(), &variables, job, rank);
    let waiting_rank = spawn(0, 0);
    uct_test_support::wait_until("the first job's file", || directory.path().join("job").exists());
    collect_outputs(vec![spawn(1, 0), spawn(1, 1)]);
    collect_outputs(vec![waiting_rank, spawn(0, 1)]);
}

#[test]
fn generic_pmi_and_srun_with_world_size_form_a_world() {
    for variables in
        ["PMI_RANK={rank} PMI_SIZE=2 UCT_BOOTSTRAP_FILE=job", &format!("{SRUN} WORLD_SIZE=2")]
    {
        let directory = tempfile::tempdir().unwrap();
        let outputs = collect_outputs(
            [0, 1].map(|rank| spawn_rank(directory.path(), variables, 0, rank)).into(),
        );
        assert_contains(&outputs[0], &["ranks: 2"]);
    }
}

#[test]
fn rank_without_a_size_is_an_error() {
    let mut command = create_command(RANK_PROGRAM);
    let output = command.env("PALS_RANKID", "0").stderr(Stdio::piped()).output().unwrap();
    assert!(!output.status.success());
    assert_contains(String::from_utf8_lossy(&output.stderr), &["pals", "UCT_SIZE"]);
}

#[test]
fn hydra_job_is_identified_through_wrapper_scripts() {
    let directory = tempfile::tempdir().unwrap();
    let create_rank = |rank: usize, local_size: &str| {
        let mut command = create_launched_command("sh", directory.path());
        command
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", "2")
            .env("MPI_LOCALNRANKS", local_size);
        command.args(["-c", r#"sh -c '"$0"; exit $?' "$0"; exit $?"#, RANK_PROGRAM]);
        command
    };
    // On two nodes, each rank descends from its own proxy, for which the outer shell is a mock.
    let ranks = [0, 1].map(|rank| {
        create_rank(rank, "1")
            .arg0("/opt/hydra_pmi_proxy")
            .args(["--control-port", "head:4711"])
            .spawn()
            .unwrap()
    });
    assert_contains(&collect_outputs(ranks.into())[0], &["ranks: 2"]);
    // On one node, the process that created the PMI sockets identifies the job.
    let ranks = [0, 1].map(|rank| {
        let (_server_socket, client_socket) = UnixStream::pair().unwrap();
        create_rank(rank, "2")
            .env("PMI_FD", "0")
            .stdin(OwnedFd::from(client_socket))
            .spawn()
            .unwrap()
    });
    assert_contains(&collect_outputs(ranks.into())[0], &["ranks: 2"]);
}

#[test]
fn world_size_comes_from_a_real_pmix_server() {
    if Command::new("mpirun.openmpi").arg("--version").output().is_err() {
        return skip(
            Requirement::Software,
            "world_size_comes_from_a_real_pmix_server",
            "needs mpirun.openmpi",
        );
    }
    let directory = tempfile::tempdir().unwrap();
    let mut command = create_launched_command("mpirun.openmpi", directory.path());
    command.args("--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3".split(' '));
    // Without Open MPI's own variables, the ranks see what any PMIx launcher provides.
    command.args(["env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_SIZE", RANK_PROGRAM]);
    assert_contains(&collect_outputs(vec![command.spawn().unwrap()])[0], &["ranks: 3"]);
}

#[test]
fn many_ranks_exchange_a_message_between_every_pair() {
    let launcher = create_command(RANK_PROGRAM).arg("32").spawn().unwrap();
    assert_contains(&collect_outputs(vec![launcher])[0], &["ranks: 32", "all pairs"]);
}
