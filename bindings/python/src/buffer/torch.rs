//! PyTorch tensors, which `uctrs._arrays` inspects directly. Their DLPack export refuses tensors that require
//! gradients, drops the flag of a lazily negated view, and does not keep the storage alive across `set_`.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::storage_lock::StorageLock;
use super::{Export, Layout, Producer, View};

const REQUIRES_GRAD: &str =
    "is read-only: it requires gradients; pass tensor.detach(), or use torch.no_grad()";

/// The tuple that `describe_tensor` returns.
#[derive(FromPyObject)]
struct Description(usize, usize, Vec<i64>, Vec<i64>, bool, bool, bool, Py<PyAny>);

pub fn get_view(tensor: &Bound<'_, PyAny>, name: &str) -> PyResult<View> {
    static DESCRIBE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let describe = DESCRIBE.import(tensor.py(), "uctrs._arrays", "describe_tensor")?;
    let Description(
        address,
        item_size,
        shape,
        strides,
        is_on_gpu,
        is_integer,
        tracks_grad,
        storage,
    ) = describe.call1((tensor, name))?.extract()?;
    let (layout, len) = Layout::new(name, item_size, &shape, Some(&strides), item_size)?;
    Ok(View {
        address,
        len,
        layout,
        read_only_reason: tracks_grad.then_some(REQUIRES_GRAD),
        integer_size: (is_integer && shape.len() == 1).then_some(item_size),
        gpu_producer: is_on_gpu.then_some(Producer::Torch),
        export: Export::TorchStorage {
            _lock: StorageLock::new(storage.into_bound(tensor.py()), is_on_gpu)?,
        },
    })
}

/// Returns a function that raises once `tensor` no longer uses its present memory.
pub fn watch_storage(tensor: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
    let arrays = tensor.py().import("uctrs._arrays")?;
    Ok(arrays.call_method1("watch_storage", (tensor,))?.unbind())
}
