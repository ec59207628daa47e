//! Loading and launching the kernels of `kernel/copy.cu`.
//!
//! Loading a module waits for all running kernels, and one of them may be waiting for this process to make progress.
//! So the module is loaded when the program registers or allocates GPU memory, or creates a stream or copy plan.
//! A connection loads it only if the GPU has no context yet, and so no kernel. A post never loads it.
//!
//! An *indirect copy* reads its addresses and length from a descriptor in memory when it runs, and a *copy plan* is a
//! prepared list of strided copies that is launched repeatedly.

use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::{CUfunction, CUmodule, CUstream};
use ucs::{Error, Result};
use uct_core::Direction;

use crate::driver::{Driver, DriverResult, read_output};
use crate::gpu::Gpu;
use crate::lock;
use crate::partition::WorkItem;
use crate::settings::MultiprocessorLimit;

const PTX: &str = concat!(include_str!("../kernel/copy.ptx"), "\0");
const WARP_SIZE: u32 = 32;
/// The bytes of an indirect copy that one warp moves at a time. It equals `INDIRECT_SLICE_LEN` in `copy.cu`.
const INDIRECT_SLICE_LEN: usize = 8192;
/// The number of warps that fills a large GPU.
const MAX_INDIRECT_WARPS: usize = 8192;

/// The loaded modules, by the handle of their context.
static BY_CONTEXT: Mutex<Vec<(usize, Weak<Kernels>)>> = Mutex::new(Vec::new());

/// The module and its function handles in the primary context of one GPU.
pub struct Kernels {
    gpu: Arc<Gpu>,
    module: usize,
    copy: usize,
    copy_indexed: usize,
    copy_indirect: usize,
    signal: usize,
}

impl Kernels {
    /// Returns the kernels of `gpu` if an accelerator or a domain has loaded them.
    pub fn find_loaded(gpu: &Gpu) -> Option<Arc<Self>> {
        let context = gpu.primary_context().ok()? as usize;
        lock(&BY_CONTEXT)
            .iter()
            .filter(|(other_context, _)| *other_context == context)
            .find_map(|(_, kernels)| kernels.upgrade())
    }

    /// Returns the kernels of `gpu`. All accelerators and domains share them, so only the first call loads them.
    pub fn get_or_load(gpu: &Arc<Gpu>) -> Result<Arc<Self>> {
        if let Some(kernels) = Self::find_loaded(gpu) {
            return Ok(kernels);
        }
        let (context, kernels) = (gpu.primary_context()? as usize, Arc::new(Self::load(gpu)?));
        let mut loaded = lock(&BY_CONTEXT);
        loaded.retain(|(_, kernels)| kernels.strong_count() > 0);
        loaded.push((context, Arc::downgrade(&kernels)));
        Ok(kernels)
    }

    /// Looks up every function at once, because lazy loading would otherwise synchronize at each first launch.
    fn load(gpu: &Arc<Gpu>) -> Result<Self> {
        let cuda = gpu.push_context()?;
        // SAFETY: `PTX` is a terminated string.
        let module =
            unsafe { read_output(|module| cuda.cuModuleLoadData(module, PTX.as_ptr().cast())) }
                .map_err(|error| {
                    Error::failed(format_args!("loading the copy kernels on {}", gpu.name()), error)
                .with_hint(
                    "they need compute capability 6.0 and the driver's libnvidia-ptxjitcompiler",
                )
                })?;
        let find_function = |name: &CStr| {
            // SAFETY: the module is loaded, and `name` is a terminated string.
            unsafe {
                read_output(|function| cuda.cuModuleGetFunction(function, module, name.as_ptr()))
            }
        };
        // The struct exists before the lookups, so that a failed lookup unloads the module.
        let mut kernels = Self {
            gpu: gpu.clone(),
            module: module as usize,
            copy: 0,
            copy_indexed: 0,
            copy_indirect: 0,
            signal: 0,
        };
        kernels.copy = find_function(c"uctrs_copy")? as usize;
        kernels.copy_indexed = find_function(c"uctrs_copy_indexed")? as usize;
        kernels.copy_indirect = find_function(c"uctrs_copy_indirect")? as usize;
        kernels.signal = find_function(c"uctrs_signal")? as usize;
        Ok(kernels)
    }

    /// Launches the copy of `item_count` work items. `item_count` is at least 1.
    ///
    /// # Safety
    /// `items` is in pinned memory. The items and the memory that they name stay valid until the kernel ends.
    pub unsafe fn launch_copy(
        &self,
        cuda: &Driver,
        stream: CUstream,
        mut items: *const WorkItem,
        mut item_count: u32,
        limit: MultiprocessorLimit,
    ) -> DriverResult {
        let shape = LaunchShape::for_warps(item_count, limit);
        let mut arguments = [(&raw mut items).cast(), (&raw mut item_count).cast()];
        // SAFETY: the arguments match `uctrs_copy`, and the memory is valid as this function requires.
        unsafe { launch_kernel(cuda, stream, self.copy, shape, &mut arguments) }
    }

