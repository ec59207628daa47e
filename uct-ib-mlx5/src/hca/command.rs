//! DEVX firmware commands: their input and output buffers (the PRM's mailboxes), and the layouts of
//! the fields that the provider uses.

use std::ffi::c_void;
use std::io;

use ucs::Error;

/// A big-endian field of a mailbox: its offset and its width, in bits.
#[derive(Clone, Copy)]
pub struct Field(usize, usize);

/// Declares a module of fields as `NAME offset/width`. Offsets are relative to the structure, which
/// starts at bit `base` of its mailbox.
macro_rules! fields {
    ($(#[$doc:meta])* $context:ident @ $base:literal: $($name:ident $offset:literal / $width:literal),*) => {
        $(#[$doc])*
        pub mod $context {
            $(pub const $name: super::Field = super::Field($base + $offset, $width);)*
        }
    };
}

fields!(
    /// The fields at the start of most input and output mailboxes.
    header @ 0: OPCODE 0/16, OP_MOD 0x30/16, STATUS 0/8, SYNDROME 0x20/32, OBJECT_NUMBER 0x48/24, PORT 0x4c/4
);
fields!(
    /// The output of `QUERY_HCA_CAP`: fields of the general, the atomic and the second general capabilities.
    cap @ 0x80: LOG_MAX_RA_REQ_DC 0x12a/6, OOO_SL_MASK 0x138/1, LOG_MAX_MSG 0x1c3/5,
    OOO_RW_DC 0x1c9/1, OOO_RW_RC 0x1ca/1, COMPACT_ADDRESS_VECTOR 0x200/1, DCT 0x21a/1, ATOMIC 0x21e/1,
    LAG_DCT 0x276/2, OOO_ALL_DC 0x333/1, OOO_ALL_RC 0x334/1, LOG_MAX_RMP 0x383/5,
    ATOMIC_OPERATIONS 0x90/16, ATOMIC_SIZE_QP 0xb0/16, ATOMIC_SIZE_DC 0xd0/16,
    DP_ORDERING_FORCE 0x88/1
);
fields!(
    /// The output of `QUERY_LAG`.
    lag @ 0x40: STATE 0x1d/3
);
fields!(
    /// The output of `QUERY_HCA_VPORT_CONTEXT`.
    vport @ 0x80: OOO_SL_MASK 0x290/16
);
fields!(
    /// The CQ context in `CREATE_CQ`.
    cqc @ 0x80: CQE_SZ 0x8/3, DBR_UMEM_ID 0x20/32, LOG_SIZE 0x63/5, UAR_PAGE 0x68/24, EQN 0xb8/8,
    DBR_ADDR 0x1c0/64, UMEM_ID 0x240/32
);
fields!(
    /// The RMP context in `CREATE_RMP`.
    rmpc @ 0x100: STATE 0x8/4, PD 0x1c8/24, DBR_ADDR 0x200/64, LOG_STRIDE 0x28c/4, LOG_SIZE 0x29b/5,
    DBR_UMEM_ID 0x2c0/32, UMEM_ID 0x2e0/32
);
fields!(
    /// The fields before the QP context in a state transition command.
    modify @ 0: OPT_PARAM_MASK 0x80/32
);
fields!(
    /// The QP context in `CREATE_QP` and in the state transition commands.
    qpc @ 0xc0: ST 0x8/8, PM_STATE 0x13/2, DP_ORDERING_0 0x26/1, DP_ORDERING_FORCE 0x27/1, PD 0x28/24,
    MTU 0x40/3, LOG_MSG_MAX 0x43/5, LOG_SQ_SIZE 0x51/4, TS_FORMAT 0x58/2, UAR_PAGE 0x68/24,
    USER_INDEX 0x88/24, REMOTE_QPN 0xa8/24, LOG_ACK_REQ_FREQ 0x380/4, LOG_SRA_MAX 0x388/3,
    RETRY_COUNT 0x38d/3, RNR_RETRY 0x390/3, NEXT_SEND_PSN 0x3c8/24, CQN_SND 0x3e8/24,
    LOG_RRA_MAX 0x488/3, ATOMIC_MODE 0x48c/4, RRE 0x490/1, RWE 0x491/1, RAE 0x492/1,
    MIN_RNR_NAK 0x4a3/5, NEXT_RCV_PSN 0x4a8/24, CQN_RCV 0x4e8/24, DBR_ADDR 0x500/64, RQ_TYPE 0x565/3,
    SRQN 0x568/24, CS_RES 0x638/8, DBR_UMEM_ID 0x720/32, UMEM_ID 0x780/32
);
fields!(
    /// The `primary_address_path` of a QP context.
    path @ 0x180: PKEY_INDEX 0x10/16, GRH 0x28/1, RLID 0x30/16, ACK_TIMEOUT 0x40/5,
    SRC_ADDR_INDEX 0x48/8, HOP_LIMIT 0x58/8, TCLASS 0x64/8, RGID 0x80/128, DSCP 0x10a/6,
    UDP_SPORT 0x110/16, ETH_PRIO 0x121/3, SL 0x124/4, PORT 0x128/8, RMAC 0x130/48
);
fields!(
    /// The DCT context in `CREATE_DCT`.
    dctc @ 0x80: DP_ORDERING_FORCE 0x27/1, CQN 0x48/24, ATOMIC_MODE 0x68/4, RRE 0x6c/1, RWE 0x6d/1,
    RAE 0x6e/1, DP_ORDERING_0 0x73/1, CS_RES 0x88/8, MIN_RNR_NAK 0x93/5, SRQN 0xa8/24, PD 0xc8/24,
    TCLASS 0xe0/8, ACCESS_KEY 0x100/64, MTU 0x145/3, PORT 0x148/8, PKEY_INDEX 0x150/16,
    MY_ADDR_INDEX 0x168/8, HOP_LIMIT 0x178/8, DSCP 0x1ba/6
);

/// The name and the opcode of a command, and the sizes of its input and output mailboxes in bytes.
#[derive(Clone, Copy)]
pub struct CommandType(&'static str, u16, usize, usize);

pub const QUERY_HCA_CAP: CommandType = CommandType("QUERY_HCA_CAP", 0x100, 16, 4112);
pub const CREATE_CQ: CommandType = CommandType("CREATE_CQ", 0x400, 272, 16);
pub const CREATE_QP: CommandType = CommandType("CREATE_QP", 0x500, 272, 16);
pub const RST2INIT_QP: CommandType = CommandType("RST2INIT_QP", 0x502, 272, 16);
pub const INIT2RTR_QP: CommandType = CommandType("INIT2RTR_QP", 0x503, 272, 16);
pub const RTR2RTS_QP: CommandType = CommandType("RTR2RTS_QP", 0x504, 272, 16);
pub const TO_ERROR_QP: CommandType = CommandType("2ERR_QP", 0x507, 16, 16);
pub const TO_RESET_QP: CommandType = CommandType("2RST_QP", 0x50a, 16, 16);
pub const CREATE_DCT: CommandType = CommandType("CREATE_DCT", 0x710, 176, 16);
pub const QUERY_HCA_VPORT_CONTEXT: CommandType =
    CommandType("QUERY_HCA_VPORT_CONTEXT", 0x762, 16, 528);
pub const QUERY_LAG: CommandType = CommandType("QUERY_LAG", 0x842, 16, 16);
pub const CREATE_RMP: CommandType = CommandType("CREATE_RMP", 0x90c, 272, 16);

/// A firmware command, with its input and output mailboxes.
pub struct Command {
    name: &'static str,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Command {
    pub fn new(CommandType(name, opcode, input_len, output_len): CommandType) -> Self {
        Self { name, input: vec![0; input_len], output: vec![0; output_len] }
            .with_field(header::OPCODE, opcode)
    }

    /// Sets an input field, which must still be zero, to the low bits of `value`.
    #[must_use]
    pub fn with_field(mut self, Field(offset, width): Field, value: impl Into<u128>) -> Self {
        let value = value.into();
        for bit in (0..width).filter(|bit| value >> bit & 1 == 1) {
            let bit_index = offset + width - 1 - bit;
            self.input[bit_index / 8] |= 0x80 >> (bit_index % 8);
        }
        self
    }

    /// Reads an output field of at most 32 bits.
    pub fn read_field(&self, Field(offset, width): Field) -> u32 {
        let read_bit = |index: usize| u32::from(self.output[index / 8] >> (7 - index % 8) & 1);
        (offset..offset + width).fold(0, |value, index| value << 1 | read_bit(index))
    }

    /// Executes the command through `call`, a libmlx5 function that takes the input mailbox, its
    /// length, the output mailbox and its length.
    pub fn execute<T>(
        &mut self,
        call: impl FnOnce(*const c_void, usize, *mut c_void, usize) -> io::Result<T>,
    ) -> ucs::Result<T> {
        let Self { input, output, .. } = self;
        call(input.as_ptr().cast(), input.len(), output.as_mut_ptr().cast(), output.len())
            .map_err(|cause| self.make_error(&cause))
    }

    fn make_error(&self, cause: &io::Error) -> Error {
        let (status, syndrome) =
            (self.read_field(header::STATUS), self.read_field(header::SYNDROME));
        let description = match status {
            // The kernel rejected the command before it reached the firmware.
            0x00 => {
                let hint = "see the kernel log (dmesg), or set UCT_IB_MLX5_DEVX=no";
                return Error::failed(self.name, cause).with_hint(hint);
            }
            0x01 => "internal error",
            0x02 => "unsupported operation",
            0x03 => "bad parameter",
            0x04 => "bad system state",
            0x05 => "bad resource",
            0x06 => "resource busy",
            0x08 => "limit exceeded",
            0x09 | 0x10 => "bad resource state",
            0x0a => "bad index",
            0x0f => "no resources",
            0x50 | 0x51 => "bad mailbox length",
            _ => "unknown status",
        };
        let cause = format!(
            "firmware command failed: {description} (status {status:#x}, syndrome {syndrome:#x})"
        );
        Error::failed(self.name, cause).with_hint(
            "set UCT_IB_MLX5_DEVX=no or use rc_verbs, and include the syndrome in a bug report",
        )
    }
}
