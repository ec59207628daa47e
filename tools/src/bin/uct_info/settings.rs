//! Formats each setting with its effective value, the source of that value, and optionally its documentation.

use serde_json::{Value, json};
use ucs::settings::{Kind, Setting};
use ucs::units::format_size;
use uct::transport::Registry;

/// Describes the values that `setting` accepts.
fn describe_values(setting: &Setting) -> String {
    let auto = if setting.default == "auto" { ", or auto" } else { "" };
    match setting.kind {
        Kind::Text => format!("text{auto}"),
        Kind::Names => "names".into(),
        Kind::Integer(min, max) => format!("{min} to {max}{auto}"),
        Kind::Size(min, max) => format!("{} to {}{auto}", format_size(min), format_size(max)),
        Kind::Duration => format!("a time{auto}"),
        Kind::Choice(choices) => choices.replace('|', ", "),
    }
}

pub fn to_json(registry: &Registry) -> Vec<Value> {
    let format_setting = |setting: &Setting| {
        let (value, origin) = registry.settings().raw(setting);
        json!({
            "name": setting.name,
            "value": value,
            "origin": origin.to_string(),
            "default": setting.default,
            "values": describe_values(setting),
            "doc": setting.doc,
        })
    };
    registry.schema().iter().map(format_setting).collect()
}

pub fn format_text(registry: &Registry, includes_docs: bool) -> String {
    let format_setting = |setting: &Setting| {
        let (value, origin) = registry.settings().raw(setting);
        let line = format!("{:<40} # {origin}\n", format!("{}={value}", setting.name));
        if includes_docs {
            format!("# {}\n# Values: {}\n{line}\n", setting.doc, describe_values(setting))
        } else {
            line
        }
    };
    registry.schema().iter().map(format_setting).collect()
}

/// Formats the table of `docs/settings.md`.
pub fn format_markdown(registry: &Registry) -> String {
    let format_row = |setting: &Setting| {
        let Setting { name, default, doc, .. } = setting;
        let default = if default.is_empty() { "unset".into() } else { format!("`{default}`") };
        format!(
            "| `{name}` | {} | {default} | {} |\n",
            describe_values(setting),
            doc.replace('|', "\\|")
        )
    };
    "| Setting | Values | Default | Meaning |\n|---|---|---|---|\n".to_owned()
        + &registry.schema().iter().map(format_row).collect::<String>()
}
