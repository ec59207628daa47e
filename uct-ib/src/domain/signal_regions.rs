//! The table of host memory regions in which a peer's put-with-signal may increment a counter.
//!
//! When a signal arrives as immediate data, the CPU increments the counter, and so must make the
//! rkey, bounds and alignment checks that the NIC makes for an atomic.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use crate::rc::RemoteAddress;

/// The regions of one domain that allow remote atomics, indexed by strict rkey.
#[derive(Default)]
pub struct SignalRegions(Mutex<HashMap<u32, Arc<Region>>>);

struct Region {
    range: Range<u64>,
    /// Read-locked during an increment, so that deregistration on another thread waits for the
    /// increment to finish. Nothing else contends for the lock.
    is_registered: RwLock<bool>,
}

/// Removes a region from [`SignalRegions`] when dropped.
pub struct SignalRegionGuard {
    regions: Arc<SignalRegions>,
    rkey: u32,
}

/// An aligned 64-bit counter in a region that was registered when the counter was looked up.
pub struct SignalCounter {
    region: Arc<Region>,
    address: u64,
}

impl SignalRegions {
    /// Allows signals to `address..address + len` under `rkey`, until the result is dropped.
    ///
    /// # Safety
    /// The range is writable host memory until the result is dropped, and `rkey` is not in the table.
    pub(crate) unsafe fn insert_region(
        self: &Arc<Self>,
        rkey: u32,
        address: usize,
        len: usize,
    ) -> SignalRegionGuard {
        let range = address as u64..(address + len) as u64;
        self.lock().insert(rkey, Arc::new(Region { range, is_registered: RwLock::new(true) }));
        SignalRegionGuard { regions: self.clone(), rkey }
    }

    /// Looks up a counter. Returns `None` if `rkey` is unknown, or if `address` is misaligned or out
    /// of bounds.
    pub fn find_counter(
        &self,
        RemoteAddress { address, rkey }: RemoteAddress,
    ) -> Option<SignalCounter> {
        let region = self.lock().get(&rkey)?.clone();
        let in_bounds =
            region.range.start <= address && address.checked_add(8)? <= region.range.end;
        (in_bounds && address.is_multiple_of(8)).then_some(SignalCounter { region, address })
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u32, Arc<Region>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SignalCounter {
    /// Adds 1 to the counter. Returns `false` if its region has been deregistered. A GPU kernel that
    /// polls pinned memory sees the store without any CUDA call.
    #[inline]
    pub fn try_increment(&self) -> bool {
        let is_registered =
            self.region.is_registered.read().unwrap_or_else(PoisonError::into_inner);
        if *is_registered {
            // SAFETY: `find_counter` checked alignment and bounds, and the region stays valid while
            // `is_registered` is true and locked.
            let counter = unsafe { AtomicU64::from_ptr(self.address as *mut u64) };
            // Release: pairs with the waiter's acquire load, and publishes the put data that the
            // signal's receive CQE made visible to this thread.
            counter.fetch_add(1, Ordering::Release);
        }
        *is_registered
    }
}

impl Drop for SignalRegionGuard {
    fn drop(&mut self) {
        let region = self.regions.lock().remove(&self.rkey);
        if let Some(region) = region {
            *region.is_registered.write().unwrap_or_else(PoisonError::into_inner) = false;
        }
    }
}
