//! [`Region`], like `ucp_mem_map`: allocates or registers memory in every memory domain in use, and packs its remote
//! key.

use std::ops::{Deref, RangeBounds};
use std::sync::{Arc, OnceLock, PoisonError, Weak};

use ucs::{Error, Result};
use uct_core::{Access, Domain, Features, MemoryType, MemoryTypes};

use super::pin::Pin;
use super::{KEY_FORMAT, Location, PackedKey, Slice};
use crate::{Context, deferred_free};

/// How much GPU memory the shortest allocation occupies.
const MIN_GPU_ALLOCATION_LEN: usize = 2 << 20;

/// Registered host or GPU memory. Operations use it with no copy, and peers access it with its [`key`](Self::key).
///
/// It dereferences to the [accessors](uct_core::Region) that copy bytes and read signals. Clones share the region,
/// which is deregistered when the last clone has been dropped and the last operation on it has completed.
#[derive(Clone)]
#[doc(alias = "memory_region", alias = "memh")]
pub struct Region(Arc<RegionState>);

pub(crate) struct WeakRegion(Weak<RegionState>);

struct RegionState {
    /// A random id, by which peers name the region in staged puts and gets.
    id: u64,
    access: Access,
    gpu: Option<u32>,
    packed_key: Vec<u8>,
    /// Declared first, so that it is dropped before the memory that it pins.
    pin: Pin,
    registrations: Registrations,
    /// The registration in the domain that allocated or first registered the memory.
    primary: uct_core::Region,
    backing: RegionBacking,
    context: Context,
}

/// A region's registration in each memory domain, indexed by domain.
type Registrations = Box<[OnceLock<Option<uct_core::Region>>]>;

/// What keeps a region's memory valid.
enum RegionBacking {
    /// The primary registration has allocated the memory.
    Allocated,
    /// The primary registration has taken over a vector.
    Shared,
    /// A keep-alive reference that the caller has provided.
    Owner(Arc<dyn Send + Sync>),
    /// The caller keeps the memory valid until the region is dropped.
    Caller,
}

