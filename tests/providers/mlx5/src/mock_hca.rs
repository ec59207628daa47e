//! Starts a process on the mock ConnectX HCA, and parses the trace of the commands and WQEs that the mock HCA received.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use uct_test_support::self_command;

const WITH_MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../with-model");

/// The configuration of the mock HCA, and of the process that runs on it.
#[derive(Clone, Default)]
pub struct MockHca {
    /// The value of `CONNECTX`.
    pub switches: String,
    /// Additional environment variables.
    pub variables: Vec<(&'static str, &'static str)>,
    /// Whether the mock HCA replaces only libibverbs, and provides no libmlx5.
    pub without_libmlx5: bool,
}

/// One firmware command or WQE in a trace.
pub struct TraceRecord {
    /// A command's name, such as `CREATE_QP`, or a WQE's QP type and opcode, such as `Dci.SEND`.
    pub name: String,
    /// The fields that are not zero.
    fields: BTreeMap<String, u128>,
}

/// The trace of a process that succeeded, or the exit status and standard error of one that failed.
type RunResult = Result<Vec<TraceRecord>, String>;

/// Returns the path of `file_name` in the directory of this program.
pub fn get_sibling_path(file_name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(file_name)
}

impl MockHca {
    pub fn new(switches: impl Into<String>) -> Self {
        Self { switches: switches.into(), ..Self::default() }
    }

    /// Runs this program in `role` on the mock HCA.
    pub fn run_role(&self, role: &str) -> RunResult {
        self.run_traced(self_command(&self.get_wrapper(), role))
    }

    /// Runs `program` on the mock HCA.
    pub fn run_program(&self, program: &Path, arguments: &[&str]) -> RunResult {
        let mut command = Command::new(WITH_MODEL);
        command.args(&self.get_wrapper()[1..]).arg(program).args(arguments);
        self.run_traced(command)
    }

    fn get_wrapper(&self) -> Vec<&str> {
        [WITH_MODEL]
            .into_iter()
            .chain(self.without_libmlx5.then_some("--without-libmlx5"))
            .collect()
    }

    fn run_traced(&self, mut command: Command) -> RunResult {
        let trace = tempfile::NamedTempFile::new().unwrap();
        command.envs(self.variables.iter().copied());
        command.env("CONNECTX", format!("{},trace={}", self.switches, trace.path().display()));
        let output = command.output().unwrap();
        if output.status.success() {
            Ok(parse_trace(trace.path()))
        } else {
            Err(format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stderr)))
        }
    }
}

impl TraceRecord {
    /// Returns the value of `field`, or 0 if the record does not list it.
    pub fn get(&self, field: &str) -> u128 {
        self.fields.get(field).copied().unwrap_or(0)
    }

    pub fn field_names(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }
}

fn parse_trace(path: &Path) -> Vec<TraceRecord> {
    let parse_field =
        |(name, hex): (&str, &str)| (name.to_owned(), u128::from_str_radix(hex, 16).unwrap());
    let parse_line = |line: &str| {
        let mut words = line.split(' ');
        let name = words.next().unwrap().to_owned();
        let fields = words.filter_map(|word| word.split_once("=0x")).map(parse_field).collect();
        TraceRecord { name, fields }
    };
    std::fs::read_to_string(path).unwrap().lines().map(parse_line).collect()
}

/// Returns all records that the running case has caused so far.
pub fn read_trace() -> Vec<TraceRecord> {
    let switches = std::env::var("CONNECTX").unwrap();
    let (_, path) = switches.split_once(",trace=").expect("the case runs on a traced mock HCA");
    parse_trace(path.as_ref())
}

/// Returns the records called `name` that the running case has caused so far.
pub fn find_records(name: &str) -> Vec<TraceRecord> {
    let mut records = read_trace();
    records.retain(|record| record.name == name);
    records
}

/// Sets the link state of the mock HCA's first port.
pub fn set_link_up(is_up: bool) {
    let path = Path::new(&std::env::var_os("CONNECTX_DIR").unwrap()).join("mlx5_0.down");
    if is_up { std::fs::remove_file(path) } else { std::fs::write(path, "") }.unwrap();
}
