//! Launcher detection from sets of environment variables.

use super::*;

const BATCH: &str = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0";
const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 \
                    SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=2";
const ONE_TASK_SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 \
                             SLURM_STEP_NUM_NODES=1";
const SLURM_PMI: &str = "PMI_RANK=5 PMI_SIZE=8";
const SCRIPT: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=9 WORLD_SIZE=16 LOCAL_RANK=3 GROUP_WORLD_SIZE=2 \
                        LOCAL_WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=99 PMIX_RANK=2 \
                        OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=4 \
                        OMPI_MCA_orte_precondition_transports=4000";
const HYDRA: &str = "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALNRANKS=3 MPI_LOCALRANKID=0";
const PALS: &str = "PALS_RANKID=4 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=3 PALS_APID=f00d";
const FLUX: &str =
    "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=3 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=1 FLUX_JOB_ID=f2x";

/// Detects the launcher from `layers` of variables, of which later ones override earlier ones.
fn detect_with_size(layers: &[&str], size_setting: Option<usize>) -> Result<Launch> {
    let read_variable = |name: &str| {
        let mut pairs = layers.iter().rev().flat_map(|layer| layer.split(' '));
        pairs.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
    };
    Launch::from_launcher(Environment(&read_variable), size_setting)
}

fn detect(layers: &[&str]) -> Result<Launch> {
    detect_with_size(layers, None)
}

fn are_different_jobs(first: &[&str], second: &[&str]) -> bool {
    let [first, second] = [first, second].map(|layers| detect(layers).unwrap().job_id);
    assert!(first.conflicts_with(&second) || first.file_name() == second.file_name());
    first.conflicts_with(&second)
}

#[test]
fn innermost_complete_launcher_is_selected() {
    let torchrun_job = Some("torchrun-head-29500-none");
    for (layers, expected, file_name) in [
        (&[][..], (0, 1, Some(0), false), None),
        (&[BATCH], (0, 1, Some(0), false), None),
        (&[BATCH, "SLURM_STEP_ID=4294967290"], (0, 1, Some(0), false), None),
        (&[BATCH, SRUN], (5, 8, Some(1), false), Some("srun-7-2")),
        (&[SRUN, SLURM_PMI], (5, 8, Some(1), false), Some("pmi-7-2")),
        (
            &[SRUN, "PMIX_RANK=5 PMIX_NAMESPACE=slurm.pmix.7.2"],
            (5, 8, Some(1), false),
            Some("srun-7-2"),
        ),
        (&[SRUN, TORCHRUN], (9, 16, Some(3), false), torchrun_job),
        (&[OPEN_MPI, TORCHRUN], (9, 16, Some(3), false), torchrun_job),
        (&[SRUN, SCRIPT], (1, 2, None, false), Some("torchrun-head-29500")),
        (&[SRUN, "RANK=5 WORLD_SIZE=8"], (5, 8, Some(1), false), Some("torchrun-7-2")),
        (&[SRUN, SCRIPT, OPEN_MPI], (2, 4, Some(2), true), Some("mpirun-99-4000")),
        (&[SRUN, HYDRA], (3, 6, Some(0), false), Some("mpiexec-7-2")),
        (&[HYDRA], (3, 6, Some(0), false), None),
        (&[HYDRA, "I_MPI_HYDRA_UUID=9d26"], (3, 6, Some(0), false), Some("mpiexec-9d26")),
        (&[PALS, "PMI_SIZE=6"], (4, 6, Some(1), false), Some("pals-f00d")),
        (&[PALS, "WORLD_SIZE=6"], (4, 6, Some(1), false), Some("pals-f00d")),
        (&[SRUN, FLUX], (1, 3, Some(1), true), Some("flux-f2x")),
        (&["PMI_RANK=1 PMI_SIZE=2"], (1, 2, None, false), None),
        (&["WORLD_SIZE=1"], (0, 1, None, false), None),
    ] {
        let launch = detect(layers).unwrap();
        let actual = (launch.rank, launch.size, launch.local_rank, launch.is_single_node);
        assert_eq!((actual, launch.job_id.file_name()), (expected, file_name), "{layers:?}");
    }
    assert_eq!(detect(&[SRUN, SLURM_PMI]).unwrap().launcher, Some("srun"));
}

