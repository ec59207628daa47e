//! Non-contiguous arrays and lists of arrays, as the segments of one message.
//!
//! An *origin* records the library, such as PyTorch, that some memory comes from, and so which CUDA stream an operation
//! on it must wait for.

use std::sync::Arc;

use pyo3::exceptions::{PyBaseException, PyMemoryError};
use pyo3::prelude::*;
use uct::{MemoryType, Segment, Source, Target};

use super::{CallOptions, Layout, Origin, View};
use crate::deferred::KeepAlive;
use crate::error::create_invalid_error;
use crate::region::Slice;

/// The memory of a vector or strided message.
#[derive(Default)]
pub struct SegmentList {
    segments: Segments,
    /// The total size of the segments in bytes.
    pub len: usize,
    has_gpu_memory: bool,
    /// These keep the segments valid.
    owners: (Vec<KeepAlive>, Vec<uct::Region>),
}

#[derive(Default)]
struct Segments(Vec<Segment>);

// SAFETY: a `Segment` is only an address range. `SegmentList::owners`, which is `Send`, keeps the memory valid.
unsafe impl Send for Segments {}

impl SegmentList {
    /// Describes the concatenation of `items`, each in C order, and applies the ordering rule to them. If `is_list`,
    /// they are the elements of the parameter `name`, and an error names the index of the invalid one.
    pub fn new(
        items: &[Bound<'_, PyAny>],
        is_list: bool,
        name: &str,
        is_written: bool,
        context: &uct::Context,
        options: &mut CallOptions<'_, '_>,
    ) -> PyResult<Self> {
        let (mut list, mut origins) = (Self::default(), Vec::<Arc<Origin>>::new());
        for (index, item) in items.iter().enumerate() {
            list.push_item(item, name, is_written, context, &mut origins).inspect_err(|error| {
                if is_list {
                    add_item_index(error.value(item.py()), name, index);
                }
            })?;
        }
        options.wait_for_producers(context, origins.iter().map(|origin| &**origin))?;
        Ok(list)
    }

    /// Appends the segments of `item`, and adds its origins to `origins`.
    #[inline]
    fn push_item(
        &mut self,
        item: &Bound<'_, PyAny>,
        name: &str,
        is_written: bool,
        context: &uct::Context,
        origins: &mut Vec<Arc<Origin>>,
    ) -> PyResult<()> {
        if let Ok(slice) = item.cast::<Slice>() {
            let (registration, range) =
                (slice.get().borrow_registration(item.py())?, slice.get().range());
            let region = &registration.region;
            if is_written && !region.access().contains(uct::Access::LOCAL_WRITE) {
                return Err(create_invalid_error(format_args!("{name} has a read-only region")));
            }
            let layout = Layout { block_size: range.len(), repeats: Vec::new(), row_count: 1 };
            self.push_array(region.as_ptr() as usize + range.start, &layout, range.len())?;
            self.has_gpu_memory |= region.gpu().is_some();
            self.owners.1.push(region.clone());
            origins.extend(registration.origins.iter().cloned());
        } else {
            let view = View::new(item, name)?;
            if is_written {
                view.check_writable(name)?;
                if view.layout.repeats.iter().any(|&(_, stride)| stride == 0) {
                    return Err(create_invalid_error(format_args!(
                        "{name} is a broadcast view, whose items share memory"
                    )));
                }
            }
            self.push_array(view.address, &view.layout, view.len)?;
            self.has_gpu_memory |= view.is_on_gpu();
            origins.extend(view.find_origin(item.py(), context, name)?.map(Arc::new));
            self.owners.0.push(KeepAlive::new(view.export));
        }
        Ok(())
    }

    /// Appends one segment for each position along the axes outside the innermost strided one.
    fn push_array(&mut self, address: usize, layout: &Layout, len: usize) -> PyResult<()> {
        self.len = self.len.saturating_add(len);
        let mut axes =
            layout.repeats.iter().map(|&(count, stride)| (count, stride as isize)).peekable();
        let (mut count, stride) = axes.next().unwrap_or((1, 0));
        // An axis that continues the innermost one at the same stride only lengthens the segment.
        while let Some((outer_count, _)) = axes
            .next_if(|&(_, outer_stride)| stride.checked_mul(count as isize) == Some(outer_stride))
        {
            count *= outer_count;
        }
        let (first, segments) = (self.segments.0.len(), &mut self.segments.0);
        segments.push(Segment { address: address as _, len: layout.block_size, count, stride });
        for (outer_count, outer_stride) in axes {
            let inner = first..segments.len();
            let additional = inner.len() * (outer_count - 1);
            segments
                .try_reserve(additional)
                .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
            for position in 1..outer_count {
                for index in inner.clone() {
                    let offset = outer_stride.wrapping_mul(position as isize);
                    let address = segments[index].address.wrapping_offset(offset);
                    segments.push(Segment { address, ..segments[index] });
                }
            }
        }
        Ok(())
    }

    fn into_parts(self) -> (Vec<Segment>, Option<MemoryType>, Option<Arc<dyn Send + Sync>>) {
        (
            self.segments.0,
            (!self.has_gpu_memory).then_some(MemoryType::Host),
            Some(Arc::new(self.owners)),
        )
    }

    /// Packs the segments, without the GIL.
    pub fn into_source(self, py: Python<'_>, context: &uct::Context) -> Source<'static> {
        py.detach(|| {
            let (segments, memory_type, owner) = self.into_parts();
            // SAFETY: `owner` keeps every segment valid, and `memory_type` is `Host` only if none is GPU memory.
            unsafe { Source::segments(context, &segments, memory_type, owner) }
        })
    }

    /// The list must have been created with `is_written`.
    pub fn into_target(self, py: Python<'_>, context: &uct::Context) -> Target<'static> {
        py.detach(|| {
            let (segments, memory_type, owner) = self.into_parts();
            // SAFETY: as in `into_source`, and `new` has checked that the segments are writable.
            unsafe { Target::segments(context, &segments, memory_type, owner) }
        })
    }
}

/// Makes the message of `exception` start with `name[index]`, in place of `name` if it starts with that. An exception
/// with other arguments than one message, which an array library can raise, gets a note instead.
#[cold]
fn add_item_index(exception: &Bound<'_, PyBaseException>, name: &str, index: usize) {
    let Ok((message,)) = exception.getattr("args").and_then(|args| args.extract::<(String,)>())
    else {
        _ = exception.call_method1("add_note", (format!("while converting {name}[{index}]"),));
        return;
    };
    let message = match message.strip_prefix(name).filter(|rest| rest.starts_with([' ', ':'])) {
        Some(rest) => format!("{name}[{index}]{rest}"),
        None => format!("{name}[{index}]: {message}"),
    };
    _ = exception.setattr("args", (message,));
}
