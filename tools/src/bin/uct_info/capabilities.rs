//! Formats the capabilities of one transport on one device, as text or JSON.
//!
//! A resource's *notes* are its provider's `label: value` lines, such as the selected GID or the GPU's model.

use serde_json::{Map, Value, json};
use ucs::units::format_size;
use uct::transport::{AtomicKind, Capabilities, Features, Operation, Resource, Support, Width};

use crate::providers::format_cost;

/// Returns the name of each operation, and whether it is native, emulated or missing.
fn list_operations(capabilities: &Capabilities) -> Vec<(String, &'static str)> {
    let basic = [
        ("message", Operation::Message),
        ("gather", Operation::Gather),
        ("large_message", Operation::LargeMessage),
        ("put", Operation::Transfer),
        ("get", Operation::Transfer),
        ("batch", Operation::Batch),
        ("signal", Operation::Signal),
    ];
    let atomics = [Width::U32, Width::U64].into_iter().flat_map(|width| {
        let names = ["add", "and", "or", "xor", "swap", "cswap"];
        std::iter::zip(names, AtomicKind::ALL).map(move |(name, kind)| {
            (format!("{name}{}", 8 * width as u8), Operation::Atomic(kind, width))
        })
    });
    let all =
        basic.into_iter().map(|(name, operation)| (name.to_owned(), operation)).chain(atomics);
    let describe_support = |operation| match capabilities.support(operation) {
        Support::Native => "native",
        Support::Emulated => "emulated",
        Support::No => "missing",
    };
    all.map(|(name, operation)| (name, describe_support(operation))).collect()
}

fn lowercase_names<T>(flags: impl Iterator<Item = (&'static str, T)>) -> Vec<String> {
    flags.map(|(name, _)| name.to_lowercase()).collect()
}

/// Returns the JSON of the usable resources if `usable` is set, and otherwise of the rejected ones.
pub fn to_json(resources: &[&Resource], usable: bool) -> Vec<Value> {
    let resource_to_json = |resource: &&Resource| {
        let capabilities = &resource.capabilities;
        let operations =
            list_operations(capabilities).into_iter().map(|(name, support)| (name, support.into()));
        json!({
            "name": resource.transport,
            "provider": resource.provider,
            "device": resource.name,
            "domain": resource.domain,
            "network": resource.network,
            "reason": resource.rejected,
            "memory": lowercase_names(capabilities.memory.iter_names()),
            "operations": operations.collect::<Map<_, _>>(),
            "features": lowercase_names(capabilities.features.iter_names()),
            "target_must_progress": capabilities.target_must_progress(),
            "max_message": capabilities.max_message,
            "max_inline_put": capabilities.max_inline_put,
            "max_transfer": capabilities.max_transfer,
            "latency_ns": capabilities.latency_ns,
            "bytes_per_s": capabilities.bytes_per_s,
            "notes": resource.notes.lines().collect::<Vec<_>>(),
        })
    };
    resources
        .iter()
        .filter(|resource| resource.rejected.is_none() == usable)
        .map(resource_to_json)
        .collect()
}

pub fn format_text(resource: &Resource) -> String {
    let capabilities = &resource.capabilities;
    let mut rows = Vec::from_iter(resource.rejected.clone().map(|reason| ("not used", reason)));
    if resource.unusable.is_none() {
        let operations = list_operations(capabilities);
        let create_support_row = |expected| {
            let names = operations
                .iter()
                .filter(|(_, support)| *support == expected)
                .map(|(name, _)| &**name);
            (expected, names.collect::<Vec<_>>().join(" "))
        };
        let format_limit =
            |bytes| if bytes > 0 { format_size(bytes as u64) } else { String::new() };
        let format_flag = |flag| if flag { "yes" } else { "no" }.to_owned();
        rows.extend([
            ("estimated cost", format_cost(resource)),
            ("reaches other hosts", format_flag(resource.network)),
            ("memory", lowercase_names(capabilities.memory.iter_names()).join(" ")),
            create_support_row("native"),
            create_support_row("emulated"),
            create_support_row("missing"),
            ("max message", format_limit(capabilities.max_message)),
            ("max inline put", format_limit(capabilities.max_inline_put)),
            ("max block", format_limit(capabilities.max_transfer)),
            ("ordered puts", format_flag(capabilities.has(Features::ORDERED))),
            ("enforces keys", format_flag(capabilities.has(Features::ENFORCES_KEYS))),
            ("target must progress", format_flag(capabilities.target_must_progress())),
            ("features", lowercase_names(capabilities.features.iter_names()).join(" ")),
        ]);
    }
    let notes = resource.notes.lines().map(|note| note.split_once(": ").unwrap_or(("note", note)));
    rows.extend(notes.map(|(label, value)| (label, value.into())));
    let lines = rows.iter().filter(|(_, value)| !value.is_empty());
    format!("{resource} (provider {}, memory domain {})\n", resource.provider, resource.domain)
        + &lines.map(|(label, value)| format!("  {label:<21} {value}\n")).collect::<String>()
}
