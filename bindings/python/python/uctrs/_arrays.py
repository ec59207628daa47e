"""What the array protocols do not report about PyTorch, CuPy and JAX.

This module never imports those libraries. It uses the ones that the program has loaded.
"""

import sys
from collections.abc import Callable
from typing import Any

from ._errors import InvalidError

_ARRAY_CLASSES = (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array"))
_DEFAULT_STREAM = (0, None)


def identify_library(array: object) -> str | None:
    """Returns "torch", "cupy" or "jax" if `array` belongs to that library."""
    for library, class_name in _ARRAY_CLASSES:
        if isinstance(array, getattr(sys.modules.get(library), class_name, ())):
            return library
    return None


def get_current_streams(library: str, gpu: int) -> list[tuple[int, object]]:
    """Returns the handle of `library`'s current stream on `gpu`, with the stream's owner.

    The library "any" stands for each loaded library, or the default stream if there is none.
    """
    streams: list[tuple[int, object]] = []
    torch = sys.modules.get("torch")
    if library != "cupy" and torch is not None and torch.cuda.is_initialized():
        # PyTorch never destroys its streams. The public call takes several microseconds.
        get_handle = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        if get_handle is not None:
            streams.append((get_handle(gpu), None))
        else:
            streams.append((torch.cuda.current_stream(gpu).cuda_stream, None))
    cupy = sys.modules.get("cupy")
    if library != "torch" and cupy is not None:
        stream = cupy.cuda.get_current_stream(gpu)
        streams.append((stream.ptr, stream))
    return streams or [_DEFAULT_STREAM]


def describe_tensor(tensor: Any, name: str) -> tuple[object, ...]:
    """Returns the fields that `buffer/torch.rs` reads, or raises if the bytes cannot be used."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InvalidError(f"{name} is a sparse, nested or quantized tensor, not dense")
    is_on_gpu = tensor.is_cuda and torch.version.hip is None
    if not is_on_gpu and not tensor.is_cpu:
        raise InvalidError(f"{name} is on the unsupported device {tensor.device}")
    if tensor.is_neg():
        raise InvalidError(f"{name} is a lazily negated view; use resolve_neg()")
    if tensor.is_conj():
        raise InvalidError(f"{name} is a lazily conjugated view; use resolve_conj()")
    address, item_size = tensor.data_ptr(), tensor.element_size()
    shape, strides, storage = tensor.shape, tensor.stride(), tensor.untyped_storage()
    if item_count := tensor.numel():
        if not tensor.is_contiguous():
            axes = zip(shape, strides, strict=True)
            item_count = 1 + sum((extent - 1) * stride for extent, stride in axes)
        required_size = (tensor.storage_offset() + item_count) * item_size
        if address == 0 or required_size > storage.nbytes():
            raise InvalidError(
                f"{name} has no memory of its own: this {type(tensor).__name__} wraps "
                f"another tensor, or its storage has shrunk below {required_size} bytes"
            )
    is_integer = tensor.dtype in (torch.int64, torch.int32)
    tracks_grad = tensor.requires_grad and torch.is_grad_enabled()
    return (
        address,
        item_size,
        shape,
        strides,
        is_on_gpu,
        is_integer,
        tracks_grad,
        storage,
    )


def watch_storage(tensor: Any) -> Callable[[], None]:
    """Returns a function that raises once `tensor` no longer uses its present memory."""
    storage = tensor.untyped_storage()
    address, storage_size = tensor.data_ptr(), storage.nbytes()

    def check_storage() -> None:
        if tensor.data_ptr() != address or storage.nbytes() != storage_size:
            raise InvalidError(
                f"the storage of the tensor that was registered at {address:#x} has been "
                "replaced or resized; close the region, and register the tensor again"
            )

    return check_storage
