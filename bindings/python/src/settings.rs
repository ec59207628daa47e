//! Converts Python keyword arguments, such as `tls="shm"`, to the library's settings.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use uct::Settings;

/// Converts each value with `str`, and joins the items of a list or tuple with commas. `None` leaves a setting unset.
pub fn parse_keywords(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Settings> {
    let mut settings = Settings::default();
    for (name, value) in keywords.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
        let items = if is_list_or_tuple(&value) { value.extract()? } else { vec![value] };
        let texts = items.iter().map(|item| item.str()?.extract::<String>());
        settings.set(name.extract()?, texts.collect::<PyResult<Vec<_>>>()?.join(","));
    }
    Ok(settings)
}

/// Returns the keyword of an environment variable, such as `ib_sl` for `UCT_IB_SL`.
pub fn to_keyword(variable: &str) -> String {
    variable.trim_start_matches("UCT_").to_lowercase()
}

#[inline]
pub fn is_list_or_tuple(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()
}