#[test]
fn incomplete_variables_do_not_hide_a_complete_launcher() {
    for incomplete in [
        "WORLD_SIZE=8",
        "WORLD_SIZE=1",
        "WORLD_SIZE=$N RANK=0",
        "RANK=3",
        "TORCHELASTIC_RUN_ID=none",
        "OMPI_COMM_WORLD_SIZE=3",
        "MPI_LOCALNRANKS=2",
        "PMIX_RANK=5",
    ] {
        let launch = detect(&[SRUN, incomplete]).unwrap();
        assert_eq!(
            (launch.launcher, launch.rank, launch.size),
            (Some("srun"), 5, 8),
            "{incomplete}"
        );
    }
}

#[test]
fn launched_process_is_never_rank_0_of_1_by_default() {
    for (variables, missing) in [
        ("WORLD_SIZE=2", "RANK "),
        ("RANK=0", "WORLD_SIZE "),
        ("PMI_RANK=0", "PMI_SIZE "),
        ("PMI_ID=0 PMI_PORT=node:1", "PMI_SIZE "),
        ("PMIX_RANK=0", "PMIX_SIZE "),
        (PALS, "PMI_SIZE "),
    ] {
        for outer in ["", BATCH, ONE_TASK_SRUN] {
            let error = detect(&[outer, variables]).unwrap_err().to_string();
            assert!(error.starts_with(missing) && error.contains("UCT_SIZE"), "{error}");
        }
    }
}

#[test]
fn size_setting_completes_a_launcher_without_a_size() {
    let launch = detect_with_size(&[PALS], Some(6)).unwrap();
    assert_eq!((launch.rank, launch.size, launch.job_id.file_name()), (4, 6, Some("pals-f00d")));
}

#[test]
fn malformed_variable_is_named() {
    let error = detect(&[TORCHRUN, "LOCAL_RANK=-1"]).unwrap_err().to_string();
    assert_eq!(error, "LOCAL_RANK (from torchrun): `-1` is not a number");
}

#[test]
fn job_id_includes_only_launchers_that_span_the_world() {
    // One `srun` per node gives each agent its own step.
    let node = [ONE_TASK_SRUN, TORCHRUN, "SLURM_JOB_NUM_NODES=2"];
    assert!(!are_different_jobs(&node, &[&node[..], &["SLURM_STEP_ID=3"]].concat()));
    assert!(are_different_jobs(&node, &[&node[..], &["SLURM_JOB_ID=8"]].concat()));
    // One Slurm job per node gives each agent its own job id.
    let job = [BATCH, TORCHRUN, "SLURM_JOB_NUM_NODES=1"];
    assert!(!are_different_jobs(&job, &[&job[..], &["SLURM_JOB_ID=8"]].concat()));
    // One step starts all agents.
    let step = [SRUN, TORCHRUN, "SLURM_STEP_NUM_TASKS=2"];
    assert!(are_different_jobs(&step, &[&step[..], &["SLURM_STEP_ID=3"]].concat()));
    // An agent that `ssh` started has no Slurm variables.
    assert!(!are_different_jobs(&step, &[TORCHRUN]));
    assert!(are_different_jobs(&[TORCHRUN], &[TORCHRUN, "TORCHELASTIC_RUN_ID=other"]));
    assert!(are_different_jobs(&[SCRIPT], &[SCRIPT, "MASTER_ADDR=other"]));
}

#[test]
fn aliases_of_the_master_address_do_not_conflict() {
    let job_id = detect(&[SCRIPT]).unwrap().job_id;
    for alias in ["MASTER_ADDR=localhost", "MASTER_ADDR=10.0.0.1"] {
        assert!(!job_id.conflicts_with(&detect(&[SCRIPT, alias]).unwrap().job_id));
    }
}
