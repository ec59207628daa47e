//! Formats the default output of `uct_info`: each provider and its transports, with the reason for any that is
//! unusable.

use serde_json::{Value, json};
use ucs::{Error, Result};
use uct::transport::{ProviderInfo, Registry, Resource, settings};
use uct_tools::{BANDWIDTH_UNITS, TIME_UNITS, format_scaled};

fn format_origin(provider: &ProviderInfo) -> String {
    provider.path.as_ref().map_or("built-in".into(), |path| path.display().to_string())
}

pub fn to_json(registry: &Registry) -> Vec<Value> {
    let provider_to_json = |provider: &ProviderInfo| {
        json!({
            "name": provider.name,
            "origin": format_origin(provider),
            "available": provider.unavailable.is_none(),
            "reason": provider.unavailable,
        })
    };
    registry.providers().iter().map(provider_to_json).collect()
}

pub fn format_summary(registry: &Registry) -> String {
    let mut text = String::new();
    for provider in registry.providers() {
        let status = if provider.unavailable.is_some() { "not usable" } else { "usable" };
        text += &format!("{}: {status} ({})\n", provider.name, format_origin(provider));
        match &provider.unavailable {
            Some(reason) => text += &format!("  {reason}\n"),
            None => {
                let resources = registry.resources().iter().filter(|r| r.provider == provider.name);
                text.extend(resources.map(format_resource));
            }
        }
    }
    if text.is_empty() { "no providers".into() } else { text }
}

fn format_resource(resource: &Resource) -> String {
    let status = match &resource.rejected {
        Some(reason) => format!("not used: {reason}"),
        None => format!("about {}", format_cost(resource)),
    };
    format!("  {:<9} {:<12} {status}\n", resource.transport, resource.name)
}

pub fn format_cost(resource: &Resource) -> String {
    let (latency, bandwidth) =
        (resource.capabilities.latency_ns, resource.capabilities.bytes_per_s);
    format!(
        "{}, {}",
        format_scaled(latency as f64, TIME_UNITS),
        format_scaled(bandwidth as f64, BANDWIDTH_UNITS)
    )
}

/// Fails unless the settings allow `transport` and one of its interfaces opens.
pub fn check_usable(registry: &Registry, transport: &str) -> Result<()> {
    let resource = registry.find(transport, None)?;
    if !registry.settings().name_filter(&settings::TLS).allows(&resource.transport) {
        return Err(Error::unavailable(
            format_args!("transport {transport}"),
            registry.settings().describe_exclusion(&settings::TLS),
        ));
    }
    resource.open().map(drop)
}
