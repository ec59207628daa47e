//! The firmware commands that create objects. Each `create_*` function returns the object's number.

use super::mailbox::InputMailbox;
use super::queries::{LOG_MAX_CQ_SIZE, LOG_MAX_WQ_SIZE};
use super::transitions::{check_dp_ordering, take_atomic_mode};
use crate::hca::addressing::HcaId;
use crate::hca::cq::Cq;
use crate::hca::memory::{self, DataSegment, DmaRange, Mkey, Translation, UmemReference};
use crate::hca::qp::{Qp, QpState, QpType, SendQueue};
use crate::hca::rq::ReceiveQueue;
use crate::hca::{Hca, wqe};
use crate::switches::get_switches;

/// The number of the mock's only completion event queue.
pub const COMPLETION_EQN: u32 = 7;

/// Collects a reference to each UMEM that a new object uses.
#[derive(Default)]
struct UmemReferences(Vec<UmemReference>);

impl UmemReferences {
    /// Returns `len` bytes at `offset` of a UMEM, for a queue buffer or a doorbell record.
    fn acquire_range(&mut self, hca: &Hca, umem_id: u32, offset: u128, len: usize) -> DmaRange {
        let umem = &hca.umems[umem_id];
        self.0.push(umem.reference.clone());
        let range = umem.range.slice(offset as usize, len);
        require!(
            range.address.is_multiple_of(len.min(4096)),
            "misaligned queue buffer or doorbell record: address={:#x}, len={len}",
            range.address
        );
        range
    }

    /// Takes `dbr_umem_id` and `dbr_addr` at the given bit offsets, and returns that doorbell record.
    fn take_doorbell_record(
        &mut self,
        hca: &Hca,
        input: &mut InputMailbox,
        umem_id_offset: usize,
        address_offset: usize,
    ) -> DmaRange {
        let umem_id = input.take_u32("dbr_umem_id", umem_id_offset, 32);
        self.acquire_range(hca, umem_id, input.take_u128("dbr_addr", address_offset, 64), 8)
    }
}

fn take_pdn(hca: &Hca, hca_id: HcaId, input: &mut InputMailbox, offset: usize) -> u32 {
    let (name, pdn) = (input.command_name, input.take_u32("pd", offset, 24));
    require!(hca.pds[pdn] == hca_id, "{name} has pd={pdn:#x}, which belongs to another HCA");
    pdn
}

fn take_uar_page(hca: &Hca, input: &mut InputMailbox) -> u32 {
    let (name, uar_page) = (input.command_name, input.take_u32("uar_page", 0x68, 24));
    let is_allocated = hca.uars.objects.contains_key(&uar_page);
    require!(is_allocated, "{name} has uar_page={uar_page:#x}, which is not allocated");
    uar_page
}

/// Takes `cs_req` or `cs_res`, and returns how many bytes may be scattered to a CQE of `cq`.
///
/// `codes` are the field's encodings of 32 and 64 bytes. The value 0 disables scatter-to-CQE.
fn take_scatter_len(
    input: &mut InputMailbox,
    field: &str,
    offset: usize,
    codes: [u32; 2],
    cq: &Cq,
) -> usize {
    let value = input.take_one_of(field, offset, 8, &[0, codes[0], codes[1]]);
    let len = codes.iter().position(|code| *code == value).map_or(0, |index| 32 << index);
    require!(len < cq.cqe_size, "{field} scatters {len} bytes, but cqe_size={}", cq.cqe_size);
    len
}

pub fn create_cq(hca: &mut Hca, input: &mut InputMailbox) -> u32 {
    let mut references = UmemReferences::default();
    let umem_offset = input.take_u128("cq_umem_offset", 0x280, 64);
    let umem_id = input.take_u32("cq_umem_id", 0x2c0, 32);
    require!(
        hca.umems[umem_id].is_writable,
        "CREATE_CQ has cq_umem_id={umem_id:#x}, which lacks local write access"
    );
    input.set_base(0x80);
    let cqe_size = 64 << input.take_at_most("cqe_sz", 0x8, 3, 1);
    let buffer_len = cqe_size << input.take_at_most("log_cq_size", 0x63, 5, LOG_MAX_CQ_SIZE);
    let buffer = references.acquire_range(hca, umem_id, umem_offset, buffer_len);
    let doorbell_record = references.take_doorbell_record(hca, input, 0x20, 0x1c0);
    input.take_one_of("c_eqn", 0xb8, 8, &[COMPLETION_EQN]);
    let mut cq = Cq::new(buffer, doorbell_record, cqe_size, take_uar_page(hca, input));
    cq.ignore_overrun = input.take_flag("oi", 0xe);
    cq.allows_scatter = true;
    cq.umem_references = references.0;
    hca.add_object(|hca| &mut hca.cqs, cq)
}

