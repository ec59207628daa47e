//! The options that set the mock HCA's capabilities and inject faults. They are the comma-separated
//! `name=value` pairs of the `CONNECTX` variable, which `docs/mlx5.md` lists.

use std::path::PathBuf;
use std::sync::OnceLock;

#[derive(Clone, Copy, PartialEq)]
pub enum LinkLayer {
    InfiniBand,
    Ethernet,
}

/// The atomic operations that the HCA supports. Each level includes the previous one.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum AtomicSupport {
    None,
    Standard,
    Masked,
}

/// The HCA capabilities and the injected faults of this process.
pub struct Switches {
    /// `CONNECTX_DIR`: the directory of the sockets and lock files that a run's processes share.
    pub run_directory: PathBuf,
    /// `cards`: the link layer of each single-port HCA.
    pub link_layers: Vec<LinkLayer>,
    pub devx: bool,
    pub dc: bool,
    pub atomics: AtomicSupport,
    pub blueflame: bool,
    pub compact_av: bool,
    pub dmabuf: bool,
    /// `ordering`: the highest supported `dp_ordering` level. Out-of-order data placement applies
    /// to no operation at 0, to RDMA reads and writes at 1, and to all operations at 2.
    pub max_dp_ordering: u8,
    /// `force_ordering`: whether the HCA has the `dp_ordering_force` capability.
    pub dp_ordering_force: bool,
    /// `ar_sls`: the service levels with adaptive routing, or `None` if the HCA cannot report them.
    pub ooo_sl_mask: Option<u16>,
    /// `reorder`: the seed of out-of-order placement. With `None`, data is placed in order.
    pub reorder_seed: Option<u64>,
    /// `refuse`: the opcode of a command that fails once, and how many times it succeeds first.
    pub command_fault: Option<(u16, u64)>,
    /// `syndrome`: the syndrome with which one WQE fails, and how many WQEs precede that WQE.
    pub wqe_fault: Option<(u8, u64)>,
    /// `trace`: the file to which commands and WQEs are appended.
    pub trace_path: Option<PathBuf>,
}

/// Returns the switches, which are read from the environment on the first call.
pub fn get_switches() -> &'static Switches {
    static SWITCHES: OnceLock<Switches> = OnceLock::new();
    SWITCHES.get_or_init(|| {
        let Some(run_directory) = std::env::var_os("CONNECTX_DIR") else {
            violation!("CONNECTX_DIR is not set: start the program with tests/with-model")
        };
        let mut switches = Switches {
            run_directory: run_directory.into(),
            link_layers: vec![LinkLayer::InfiniBand],
            devx: true,
            dc: true,
            atomics: AtomicSupport::Masked,
            blueflame: true,
            compact_av: true,
            dmabuf: false,
            max_dp_ordering: 1,
            dp_ordering_force: true,
            ooo_sl_mask: Some(0b100),
            reorder_seed: None,
            command_fault: None,
            wqe_fault: None,
            trace_path: None,
        };
        let assignments = std::env::var("CONNECTX").unwrap_or_default();
        for assignment in assignments.split(',').filter(|assignment| !assignment.is_empty()) {
            let is_valid = switches.apply_assignment(assignment).is_some();
            require!(is_valid, "invalid switch in CONNECTX: `{assignment}`");
        }
        switches
    })
}

impl Switches {
    /// Applies one `name=value` pair. Returns `None` if the name or the value is invalid.
    fn apply_assignment(&mut self, assignment: &str) -> Option<()> {
        let (name, value) = assignment.split_once('=')?;
        let parse_bool = || parse_keyword(value, &[("yes", true), ("no", false)]);
        match name {
            "cards" => {
                let keywords = [("ib", LinkLayer::InfiniBand), ("roce", LinkLayer::Ethernet)];
                let link_layers = value.split('+').map(|text| parse_keyword(text, &keywords));
                self.link_layers = link_layers.collect::<Option<_>>()?;
            }
            "atomics" => {
                let keywords = [
                    ("no", AtomicSupport::None),
                    ("standard", AtomicSupport::Standard),
                    ("masked", AtomicSupport::Masked),
                ];
                self.atomics = parse_keyword(value, &keywords)?;
            }
            "devx" => self.devx = parse_bool()?,
            "dc" => self.dc = parse_bool()?,
            "blueflame" => self.blueflame = parse_bool()?,
            "compact_av" => self.compact_av = parse_bool()?,
            "dmabuf" => self.dmabuf = parse_bool()?,
            "ordering" => self.max_dp_ordering = parse_number(value).filter(|level| *level <= 2)?,
            "force_ordering" => self.dp_ordering_force = parse_bool()?,
            "ar_sls" if value == "unknown" => self.ooo_sl_mask = None,
            "ar_sls" => self.ooo_sl_mask = Some(parse_number(value)?),
            "reorder" => self.reorder_seed = Some(parse_number(value)?),
            "refuse" => self.command_fault = Some(parse_fault(value)?),
            "syndrome" => self.wqe_fault = Some(parse_fault(value)?),
            "trace" => self.trace_path = Some(value.into()),
            _ => return None,
        }
        Some(())
    }
}

fn parse_keyword<T: Copy>(text: &str, keywords: &[(&str, T)]) -> Option<T> {
    keywords.iter().find(|(keyword, _)| *keyword == text).map(|(_, value)| *value)
}

/// Parses a decimal number, or a hexadecimal one with the prefix `0x`.
fn parse_number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let value = text.strip_prefix("0x").map_or(text.parse(), |hex| u64::from_str_radix(hex, 16));
    value.ok()?.try_into().ok()
}

/// Parses `CODE` or `CODE@SKIP_COUNT`. The default skip count is 0.
fn parse_fault<T: TryFrom<u64>>(text: &str) -> Option<(T, u64)> {
    let (code, skip_count) = text.split_once('@').unwrap_or((text, "0"));
    Some((parse_number(code)?, parse_number(skip_count)?))
}
