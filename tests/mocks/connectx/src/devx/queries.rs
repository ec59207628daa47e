//! The firmware commands that report the capabilities of the HCA and its port.

use super::mailbox::{InputMailbox, set_field};
use crate::hca::addressing::HcaId;
use crate::switches::{AtomicSupport, get_switches};

/// The log2 of the maximum number of outstanding RDMA reads and atomics on one QP.
pub const LOG_MAX_RD_ATOMIC: u32 = 4;
/// The log2 of the maximum depth of a send queue or receive queue.
pub const LOG_MAX_WQ_SIZE: u32 = 15;
/// The log2 of the maximum number of CQEs in a CQ.
pub const LOG_MAX_CQ_SIZE: u32 = 22;

/// Writes the current general (`op_mod` 0x01), atomic (0x07) or second general (0x41) capabilities.
pub fn query_hca_cap(hca_id: HcaId, input: &mut InputMailbox, output: &mut [u8]) {
    let switches = get_switches();
    let has_atomics = switches.atomics != AtomicSupport::None;
    let has_masked_atomics = switches.atomics == AtomicSupport::Masked;
    let (atomic_sizes, atomic_operations) =
        if has_masked_atomics { (0b1100, 0xf) } else { (0b1000, 0x3) };
    // Each entry is the bit offset, the width and the value of one capability field.
    let fields: &[(usize, usize, u32)] = match input.take_u32("op_mod", 0x30, 16) {
        0x01 => &[
            (0x80, 8, LOG_MAX_WQ_SIZE),                         // log_max_srq_sz
            (0x88, 8, LOG_MAX_WQ_SIZE),                         // log_max_qp_sz
            (0x9b, 5, 16),                                      // log_max_qp
            (0xc8, 8, LOG_MAX_CQ_SIZE),                         // log_max_cq_sz
            (0x108, 1, has_atomics.into()),                     // fixed_buffer_size
            (0x12a, 6, LOG_MAX_RD_ATOMIC),                      // log_max_ra_req_dc
            (0x138, 1, switches.ooo_sl_mask.is_some().into()),  // ooo_sl_mask
            (0x13a, 6, LOG_MAX_RD_ATOMIC),                      // log_max_ra_res_dc
            (0x14a, 6, LOG_MAX_RD_ATOMIC),                      // log_max_ra_req_qp
            (0x15a, 6, LOG_MAX_RD_ATOMIC),                      // log_max_ra_res_qp
            (0x1b6, 2, hca_id.is_roce().into()),                // port_type
            (0x1b8, 8, 1),                                      // num_ports
            (0x1c3, 5, 30),                                     // log_max_msg
            (0x1c9, 1, (switches.max_dp_ordering >= 1).into()), // dp_ordering_ooo_rw_dc
            (0x1ca, 1, (switches.max_dp_ordering >= 1).into()), // dp_ordering_ooo_rw_rc
            (0x1fc, 4, 1),                                      // cqe_version
            (0x200, 1, switches.compact_av.into()),             // compact_address_vector
            (0x21a, 1, switches.dc.into()),                     // dct
            (0x21e, 1, has_atomics.into()),                     // atomic
            (0x333, 1, (switches.max_dp_ordering >= 2).into()), // dp_ordering_ooo_all_dc
            (0x334, 1, (switches.max_dp_ordering >= 2).into()), // dp_ordering_ooo_all_rc
            (0x383, 5, 16),                                     // log_max_rmp
        ],
        0x07 if has_atomics => &[
            (0x40, 2, 1),                  // 8-byte atomic responses are in host byte order
            (0x90, 16, atomic_operations), // atomic_operations
            (0xb0, 16, atomic_sizes),      // atomic_size_qp
            (0xd0, 16, atomic_sizes),      // atomic_size_dc
        ],
        0x41 => &[(0x88, 1, switches.dp_ordering_force.into())], // dp_ordering_force
        op_mod => violation!("QUERY_HCA_CAP has unsupported op_mod={op_mod:#x}"),
    };
    for &(offset, width, value) in fields {
        set_field(output, 0x80 + offset, width, value);
    }
}

/// Writes the port's `ooo_sl_mask`, the only field of the vport context that the mock implements.
pub fn query_vport_context(input: &mut InputMailbox, output: &mut [u8]) {
    input.take_one_of("port_num", 0x4c, 4, &[1]);
    let Some(mask) = get_switches().ooo_sl_mask else {
        violation!("QUERY_HCA_VPORT_CONTEXT without the ooo_sl_mask capability")
    };
    set_field(output, 0x80 + 0x290, 16, mask);
}
