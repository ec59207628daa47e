//! Prevents PyTorch from freeing the memory of a storage while the library uses it.
//!
//! A reference keeps a storage alive, but `resize_` and `share_memory_` replace the memory inside it. Every resize, on
//! any device and from any language, first checks `c10::StorageImpl::resizable_`. From Python only `Tensor.numpy`
//! clears that flag, permanently and only on the CPU, so this module writes the flag itself.

use std::collections::BTreeMap;
use std::sync::Mutex;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCFunction, PyString};
use uct::log::Level;

use crate::error::create_invalid_error;
use crate::shared::lock;

/// The number of locks on each storage, and whether the storage was resizable, by the address of its `StorageImpl`.
/// Only threads that hold the GIL use the map.
static LOCKED_STORAGES: Mutex<BTreeMap<usize, (usize, bool)>> = Mutex::new(BTreeMap::new());

/// A lower bound of `sizeof(StorageImpl)`: the object header, the data pointer, the size, the flags and the allocator.
const MIN_STORAGE_IMPL_SIZE: usize = 72;

/// Keeps a `torch.UntypedStorage` alive, and its memory at the present address.
pub struct StorageLock {
    storage: Py<PyAny>,
    impl_address: usize,
    /// The address of `resizable_`, or `None` if [`find_flag_offset`] has failed.
    flag_address: Option<usize>,
    /// Whether `share_memory_` would move the memory.
    is_movable: bool,
}

impl StorageLock {
    /// Locks `storage`. Locks of one storage nest.
    pub fn new(storage: Bound<'_, PyAny>, is_on_gpu: bool) -> PyResult<Self> {
        static FLAG_OFFSET: PyOnceLock<Option<usize>> = PyOnceLock::new();
        let py = storage.py();
        let impl_address = get_impl_address(&storage)?;
        let flag_offset = FLAG_OFFSET.get_or_try_init(py, || find_flag_offset(py))?;
        let flag_address = flag_offset.map(|offset| impl_address + offset);
        let is_movable =
            !is_on_gpu && !storage.call_method0(intern!(py, "is_shared"))?.is_truthy()?;
        lock(&LOCKED_STORAGES)
            .entry(impl_address)
            // SAFETY: `storage` keeps its `StorageImpl` alive.
            .or_insert_with(|| (0, flag_address.is_some_and(|at| unsafe { swap_flag(at, false) })))
            .0 += 1;
        let guard = Self { storage: storage.unbind(), impl_address, flag_address, is_movable };
        if is_movable {
            // PyTorch keeps one Python object for each storage, so its attributes hide these methods from all callers.
            for name in get_sharing_methods(py) {
                guard.storage.setattr(py, name, get_sharing_refusal(py)?)?;
            }
        }
        Ok(guard)
    }

    fn unlock(&self, py: Python<'_>) {
        let mut storages = lock(&LOCKED_STORAGES);
        let Some((lock_count, _)) = storages.get_mut(&self.impl_address) else { return };
        *lock_count -= 1;
        if *lock_count > 0 {
            return;
        }
        if let (Some((_, true)), Some(flag_address)) =
            (storages.remove(&self.impl_address), self.flag_address)
        {
            // SAFETY: `self.storage` keeps its `StorageImpl` alive.
            unsafe { swap_flag(flag_address, true) };
        }
        drop(storages);
        if self.is_movable {
            for name in get_sharing_methods(py) {
                _ = self.storage.bind(py).delattr(name);
            }
        }
    }
}

impl Drop for StorageLock {
    fn drop(&mut self) {
        Python::try_attach(|py| self.unlock(py));
    }
}

fn get_impl_address(storage: &Bound<'_, PyAny>) -> PyResult<usize> {
    storage.getattr(intern!(storage.py(), "_cdata"))?.extract()
}

/// Stores `is_resizable`, and returns the previous value.
///
/// # Safety
/// `flag_address` is the address of a `bool` in a live `StorageImpl`.
unsafe fn swap_flag(flag_address: usize, is_resizable: bool) -> bool {
    // SAFETY: the byte is valid, as this function requires.
    unsafe { (flag_address as *mut u8).replace(is_resizable.into()) != 0 }
}

/// Returns the offset of `resizable_`, which is in the word after the storage's size. The offset is tested on a new
/// storage, so an unknown layout gives `None` and never a write to one of the program's storages.
fn find_flag_offset(py: Python<'_>) -> PyResult<Option<usize>> {
    const PROBE_SIZE: usize = 1237;
    const WORD_SIZE: usize = size_of::<usize>();
    let torch = py.import("torch")?;
    let options = pyo3::types::IntoPyDict::into_py_dict([("device", "cpu")], py)?;
    let probe = torch.call_method("UntypedStorage", (PROBE_SIZE,), Some(&options))?;
    let impl_address = get_impl_address(&probe)?;
    // SAFETY: `probe` keeps its `StorageImpl` alive, which is aligned and has at least `MIN_STORAGE_IMPL_SIZE` bytes.
    let read_word = |offset: usize| unsafe { ((impl_address + offset) as *const usize).read() };
    let flags_offset = (WORD_SIZE..MIN_STORAGE_IMPL_SIZE)
        .step_by(WORD_SIZE)
        .find(|offset| read_word(offset - WORD_SIZE) == PROBE_SIZE);
    if let Some(flags_offset) = flags_offset
        && let Some(index) =
            read_word(flags_offset).to_ne_bytes().iter().position(|&byte| byte == 1)
    {
        let offset = flags_offset + index;
        // SAFETY: the byte is inside the `StorageImpl` of `probe`, and is restored before `probe` is freed.
        let is_resizable = unsafe {
            swap_flag(impl_address + offset, false);
            let is_resizable = probe.call_method0("resizable");
            swap_flag(impl_address + offset, true);
            is_resizable
        };
        if !is_resizable?.is_truthy()? {
            return Ok(Some(offset));
        }
    }
    let message = format!(
        "cannot lock the storages of PyTorch {}: do not resize a tensor that is registered or in flight",
        torch.getattr("__version__")?
    );
    crate::deferred::defer_log_message(Level::WARN, &message);
    Ok(None)
}

/// Returns the names of the methods through which `share_memory_` and `torch.multiprocessing` move a CPU storage.
fn get_sharing_methods(py: Python<'_>) -> [&Bound<'_, PyString>; 2] {
    [intern!(py, "_share_fd_cpu_"), intern!(py, "_share_filename_cpu_")]
}

/// Returns the function that replaces the sharing methods of a locked storage.
fn get_sharing_refusal(py: Python<'_>) -> PyResult<&Py<PyCFunction>> {
    static REFUSAL: PyOnceLock<Py<PyCFunction>> = PyOnceLock::new();
    let message = "cannot move a tensor to shared memory while it is registered or in flight; \
                   call share_memory_() before its first use";
    let refuse = move |_: &Bound<'_, _>, _: Option<&Bound<'_, _>>| {
        Err::<(), _>(create_invalid_error(message))
    };
    REFUSAL.get_or_try_init(py, || Ok(PyCFunction::new_closure(py, None, None, refuse)?.unbind()))
}
