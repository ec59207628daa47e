//! The environment variables of each supported launcher.

use std::net::IpAddr;

use ucs::{Error, ErrorKind, Result};

use super::{hydra, pmix};

/// Slurm reserves the step ids from this value upwards for the batch, extern and interactive steps.
const FIRST_RESERVED_SLURM_STEP: usize = 0xffff_fff0;

/// Reads environment variables. An empty variable counts as unset.
#[derive(Clone, Copy)]
pub struct Environment<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    pub fn get(self, name: &str) -> Option<String> {
        self.0(name)
    }

    pub fn get_number(self, name: &str) -> Option<usize> {
        self.get(name)?.parse().ok()
    }

    fn has_any(self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get(name).is_some())
    }

    /// Returns the name and value of each variable in `names` that is set.
    pub fn get_pairs(self, names: &[&str]) -> Vec<(String, String)> {
        names.iter().filter_map(|&name| Some((name.into(), self.get(name)?))).collect()
    }
}

/// The launchers that need special handling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// PyTorch's elastic agent.
    Torchrun,
    /// A script or Kubernetes operator that sets torchrun's variables.
    Script,
    /// MPICH's and Intel MPI's process manager.
    Hydra,
    /// A process management interface that several launchers implement.
    Protocol,
    /// A launcher that needs none.
    Other,
}

/// The variables of one launcher. In each list, the first variable that is set applies.
struct Launcher {
    name: &'static str,
    family: Family,
    /// Returns whether this launcher started the process or one of its ancestors.
    is_present: fn(Environment<'_>) -> bool,
    rank: &'static [&'static str],
    size: &'static [&'static str],
    local_rank: &'static [&'static str],
    local_size: &'static [&'static str],
    node_count: &'static [&'static str],
    /// The variables that together identify one launch. All of them apply.
    job_id: &'static [&'static str],
}

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    family: Family::Torchrun,
    is_present: |environment| environment.has_any(&["TORCHELASTIC_RUN_ID"]),
    rank: &["RANK"],
    size: &["WORLD_SIZE"],
    local_rank: &["LOCAL_RANK"],
    local_size: &["LOCAL_WORLD_SIZE"],
    node_count: &["GROUP_WORLD_SIZE"],
    job_id: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"],
};

const PMIX: Launcher = Launcher {
    name: "pmix",
    family: Family::Protocol,
    // Slurm's own variables describe the tasks of `srun --mpi=pmix`.
    is_present: |environment| {
        environment.has_any(&["PMIX_RANK"])
            && !(environment.has_any(&["SLURM_STEP_NUM_TASKS"])
                && environment.get("PMIX_NAMESPACE").is_some_and(|n| n.starts_with("slurm.pmix.")))
    },
    rank: &["PMIX_RANK"],
    // The PMIx library does not set these three, but some site wrappers do.
    size: &["PMIX_SIZE"],
    local_rank: &["PMIX_LOCAL_RANK"],
    local_size: &["PMIX_LOCAL_SIZE"],
    node_count: &[],
    job_id: &["PMIX_NAMESPACE"],
};