/// Creates a receive memory pool, which is the firmware's object for an SRQ.
pub fn create_rmp(hca: &mut Hca, hca_id: HcaId, input: &mut InputMailbox) -> u32 {
    let mut references = UmemReferences::default();
    input.take_one_of("state", 0x108, 4, &[1]);
    input.set_base(0x280);
    let is_linked_list = input.take_at_most("wq_type", 0, 4, 1) == 0;
    let stride = 1 << input.take_one_of("log_wq_stride", 0x10c, 4, &[5, 6, 7, 8, 9]);
    let buffer_len = stride << input.take_at_most("log_wq_sz", 0x11b, 5, LOG_MAX_WQ_SIZE);
    let umem_id = input.take_u32("wq_umem_id", 0x160, 32);
    let buffer = references.acquire_range(hca, umem_id, 0, buffer_len);
    let doorbell_record = references.take_doorbell_record(hca, input, 0x140, 0x80);
    let pdn = take_pdn(hca, hca_id, input, 0x48);
    let mut rmp = ReceiveQueue::new(pdn, buffer, doorbell_record, stride, is_linked_list);
    rmp.umem_references = references.0;
    hca.add_object(|hca| &mut hca.rqs, rmp)
}

/// Creates an RC QP or a DCI.
pub fn create_qp(hca: &mut Hca, hca_id: HcaId, input: &mut InputMailbox) -> u32 {
    let mut references = UmemReferences::default();
    let umem_offset = input.take_u128("wq_umem_offset", 0x800, 64);
    let umem_id = input.take_u32("wq_umem_id", 0x840, 32);
    input.set_base(0xc0);
    let service_type = input.take_one_of("st", 0x8, 8, &[0, 5]);
    let qp_type = if service_type == 0 { QpType::Rc } else { QpType::Dci };
    require!(
        qp_type == QpType::Rc || get_switches().dc,
        "CREATE_QP of a DCI without the dct capability"
    );
    input.take_one_of("pm_state", 0x13, 2, &[3]);
    input.take_at_most("ts_format", 0x58, 2, 1);
    input.take_at_most("full_handshake", 0x83, 1, (qp_type == QpType::Dci).into());
    let pdn = take_pdn(hca, hca_id, input, 0x28);
    let mut qp = Qp::new(qp_type, hca_id, pdn, input.take_u32("cqn_rcv", 0x4e8, 24));
    qp.user_index = input.take_u32("user_index", 0x88, 24);
    qp.max_receive_scatter_len =
        take_scatter_len(input, "cs_res", 0x638, [1, 2], &hca.cqs[qp.receive_cqn]);
    // `rq_type` is 1 for an SRQ, and 3 for a QP without a receive queue.
    if input.take_one_of("rq_type", 0x565, 3, &[1, 3]) == 1 {
        let rqn = input.take_u32("srqn_rmpn_xrqn", 0x568, 24);
        qp.rqn = hca.rqs[rqn].is_shared.then_some(rqn);
    }
    let buffer_len = wqe::WQEBB_SIZE << input.take_at_most("log_sq_size", 0x51, 4, LOG_MAX_WQ_SIZE);
    let cqn = input.take_u32("cqn_snd", 0x3e8, 24);
    qp.sq = Some(SendQueue {
        buffer: references.acquire_range(hca, umem_id, umem_offset, buffer_len),
        doorbell_record: references.take_doorbell_record(hca, input, 0x720, 0x500),
        uar_page: take_uar_page(hca, input),
        cqn,
        max_scatter_len: take_scatter_len(input, "cs_req", 0x630, [0x11, 0x22], &hca.cqs[cqn]),
    });
    qp.umem_references = references.0;
    hca.add_object(|hca| &mut hca.qps, qp)
}

