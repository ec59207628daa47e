"""Which objects can be used as memory, and how long they stay referenced."""

import array
import mmap
import sys
import types
import weakref

import numpy as np
import pytest
from support import transfer

import uctrs


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class UnversionedDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def identity(array):
    return array


@pytest.mark.parametrize("wrap", [identity, OnlyDLPack, UnversionedDLPack])
@pytest.mark.parametrize("shape", [(), (0, 4), (3,), (1, 5, 1), (300, 200)])
def test_arrays_are_transferred_in_place(shm, wrap, shape):
    data, target = np.random.default_rng(1).random(shape), np.zeros((3, *shape))
    assert transfer(shm, wrap(data), wrap(target[1, ...])) == data.nbytes
    assert np.array_equal(target[1], data)
    assert not target[::2].any()
    if data.size:
        assert shm.a.context.register(wrap(data)).address == data.ctypes.data


@pytest.mark.parametrize(
    "create_buffer",
    [
        lambda: array.array("h", range(300)),
        lambda: mmap.mmap(-1, 600),
        lambda: np.zeros(75, "M8[ns]"),
        lambda: np.zeros(100, [("Other", "i2"), ("b", ">f4")]),
    ],
)
def test_array_mmap_datetime_and_structured_buffers(shm, create_buffer):
    buffer, data = create_buffer(), bytes(range(200)) * 3
    assert transfer(shm, data, buffer) == 600
    shm.to_b.send(buffer)
    assert shm.to_a.recv().data == data


@pytest.mark.parametrize("wrap", [identity, OnlyDLPack])
@pytest.mark.parametrize(
    "create_view", [np.transpose, np.flipud, lambda a: a[:, ::2], lambda a: a[:, :2]]
)
def test_non_contiguous_array_is_refused_for_rma(shm, wrap, create_view):
    strided = wrap(create_view(np.zeros((4, 4))))
    region = shm.b.context.allocate(128)
    remote = shm.to_b.unpack(region.key)
    for call in remote.iput, remote.iget, shm.a.context.register:
        with pytest.raises(uctrs.InvalidError, match="not C-contiguous"):
            call(strided)


@pytest.mark.parametrize("wrap", [identity, OnlyDLPack])
def test_read_only_array_is_refused_as_target(shm, wrap):
    read_only = wrap(np.frombuffer(b"abcd", np.uint8))
    for call in shm.to_b.irecv, shm.a.context.register:
        with pytest.raises(uctrs.InvalidError, match="buffer is read-only"):
            call(read_only)
    region = shm.a.context.register(read_only, "read")
    assert memoryview(region).readonly
    with pytest.raises(uctrs.InvalidError):
        shm.to_b.irecv(region)
    shm.to_b.send(read_only)
    assert shm.to_a.recv().data == b"abcd"


@pytest.mark.parametrize(
    "dtype", [object, [("x", "O")], [("t", "M8[s]"), ("x", "O")], "T"]
)
def test_object_arrays_are_refused(shm, dtype):
    with pytest.raises(uctrs.InvalidError, match="Python objects"):
        shm.to_b.irecv(np.zeros(2, dtype))


@pytest.mark.parametrize("wrap", [identity, OnlyDLPack])
def test_buffer_is_referenced_only_while_in_flight(pair, wrap):
    data = np.full(1 << 20, 7, np.uint8)
    reference, send = weakref.ref(data), pair.to_b.isend(wrap(data))
    del data
    assert reference() is not None
    assert pair.to_a.recv().data == b"\7" * (1 << 20)
    send.wait()
    assert reference() is None


def test_send_continues_after_request_is_deleted(pair):
    data = np.full(1 << 20, 7, np.uint8)
    reference = weakref.ref(data)
    pair.to_b.isend(data)
    del data
    assert pair.to_a.recv().data == b"\7" * (1 << 20)
    pair.a.close()
    assert reference() is None


