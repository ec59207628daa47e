//! The local memory of one operation.
//!
//! An *origin* records the library, such as PyTorch, that some memory comes from, and so which CUDA stream an operation
//! on it must wait for.

use std::ops::Range;

use pyo3::prelude::*;
use uct::{Source, Target};

use super::segments::SegmentList;
use super::short::MAX_SHORT_LEN;
use super::{CallOptions, View};
use crate::closable::Ref;
use crate::error::create_invalid_error;
use crate::region::{Registration, Slice};
use crate::settings::is_list_or_tuple;

/// A `data` or `buffer` argument that has been synchronized with its producer stream. It is single-use.
pub struct Operand<'a> {
    context: &'a uct::Context,
    memory: Memory<'a>,
}

enum Memory<'a> {
    /// A byte range of a registered region.
    Registered(Ref<'a, Registration>, Range<usize>),
    /// `None` once the library owns the view.
    Contiguous(Option<View>),
    /// A non-contiguous array, or a list of arrays.
    Segmented(Box<SegmentList>),
}

impl<'a> Operand<'a> {
    /// Describes the `data` argument. Only messages, for which `allows_segments` is set, can be non-contiguous.
    #[inline]
    pub fn new_source(
        data: &'a Bound<'_, PyAny>,
        context: &'a uct::Context,
        options: &mut CallOptions<'_, '_>,
        allows_segments: bool,
    ) -> PyResult<Self> {
        Self::new(data, false, context, options, allows_segments)
    }

    /// As [`Self::new_source`], for the `buffer` argument, which must be writable.
    #[inline]
    pub fn new_target(
        buffer: &'a Bound<'_, PyAny>,
        context: &'a uct::Context,
        options: &mut CallOptions<'_, '_>,
        allows_segments: bool,
    ) -> PyResult<Self> {
        Self::new(buffer, true, context, options, allows_segments)
    }

    #[inline]
    fn new(
        object: &'a Bound<'_, PyAny>,
        is_written: bool,
        context: &'a uct::Context,
        options: &mut CallOptions<'_, '_>,
        allows_segments: bool,
    ) -> PyResult<Self> {
        let name = if is_written { "buffer" } else { "data" };
        if let Ok(slice) = object.cast::<Slice>() {
            let registration = slice.get().borrow_registration(object.py())?;
            if !registration.origins.is_empty() || options.stream.is_some() {
                options.wait_for_producers(context, registration.iter_origins())?;
            }
            return Ok(Self {
                context,
                memory: Memory::Registered(registration, slice.get().range()),
            });
        }
        let is_list = allows_segments && is_list_or_tuple(object);
        let items = if is_list {
            object.extract()?
        } else {
            let view = View::new(object, name)?;
            if view.layout.is_contiguous() || !allows_segments {
                view.check_contiguous(name)?;
                if is_written {
                    view.check_writable(name)?;
                }
                if view.is_on_gpu() || options.stream.is_some() {
                    options.wait_for_producers(
                        context,
                        &view.find_origin(object.py(), context, name)?,
                    )?;
                }
                return Ok(Self { context, memory: Memory::Contiguous(Some(view)) });
            }
            vec![object.clone()]
        };
        let segments = SegmentList::new(&items, is_list, name, is_written, context, options)?;
        Ok(Self { context, memory: Memory::Segmented(Box::new(segments)) })
    }

    #[inline]
    pub fn len(&self) -> usize {
        match &self.memory {
            Memory::Registered(_, range) => range.len(),
            Memory::Contiguous(view) => view.as_ref().map_or(0, |view| view.len),
            Memory::Segmented(segments) => segments.len,
        }
    }

    #[inline]
    pub fn take_source(&mut self, py: Python<'_>) -> Source<'_> {
        match &mut self.memory {
            Memory::Registered(registration, range) => {
                registration.region.slice(range.clone()).into()
            }
            Memory::Contiguous(view) => {
                let Some(view) = view.take_if(|view| view.len > MAX_SHORT_LEN || view.is_on_gpu())
                else {
                    return view.as_ref().and_then(View::as_host_bytes).unwrap_or_default().into();
                };
                let (address, len) = (view.address as *const u8, view.len);
                // SAFETY: the owner keeps the memory valid, and its exporter has reported the memory type. Python
                // code must not modify a buffer that is in flight.
                unsafe {
                    if view.is_on_gpu() {
                        Source::raw(self.context, address, len, Some(view.into_owner()))
                    } else {
                        Source::host(address, len, Some(view.into_owner()))
                    }
                }
            }
            Memory::Segmented(segments) => {
                std::mem::take(&mut **segments).into_source(py, self.context)
            }
        }
    }

    /// The operand must come from [`Self::new_target`].
    #[inline]
    pub fn take_target(&mut self, py: Python<'_>) -> Target<'_> {
        match &mut self.memory {
            Memory::Registered(registration, range) => {
                registration.region.slice(range.clone()).into()
            }
            Memory::Contiguous(view) => {
                let view = view.take().expect("an operand is consumed only once");
                let (address, len) = (view.address as *mut u8, view.len);
                // SAFETY: as in `take_source`, and `new_target` has checked that the memory is writable.
                unsafe {
                    if view.is_on_gpu() {
                        Target::raw(self.context, address, len, Some(view.into_owner()))
                    } else {
                        Target::host(address, len, Some(view.into_owner()))
                    }
                }
            }
            Memory::Segmented(segments) => {
                std::mem::take(&mut **segments).into_target(py, self.context)
            }
        }
    }
}

/// A copy of a short host buffer, such as an address or a key.
pub struct Bytes(pub Vec<u8>);

impl FromPyObject<'_, '_> for Bytes {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let view = View::new_contiguous(&object, "the argument")?;
        let bytes = view.as_host_bytes();
        Ok(Self(
            bytes
                .ok_or_else(|| {
                    create_invalid_error("the argument is GPU memory, expected host memory")
                })?
                .into(),
        ))
    }
}
