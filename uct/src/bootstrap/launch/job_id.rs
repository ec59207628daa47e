//! The identifiers that keep the ranks of concurrent jobs apart.
//!
//! One launcher's identifier is not always unique: two jobs may use the same `MASTER_ADDR` and `MASTER_PORT`. A job id
//! therefore also holds the identifiers of each outer launcher or scheduler that spans the whole world. An outer
//! launcher that started only some of the ranks, such as one `srun` per node, is left out.

use std::fmt::{self, Display};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::hydra;
use super::launchers::{Candidate, Environment, Family, is_loopback};

/// File systems limit a file name to 255 bytes, and a prefix and a suffix are added to this part.
const MAX_NAME_LEN: usize = 200;

/// The identifiers of a job, as pairs of a variable name and its value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobId {
    identifiers: Vec<(String, String)>,
    /// The name of the default rendezvous file, built from identifiers that every rank is certain to have.
    file_name: Option<String>,
}

impl JobId {
    /// Builds the id of the job that `selected` launched with `size` ranks. `candidates` are all detected launchers.
    pub(super) fn detect(
        environment: Environment<'_>,
        candidates: &[Candidate],
        selected: &Candidate,
        size: usize,
        is_single_node: bool,
    ) -> Self {
        let has_master = environment.get_pairs(&["MASTER_ADDR", "MASTER_PORT"]).len() == 2;
        let mut identifiers = selected.job_id.clone();
        // Without a master address, torchrun's variables do not identify a launch.
        let mut is_unique =
            if selected.uses_torch_variables() { has_master } else { !identifiers.is_empty() };
        let mut common_count = identifiers.len();
        if selected.uses_torch_variables() || !is_unique {
            // An outer launcher spans the world if it started every rank, or every torchrun agent.
            let agent_count = selected.node_count.filter(|_| selected.family == Family::Torchrun);
            let spans_world = |outer: &&Candidate| {
                !outer.uses_torch_variables()
                    && outer.size.as_ref().is_ok_and(|&n| n == size || Some(n) == agent_count)
            };
            let mut outer: Vec<_> =
                candidates.iter().filter(spans_world).flat_map(|c| c.job_id.clone()).collect();
            if outer.is_empty() && !is_unique {
                outer = find_fallback_identifiers(environment, selected, is_single_node);
            }
            if !is_unique {
                is_unique = !outer.is_empty();
                common_count += outer.len();
            }
            identifiers.extend(outer);
        }
        if selected.uses_torch_variables() {
            let allocation = read_allocation_identifiers(environment, selected, size);
            let is_new = |pair: &(String, String)| !identifiers.contains(pair);
            identifiers.extend(allocation.into_iter().filter(is_new).collect::<Vec<_>>());
        }
        // A rank on another node may lack the outer variables, for example if `ssh` started it.
        let common = if is_single_node { &identifiers } else { &identifiers[..common_count] };
        let file_name = is_unique.then(|| format_file_name(selected.name, common));
        Self { identifiers, file_name }
    }

    /// Returns the name of the job's default rendezvous file, or `None` if no launcher identifies the job.
    pub fn file_name(&self) -> Option<&str> {
        self.file_name.as_deref()
    }

    /// Returns a file name suffix that depends on every identifier, or `None` if there is no identifier.
    pub fn file_suffix(&self) -> Option<String> {
        // FNV-1a gives the same hash in every build, which the standard library's hasher does not promise.
        let hash = self.to_string().bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        });
        (!self.identifiers.is_empty()).then(|| format!(".{hash:016x}"))
    }

    /// Returns whether an identifier that both ids have shows that they belong to different jobs.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.identifiers.iter().any(|(name, value)| {
            other.identifiers.iter().any(|(other_name, other_value)| {
                name == other_name
                    && value != other_value
                    && (name != "MASTER_ADDR" || are_comparable_hosts(value, other_value))
            })
        })
    }
}

impl Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.identifiers.iter().map(|(name, value)| format!("{name}={value}"));
        f.write_str(&pairs.collect::<Vec<_>>().join(" "))
    }
}

/// The nodes of one job may name the master differently: as `localhost`, by host name or by IP address.
fn are_comparable_hosts(first: &str, second: &str) -> bool {
    let is_address = |host: &str| host.parse::<IpAddr>().is_ok();
    !is_loopback(first) && !is_loopback(second) && is_address(first) == is_address(second)
}

/// Identifies the job of a PMI launcher that provides no identifier.
fn find_fallback_identifiers(
    environment: Environment<'_>,
    selected: &Candidate,
    is_single_node: bool,
) -> Vec<(String, String)> {
    if is_single_node {
        return environment
            .get_number("PMI_FD")
            .and_then(hydra::find_pmi_server)
            .into_iter()
            .collect();
    }
    // Under Slurm, Hydra starts all of its proxies in one step.
    let step = environment.get_pairs(&["SLURM_JOB_ID", "SLURM_STEP_ID"]);
    if selected.family == Family::Hydra && step.len() == 2 { step } else { Vec::new() }
}

/// Returns the batch scheduler's job id, unless the world is known to have more nodes than that job's allocation.
fn read_allocation_identifiers(
    environment: Environment<'_>,
    selected: &Candidate,
    size: usize,
) -> Vec<(String, String)> {
    let has_other_nodes = selected.local_size.is_some_and(|local_size| local_size < size);
    let min_node_count = selected.node_count.unwrap_or(if has_other_nodes { 2 } else { 1 });
    if environment.get_number("SLURM_JOB_NUM_NODES").is_some_and(|count| count < min_node_count) {
        return Vec::new();
    }
    environment.get_pairs(&["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"])
}

/// Truncation and replaced characters can give two jobs one name. The check at join still keeps them apart.
fn format_file_name(launcher: &str, identifiers: &[(String, String)]) -> String {
    let values: Vec<_> = identifiers.iter().map(|(_, value)| value.as_str()).collect();
    let name = format!("{launcher}-{}", values.join("-"));
    let sanitize = |c: char| if c.is_ascii_alphanumeric() || c == '.' { c } else { '-' };
    name.chars().map(sanitize).take(MAX_NAME_LEN).collect()
}
