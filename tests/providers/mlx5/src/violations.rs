//! Checks that the mock HCA detects violations of the hardware interface, using a minimal driver with one bug at a
//! time.

use std::ffi::{CStr, c_void};
use std::time::Duration;

use libtest_mimic::Trial;

use crate::mock_hca::MockHca;

const CREATE_CQ: u32 = 0x400;
const CREATE_QP: u32 = 0x500;
const RST2INIT_QP: u32 = 0x502;
const INIT2RTR_QP: u32 = 0x503;
const RTR2RTS_QP: u32 = 0x504;

/// The name of each violation, the mock HCA's switches, and a substring of the expected report.
const VIOLATIONS: [(&str, &str, &str); 7] = [
    ("unknown_field", "", "CREATE_QP sets an unknown field"),
    ("skipped_state", "", "RTR2RTS_QP on a QP in state Init"),
    ("missing_capability", "dc=no", "a DCI without the dct capability"),
    ("missing_doorbell", "", "doorbell record updated without a doorbell"),
    ("overrun_send_queue", "", "send queue overrun"),
    ("overrun_completion_queue", "", "CQ overrun: cqe_count=2,"),
    ("unknown_opcode", "", "unknown WQE opcode"),
];

pub fn list_trials() -> impl Iterator<Item = Trial> {
    let correct_driver = Trial::test("violations::none", || {
        Ok(MockHca::default().run_role("violation none").map(drop)?)
    });
    let faulty_drivers = VIOLATIONS.into_iter().map(|(violation, switches, expected)| {
        Trial::test(format!("violations::{violation}"), move || {
            match MockHca::new(switches).run_role(&format!("violation {violation}")) {
                Err(output) if output.contains(expected) => Ok(()),
                Err(output) => Err(output.into()),
                Ok(_) => Err("the mock HCA did not detect the violation".into()),
            }
        })
    });
    faulty_drivers.chain([correct_driver])
}

/// Calls the function `name` of the mock HCA. Each argument and the result must fit in a register.
fn call_mock(name: &CStr, [a, b, c, d, e]: [usize; 5]) -> usize {
    type Function = extern "C" fn(usize, usize, usize, usize, usize) -> usize;
    // SAFETY: the mock HCA exports every name that this file passes, and the C ABI lets a callee ignore extra
    // arguments.
    let function = unsafe {
        std::mem::transmute::<*mut c_void, Function>(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()))
    };
    function(a, b, c, d, e)
}

/// Sends a DEVX command through the function `name`, and returns the handle and the number of the created object.
///
/// Each of `fields` is the bit offset of a field's end, and the field's value.
fn send_command(name: &CStr, object: usize, opcode: u32, fields: &[(usize, u32)]) -> (usize, u32) {
    let (mut request, mut reply) = ([0u8; 272], [0u8; 16]);
    for &(end, value) in fields.iter().chain([&(16, opcode)]) {
        for bit in (0..32).filter(|bit| value >> bit & 1 == 1) {
            request[(end - 1 - bit) / 8] |= 0x80 >> ((end - 1 - bit) % 8);
        }
    }
    let handle = call_mock(name, [object, request.as_ptr() as _, 272, reply.as_mut_ptr() as _, 16]);
    (handle, u32::from_be_bytes([0, reply[9], reply[10], reply[11]]))
}

/// Creates a DCI and posts NOP WQEs, with the bug that `violation` names, or with no bug for `none`.
pub fn run_faulty_driver(violation: &str) {
    #[repr(align(4096))]
    struct Pages([[u32; 1024]; 3]);
    let has_bug = |name| u32::from(violation == name);
    let pages = Box::leak(Box::new(Pages([[0; 1024]; 3]))).0.as_mut_ptr();
    let devx = [1u64, 0];
    // SAFETY: each handle is read as the library's header lays it out, and the pages are never freed.
    unsafe {
        let device = *(call_mock(c"ibv_get_device_list", [0; 5]) as *const usize);
        let context = call_mock(c"mlx5dv_open_device", [device, devx.as_ptr() as _, 0, 0, 0]);
        let pdn = *((call_mock(c"ibv_alloc_pd", [context, 0, 0, 0, 0]) + 8) as *const u32);
        let umem = *(call_mock(c"mlx5dv_devx_umem_reg", [context, pages as _, 3 << 12, 1, 0])
            as *const u32);
        let uar = call_mock(c"mlx5dv_devx_alloc_uar", [context, 0, 0, 0, 0]);
        let (doorbell_register, uar_page) =
            (*(uar as *const *mut u64), *((uar + 16) as *const u32));

        // Page 0 is the send queue, page 1 the CQ, and page 2 holds the doorbell records.
        let create =
            |opcode, fields: &[_]| send_command(c"mlx5dv_devx_obj_create", context, opcode, fields);
        let (_, cqn) = create(
            CREATE_CQ,
            &[
                (0xc0, umem),
                (0xe8, 1),
                (0x100, uar_page),
                (0x140, 7),
                (0x280, 0x2040),
                (0x2c0, 0x1000),
                (0x2e0, umem),
            ],
        );
        let (qp, qpn) = create(
            CREATE_QP,
            &[
                (0xd0, 5),
                (0xd5, 3),
                (0xd8, has_bug("unknown_field")),
                (0x100, pdn),
                (0x115, 2),
                (0x140, uar_page),
                (0x4c0, cqn),
                (0x5c0, cqn),
                (0x600, 0x2000),
                (0x628, 3),
                (0x800, umem),
                (0x860, umem),
            ],
        );
        let modify = |opcode, fields: &[_]| {
            send_command(c"mlx5dv_devx_obj_modify", qp, opcode, &[fields, &[(0x60, qpn)]].concat())
        };
        modify(RST2INIT_QP, &[(0x2b0, 1)]);
        if has_bug("skipped_state") == 0 {
            modify(INIT2RTR_QP, &[(0x103, 5), (0x108, 30)]);
        }
        modify(RTR2RTS_QP, &[]);

        let wqe_count = 2 + has_bug("overrun_completion_queue");
        for index in 0..wqe_count {
            let control_segment =
                [index << 8 | (0x7f * has_bug("unknown_opcode")), qpn << 8 | 1, 8, 0];
            pages
                .cast::<[u32; 4]>()
                .add(4 * index as usize)
                .write_volatile(control_segment.map(u32::to_be));
        }
        let doorbell_record = pages.add(2).cast::<u32>().add(1);
        doorbell_record.write_volatile((wqe_count + 3 * has_bug("overrun_send_queue")).to_be());
        if has_bug("missing_doorbell") == 0 {
            doorbell_register.write_volatile(pages.cast::<u64>().read());
        }
        let second_cqe_owner = pages.add(1).cast::<u32>().add(31);
        for _ in 0..6000 {
            if violation == "none" && second_cqe_owner.read_volatile() != 0 {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    panic!("the mock HCA produced neither a CQE nor a violation report within 60 s");
}
