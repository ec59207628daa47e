//! The state that the workers of a process share: providers, settings and memory domains.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, RwLock};

use ucs::settings::Settings;
use ucs::{Error, Result};
use uct_core::provider::Accelerator;
use uct_core::{Domain, MemoryType, MemoryTypes, Registry, Resource};

use crate::deferred_free;
use crate::memory::{Location, WeakRegion};
use crate::settings::{self, Policy};
use crate::wireup::resources::{ResourceRole, assign_roles};
use crate::{Failure, Worker};

const NO_GPU: u32 = u32::MAX;

thread_local! {
    /// Set on a thread that must not call the GPU driver, and therefore has no GPU selected.
    pub(crate) static IS_DRIVER_FREE_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// The loaded providers and their memory domains. Any thread can use it, and clones share it.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<ContextState>);

pub(crate) struct ContextState {
    /// A random id, which remote keys carry so that they are used only with their owner.
    pub id: u64,
    pub registry: Registry,
    pub policy: Policy,
    pub accelerator: Option<Arc<dyn Accelerator>>,
    /// The role of each of the registry's resources.
    pub roles: Vec<ResourceRole>,
    /// The lazily opened memory domains. A domain's index is the index of its first resource.
    domains: Vec<OnceLock<Result<Domain>>>,
    /// The regions that peers may access by staging, by region id.
    pub exposed_regions: RwLock<HashMap<u64, WeakRegion>>,
    /// The GPU of the most recent GPU buffer, or [`NO_GPU`]. It is only a hint, so its accesses are relaxed.
    last_used_gpu: AtomicU32,
    /// The cache of [`Context::get_gpu_uuid_hash`], by ordinal. Each GPU has a resource, so it has enough entries.
    gpu_uuid_hashes: Vec<OnceLock<Option<u32>>>,
}

impl Context {
    /// Loads the providers. Values in `settings` override the `UCT_*` variables, which override the settings file.
    pub fn new(settings: Settings) -> Result<Self> {
        let registry = Registry::load(settings.merge_env()?, settings::ALL)?;
        Ok(Self(Arc::new(ContextState {
            id: u64::from_ne_bytes(ucs::random()),
            policy: Policy::from_settings(registry.settings())?,
            accelerator: registry.accelerator(),
            roles: assign_roles(registry.resources(), registry.settings()),
            domains: registry.resources().iter().map(|_| OnceLock::new()).collect(),
            exposed_regions: RwLock::default(),
            last_used_gpu: AtomicU32::new(NO_GPU),
            gpu_uuid_hashes: vec![OnceLock::new(); registry.resources().len()],
            registry,
        })))
    }

    /// Loads the providers with the `UCT_*` variables and the settings file alone.
    pub fn from_env() -> Result<Self> {
        Self::new(Settings::default())
    }

    /// Opens a worker, which has its own address and connections.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self)
    }

    /// Returns the providers, their devices, and the effective settings.
    pub fn registry(&self) -> &Registry {
        &self.0.registry
    }

    /// Returns the GPU runtime, if a provider has one.
    pub fn accelerator(&self) -> Option<&Arc<dyn Accelerator>> {
        self.0.accelerator.as_ref()
    }

    /// Unmaps the peers' GPU memory that no key uses, and frees the pinned and GPU memory whose last user was an
    /// operation. It can wait for queued GPU work. The `close` methods and [`Worker::remove_peer`] call it.
    pub fn release_idle_memory(&self) {
        deferred_free::release(self);
    }

    /// Returns the GPU that this thread has selected, or else the last used one, or else GPU 0.
    pub(crate) fn current_gpu(&self) -> u32 {
        self.selected_gpu().or_else(|| self.last_used_gpu()).unwrap_or(0)
    }

    /// Returns the GPU that this thread has selected. It does not initialize the driver.
    pub(crate) fn selected_gpu(&self) -> Option<u32> {
        self.accelerator().filter(|_| !IS_DRIVER_FREE_THREAD.get())?.current_device()
    }

    /// Returns the GPU of the most recent GPU buffer that the program has passed, if there was any.
    #[inline]
    pub(crate) fn last_used_gpu(&self) -> Option<u32> {
        Some(self.0.last_used_gpu.load(Ordering::Relaxed)).filter(|&gpu| gpu != NO_GPU)
    }

    #[inline]
    pub(crate) fn record_gpu_use(&self, gpu: u32) {
        // Skipping a redundant store keeps the cache line shared between threads.
        if self.last_used_gpu() != Some(gpu) {
            self.0.last_used_gpu.store(gpu, Ordering::Relaxed);
        }
    }

    /// Returns a hash of the UUID of `gpu`, which is the same in every process. The driver must be initialized.
    pub(crate) fn get_gpu_uuid_hash(&self, gpu: u32) -> Option<u32> {
        *self.0.gpu_uuid_hashes.get(gpu as usize)?.get_or_init(|| {
            let uuid = self.accelerator()?.identity(gpu).ok()?.uuid;
            Some(
                uuid.into_iter()
                    .fold(0, |hash: u32, byte| hash.wrapping_mul(257) ^ u32::from(byte)),
            )
        })
    }

    /// Asks the driver what kind of memory `address` points to. The answer is never cached.
    #[inline]
    pub(crate) fn locate_pointer(&self, address: usize) -> Location {
        match self.accelerator().map(|accelerator| accelerator.query_pointer(address)) {
            Some(pointer) if pointer.memory == MemoryType::Gpu => {
                self.record_gpu_use(pointer.device);
                Location::Gpu(pointer.device)
            }
            Some(pointer) if pointer.pinned => Location::Pinned(pointer.device),
            _ => Location::Host,
        }
    }

    /// Copies between host and GPU memory, and returns when the copy has completed.
    ///
    /// # Safety
    /// `from` is readable and `to` is writable for `len` bytes.
    pub(crate) unsafe fn copy_gpu_memory(
        &self,
        to: usize,
        from: usize,
        len: usize,
    ) -> Result<(), Failure> {
        // SAFETY: the caller keeps both ranges valid.
        let copy = |accelerator: &dyn Accelerator| unsafe { accelerator.copy(to, from, len) };
        self.require_accelerator().and_then(copy).map_err(Failure::from_gpu_error)
    }

    pub(crate) fn require_accelerator(&self) -> Result<&dyn Accelerator> {
        self.0.accelerator.as_deref().ok_or_else(|| {
            Error::unavailable("GPU runtime", "no loaded provider has an accelerator")
                .with_hint("`uct_info` shows the reason")
        })
    }

    pub(crate) fn require_staging(&self) -> Result<()> {
        self.0.policy.staging.then_some(()).ok_or_else(|| {
            Error::unsupported(
                "GPU memory",
                "it may need host bounce buffers, and UCT_STAGING is `no`",
            )
        })
    }

    pub(crate) fn resources(&self) -> &[Resource] {
        self.0.registry.resources()
    }

    /// Returns the index of the memory domain of the resource with index `resource`.
    pub(crate) fn domain_index(&self, resource: usize) -> usize {
        let resources = self.resources();
        let first = resources.iter().position(|other| other.shares_domain(&resources[resource]));
        first.unwrap_or(resource)
    }

    /// Returns the memory domain of a resource, and opens it on first use.
    pub(crate) fn domain(&self, resource: usize) -> Result<&Domain> {
        self.open_domain(resource, &self.resources()[resource])
    }

    /// As [`domain`](Self::domain). If the resource is unusable with the context's settings, the domain is opened with
    /// the per-peer settings of `overridden`.
    pub(crate) fn open_domain(&self, index: usize, overridden: &Resource) -> Result<&Domain> {
        let plain = &self.resources()[index];
        let resource = if plain.unusable.is_none() { plain } else { overridden };
        let domain =
            self.0.domains[self.domain_index(index)].get_or_init(|| resource.open_domain());
        domain.as_ref().map_err(Error::clone)
    }

    /// Returns the resources that carry data and whose domains open, with their indices.
    pub(crate) fn data_resources(&self) -> impl Iterator<Item = (usize, &Resource)> {
        self.resources().iter().enumerate().filter(|&(index, _)| {
            self.0.roles[index] == ResourceRole::Data && self.domain(index).is_ok()
        })
    }

    /// Returns the index of the resource for `gpu`. A provider lists one resource per GPU, in the order of ordinals.
    pub(crate) fn gpu_resource(&self, gpu: u32) -> Result<usize> {
        let resources = self.resources().iter().enumerate();
        let mut gpus =
            resources.filter(|(_, resource)| resource.capabilities.memory == MemoryTypes::GPU);
        gpus.nth(gpu as usize).map(|(index, _)| index).ok_or_else(|| {
            Error::unavailable(format_args!("GPU {gpu}"), "no provider lists it")
                .with_hint("`uct_info` shows the reason")
        })
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
