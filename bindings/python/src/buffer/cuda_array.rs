//! The CUDA Array Interface (`__cuda_array_interface__`), as a consumer.

use pyo3::intern;
use pyo3::prelude::*;

use super::{Export, Layout, Producer, READ_ONLY, View};
use crate::error::create_invalid_error;

fn get_interface<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    object.getattr_opt(intern!(object.py(), "__cuda_array_interface__"))
}

/// Returns whether `object` has the interface and its read-only flag, which DLPack lacks before version 1.
pub fn is_read_only(object: &Bound<'_, PyAny>) -> bool {
    let read_flag =
        |interface: Bound<'_, PyAny>| interface.get_item("data")?.get_item(1)?.is_truthy();
    matches!(get_interface(object).map(|interface| interface.map(read_flag)), Ok(Some(Ok(true))))
}

/// Returns the stream on which the producer may still be using `object`, if there is one.
pub fn get_stream(object: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    let Some(interface) = get_interface(object)? else { return Ok(None) };
    // Versions before 3 name no stream, and their producers use the default one.
    match interface.get_item("version")?.extract::<u32>()? {
        ..3 => Ok(Some(0)),
        _ => interface.call_method1("get", ("stream",))?.extract(),
    }
}

/// Describes `object`, or returns `None` if it does not have the interface.
pub fn get_view(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Option<View>> {
    let Some(interface) = get_interface(object)? else { return Ok(None) };
    let get_optional = |key| interface.call_method1("get", (key,));
    if !get_optional("mask")?.is_none() {
        return Err(create_invalid_error(format_args!(
            "{name} is a masked array, which is not supported"
        )));
    }
    let typestr: String = interface.get_item("typestr")?.extract()?;
    let item_size = parse_item_size(&typestr).ok_or_else(|| {
        create_invalid_error(format_args!("{name} is not plain data: typestr={typestr:?}"))
    })?;
    let shape: Vec<i64> = interface.get_item("shape")?.extract()?;
    let strides: Option<Vec<i64>> = get_optional("strides")?.extract()?;
    let (address, is_read_only): (usize, bool) = interface.get_item("data")?.extract()?;
    let (layout, len) = Layout::new(name, item_size, &shape, strides.as_deref(), 1)?;
    Ok(Some(View {
        address,
        len,
        layout,
        read_only_reason: is_read_only.then_some(READ_ONLY),
        integer_size: None,
        gpu_producer: Some(Producer::CudaArray(object.clone().unbind())),
        export: Export::Object { _object: object.clone().unbind() },
    }))
}

/// Returns the item size in a type string such as `<f4` or `<M8[ns]`, unless the items are pointers.
fn parse_item_size(typestr: &str) -> Option<usize> {
    let size = typestr.get(2..)?.split('[').next()?.parse().ok();
    size.filter(|_| b"biufcmMSV".contains(&typestr.as_bytes()[1]))
}