def test_buffer_cannot_be_resized_in_flight(shm):
    buffer = bytearray(8)
    request = shm.to_a.irecv(buffer)
    with pytest.raises(BufferError):
        buffer.clear()
    request.cancel()
    buffer.clear()


def test_buffer_finalizer_can_use_worker(shm):
    class SendsOnDelete(bytearray):
        def __del__(self):
            shm.to_b.send(b"gone")

    transfer(shm, SendsOnDelete(1000), bytearray(1000))
    assert shm.to_a.recv(timeout=60).data == b"gone"


def test_region_keeps_buffer_alive_and_view_keeps_region_alive(shm):
    data = np.arange(8, dtype=np.uint8)
    reference, view = (
        weakref.ref(data),
        memoryview(shm.a.context.register(data)[2:-2][1:]),
    )
    del data
    assert bytes(view) == bytes([3, 4, 5])
    del view
    assert reference() is None


def test_gpu_array_is_refused_without_gpu_provider(create_pair):
    shm = create_pair(modules="shm,tcp")

    class GpuArray:
        @property
        def __cuda_array_interface__(self):
            return {
                "version": 3,
                "shape": (8,),
                "typestr": "|u1",
                "data": (4096, False),
            }

    with pytest.raises(uctrs.UnavailableError, match="no provider has GPUs"):
        shm.to_b.send(GpuArray())


def test_jax_array_is_refused_as_target_without_read_only_flag(shm, monkeypatch):
    """JAX exports bfloat16 and float8 arrays only by DLPack, with no read-only flag."""

    class Array(UnversionedDLPack):
        pass

    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(Array=Array))
    immutable, buffer = Array(np.arange(4, dtype=np.uint8)), bytearray(4)
    region = shm.b.context.allocate(4)
    for call in shm.to_b.irecv, shm.to_b.unpack(region.key).get, shm.a.context.register:
        with pytest.raises(uctrs.InvalidError, match="JAX arrays are immutable"):
            call(immutable)
    assert (transfer(shm, immutable, buffer), buffer) == (4, bytes(range(4)))


STRIDED_VIEWS = [
    np.transpose,
    np.flip,
    lambda array: array[:, :, 1],
    lambda array: array[::2, 1:-1, ::-3],
    lambda array: array[1:, ::2].swapaxes(0, 1),
]


@pytest.mark.parametrize("wrap", [identity, OnlyDLPack])
@pytest.mark.parametrize("shape", [(3, 4, 5), (30, 40, 50)])
@pytest.mark.parametrize("create_view", STRIDED_VIEWS)
def test_strided_array_is_sent_and_received_in_c_order(shm, wrap, shape, create_view):
    source = create_view(np.random.default_rng(0).random(shape))
    packed = np.empty(source.shape)
    assert transfer(shm, wrap(source), packed) == source.nbytes
    assert np.array_equal(packed, source)
    actual, expected = np.zeros(shape), np.zeros(shape)
    create_view(expected)[...] = source
    transfer(shm, packed, wrap(create_view(actual)))
    assert np.array_equal(actual, expected)


def test_list_of_buffers_is_one_message(pair):
    region, matrix = (
        pair.a.context.allocate(4),
        np.arange(6, dtype=np.uint8).reshape(2, 3),
    )
    region.write(b"abcd")
    head, tail = bytearray(3), np.full(8, 9, np.uint8)
    assert transfer(pair, [region[1:3], b"", matrix.T, b"z"], (head, tail)) == 9
    assert (head, tail.tobytes()) == (b"bc\0", b"\3\1\4\2\5z\t\t")
    assert transfer(pair, [], []) == 0


def test_invalid_segmented_targets_are_refused(shm):
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(1), (4,), (0,))
    for buffer, message in (
        ([bytearray(1), b"x"], "read-only"),
        (overlapping, "broadcast"),
    ):
        with pytest.raises(uctrs.InvalidError, match=message):
            shm.to_b.irecv(buffer)