/// Creates a DCT, which can receive immediately.
pub fn create_dct(hca: &mut Hca, hca_id: HcaId, input: &mut InputMailbox) -> u32 {
    require!(get_switches().dc, "CREATE_DCT without the dct capability");
    input.set_base(0x80);
    let pdn = take_pdn(hca, hca_id, input, 0xc8);
    let mut dct = Qp::new(QpType::Dct, hca_id, pdn, input.take_u32("cqn", 0x48, 24));
    dct.user_index = input.take_u32("user_index", 0x28, 24);
    dct.rqn = Some(input.take_u32("srqn_xrqn", 0xa8, 24));
    dct.dc_key = input.take_u128("dc_access_key", 0x100, 64) as u64;
    dct.max_receive_scatter_len =
        take_scatter_len(input, "cs_res", 0x88, [1, 2], &hca.cqs[dct.receive_cqn]);
    require!(
        dct.max_receive_scatter_len != 32,
        "CREATE_DCT has cs_res=1, but a DCT does not support 32-byte scatter-to-CQE"
    );
    let context = &mut dct.context;
    context.state = QpState::Rtr;
    context.access_flags = take_remote_access(input, [("rre", 0x6c), ("rwe", 0x6d), ("rae", 0x6e)]);
    context.atomic_mode = take_atomic_mode(input, 0x68);
    context.dp_ordering = (input.take_u32("dp_ordering_0", 0x73, 1)
        | input.take_u32("dp_ordering_1", 0x74, 1) << 1) as u8;
    context.dp_ordering_force = input.take_flag("dp_ordering_force", 0x27);
    context.mtu = input.take_one_of("mtu", 0x145, 3, &[1, 2, 3, 4, 5]) as u8;
    input.take_one_of("port", 0x148, 8, &[1]);
    input.take_at_most("pkey_index", 0x150, 16, 0);
    let gid_index = input.take_u32("my_addr_index", 0x168, 8);
    require!(
        hca_id.query_gid(gid_index).is_some(),
        "CREATE_DCT has my_addr_index={gid_index}, which selects an empty GID table entry"
    );
    // These fields are valid and traced, but have no effect in the mock.
    for (field, offset, width) in [
        ("counter_set_id", 0x60, 8),
        ("force_full_handshake", 0x72, 1),
        ("min_rnr_nak", 0x93, 5),
        ("tclass", 0xe0, 8),
        ("hop_limit", 0x178, 8),
        ("dscp", 0x1ba, 6),
    ] {
        input.take_u32(field, offset, width);
    }
    check_dp_ordering(&hca.rqs, &dct);
    hca.add_object(|hca| &mut hca.qps, dct)
}

/// Takes the bits that enable remote reads, writes and atomics, and returns them as access flags.
///
/// `fields` holds the name and the offset of each of the three bits, in that order.
pub fn take_remote_access(input: &mut InputMailbox, fields: [(&str, usize); 3]) -> u32 {
    let flags =
        [memory::ACCESS_REMOTE_READ, memory::ACCESS_REMOTE_WRITE, memory::ACCESS_REMOTE_ATOMIC];
    let fields = fields.into_iter().zip(flags);
    fields.map(|((field, offset), flag)| input.take_u32(field, offset, 1) * flag).sum()
}

/// Creates an indirect mkey. The mock implements only the KSM access mode.
pub fn create_mkey(hca: &mut Hca, hca_id: HcaId, input: &mut InputMailbox) -> u32 {
    let entry_count = input.take_u32("translations_octword_actual_size", 0x300, 32) as usize;
    let take_entry = |index| {
        input.set_base(0x880 + index * 128);
        DataSegment::decode(&input.take_u128("ksm_entry", 0, 128).to_be_bytes())
    };
    let entries = (0..entry_count).map(take_entry).collect();
    input.set_base(0x80);
    input.take_one_of("access_mode_1_0", 0x16, 2, &[3]);
    input.take_one_of("qpn", 0x20, 24, &[0xff_ffff]);
    input.take_one_of("lr", 0x15, 1, &[1]);
    input.take_u32("translations_octword_size", 0x1a0, 32);
    let mkey = Mkey {
        tag: input.take_u32("mkey_7_0", 0x38, 8) as u8,
        pdn: take_pdn(hca, hca_id, input, 0x68),
        access_flags: take_remote_access(input, [("rr", 0x13), ("rw", 0x12), ("a", 0x11)])
            | (input.take_u32("lw", 0x14, 1) * memory::ACCESS_LOCAL_WRITE),
        start_address: input.take_u128("start_addr", 0x80, 64) as u64,
        len: input.take_u128("len", 0xc0, 64) as u64,
        translation: Translation::Ksm {
            entity_size: 1 << input.take_u32("log_entity_size", 0x1db, 5),
            entries,
        },
    };
    hca.add_object(|hca| &mut hca.mkeys, mkey)
}