/// Ordered from the launcher that is usually innermost to the one that is usually outermost.
const LAUNCHERS: [Launcher; 10] = [
    TORCHRUN,
    Launcher {
        name: "mpirun",
        family: Family::Other,
        is_present: |env| env.has_any(&["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]),
        rank: &["OMPI_COMM_WORLD_RANK"],
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        node_count: &[],
        // Open MPI 4 derives the namespace from a 16-bit hash, so its random transport key is needed too.
        job_id: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Launcher {
        name: "mpiexec",
        family: Family::Hydra,
        is_present: |environment| environment.has_any(&["MPI_LOCALNRANKS"]),
        rank: &["PMI_RANK", "PMI_ID"],
        size: &["PMI_SIZE"],
        local_rank: &["MPI_LOCALRANKID"],
        local_size: &["MPI_LOCALNRANKS"],
        node_count: &[],
        job_id: &["I_MPI_HYDRA_UUID"],
    },
    Launcher {
        family: Family::Script,
        is_present: |environment| {
            !(TORCHRUN.is_present)(environment)
                && (environment.has_any(&["WORLD_SIZE"])
                    || environment.get_number("RANK").is_some())
        },
        ..TORCHRUN
    },
    Launcher {
        name: "pals",
        family: Family::Other,
        is_present: |environment| environment.has_any(&["PALS_RANKID"]),
        rank: &["PALS_RANKID"],
        // PALS has no size variable of its own. With `--pmi=pmix` the size comes from the PMIx server.
        size: &["PMI_SIZE"],
        local_rank: &["PALS_LOCAL_RANKID"],
        local_size: &["PALS_LOCAL_SIZE"],
        node_count: &[],
        job_id: &["PALS_APID"],
    },
    Launcher {
        name: "flux",
        family: Family::Other,
        is_present: |environment| environment.has_any(&["FLUX_TASK_RANK"]),
        rank: &["FLUX_TASK_RANK"],
        size: &["FLUX_JOB_SIZE"],
        local_rank: &["FLUX_TASK_LOCAL_ID"],
        local_size: &[],
        node_count: &["FLUX_JOB_NNODES"],
        job_id: &["FLUX_JOB_ID"],
    },
    Launcher {
        name: "mpirun_rsh",
        family: Family::Other,
        is_present: |environment| environment.has_any(&["MV2_COMM_WORLD_RANK"]),
        rank: &["MV2_COMM_WORLD_RANK"],
        size: &["MV2_COMM_WORLD_SIZE"],
        local_rank: &["MV2_COMM_WORLD_LOCAL_RANK"],
        local_size: &["MV2_COMM_WORLD_LOCAL_SIZE"],
        node_count: &[],
        job_id: &[],
    },
    Launcher {
        name: "pmi",
        family: Family::Protocol,
        is_present: |environment| environment.has_any(&["PMI_RANK", "PMI_ID", "PMI_SIZE"]),
        rank: &["PMI_RANK", "PMI_ID"],
        size: &["PMI_SIZE"],
        local_rank: &["PMI_LOCAL_RANK"],
        local_size: &["PMI_LOCAL_SIZE"],
        node_count: &[],
        job_id: &["PMI_JOBID"],
    },
    PMIX,
    Launcher {
        name: "srun",
        family: Family::Other,
        // A batch script has `SLURM_PROCID=0` and `SLURM_NTASKS` too, although it runs alone.
        is_present: |environment| {
            environment.has_any(&["SLURM_STEP_NUM_TASKS"])
                || environment.get_number("SLURM_PROCID").is_some_and(|rank| rank > 0)
                || environment
                    .get_number("SLURM_STEP_ID")
                    .is_some_and(|id| id < FIRST_RESERVED_SLURM_STEP)
        },
        rank: &["SLURM_PROCID"],
        size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: &["SLURM_LOCALID"],
        local_size: &[],
        node_count: &["SLURM_STEP_NUM_NODES"],
        job_id: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// The values that one detected launcher gives. An unset or malformed variable is an error that names it.
pub struct Candidate {
    pub name: &'static str,
    pub family: Family,
    pub rank: Result<usize>,
    pub size: Result<usize>,
    pub local_rank: Result<Option<usize>>,
    pub local_size: Option<usize>,
    /// The number of nodes. For torchrun it is the number of agents.
    pub node_count: Option<usize>,
    /// The names and values that identify this launch.
    pub job_id: Vec<(String, String)>,
    has_loopback_master: bool,
}

impl Candidate {
    pub fn is_single_node(&self, size: usize) -> bool {
        self.local_size == Some(size) || self.node_count == Some(1) || self.has_loopback_master
    }

    pub fn uses_torch_variables(&self) -> bool {
        matches!(self.family, Family::Torchrun | Family::Script)
    }

    fn is_complete(&self) -> bool {
        self.rank.is_ok() && self.size.is_ok()
    }

    fn complete_from_pmix_server(&mut self) {
        match pmix::query_job_info() {
            Ok(info) => {
                self.size = Ok(info.size);
                self.local_size = info.local_size;
                self.local_rank = Ok(info.local_rank);
            }
            Err(error) => self.size = Err(error.with_hint("set UCT_SIZE to the number of ranks")),
        }
    }
}

/// Returns the launchers whose variables are set, innermost first.
pub fn detect_candidates(environment: Environment<'_>) -> Vec<Candidate> {
    let mut candidates: Vec<Candidate> = Vec::new();
    for launcher in LAUNCHERS.iter().filter(|launcher| (launcher.is_present)(environment)) {
        let mut candidate = launcher.read_variables(environment);
        if launcher.family == Family::Hydra && candidate.job_id.is_empty() {
            candidate.job_id.extend(hydra::find_control_address());
        }
        // Connecting to the PMIx server is visible to the launcher, so it is the last resort.
        if launcher.name == PMIX.name
            && candidate.size.is_err()
            && !candidates.iter().any(Candidate::is_complete)
            && environment.has_any(pmix::SERVER_VARIABLES)
        {
            candidate.complete_from_pmix_server();
        }
        candidates.push(candidate);
    }
    candidates
}

/// Returns whether `host` is `localhost` or a loopback address.
pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Launcher {
    fn read_variables(&self, environment: Environment<'_>) -> Candidate {
        let create_error = |name: &str, reason: String| {
            Error::new(ErrorKind::Setting, format_args!("{name} (from {})", self.name), reason)
        };
        let read_optional = |names: &[&str]| -> Result<Option<usize>> {
            let Some((name, value)) = environment.get_pairs(names).into_iter().next() else {
                return Ok(None);
            };
            let reason = format!("`{value}` is not a number");
            value.parse().map(Some).map_err(|_| create_error(&name, reason))
        };
        let read_required = |names: &[&str], hint: &str| {
            let reason = "not set, although other variables of this launcher are";
            read_optional(names)?
                .ok_or_else(|| create_error(names[0], reason.into()).with_hint(hint))
        };
        Candidate {
            name: self.name,
            family: self.family,
            rank: read_required(self.rank, "set it, or set UCT_RANK and UCT_SIZE"),
            size: read_required(self.size, "set UCT_SIZE to the number of ranks"),
            local_rank: read_optional(self.local_rank),
            local_size: read_optional(self.local_size).ok().flatten(),
            node_count: read_optional(self.node_count).ok().flatten(),
            job_id: environment.get_pairs(self.job_id),
            has_loopback_master: self.job_id.contains(&"MASTER_ADDR")
                && environment.get("MASTER_ADDR").is_some_and(|host| is_loopback(&host)),
        }
    }
}
