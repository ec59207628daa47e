//! Reads the TOML file that `UCT_CONFIG_FILE` names, as pairs of a setting's name and value.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::{Table, Value};

use crate::{Context, Error, Result};

const MAX_LEN: u64 = 1 << 20;

/// Reads the file, and returns its values by full name. `sl = 3` under `[ib]`, `ib_sl = 3` and `UCT_IB_SL = 3` are one setting.
pub(super) fn read_values(path: &Path) -> Result<Vec<(String, String)>> {
    let mut text = String::new();
    let read_len =
        File::open(path).and_then(|file| file.take(MAX_LEN + 1).read_to_string(&mut text));
    if read_len.context(path.display())? as u64 > MAX_LEN {
        return Err(Error::invalid(path.display(), "longer than the limit of 1 MiB"));
    }
    let mut values = Vec::new();
    flatten_table("", &text.parse::<Table>().context(path.display())?, &mut values);
    values.sort();
    match values.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => {
            Err(Error::invalid(path.display(), format_args!("{} is set twice", pair[0].0)))
        }
        None => Ok(values),
    }
}

fn flatten_table(prefix: &str, table: &Table, values: &mut Vec<(String, String)>) {
    for (key, value) in table {
        match value {
            Value::Table(inner) => flatten_table(&format!("{prefix}{key}_"), inner, values),
            _ => values.push((super::to_full_name(&format!("{prefix}{key}")), format_value(value))),
        }
    }
}

fn format_value(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(on) => if *on { "yes" } else { "no" }.into(),
        Value::Datetime(time) => time.to_string(),
        Value::Array(items) => items.iter().map(format_value).collect::<Vec<_>>().join(","),
        Value::Table(_) => "{...}".into(),
    }
}
