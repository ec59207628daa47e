"""The ordering rule for GPU memory, with a fake CuPy, so that it also runs on the mock driver."""

import ctypes
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from gpu_libraries import CudaArray, UctAllocator
from support import wait_until

import uctrs


class FakeCupyArray(CudaArray):
    pass


class OrderingFixture:
    """A GPU array whose library has `stream` as its current stream."""

    def __init__(self, pair, cupy_cuda):
        cupy_cuda.get_current_stream = self.get_current_stream
        self.pair, self.gpu = pair, UctAllocator()
        self.proxy = self.gpu.proxy
        self.self_peer = self.proxy.add_peer(self.proxy.address)
        self.stream = self.current_stream = self.proxy.new_stream()
        self.allocated = pair.a.context.allocate(8, gpu=0)
        self.array = FakeCupyArray(self.allocated, np.empty(8, np.uint8))
        self.registered = pair.a.context.register(self.array)
        self.remote_region = pair.b.context.allocate(8)
        self.remote = pair.to_b.unpack(self.remote_region.key)

    def get_current_stream(self, _gpu):
        stream = self.current_stream
        return types.SimpleNamespace(ptr=stream.__cuda_stream__()[1], owner=stream)

    def block_stream(self):
        """Enqueues a write of the array, which runs only after `unblock_stream`."""
        self.stream.recv(self.self_peer, self.allocated)

    def unblock_stream(self):
        self.proxy.host_stream().send(self.self_peer, b"produced")

    def create_exchange(self):
        return uctrs.Exchange(
            self.proxy,
            0,
            [self.array],
            sends=[(self.self_peer, 0, self.array[:4])],
            receives=[(self.self_peer, 0, self.array[4:])],
        )


@pytest.fixture
def fixture(shm, monkeypatch):
    cuda = types.SimpleNamespace()
    module = types.SimpleNamespace(ndarray=FakeCupyArray, cuda=cuda)
    monkeypatch.setitem(sys.modules, "cupy", module)
    return OrderingFixture(shm, cuda)


def send_memory(fixture, memory, **options):
    request = fixture.pair.to_b.isend(memory, **options)
    message = fixture.pair.to_a.recv(timeout=60)
    request.wait(60)
    return message.data


def put_memory(fixture, memory, **options):
    fixture.remote.put(memory, **options)
    fixture.pair.to_b.flush()
    return fixture.remote_region.read()


def run_batch(fixture, batch, **options):
    batch.run(**options)
    fixture.pair.to_b.flush()
    return fixture.remote_region.read()


def put_added_block(fixture, memory, **options):
    batch = uctrs.Batch(fixture.pair.to_b, "put")
    batch.add(memory[:], fixture.remote)
    return run_batch(fixture, batch, **options)


def put_selected_block(fixture, memory, **options):
    batch = uctrs.Batch(fixture.pair.to_b, "put")
    remote_table = uctrs.RemoteTable([fixture.remote], 8)
    batch.select(uctrs.LocalTable([memory], 8), [0], remote_table, [0])
    return run_batch(fixture, batch, **options)


def read_memory(_fixture, memory, **options):
    return memory.read(**options)


def send_on_host_stream(fixture, memory, **options):
    buffer = bytearray(8)
    with fixture.proxy.host_stream(**options).group() as group:
        group.send(fixture.self_peer, memory, 1)
        group.recv(fixture.self_peer, buffer, 1)
    return buffer


READERS = [
    *((read, "array") for read in (send_memory, put_memory, send_on_host_stream)),
    *(
        (read, memory)
        for memory in ("registered", "allocated")
        for read in (
            send_memory,
            put_memory,
            put_added_block,
            put_selected_block,
            read_memory,
            send_on_host_stream,
        )
    ),
]


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize(("read", "memory"), READERS)
def test_memory_is_read_after_queued_work(fixture, read, memory, is_explicit):
    if is_explicit:
        fixture.current_stream = fixture.proxy.new_stream()
    fixture.block_stream()
    timer = threading.Timer(0.1, fixture.unblock_stream)
    timer.start()
    stream = fixture.stream if is_explicit else None
    assert read(fixture, getattr(fixture, memory), stream=stream) == b"produced"
    timer.join()


@pytest.mark.parametrize("memory", ["array", "registered", "allocated"])
@pytest.mark.parametrize("operation", ["recv", "get"])
def test_memory_is_written_after_queued_work(fixture, operation, memory):
    fixture.remote_region.write(b"received")
    fixture.pair.to_a.send(b"received")
    write = fixture.pair.to_b.recv if operation == "recv" else fixture.remote.get
    fixture.block_stream()
    timer = threading.Timer(0.1, fixture.unblock_stream)
    timer.start()
    write(getattr(fixture, memory))
    timer.join()
    assert fixture.allocated.read() == b"received"


@pytest.mark.parametrize("memory", ["array", "registered", "allocated"])
def test_no_sync_does_not_wait_and_timeout_bounds_the_wait(fixture, memory):
    memory = getattr(fixture, memory)
    send_memory(fixture, memory)  # The first transfer allocates staging buffers.
    fixture.block_stream()
    try:
        assert send_memory(fixture, memory, stream=uctrs.NO_SYNC) == bytes(8)
        with pytest.raises(uctrs.TimedOutError, match="waiting for stream"):
            fixture.pair.to_b.send(memory, timeout=0.05)
    finally:
        fixture.unblock_stream()
    fixture.stream.synchronize(60)
    assert fixture.pair.to_a.probe(timeout=0.05) is None


def test_exchange_and_proxy_default_to_current_stream(fixture):
    exchange = fixture.create_exchange()
    exchange.connect()
    for _ in range(3):
        fixture.stream = fixture.current_stream = fixture.proxy.new_stream()
        assert fixture.proxy.stream().__cuda_stream__() == (
            fixture.stream.__cuda_stream__()
        )
        fixture.allocated.write(bytes(8))
        fixture.block_stream()
        exchange.schedule_exchange()
        exchange.schedule_wait()
        fixture.unblock_stream()
        assert fixture.allocated.read() == b"prodprod"


def test_graph_capture_is_refused(fixture):
    if "mock" not in os.environ.get("UCT_CUDA_LIB", ""):
        pytest.skip("needs the mock CUDA driver; test_gpu.py covers a real one")
    driver = ctypes.CDLL(os.environ["UCT_CUDA_LIB"])
    handle = ctypes.c_void_p(fixture.stream.__cuda_stream__()[1])
    exchange = fixture.create_exchange()
    assert driver.cuStreamBeginCapture_v2(handle) == 0
    try:
        for stream in None, fixture.stream, uctrs.NO_SYNC:
            for read, memory in READERS:
                with pytest.raises(uctrs.UnsupportedError, match="capturing a graph"):
                    read(fixture, getattr(fixture, memory), stream=stream)
        for stream in None, fixture.stream:
            with pytest.raises(uctrs.UnsupportedError, match="capturing a graph"):
                exchange.schedule_exchange(stream)
    finally:
        assert driver.cuStreamEndCapture(handle) == 0


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_sent_array_is_released_without_another_call(fixture, is_on_gpu):
    values = np.ones(8, np.uint8)
    array = fixture.gpu.to_gpu(values) if is_on_gpu else values.copy()
    reference = weakref.ref(array)
    fixture.block_stream()
    fixture.stream.send(fixture.self_peer, array, 1)
    del array
    assert reference() is not None
    target = fixture.gpu.context.allocate(8)
    fixture.proxy.new_stream().recv(fixture.self_peer, target, 1)
    fixture.unblock_stream()
    wait_until(lambda: reference() is None)
