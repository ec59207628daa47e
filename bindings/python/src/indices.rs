//! Converts arrays and iterables of integers to the 32-bit indices that `Batch.select` and indexed exchanges take.

use std::ops::Deref;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyRange};

use crate::buffer::View;
use crate::error::create_invalid_error;
use crate::settings::is_list_or_tuple;

/// 32-bit indices from any array or iterable.
pub enum Indices {
    /// An aligned array of 32-bit integers in host memory. A negative one reads as an index past the end of any table.
    InPlace(View),
    Copied(Vec<u32>),
}

impl Indices {
    pub fn new(array: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        let is_builtin = is_list_or_tuple(array) || array.is_instance_of::<PyRange>();
        let view = (!is_builtin).then(|| View::new(array, name).ok()).flatten();
        match view.filter(|view| view.as_host_bytes().is_some()) {
            Some(view) if view.integer_size == Some(4) && view.address.is_multiple_of(4) => {
                Ok(Self::InPlace(view))
            }
            Some(view) if let Some(indices) = narrow_to_u32(&view) => Ok(Self::Copied(indices)),
            _ => extract_each_index(array, name).map(Self::Copied),
        }
    }
}

impl Deref for Indices {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        match self {
            // SAFETY: every bit pattern is a `u32`. A batch checks its own copy, which no other thread can change.
            Self::InPlace(view) => unsafe { view.as_host_bytes().unwrap_or_default().align_to().1 },
            Self::Copied(indices) => indices,
        }
    }
}

/// Converts the items one at a time. This is slow, but its error names the invalid item.
pub fn extract_each_index(array: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<u32>> {
    let extract_index = |item: PyResult<Bound<'_, PyAny>>| {
        let item = item?;
        let index = item.extract().ok().filter(|_| !item.is_instance_of::<PyBool>());
        index.ok_or_else(|| create_invalid_error(format_args!("{name}: {item:?} is not an index")))
    };
    convert_to_list(array)?.try_iter()?.map(extract_index).collect()
}

/// Returns `array.tolist()`, which is much faster to iterate than an array, or `array` if it has no such method.
pub fn convert_to_list<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let tolist = array.getattr_opt(intern!(array.py(), "tolist"))?;
    tolist.map_or_else(|| Ok(array.clone()), |tolist| tolist.call0())
}

/// Returns `None` unless `view` holds 64-bit integers that all fit into 32 unsigned bits.
fn narrow_to_u32(view: &View) -> Option<Vec<u32>> {
    let bytes = view.as_host_bytes().filter(|_| view.integer_size == Some(8))?;
    let mut all_bits = 0;
    let narrow = |item: &[u8; 8]| {
        all_bits |= u64::from_ne_bytes(*item);
        u64::from_ne_bytes(*item) as u32
    };
    let indices = bytes.as_chunks().0.iter().map(narrow).collect();
    (all_bits >> 32 == 0).then_some(indices)
}
