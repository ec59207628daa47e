//! Registers the fields of an exchange, and converts views of them to its messages.
//!
//! An *exchange* is a persistent set of sends and receives, such as a halo exchange. Its *fields* are the arrays that
//! hold the messages, and a `Part` is the layout of one message. An *origin* records the library, such as PyTorch, that
//! some memory comes from, and so which CUDA stream an operation on it must wait for.

use pyo3::prelude::*;
use uct::{Access, Part};

use crate::buffer::{OriginSet, View};
use crate::error::create_invalid_error;
use crate::indices::{Indices, extract_each_index};
use crate::region::{Region, Registration};

/// The memory registration of each field.
pub struct Fields(Vec<Registration>);

impl Fields {
    pub fn register(context: &uct::Context, fields: &[Bound<'_, PyAny>]) -> PyResult<Self> {
        let register_field = |field: &Bound<'_, PyAny>| match field.cast::<Region>() {
            Ok(region) => Ok(Region::borrow(region)?.clone()),
            Err(_) => {
                let view = View::new_contiguous(field, "field")?;
                Registration::new(field, view, "field", context, Access::empty())
            }
        };
        fields.iter().map(register_field).collect::<PyResult<_>>().map(Self)
    }

    /// Returns the GPU of the first field that is in GPU memory.
    pub fn find_gpu(&self) -> Option<u32> {
        self.0.iter().find_map(|field| field.region.gpu())
    }

    pub fn collect_origins(&self) -> OriginSet {
        self.0.iter().flat_map(|field| field.origins.iter().cloned()).collect()
    }

    /// Returns the items of `view` in C order, or with `indices` those rows of its first axis.
    pub fn create_part(
        &self,
        view: &Bound<'_, PyAny>,
        indices: Option<&Bound<'_, PyAny>>,
        is_written: bool,
    ) -> PyResult<Part> {
        let view = View::new(view, "view")?;
        if is_written {
            view.check_writable("view")?;
        }
        let View { address, len, layout, .. } = view;
        let location = self.0.iter().find_map(|Registration { region, .. }| {
            let offset = if len == 0 { 0 } else { address.checked_sub(region.as_ptr() as usize)? };
            (len == 0 || offset < region.len()).then_some((region, offset))
        });
        let (region, offset) = location.ok_or_else(|| {
            create_invalid_error(format_args!(
                "the view at {address:#x} is in none of the fields; is it a copy?"
            ))
        })?;
        if let Some(array) = indices {
            let indices = Indices::new(array, "indices")?;
            if indices.iter().any(|index| index.cast_signed() < 0) {
                extract_each_index(array, "indices")?;
            }
            if !layout.is_contiguous() || len != region.len() || offset != 0 || len == 0 {
                return Err(create_invalid_error("a view with indices must be a whole field"));
            }
            let rows = indices.iter().map(|&index| index as usize);
            return Ok(Part::indexed(region, len / layout.row_count, rows));
        }
        let to_unsigned = |&(count, stride): &(usize, i64)| {
            let error =
                |_| create_invalid_error(format_args!("the view has the negative stride {stride}"));
            Ok((count, stride.try_into().map_err(error)?))
        };
        let repeats = layout.repeats.iter().map(to_unsigned).collect::<PyResult<Vec<_>>>()?;
        Ok(Part::strided(region.slice(offset..offset + layout.block_size), &repeats))
    }
}
