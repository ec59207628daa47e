//! Compares uct's firmware commands and WQEs with UCX's for the same operations, field by field.

use std::collections::BTreeSet;
use std::path::Path;

use libtest_mimic::{Failed, Trial};
use uct_test_support::{Requirement, skip_trial};

use crate::mock_hca::{MockHca, TraceRecord, get_sibling_path};

/// The number of WQEs that the `operations` workload posts. They are the last WQEs of each trace.
const WQE_COUNT: usize = 18;

/// The fields that hold handles, addresses or random keys. Only whether they are zero is compared.
const HANDLE_FIELDS: [&str; 18] = [
    "cq_umem_id",
    "wq_umem_id",
    "dbr_umem_id",
    "dbr_addr",
    "uar_page",
    "pd",
    "cqn",
    "cqn_snd",
    "cqn_rcv",
    "srqn_xrqn",
    "srqn_rmpn_xrqn",
    "qpn",
    "remote_qpn",
    "dct",
    "dc_access_key",
    "dc_key",
    "remote_address",
    "rkey",
];

/// The expected differences: a substring of the record's name, the field, and the reason why uct differs from UCX.
const DIFFERENCES: &[(&str, &str, &str)] = &[
    ("CREATE_CQ", "log_cq_size", "uct has one CQ for sends and receives, and UCX has two"),
    ("CREATE_CQ", "oi", "uct updates the consumer index, so the HCA can detect a CQ overrun"),
    ("CREATE_RMP", "log_wq_sz", "the default SRQ has 512 buffers in uct, and 4,095 in UCX"),
    ("CREATE_RMP", "wq_type", "uct uses a linked-list SRQ on RC too, like libmlx5 and UCX's DC"),
    ("CREATE_QP", "cs_req", "no scatter-to-CQE, as the CPU cannot copy a response to GPU memory"),
    ("CREATE_QP", "log_sq_size", "uct's DCIs have the same depth as its RC QPs"),
    ("CREATE_QP", "user_index", "uct looks a DCI up by its QP number, as it does on RC"),
    ("INIT2RTR_QP", "next_rcv_psn", "a random initial PSN rejects an earlier connection's packets"),
    ("RTR2RTS_QP", "next_send_psn", "the initial PSN is random"),
    ("RTR2RTS_QP", "ack_timeout", "the default is 0.5 s in uct, and 1 s in UCX"),
    ("INIT2RTR_QP", "udp_sport", "a source port per connection spreads them over equal-cost paths"),
    ("SEND", "opcode", "uct sends the handler id and the credits as immediate data"),
    ("SEND", "immediate", "uct sends the handler id and the credits as immediate data"),
    ("SEND", "buffer_bytes", "UCX sends a 2-byte header in place of immediate data"),
    ("SEND", "inline_bytes", "UCX's header is inline, and so is uct's 8-byte DC endpoint id"),
    ("Dci.SEND", "segments", "uct's DC endpoint id takes an inline segment before the buffer"),
    ("SEND", "solicited", "uct arms the CQ for every completion, not only for solicited ones"),
    ("Dci.WRITE", "fence", "uct sets the fence bit after a fence even if the DCI is idle"),
    ("Dci", "rate_sl", "on RoCE uct keeps libmlx5's encoding, the priority shifted left by 1"),
    ("Dci", "global_and_flow", "on RoCE UCX sets a flow label, and uct leaves that to libmlx5"),
    ("Dci", "rlid", "on RoCE v2 this is the UDP source port, which derives from the flow label"),
];

/// Returns the comparison, which is skipped unless `tests/suites/mlx5` has built `ucx_driver` beside this program.
pub fn create_trial() -> Trial {
    const NAME: &str = "comparison::commands_and_wqes_match_ucx";
    let driver = get_sibling_path("ucx_driver");
    if driver.exists() {
        Trial::test(NAME, move || compare_all(&driver))
    } else {
        skip_trial(Requirement::Software, NAME, "needs ucx_driver, which is built against UCX 1.22")
    }
}

