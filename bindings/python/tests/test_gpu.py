"""GPU arrays and streams. The cases for PyTorch and CuPy need a real GPU."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest
from gpu_libraries import CudaArray, Cupy, Torch, UctAllocator
from support import transfer, wait_until

import uctrs

RAMP = np.arange(300_000, dtype=np.float32)


@pytest.fixture(params=[UctAllocator, Torch, Cupy])
def gpu(request):
    return request.param()


@pytest.fixture(params=[Torch, Cupy])
def library(request):
    return request.param()


@pytest.fixture(params=["all", "tcp"])
def pair(request, create_pair):
    return create_pair(tls=request.param)


@pytest.mark.parametrize("count", [2, len(RAMP) - 1])
def test_messages_between_gpu_and_host(gpu, pair, count):
    first, second = gpu.to_gpu(np.zeros_like(RAMP)), gpu.to_gpu(np.zeros_like(RAMP))
    part, result = slice(1, 1 + count), np.zeros_like(RAMP)
    for data, buffer in (RAMP, first), (first, second), (second, result):
        send = pair.to_b.isend(data[part])
        assert pair.to_a.recv(buffer[part], timeout=60).size == 4 * count
        send.wait()
    assert np.array_equal(result[part], RAMP[part])
    assert np.array_equal(gpu.to_host(second), result)


@pytest.mark.parametrize("row_count", [3, 300])
def test_strided_messages(gpu, pair, row_count):
    values = RAMP[: row_count * 10].reshape(row_count, 10)
    source, target = gpu.to_gpu(values), gpu.to_gpu(np.zeros_like(values))
    expected = np.zeros_like(values)
    expected[:, 7:9] = values[:, 1:3]
    assert transfer(pair, source[:, 1:3], target[:, 7:9]) == 8 * row_count
    assert np.array_equal(gpu.to_host(target), expected)


def test_batch_gets_pages_by_index(gpu, pair):
    pages = RAMP.reshape(300, 1000)
    local_array = gpu.to_gpu(np.zeros_like(pages))
    region = pair.b.context.register(gpu.to_gpu(pages))
    remote = pair.to_b.unpack(region.key)
    assert (region.gpu, remote.on_gpu) == (0, True)
    assert (remote.path == "staged") == pair.to_b.choice(gpu=True).staged
    order = np.random.default_rng(0).permutation(300)
    batch = uctrs.Batch(pair.to_b, "get")
    local = uctrs.LocalTable([pair.a.context.register(local_array)], 4000)
    batch.select(local, range(300), uctrs.RemoteTable([remote], 4000), order)
    batch.run(timeout=60)
    assert np.array_equal(gpu.to_host(local_array), pages[order])


def test_invalid_uses_of_gpu_memory_are_refused(gpu, pair):
    array = gpu.to_gpu(np.zeros((4, 4), np.float32))
    with pytest.raises(uctrs.InvalidError, match="not C-contiguous"):
        pair.a.context.register(array[:, :2])
    with pytest.raises(uctrs.InvalidError, match="is GPU memory"):
        pair.a.add_peer(array)
    with pytest.raises(BufferError, match="GPU memory"):
        memoryview(pair.a.context.register(array))


def test_send_waits_for_stream_of_cuda_array_interface(pair):
    gpu = UctAllocator()
    self_peer, stream = gpu.proxy.add_peer(gpu.proxy.address), gpu.proxy.new_stream()
    array = gpu.to_gpu(np.zeros(4, np.uint8))
    stream.recv(self_peer, array.region)
    timer = threading.Timer(0.1, gpu.proxy.host_stream().send, [self_peer, b"late"])
    timer.start()
    send = pair.to_b.isend(
        CudaArray(array.region, array.host_view, stream.__cuda_stream__()[1])
    )
    assert pair.to_a.recv(timeout=60).data == b"late"
    send.wait()
    timer.join()


@pytest.mark.parametrize("side_stream", [False, True])
def test_send_waits_for_producing_kernels(library, pair, side_stream):
    array, target = (
        library.to_gpu(np.zeros(1000, np.float32)),
        np.zeros(1000, np.float32),
    )

    def produce_and_check(value):
        library.launch_delay_kernel()
        array[:] = value
        send = pair.to_b.isend(array)
        pair.to_a.recv(target, timeout=60)
        send.wait()
        assert (target == value).all()

    for value in 1, 2:
        if side_stream:
            with library.use_stream(library.create_stream()):
                produce_and_check(value)
        else:
            produce_and_check(value)


@pytest.mark.parametrize("default_stream", [False, True])
@pytest.mark.parametrize("transports", ["all", "tcp"])
def test_exchange_on_stream(gpu, default_stream, transports):
    proxy = uctrs.Proxy(uctrs.Context(tls=transports))
    self_peer, values = proxy.add_peer(proxy.address), RAMP.reshape(30, 100, 100)
    grid, line = gpu.to_gpu(values), np.zeros(30, np.float32)
    halo = uctrs.Exchange(
        proxy,
        0,
        [grid, line],
        sends=[(self_peer, 0, grid[:, :, 1]), (self_peer, 1, grid[:, 5, 5])],
        receives=[(self_peer, 0, grid[:, :, -1]), (self_peer, 1, line)],
    )
    stream = None if default_stream else gpu.create_stream()
    halo.schedule_exchange(stream)
    halo.schedule_wait(stream)
    assert proxy.stream(stream) is proxy.stream(stream)
    proxy.stream(stream).synchronize(60)
    assert np.array_equal(gpu.to_host(grid)[:, :, -1], values[:, :, 1])
    assert np.array_equal(line, values[:, 5, 5])


def test_stream_operations_are_ordered_with_kernels(library):
    proxy, external_stream = uctrs.Proxy(), library.create_stream()
    self_peer, stream = proxy.add_peer(proxy.address), proxy.stream(external_stream)
    source, target = (library.to_gpu(np.zeros(1000, np.float32)) for _ in range(2))
    with library.use_stream(external_stream):
        for step in range(4):
            library.launch_delay_kernel()
            source[:] = target + 1
            with stream.group() as group:
                group.send(self_peer, source)
                receipt = group.recv(self_peer, target)
            # The first rounds load kernels and allocate, which can wait for the GPU.
            if step < 2:
                stream.synchronize(60)
        assert receipt.size is None
        stream.synchronize(60)
        assert (receipt.size, set(library.to_host(target))) == (4000, {4})


def test_peer_disconnect_releases_stream(gpu):
    proxy, remote_proxy = uctrs.Proxy(), uctrs.Proxy()
    peer, stream = (
        proxy.add_peer(remote_proxy.address),
        proxy.stream(gpu.create_stream()),
    )
    stream.wait_signal(uctrs.Inbox(peer), 1)
    with pytest.raises(uctrs.TimedOutError):
        stream.synchronize(0.06)
    del remote_proxy
    with pytest.raises(uctrs.PeerError):
        stream.synchronize(60)


def test_garbage_collection_does_not_block_on_waiting_stream(gpu):
    def block_stream():
        proxy = uctrs.Proxy()
        peer, stream = proxy.add_peer(proxy.address), proxy.stream(gpu.create_stream())
        inbox = uctrs.Inbox(peer)
        outbox = uctrs.Outbox(peer, inbox.key)
        stream.wait_signal(inbox, 1)
        return proxy, stream, outbox

    def unblock_stream(proxy, stream, outbox):
        proxy.host_stream().signal(outbox)
        stream.synchronize(60)

    cycle = [block_stream()]
    unblock_stream(*cycle[0])
    cycle.append(cycle)
    blocked = block_stream()
    del cycle
    assert gc.collect() > 0
    unblock_stream(*blocked)


def test_region_can_be_wrapped_as_array(library):
    region = uctrs.Context().allocate(8, gpu=0)
    array = library.wrap_memory(region[2:])
    array += 3
    assert (library.to_host(array).sum(), region.read()) == (18, b"\0\0" + b"\3" * 6)


def create_warm_array(library, length):
    """Returns zeros, after loading the kernels that the tests launch, which can block."""
    array = library.to_gpu(np.zeros(length, np.float32))
    library.launch_delay_kernel(1)
    array[:] = 0
    array[:1] = 0
    library.synchronize()
    return array


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize("source", ["registered", "allocated"])
@pytest.mark.parametrize("operation", ["send", "put", "batch", "read"])
def test_region_is_read_after_kernels(library, shm, operation, source, is_explicit):
    if source == "registered":
        array = library.to_gpu(np.zeros(1000, np.uint8))
        region = shm.a.context.register(array)
    else:
        region = shm.a.context.allocate(1000, gpu=0)
        array = library.wrap_memory(region)
    target = shm.b.context.allocate(1000)
    remote, batch = shm.to_b.unpack(target.key), uctrs.Batch(shm.to_b, "put")
    batch.add(region[:], remote)

    def read_region(stream):
        if operation == "read":
            return region.read(stream=stream)
        if operation == "send":
            shm.to_b.isend(region[:], stream=stream)
            return shm.to_a.recv(timeout=60).data
        if operation == "put":
            remote.put(region, stream=stream)
        else:
            batch.run(stream=stream)
        shm.to_b.flush()
        return target.read()

    library.synchronize()
    for value in 1, 2, 3:
        stream = library.create_stream()
        with library.use_stream(stream):
            library.launch_delay_kernel()
            array[:] = value
            if not is_explicit:
                assert read_region(None) == bytes([value]) * 1000
        if is_explicit:
            assert read_region(stream) == bytes([value]) * 1000


def test_no_sync_does_not_wait_for_kernels(library, shm):
    array, other_array = (create_warm_array(library, 1000) for _ in range(2))
    shm.to_b.isend(array)
    shm.to_a.recv()
    with library.use_stream(library.create_stream()):
        library.launch_delay_kernel(2_000_000_000)
        other_array[:] = 1
        start = time.monotonic()
        shm.to_b.isend(array, stream=uctrs.NO_SYNC)
        assert shm.to_a.recv().data == bytes(4000)
        assert time.monotonic() - start < 0.5
    library.synchronize()


def create_loopback_exchange(field):
    proxy = uctrs.Proxy()
    self_peer = proxy.add_peer(proxy.address)
    sends, receives = [(self_peer, 0, field[:1])], [(self_peer, 0, field[1:])]
    return uctrs.Exchange(proxy, 0, [field], sends=sends, receives=receives)


def test_exchange_defaults_to_current_stream(library):
    field = create_warm_array(library, 2)
    exchange = create_loopback_exchange(field)
    for value in 1, 2, 3:
        with library.use_stream(library.create_stream()):
            library.launch_delay_kernel()
            field[:1] = value
            exchange.schedule_exchange()
            exchange.schedule_wait()
        library.synchronize()
        assert library.to_host(field).tolist() == [value, value]


def test_graph_capture_is_refused_and_stays_valid(library, shm):
    field = create_warm_array(library, 2)
    region, exchange = shm.a.context.register(field), create_loopback_exchange(field)
    calls = (
        exchange.schedule_exchange,
        lambda: shm.to_b.isend(field),
        lambda: shm.to_b.irecv(region),
        lambda: shm.to_b.isend(region, stream=uctrs.NO_SYNC),
    )
    field *= 2  # This loads the kernel outside the capture.
    with library.capture_graph():
        field *= 2
        for call in calls:
            with pytest.raises(uctrs.UnsupportedError, match="capturing a graph"):
                call()


def test_stream_releases_sent_tensor_without_another_call():
    library, proxy = Torch(), uctrs.Proxy()
    self_peer, stream = proxy.add_peer(proxy.address), proxy.stream()
    source, target = (create_warm_array(library, 1 << 20) for _ in range(2))
    with stream.group() as group:
        group.send(self_peer, source)
        group.recv(self_peer, target)
    reference = weakref.ref(source)
    allocated_size = library.torch.cuda.memory_allocated()
    del source
    library.synchronize()
    wait_until(lambda: reference() is None)
    wait_until(
        lambda: library.torch.cuda.memory_allocated() <= allocated_size - (4 << 20)
    )


def test_removing_dead_peer_returns_its_gpu_memory(create_pair, start_script):
    library, worker, size = Torch(), create_pair().a, 4 << 30
    code = f"""
        region = worker.context.allocate({size}, gpu=0)
        peer.send(region.key)
        peer.recv()
    """
    child = start_script(code, worker)
    local = worker.context.register(create_warm_array(library, 2))
    key = worker.recv(timeout=60)
    remote, batch = key.peer.unpack(key), uctrs.Batch(key.peer, "get")
    table = uctrs.RemoteTable([remote], 1 << 20)
    batch.add(local, remote)
    batch.run()
    free_size = library.torch.cuda.mem_get_info()[0]
    child.kill()
    child.wait()
    key.peer.remove()
    wait_until(lambda: library.torch.cuda.mem_get_info()[0] > free_size + size * 0.9)
    assert (len(remote), len(table)) == (size, 4096)
