//! DLPack, as a consumer. The capsule is kept unconsumed, so its own destructor frees the tensor.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::{Export, Layout, Producer, READ_ONLY, View, cuda_array};
use crate::error::create_invalid_error;

/// `DLTensor`, which is also the first field of the unversioned `DLManagedTensor`.
#[repr(C)]
struct DlTensor {
    data: usize,
    device: [i32; 2],
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`, as major version 1 lays it out.
#[repr(C)]
struct DlManagedTensorVersioned {
    version: [u32; 2],
    manager_context: usize,
    deleter: usize,
    flags: u64,
    tensor: DlTensor,
}

const FLAG_READ_ONLY: u64 = 1;
const FLAG_IS_COPIED: u64 = 2;

/// `kDLCPU` and `kDLCUDAHost`.
const HOST_DEVICE_TYPES: [i32; 2] = [1, 3];
/// `kDLCUDA` and `kDLCUDAManaged`.
const CUDA_DEVICE_TYPES: [i32; 2] = [2, 13];
/// `kDLInt` and `kDLUInt`.
const INTEGER_TYPE_CODES: [u8; 2] = [0, 1];

/// The `stream` argument of `__dlpack__` that names CUDA's legacy default stream.
const STREAM_LEGACY_DEFAULT: isize = 1;
/// The `stream` argument that asks for no synchronization.
const STREAM_NO_SYNC: isize = -1;

fn export<'py>(object: &Bound<'py, PyAny>, stream: Option<isize>) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (object.py(), PyDict::new(object.py()));
    if let Some(stream) = stream {
        options.set_item(intern!(py, "stream"), stream)?;
    }
    options.set_item(intern!(py, "max_version"), (1, 0))?;
    let call = || object.call_method(intern!(py, "__dlpack__"), (), Some(&options));
    match call() {
        // Producers from before version 1 do not know `max_version`.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item("max_version").and_then(|()| call())
        }
        result => result,
    }
}

/// Makes the default stream wait for the work that the producer has queued on `object`.
pub fn order_before_default_stream(object: &Bound<'_, PyAny>) -> PyResult<()> {
    export(object, Some(STREAM_LEGACY_DEFAULT)).map(drop)
}

/// Describes `object`, or returns `None` if it does not implement DLPack. `is_jax` omits the `stream` argument, which
/// makes JAX block until the array has been computed.
pub fn get_view(object: &Bound<'_, PyAny>, name: &str, is_jax: bool) -> PyResult<Option<View>> {
    let Some(get_device) = object.getattr_opt(intern!(object.py(), "__dlpack_device__"))? else {
        return Ok(None);
    };
    let (device_type, _): (i32, Bound<'_, PyAny>) = get_device.call0()?.extract()?;
    let is_on_gpu = CUDA_DEVICE_TYPES.contains(&device_type);
    if !is_on_gpu && !HOST_DEVICE_TYPES.contains(&device_type) {
        return Err(create_invalid_error(format_args!(
            "{name} has the unsupported DLPack device type {device_type}"
        )));
    }
    let stream = (is_on_gpu && !is_jax).then_some(STREAM_NO_SYNC);
    let capsule = export(object, stream)?.cast_into::<PyCapsule>()?;
    // SAFETY: the capsule's name says which structure it points to, and that lives as long as the capsule.
    let (tensor, flags) = unsafe {
        if let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor_versioned")) {
            let major_version = pointer.cast::<u32>().read();
            if major_version != 1 {
                return Err(create_invalid_error(format_args!(
                    "{name} has DLPack version {major_version}, expected 1"
                )));
            }
            let managed = pointer.cast::<DlManagedTensorVersioned>().as_ref();
            (&managed.tensor, managed.flags)
        } else {
            let flags = if cuda_array::is_read_only(object) { FLAG_READ_ONLY } else { 0 };
            (capsule.pointer_checked(Some(c"dltensor"))?.cast::<DlTensor>().as_ref(), flags)
        }
    };
    let get_axes = |array: *const i64| {
        // SAFETY: `shape` and `strides` are null or have `ndim` entries.
        (!array.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(array, tensor.ndim.max(0) as usize) })
    };
    let item_bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if item_bits % 8 != 0 {
        return Err(create_invalid_error(format_args!(
            "{name} has items of {item_bits} bits; view it as bytes"
        )));
    }
    let (item_size, shape) = (item_bits / 8, get_axes(tensor.shape).unwrap_or_default());
    let (layout, len) = Layout::new(name, item_size, shape, get_axes(tensor.strides), item_size)?;
    let is_integer = INTEGER_TYPE_CODES.contains(&tensor.type_code) && tensor.lanes == 1;
    Ok(Some(View {
        address: tensor.data.wrapping_add(tensor.byte_offset as usize),
        len,
        layout,
        // Writes to a copy would not reach `object`.
        read_only_reason: (flags & (FLAG_READ_ONLY | FLAG_IS_COPIED) != 0).then_some(READ_ONLY),
        integer_size: (is_integer && tensor.ndim == 1).then_some(item_size),
        gpu_producer: is_on_gpu.then(|| Producer::Dlpack(object.clone().unbind())),
        export: Export::Object { _object: capsule.into_any().unbind() },
    }))
}