fn compare_all(driver: &Path) -> Result<(), Failed> {
    let (mut seen_differences, mut unexplained) = (BTreeSet::new(), Vec::new());
    for switches in ["cards=ib", "cards=ib,compact_av=no", "cards=roce"] {
        let variables = vec![
            ("UCT_IB_SL", "3"),
            ("UCX_IB_SL", "3"),
            ("UCT_IB_TRAFFIC_CLASS", "104"),
            ("UCX_IB_TRAFFIC_CLASS", "104"),
            ("UCT_IB_PCI_RELAXED_ORDERING", "no"),
            ("UCX_IB_PCI_RELAXED_ORDERING", "no"),
            ("UCX_IB_ROCE_REACHABILITY_MODE", "all"),
            ("UCX_MODULES", "ib,mlx5"),
        ];
        let mock_hca = MockHca { variables, ..MockHca::new(switches) };
        for transport in ["rc_mlx5", "dc_mlx5"] {
            let uct_trace = mock_hca
                .run_program(&std::env::current_exe()?, &["--drive", transport, "operations"])?;
            let ucx_trace = mock_hca.run_program(driver, &[transport, "operations"])?;
            for (uct, ucx) in pair_records(&uct_trace, &ucx_trace)? {
                for field in find_differing_fields(uct, ucx) {
                    let explains_difference =
                        |&(record, name, _): &(_, _, _)| uct.name.contains(record) && name == field;
                    match DIFFERENCES.iter().position(explains_difference) {
                        Some(index) => drop(seen_differences.insert(index)),
                        None => unexplained.push(format!(
                            "{switches} {transport}: {} has {field} {:#x}, and UCX's {} has {:#x}",
                            uct.name,
                            uct.get(field),
                            ucx.name,
                            ucx.get(field)
                        )),
                    }
                }
            }
        }
    }
    let unused =
        DIFFERENCES.iter().enumerate().filter(|(index, _)| !seen_differences.contains(index));
    unexplained.extend(
        unused.map(|(_, (record, field, _))| format!("{record} no longer differs in {field}")),
    );
    if unexplained.is_empty() { Ok(()) } else { Err(unexplained.join("\n").into()) }
}

/// Pairs the workload's WQEs in order, and each command of uct with UCX's last command of the same kind.
fn pair_records<'a>(
    uct: &'a [TraceRecord],
    ucx: &'a [TraceRecord],
) -> Result<Vec<(&'a TraceRecord, &'a TraceRecord)>, Failed> {
    let is_wqe = |record: &&TraceRecord| record.name.contains('.');
    let list_last_wqes =
        |trace: &'a [TraceRecord]| trace.iter().rev().filter(is_wqe).take(WQE_COUNT);
    let mut pairs: Vec<_> = list_last_wqes(uct).zip(list_last_wqes(ucx)).collect();
    assert_eq!(pairs.len(), WQE_COUNT);
    for command in uct.iter().filter(|record| !is_wqe(record)) {
        let is_same_command = |ucx_command: &&TraceRecord| {
            ucx_command.name == command.name && ucx_command.get("op_mod") == command.get("op_mod")
        };
        let ucx_command =
            ucx.iter().rfind(is_same_command).ok_or(format!("UCX sent no {}", command.name))?;
        pairs.push((command, ucx_command));
    }
    Ok(pairs)
}

fn find_differing_fields<'a>(uct: &'a TraceRecord, ucx: &'a TraceRecord) -> BTreeSet<&'a str> {
    let differs = |field: &&str| {
        if HANDLE_FIELDS.contains(field) {
            (uct.get(field) == 0) != (ucx.get(field) == 0)
        } else {
            uct.get(field) != ucx.get(field)
        }
    };
    let fields = uct.field_names().chain(ucx.field_names()).filter(differs);
    fields.chain((uct.name != ucx.name).then_some("opcode")).collect()
}