    /// Launches one block copy for each of `index_pairs`, which is not empty. Each pair indexes the local and the
    /// remote block table, which are in GPU memory.
    ///
    /// # Safety
    /// `index_pairs` is in pinned memory. The pairs, the tables and the blocks stay valid until the kernel ends.
    pub unsafe fn launch_indexed_copy(
        &self,
        cuda: &Driver,
        stream: CUstream,
        index_pairs: *const [[u32; 2]],
        (direction, [local_table, remote_table]): (Direction, [u64; 2]),
        limit: MultiprocessorLimit,
    ) -> DriverResult {
        let (mut first_pair, mut pair_count) =
            (index_pairs.cast::<u32>(), index_pairs.len() as u32);
        let (mut source_table, mut target_table, mut is_swapped) = match direction {
            Direction::Put => (local_table, remote_table, 0_u32),
            Direction::Get => (remote_table, local_table, 1),
        };
        let shape = LaunchShape::for_warps(pair_count, limit);
        let mut arguments = [
            (&raw mut first_pair).cast(),
            (&raw mut pair_count).cast(),
            (&raw mut source_table).cast(),
            (&raw mut target_table).cast(),
            (&raw mut is_swapped).cast(),
        ];
        // SAFETY: the arguments match `uctrs_copy_indexed`, and the memory is valid as this function requires.
        unsafe { launch_kernel(cuda, stream, self.copy_indexed, shape, &mut arguments) }
    }

    /// Launches a copy whose descriptor is read when the kernel runs. `max_len` bounds its length, and is at least 1.
    ///
    /// # Safety
    /// `descriptor` is in pinned memory. It and the memory that it names are valid while the kernel runs.
    pub unsafe fn launch_indirect_copy(
        &self,
        cuda: &Driver,
        stream: CUstream,
        mut descriptor: usize,
        max_len: usize,
        limit: MultiprocessorLimit,
    ) -> DriverResult {
        let warp_count = max_len.div_ceil(INDIRECT_SLICE_LEN).min(MAX_INDIRECT_WARPS);
        let shape = LaunchShape::for_warps(warp_count as u32, limit);
        let mut arguments = [(&raw mut descriptor).cast()];
        // SAFETY: the argument matches `uctrs_copy_indirect`, and the memory is valid as this function requires.
        unsafe { launch_kernel(cuda, stream, self.copy_indirect, shape, &mut arguments) }
    }

    /// Launches the increment of the 64-bit word at `counter`.
    ///
    /// # Safety
    /// `counter` is aligned, and stays valid until the kernel ends.
    pub unsafe fn launch_signal(
        &self,
        cuda: &Driver,
        stream: CUstream,
        mut counter: u64,
    ) -> DriverResult {
        let mut arguments = [(&raw mut counter).cast()];
        // SAFETY: the argument matches `uctrs_signal`, and the counter is valid as this function requires.
        unsafe { launch_kernel(cuda, stream, self.signal, LaunchShape::ONE_THREAD, &mut arguments) }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: whoever launches a kernel holds a reference to `self` until the kernel has ended.
        self.gpu.release_resource(|cuda| unsafe { cuda.cuModuleUnload(self.module as CUmodule) });
    }
}

/// The one-dimensional grid and block size of a launch.
struct LaunchShape {
    block_count: u32,
    threads_per_block: u32,
}

impl LaunchShape {
    const ONE_THREAD: Self = Self { block_count: 1, threads_per_block: 1 };

    /// Returns a shape with `warp_count` warps, or with as many as `limit` allows.
    fn for_warps(warp_count: u32, limit: MultiprocessorLimit) -> Self {
        let (warps_per_block, max_block_count) = match limit {
            MultiprocessorLimit::Unlimited => (8, u32::MAX),
            // A block runs on one multiprocessor, so the block count bounds the multiprocessors in use.
            MultiprocessorLimit::AtMost(count) => (32, count.get()),
            MultiprocessorLimit::Zero => (32, 1),
        };
        Self {
            block_count: warp_count.div_ceil(warps_per_block).min(max_block_count),
            threads_per_block: warps_per_block * WARP_SIZE,
        }
    }
}

/// # Safety
/// `arguments` points to valid arguments for `function`, and `stream` is live.
unsafe fn launch_kernel(
    cuda: &Driver,
    stream: CUstream,
    function: usize,
    LaunchShape { block_count, threads_per_block }: LaunchShape,
    arguments: &mut [*mut c_void],
) -> DriverResult {
    let (function, arguments, extra) =
        (function as CUfunction, arguments.as_mut_ptr(), std::ptr::null_mut());
    // SAFETY: the arguments match the kernel's parameters, as this function requires.
    unsafe {
        cuda.cuLaunchKernel(
            function,
            block_count,
            1,
            1,
            threads_per_block,
            1,
            1,
            0,
            stream,
            arguments,
            extra,
        )
    }
}
