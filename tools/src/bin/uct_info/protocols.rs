//! Formats the table of protocols (eager or a kind of rendezvous) that a worker selects for each transport, operation,
//! memory type and length.

use serde_json::{Value, json};
use ucs::Result;
use ucs::units::format_size;
use uct::{Context, Protocol, ProtocolRange};

/// Opens a worker, and returns the rows of its protocol table whose transport `is_selected` accepts.
pub fn list_protocols(is_selected: impl Fn(&str) -> bool) -> Result<Vec<ProtocolRange>> {
    let mut rows = Context::from_env()?.worker()?.protocol_table();
    rows.retain(|row| is_selected(&row.transport));
    Ok(rows)
}

pub fn to_json(rows: &[ProtocolRange]) -> Vec<Value> {
    let row_to_json = |row: &ProtocolRange| {
        json!({
            "transport": row.transport,
            "operation": row.operation,
            "memory": row.memory,
            "min_length": row.lengths.start(),
            "max_length": get_max_length(row),
            "protocol": describe_protocol(row.protocol),
        })
    };
    rows.iter().map(row_to_json).collect()
}

pub fn format_text(rows: &[ProtocolRange]) -> String {
    let mut text = String::new();
    for transport_rows in rows.chunk_by(|row, next| row.transport == next.transport) {
        text += &format!("Protocols over {}:\n", transport_rows[0].transport);
        for row in transport_rows {
            let format_length = |length: usize| format_size(length as u64);
            let lengths = match (*row.lengths.start(), get_max_length(row)) {
                (0, None) => "any length".into(),
                (min, None) => format!("from {}", format_length(min)),
                (min, Some(max)) => format!("{} to {}", format_length(min), format_length(max)),
            };
            let protocol = describe_protocol(row.protocol);
            text +=
                &format!("  {:<8} {:<26} {lengths:<22} {protocol}\n", row.operation, row.memory);
        }
    }
    if text.is_empty() { "no selected transport carries messages".into() } else { text }
}

/// Returns `None` if the range has no upper limit.
fn get_max_length(row: &ProtocolRange) -> Option<usize> {
    Some(*row.lengths.end()).filter(|length| *length != usize::MAX)
}

fn describe_protocol(protocol: Protocol) -> String {
    match protocol {
        Protocol::Eager => "eager",
        Protocol::AmRendezvous => "active-message rendezvous",
        Protocol::CooperativeRendezvous => "cooperative rendezvous",
        Protocol::GetRendezvous => "get rendezvous",
        Protocol::PutRendezvous => "put rendezvous",
        Protocol::Pipeline => "pipeline",
        Protocol::Native => "native",
        Protocol::Emulated => "emulated",
        other => return format!("{other:?}"),
    }
    .into()
}