impl Context {
    /// Allocates zeroed host memory, which peers access by the fastest path.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        deferred_free::release_before_new_region();
        let resource = self.select_host_resource()?;
        let primary = self.domain(resource)?.allocate(len, MemoryType::Host, access)?;
        self.create_region(primary.access(), primary, resource, None, RegionBacking::Allocated)
    }

    /// Allocates zeroed memory on the GPU with ordinal `gpu`.
    pub fn allocate_on_gpu(&self, gpu: u32, len: usize, access: Access) -> Result<Region> {
        deferred_free::release_before_new_region();
        let resource = self.gpu_resource(gpu)?;
        let allocate = || self.domain(resource)?.allocate(len, MemoryType::Gpu, access);
        let primary = deferred_free::retry_after_release(allocate)?;
        self.record_gpu_use(gpu);
        self.create_region(primary.access(), primary, resource, Some(gpu), RegionBacking::Allocated)
    }

    /// Takes ownership of `bytes` and registers them. If peers may write the region, those on this host access it by
    /// [emulation](crate::Path::Emulated), because a direct write could not be stopped when the vector is freed.
    /// Memory from [`allocate`](Self::allocate) has no such cost.
    pub fn share(&self, bytes: Vec<u8>, access: Access) -> Result<Region> {
        deferred_free::release_before_new_region();
        let resource = self.select_host_resource()?;
        let primary = self.domain(resource)?.share(bytes, access)?;
        self.create_region(access, primary, resource, None, RegionBacking::Shared)
    }

    /// Registers the caller's host or GPU memory. `owner` keeps it valid, and is dropped after the last access. With
    /// an owner, peers access host memory as they access [shared](Self::share) bytes.
    ///
    /// # Safety
    /// As for [`Domain::register_owned`].
    pub unsafe fn register(
        &self,
        address: *mut u8,
        len: usize,
        access: Access,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Result<Region> {
        deferred_free::release_before_new_region();
        let (gpu, resource) = match self.locate_pointer(address as usize) {
            Location::Gpu(gpu) if len > 0 => (Some(gpu), self.gpu_resource(gpu)?),
            _ => (None, self.select_host_resource()?),
        };
        // SAFETY: this function has the contract of `register_owned`.
        let register = |access| unsafe {
            self.domain(resource)?.register_owned(address, len, access, owner.clone())
        };
        let primary = match register(access) {
            Err(error) if gpu.is_some() && self.0.policy.staging => {
                tracing::info!("peers access the GPU memory at {address:p} by staging: {error}");
                register(access & Access::LOCAL_WRITE)
            }
            result => result,
        };
        let backing = owner.map_or(RegionBacking::Caller, RegionBacking::Owner);
        self.create_region(access, primary?, resource, gpu, backing)
    }

    /// Returns the region that a peer names by `id` in a staged put, get or signal.
    pub(crate) fn find_exposed_region(&self, id: u64) -> Option<Region> {
        self.0.exposed_regions.read().unwrap_or_else(PoisonError::into_inner).get(&id)?.upgrade()
    }

    /// Returns the index of the resource that allocates host memory: one that peers can map, if there is one.
    fn select_host_resource(&self) -> Result<usize> {
        self.data_resources()
            .filter(|(_, resource)| resource.capabilities.memory.has(MemoryType::Host))
            .min_by_key(|(_, resource)| !resource.capabilities.has(Features::DIRECT))
            .map(|(index, _)| index)
            .ok_or_else(|| {
                let transports = self.registry().settings().raw(&uct_core::settings::TLS).0;
                let cause = format_args!(
                    "no transport in use can access host memory: UCT_TLS={transports}"
                );
                Error::unavailable("creating a region", cause)
            })
    }

    /// Registers `primary`, which belongs to `primary_resource`, in every other domain that can access it.
    fn create_region(
        &self,
        access: Access,
        primary: uct_core::Region,
        primary_resource: usize,
        gpu: Option<u32>,
        backing: RegionBacking,
    ) -> Result<Region> {
        let registrations: Registrations =
            self.resources().iter().map(|_| OnceLock::new()).collect();
        registrations[self.domain_index(primary_resource)].get_or_init(|| Some(primary.clone()));
        for (index, resource) in self.data_resources() {
            let (memory, slot) =
                (resource.capabilities.memory, &registrations[self.domain_index(index)]);
            if slot.get().is_none() && memory.has(primary.memory()) && memory != MemoryTypes::GPU {
                let registration = match self.domain(index)?.register_region(&primary) {
                    Err(error) if gpu.is_none() => return Err(error),
                    result => result.inspect_err(|error| tracing::info!("{error}")).ok(),
                };
                slot.get_or_init(|| registration);
            }
        }
        let domain_keys = registrations.iter().enumerate().filter_map(|(domain, slot)| {
            let registration = slot.get()?.as_ref().filter(|region| region.access() == access)?;
            Some((domain, registration.key()))
        });
        // A staged copy can outlast the caller's last clone, so it needs memory that the region itself keeps valid.
        let serves_host_staging = gpu.is_none()
            && self.accelerator().is_some()
            && !matches!(backing, RegionBacking::Caller);
        let id = u64::from_ne_bytes(ucs::random());
        let packed_key = KEY_FORMAT.encode(&PackedKey {
            context_id: self.0.id,
            region_id: id,
            serves_host_staging,
            len: primary.len() as u64,
            misalignment: (primary.as_ptr().addr() % 8) as u8,
            memory: primary.memory(),
            access,
            domain_keys: domain_keys.collect(),
        });
        let (pin, context) = (Pin::default(), self.clone());
        let state = RegionState {
            id,
            access,
            gpu,
            packed_key,
            pin,
            registrations,
            primary,
            backing,
            context,
        };
        let region = Region(Arc::new(state));
        if gpu.is_some() || serves_host_staging {
            let exposed = &self.0.exposed_regions;
            exposed.write().unwrap_or_else(PoisonError::into_inner).insert(id, region.downgrade());
        }
        Ok(region)
    }
}

impl Region {
    /// Returns the packed remote key, which a peer [unpacks](crate::Worker::unpack) to access the region over any
    /// transport.
    #[doc(alias = "rkey")]
    pub fn key(&self) -> &[u8] {
        &self.0.packed_key
    }

    /// Returns the local and remote access rights.
    #[inline]
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// Returns the ordinal of the region's GPU, or `None` for host memory.
    #[inline]
    pub fn gpu(&self) -> Option<u32> {
        self.0.gpu
    }

