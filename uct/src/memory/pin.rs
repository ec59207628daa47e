//! Pins host memory when a GPU first needs to access it.

use std::sync::OnceLock;

use ucs::{Error, ProcessBound, Result};
use uct_core::provider::{GpuResource, ResourceRequest};

use crate::{Context, deferred_free};

/// The lazily created GPU registration of a host memory range. Unpinning waits for every stream, so the registration
/// lasts at least as long as its owner.
#[derive(Default)]
pub(super) struct Pin(OnceLock<Result<ProcessBound<GpuResource>>>);

impl Pin {
    /// Pins the range for every GPU, through the context of `gpu`. Later calls return the first call's result.
    ///
    /// # Safety
    /// The range is the same in each call, and outlives `self`.
    #[inline]
    pub unsafe fn ensure_pinned(
        &self,
        context: &Context,
        gpu: u32,
        address: usize,
        len: usize,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let request = ResourceRequest::Pin { address, len };
        // SAFETY: the caller keeps the range valid for as long as `self`, which owns the result.
        let pin = || unsafe { context.require_accelerator()?.create_resource(gpu, request) };
        // The range can overlap a registration whose release has been deferred.
        let result =
            self.0.get_or_init(|| deferred_free::retry_after_release(pin).map(ProcessBound::new));
        result.as_ref().map(drop).map_err(Error::clone)
    }

    /// Removes and returns the driver's registration, whose destructor waits for every stream.
    pub fn take(&mut self) -> Option<GpuResource> {
        self.0.take()?.ok()?.into_inner()
    }
}
