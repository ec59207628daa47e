//! Decodes the input buffer of a DEVX firmware command, and encodes its output buffer. The PRM
//! calls both mailboxes. Fields are big-endian, and offsets and widths are in bits.

use crate::report::TraceRecord;

/// Sets a field of the zero-initialized output mailbox `output`.
pub fn set_field(output: &mut [u8], offset: usize, width: usize, value: impl Into<u128>) {
    require!(
        offset + width <= output.len() * 8,
        "output mailbox too short: outlen={}, bit_offset={offset:#x}, width={width}",
        output.len()
    );
    let value = value.into();
    for (shift, bit) in (offset..offset + width).rev().enumerate() {
        output[bit / 8] |= ((value >> shift) as u8 & 1) << (7 - bit % 8);
    }
}

/// A copy of a command's input. Taking a field traces it and clears its bits, so any bit that
/// remains set belongs to a field that the mock does not implement.
pub struct InputMailbox {
    pub command_name: &'static str,
    bytes: Vec<u8>,
    base_offset: usize,
    trace_record: TraceRecord,
}

impl InputMailbox {
    pub fn new(command_name: &'static str, input: &[u8], min_len: usize) -> Self {
        let len = input.len();
        require!(len >= min_len, "{command_name} has inlen={len}, expected at least {min_len}");
        let mut bytes = input.to_vec();
        // The opcode has already been decoded.
        bytes[..2].fill(0);
        let trace_record = TraceRecord::new(format_args!("{command_name}"));
        Self { command_name, bytes, base_offset: 0, trace_record }
    }

    /// Makes later field offsets relative to `base_offset`, the start of a nested structure.
    pub fn set_base(&mut self, base_offset: usize) {
        self.base_offset = base_offset;
    }

    pub fn take_u128(&mut self, field: &str, offset: usize, width: usize) -> u128 {
        let start = self.base_offset + offset;
        let (name, len) = (self.command_name, self.bytes.len());
        require!(start + width <= len * 8, "{name} has inlen={len}, too short for field {field}");
        let mut value = 0;
        for bit in start..start + width {
            let mask = 0x80 >> (bit % 8);
            value = value << 1 | u128::from(self.bytes[bit / 8] & mask != 0);
            self.bytes[bit / 8] &= !mask;
        }
        self.trace_record.add_field(field, value);
        value
    }

    pub fn take_u32(&mut self, field: &str, offset: usize, width: usize) -> u32 {
        self.take_u128(field, offset, width) as u32
    }

    pub fn take_flag(&mut self, field: &str, offset: usize) -> bool {
        self.take_u32(field, offset, 1) == 1
    }

    /// Takes a field whose value must be in `allowed`.
    pub fn take_one_of(
        &mut self,
        field: &str,
        offset: usize,
        width: usize,
        allowed: &[u32],
    ) -> u32 {
        let (name, value) = (self.command_name, self.take_u32(field, offset, width));
        require!(
            allowed.contains(&value),
            "{name} has {field}={value}, expected one of {allowed:?}"
        );
        value
    }

    /// Takes a field whose value must not exceed `max`.
    pub fn take_at_most(&mut self, field: &str, offset: usize, width: usize, max: u32) -> u32 {
        let (name, value) = (self.command_name, self.take_u32(field, offset, width));
        require!(value <= max, "{name} has {field}={value}, expected at most {max}");
        value
    }

    /// Reports a violation if the command sets a field that has not been taken.
    pub fn reject_unknown_fields(self) {
        if let Some(byte_index) = self.bytes.iter().position(|byte| *byte != 0) {
            let bit = byte_index * 8 + self.bytes[byte_index].leading_zeros() as usize;
            violation!("{} sets an unknown field at bit {bit:#x}", self.command_name);
        }
    }
}
