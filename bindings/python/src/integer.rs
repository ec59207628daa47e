//! Converts integer arguments, with errors that name the parameter, its value and its range.
//!
//! PyO3's own message names none of those. A method selects the function that has its parameter's name, as in
//! `#[pyo3(from_py_with = integer::tag)] tag: u64`.

use std::fmt::Display;

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(uctrs._errors, RangeError);

/// The Rust type of an integer parameter, or of an optional one.
pub trait Integer: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr> {
    const MAX: u64;
}

macro_rules! implement_integer {
    ($($type:ty),+) => {$(
        impl Integer for $type {
            const MAX: u64 = <$type>::MAX as u64;
        }
    )+};
}
implement_integer!(u16, u32, u64, usize);

impl<T: Integer> Integer for Option<T> {
    const MAX: u64 = T::MAX;
}

/// Converts `value`, which is the argument of the parameter `name`.
#[inline]
pub fn extract<T: Integer>(name: &str, value: &Bound<'_, PyAny>) -> PyResult<T> {
    value.extract().map_err(|error| describe_error(name, value, T::MAX, error))
}

#[cold]
fn describe_error(name: &str, value: &Bound<'_, PyAny>, max: u64, error: PyErr) -> PyErr {
    if error.is_instance_of::<PyOverflowError>(value.py()) {
        reject_range(name, value, max)
    } else if error.is_instance_of::<PyTypeError>(value.py())
        && let Ok(type_name) = value.get_type().name()
    {
        PyTypeError::new_err(format!("{name} has the type {type_name}, expected an integer"))
    } else {
        error
    }
}

/// Returns the `RangeError` for a `value` of the parameter `name` that is not between 0 and `max`.
#[cold]
pub fn reject_range(name: &str, value: impl Display, max: u64) -> PyErr {
    RangeError::new_err(format!("{name}={value} is out of range: expected 0 to {max}"))
}

macro_rules! define_parameters {
    ($($name:ident),+) => {$(
        #[inline]
        pub fn $name<T: Integer>(value: &Bound<'_, PyAny>) -> PyResult<T> {
            extract(stringify!($name), value)
        }
    )+};
}
define_parameters!(context, count, gpu, id, immediate, mask, offset, rank, root, size, tag);
define_parameters!(local_stride, remote_stride);
