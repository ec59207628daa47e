"""One interface to the GPU arrays and streams of PyTorch, of CuPy, and of this package alone."""

import contextlib

import numpy as np
import pytest

import uctrs

DELAY_CYCLES = 100_000_000


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch", reason="gpu: PyTorch is missing")
        if not self.torch.cuda.is_available():
            pytest.skip("gpu: PyTorch finds no GPU")
        self.create_stream = self.torch.cuda.Stream
        self.use_stream = self.torch.cuda.stream
        self.wrap_memory = self.torch.as_tensor
        self.synchronize = self.torch.cuda.synchronize

    def to_gpu(self, values):
        return self.torch.tensor(values, device="cuda")

    def to_host(self, array):
        return array.cpu().numpy()

    def launch_delay_kernel(self, cycles=DELAY_CYCLES):
        self.torch.cuda._sleep(cycles)

    def capture_graph(self):
        return self.torch.cuda.graph(self.torch.cuda.CUDAGraph())


class Cupy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy", reason="gpu: CuPy is missing")
        self.to_gpu, self.to_host = self.cupy.array, self.cupy.asnumpy
        self.wrap_memory = self.cupy.asarray
        self.synchronize = self.cupy.cuda.runtime.deviceSynchronize
        source = """extern "C" __global__ void delay(long long cycles) {
            for (long long start = clock64(); clock64() - start < cycles;) {}
        }"""
        self.delay_kernel = self.cupy.RawKernel(source, "delay")

    def create_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def use_stream(self, stream):
        return stream

    def launch_delay_kernel(self, cycles=DELAY_CYCLES):
        self.delay_kernel((1,), (1,), (np.int64(cycles),))

    @contextlib.contextmanager
    def capture_graph(self):
        with self.create_stream() as stream:
            stream.begin_capture()
            try:
                yield
            finally:
                stream.end_capture()


class CudaArray:
    """A view of a GPU region that implements only `__cuda_array_interface__`.

    `host_view` is a NumPy view that supplies the shape, the strides and the offset.
    """

    def __init__(self, region, host_view, stream_handle=None):
        self.region, self.host_view = region, host_view
        self.stream_handle = stream_handle

    def __getitem__(self, index):
        return type(self)(self.region, self.host_view[index])

    @property
    def __cuda_array_interface__(self):
        base = self.host_view if self.host_view.base is None else self.host_view.base
        address = self.region.address + self.host_view.ctypes.data - base.ctypes.data
        gpu_fields = {"data": (address, False), "stream": self.stream_handle}
        return self.host_view.__array_interface__ | gpu_fields


class UctAllocator:
    """Arrays from `Context.allocate`, which need neither PyTorch nor CuPy.

    They are on a GPU or on the mock driver.
    """

    def __init__(self):
        self.context = uctrs.Context()
        provider = next(p for p in self.context.providers if p.name == "cuda_ipc")
        if provider.unavailable:
            pytest.skip(f"gpu: {provider.unavailable}")
        self.proxy = uctrs.Proxy(self.context)

    def to_gpu(self, values):
        region = self.context.allocate(values.nbytes, gpu=0)
        region.write(values)
        return CudaArray(region, np.empty_like(values))

    def to_host(self, array):
        values = np.frombuffer(array.region.read(), array.host_view.dtype)
        return values.reshape(array.host_view.shape)

    def create_stream(self):
        class ProtocolStream:
            __cuda_stream__ = self.proxy.new_stream().__cuda_stream__

        return ProtocolStream()
