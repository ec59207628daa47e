"""Tests gets and puts by a peer process on CUDA tensors of PyTorch's caching allocator.

It runs in the directory that tests/gpu/bundle builds. Run it with
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False, and again with True.
"""

import ctypes
from pathlib import Path

import torch

BUNDLE_DIRECTORY = Path(__file__).resolve().parent


def main() -> None:
    # swap_with_peer(program, gpu_address, length, expected, peer_bytes) starts `program` as
    # the peer. That gets the GPU range, compares it with `expected`, and puts new bytes into
    # it, which are also stored in `peer_bytes`.
    swap_with_peer = ctypes.CDLL(
        str(BUNDLE_DIRECTORY / "libforeign_memory.so")
    ).swap_with_peer
    size_t = ctypes.c_size_t
    swap_with_peer.argtypes = [ctypes.c_char_p, size_t, size_t, size_t, size_t]
    swap_with_peer.restype = None
    # The small tensors share a segment, and the largest spans several expandable chunks.
    sizes = [1000, 70_001, 3 << 20, (90 << 20) + 5]
    expected = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    tensors = [values.cuda() for values in expected]
    torch.cuda.synchronize()
    # The other two tensors are neighbours that must stay unchanged.
    for index in (1, 3):
        initial_bytes, peer_bytes = expected[index], torch.empty_like(expected[index])
        pointers = (
            tensors[index].data_ptr(),
            initial_bytes.data_ptr(),
            peer_bytes.data_ptr(),
        )
        swap_with_peer(
            bytes(BUNDLE_DIRECTORY / "cases"), pointers[0], sizes[index], *pointers[1:]
        )
        expected[index] = peer_bytes
        for tensor, values in zip(tensors, expected, strict=True):
            assert torch.equal(tensor.cpu(), values)
    expandable = {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}
    print(f"PyTorch {torch.__version__}, expandable segments {expandable}: ok")


if __name__ == "__main__":
    main()
