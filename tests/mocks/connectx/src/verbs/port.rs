//! Queries of the port attributes, the P_Key table and the GID table, and address handles.

use std::ffi::c_int;

use zerocopy::FromZeros;

use super::device::IbvContext;
use super::memory::IbvPd;
use crate::hca::addressing::{AddressPath, GID_TABLE_LEN, GID_TYPE_ROCE_V2, Gid, HcaId};
use crate::{fail_with, return_errno};

/// The leading fields of `struct ibv_port_attr`.
#[repr(C)]
#[derive(FromZeros)]
pub struct IbvPortAttr {
    state: u32,
    max_mtu: u32,
    active_mtu: u32,
    gid_tbl_len: u32,
    port_cap_flags: u32,
    max_msg_sz: u32,
    bad_pkey_cntr: u32,
    qkey_viol_cntr: u32,
    pkey_tbl_len: u16,
    lid: u16,
    sm_lid: u16,
    lmc: u8,
    max_vl_num: u8,
    sm_sl: u8,
    subnet_timeout: u8,
    init_type_reply: u8,
    active_width: u8,
    active_speed: u8,
    phys_state: u8,
    link_layer: u8,
    flags: u8,
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_port(
    context: &IbvContext,
    port_num: u8,
    attr: &mut IbvPortAttr,
) -> c_int {
    if port_num != 1 {
        return return_errno(libc::EINVAL);
    }
    let (is_roce, is_down) = (context.hca_id.is_roce(), context.hca_id.is_port_down());
    *attr = IbvPortAttr {
        // IBV_PORT_DOWN or IBV_PORT_ACTIVE.
        state: if is_down { 1 } else { 4 },
        // IBV_MTU_4096 is 5, and IBV_MTU_1024 is 3.
        max_mtu: 5,
        active_mtu: if is_roce { 3 } else { 5 },
        gid_tbl_len: GID_TABLE_LEN,
        max_msg_sz: 1 << 30,
        pkey_tbl_len: 1,
        lid: context.hca_id.lid(),
        sm_lid: (!is_roce).into(),
        // A 4x HDR link.
        active_width: 2,
        active_speed: 64,
        // Disabled or LinkUp.
        phys_state: if is_down { 3 } else { 5 },
        // IBV_LINK_LAYER_ETHERNET or IBV_LINK_LAYER_INFINIBAND.
        link_layer: if is_roce { 2 } else { 1 },
        // IBV_QPF_GRH_REQUIRED on RoCE.
        flags: is_roce.into(),
        ..IbvPortAttr::new_zeroed()
    };
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(_: &IbvContext, port_num: u8, index: c_int, pkey: &mut u16) -> c_int {
    *pkey = 0xffff;
    if (port_num, index) == (1, 0) { 0 } else { fail_with(libc::EINVAL, -1) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: &IbvContext,
    port_num: u8,
    index: u32,
    gid: &mut Gid,
) -> c_int {
    *gid = context.hca_id.query_gid(index).unwrap_or_default().0;
    if port_num == 1 && index < GID_TABLE_LEN { 0 } else { fail_with(libc::EINVAL, -1) }
}

/// `struct ibv_gid_entry`.
#[repr(C)]
struct IbvGidEntry {
    gid: Gid,
    gid_index: u32,
    port_num: u32,
    gid_type: u32,
    ndev_ifindex: u32,
}

fn query_gid_entry(hca_id: HcaId, gid_index: u32) -> Option<IbvGidEntry> {
    let (gid, gid_type) = hca_id.query_gid(gid_index)?;
    Some(IbvGidEntry { gid, gid_index, port_num: 1, gid_type, ndev_ifindex: 0 })
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(
    context: &IbvContext,
    port_num: u32,
    gid_index: u32,
    output: &mut IbvGidEntry,
) -> c_int {
    if port_num != 1 || gid_index >= GID_TABLE_LEN {
        return libc::EINVAL;
    }
    let Some(entry) = query_gid_entry(context.hca_id, gid_index) else { return libc::ENODATA };
    *output = entry;
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: &IbvContext,
    output: *mut IbvGidEntry,
    max_entries: usize,
) -> isize {
    let entries: Vec<_> =
        (0..GID_TABLE_LEN).filter_map(|index| query_gid_entry(context.hca_id, index)).collect();
    if entries.len() > max_entries {
        return -libc::EINVAL as isize;
    }
    // SAFETY: `output` is writable for `max_entries` entries, and `entries` is no longer than that.
    unsafe { output.copy_from(entries.as_ptr(), entries.len()) };
    entries.len() as isize
}

/// `struct ibv_ah_attr`, with the fields of its `grh` member inlined.
#[repr(C, align(8))]
#[derive(Clone, Copy, FromZeros)]
pub struct IbvAhAttr {
    dgid: Gid,
    flow_label: u32,
    sgid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    padding: u8,
    dlid: u16,
    sl: u8,
    src_path_bits: u8,
    static_rate: u8,
    is_global: u8,
    port_num: u8,
}

impl IbvAhAttr {
    /// Resolves the attributes to an address path as the kernel does, or returns `None` if they are
    /// invalid. On RoCE, an unknown `dgid` resolves to the all-zero MAC, which reaches no HCA.
    pub fn resolve_path(&self, hca_id: HcaId) -> Option<AddressPath> {
        let is_global = self.is_global != 0;
        let mut path =
            AddressPath { rlid: self.dlid, sl: self.sl, is_global, ..AddressPath::default() };
        if is_global {
            let (_, gid_type) = hca_id.query_gid(self.sgid_index.into())?;
            (path.rgid, path.sgid_index) = (self.dgid, self.sgid_index);
            if hca_id.is_roce() {
                path.rmac = HcaId::find_by_gid(self.dgid).map(HcaId::mac).unwrap_or_default();
                let udp_sport = 0xc000 | self.flow_label as u16;
                path.rlid = if gid_type == GID_TYPE_ROCE_V2 { udp_sport } else { 0 };
            }
        }
        (self.port_num == 1 && (is_global || !hca_id.is_roce())).then_some(path)
    }
}

/// `struct ibv_ah`, followed by the mock's state.
#[repr(C)]
pub struct IbvAh {
    context: &'static IbvContext,
    pd: &'static IbvPd,
    handle: u64,
    /// The `struct mlx5_wqe_av` that `mlx5dv_init_obj` exposes.
    pub address_vector: [u8; 48],
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: &'static IbvPd, attr: &IbvAhAttr) -> Option<Box<IbvAh>> {
    let hca_id = pd.context.hca_id;
    let path = attr.resolve_path(hca_id).or_else(|| fail_with(libc::EINVAL, None))?;
    let mut address_vector = [0; 48];
    address_vector[12] = if hca_id.is_roce() { (path.sl & 7) << 1 } else { path.sl & 0xf };
    address_vector[14..16].copy_from_slice(&path.rlid.to_be_bytes());
    if path.is_global {
        let grh_gid_fl = u32::from(!hca_id.is_roce()) << 30
            | u32::from(path.sgid_index) << 20
            | attr.flow_label & 0xf_ffff;
        address_vector[20..26].copy_from_slice(&path.rmac);
        address_vector[26..28].copy_from_slice(&[attr.traffic_class, attr.hop_limit]);
        address_vector[28..32].copy_from_slice(&grh_gid_fl.to_be_bytes());
        address_vector[32..].copy_from_slice(&path.rgid);
    }
    Some(Box::new(IbvAh { context: pd.context, pd, handle: 0, address_vector }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(_: Box<IbvAh>) -> c_int {
    0
}
