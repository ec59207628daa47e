//! The memory layout of a strided array.

use pyo3::PyResult;

use crate::error::create_invalid_error;

/// A contiguous block of bytes, and the axes along which it repeats.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    pub block_size: usize,
    /// A count and a stride in bytes for each axis, innermost first. Empty if the array is contiguous.
    pub repeats: Vec<(usize, i64)>,
    /// The extent of the outermost axis; 1 for a scalar.
    pub row_count: usize,
}

impl Layout {
    /// Returns the layout and the total size of the items. `strides` are in multiples of `stride_unit` bytes; `None`
    /// means C order without gaps.
    #[inline]
    pub fn new<Number: Copy + TryInto<i64> + std::fmt::Debug>(
        name: &str,
        item_size: usize,
        shape: &[Number],
        strides: Option<&[Number]>,
        stride_unit: usize,
    ) -> PyResult<(Self, usize)> {
        let build = || {
            let mut layout = Self { block_size: item_size, repeats: Vec::new(), row_count: 1 };
            let mut len = item_size;
            for (axis, &extent) in shape.iter().enumerate().rev() {
                layout.row_count = usize::try_from(extent.try_into().ok()?).ok()?;
                let stride = match strides {
                    Some(strides) => {
                        (*strides.get(axis)?).try_into().ok()?.checked_mul(stride_unit as i64)?
                    }
                    None => len as i64,
                };
                len =
                    len.checked_mul(layout.row_count).filter(|len| *len <= isize::MAX as usize)?;
                if len == 0 || layout.repeats.is_empty() && stride == layout.block_size as i64 {
                    layout.block_size = len;
                    layout.repeats.clear();
                } else if layout.row_count > 1 {
                    layout.repeats.push((layout.row_count, stride));
                }
            }
            Some((layout, len))
        };
        build().ok_or_else(|| {
            create_invalid_error(format_args!(
                "{name} has an invalid layout: shape={shape:?}, strides={strides:?}"
            ))
        })
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.repeats.is_empty()
    }
}