    /// Returns a byte range of the region, as the local side of an operation. The operation checks the range.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_> {
        let (start, len) = self.0.primary.slice(range).extent();
        Slice { region: self, start, len }
    }

    /// Drops this clone, and frees at once the GPU and pinned memory that is no longer in use. The call can wait for
    /// queued GPU work.
    pub fn close(self) {
        let context = self.0.context.clone();
        drop(self);
        context.release_idle_memory();
    }

    /// Lets GPUs access the region's host memory in place, until the region is dropped.
    #[inline]
    pub(crate) fn pin(&self, gpu: u32) -> Result<()> {
        // SAFETY: the range is always the whole region, and `pin` is dropped before the memory.
        unsafe {
            self.0.pin.ensure_pinned(&self.0.context, gpu, self.as_ptr() as usize, self.len())
        }
    }

    /// Returns whether the program has registered the memory with a keep-alive reference.
    pub(crate) fn has_owner(&self) -> bool {
        matches!(self.0.backing, RegionBacking::Owner(_))
    }

    /// Returns whether the memory is the program's own, rather than allocated or taken over by the library.
    pub(crate) fn is_user_memory(&self) -> bool {
        matches!(self.0.backing, RegionBacking::Owner(_) | RegionBacking::Caller)
    }

    /// Returns whether the library has allocated the memory, so that peers on this host can map it.
    pub(crate) fn is_allocated(&self) -> bool {
        matches!(self.0.backing, RegionBacking::Allocated)
    }

    /// Returns whether the region is GPU memory that another process can map.
    pub(crate) fn is_shareable(&self) -> bool {
        let accelerator = self.0.context.accelerator();
        accelerator.is_some_and(|gpus| gpus.query_pointer(self.as_ptr() as usize).shareable)
            && self.0.primary.access() == self.access()
    }

    /// Returns the registration in `domain`, which is created for local access if there is none. Returns `None` if the
    /// domain cannot register the memory.
    #[inline]
    pub(crate) fn get_registration(
        &self,
        domain: &Domain,
        domain_index: usize,
    ) -> Option<&uct_core::Region> {
        let register = || {
            let access = self.access() & Access::LOCAL_WRITE;
            // SAFETY: every holder of the registration also holds this region, and drops the region last.
            let region = unsafe { domain.register(self.as_ptr(), self.len(), access) };
            region.inspect_err(|error| tracing::info!("{error}")).ok()
        };
        self.0.registrations.get(domain_index)?.get_or_init(register).as_ref()
    }

    /// Returns whether this is the region's only clone.
    pub(crate) fn is_unique(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    #[inline]
    pub(crate) fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn downgrade(&self) -> WeakRegion {
        WeakRegion(Arc::downgrade(&self.0))
    }
}

impl WeakRegion {
    pub fn upgrade(&self) -> Option<Region> {
        self.0.upgrade().map(Region)
    }
}

impl Deref for Region {
    type Target = uct_core::Region;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0.primary
    }
}

impl Drop for RegionState {
    fn drop(&mut self) {
        if self.context.accelerator().is_none() {
            return;
        }
        let exposed = &self.context.0.exposed_regions;
        exposed.write().unwrap_or_else(PoisonError::into_inner).remove(&self.id);
        // A GPU domain's registration of host memory pins it too.
        let gpu_registrations: Vec<_> =
            std::iter::zip(self.context.resources(), &mut self.registrations)
                .filter(|(resource, _)| {
                    self.gpu.is_none() && resource.capabilities.memory == MemoryTypes::GPU
                })
                .filter_map(|(_, slot)| slot.take().flatten())
                .collect();
        let pins = (self.pin.take(), gpu_registrations);
        let (len, is_pinned) = (self.primary.len(), pins.0.is_some() || !pins.1.is_empty());
        match &self.backing {
            RegionBacking::Allocated | RegionBacking::Shared if is_pinned || self.gpu.is_some() => {
                let len = if self.gpu.is_some() { len.max(MIN_GPU_ALLOCATION_LEN) } else { len };
                deferred_free::drop_or_defer(len, (pins, self.primary.clone()));
            }
            RegionBacking::Owner(owner) if is_pinned => {
                deferred_free::drop_or_defer(len, (pins, owner.clone()))
            }
            RegionBacking::Caller if is_pinned => deferred_free::drop_borrowed(pins),
            _ => {}
        }
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.primary.fmt(f)
    }
}
