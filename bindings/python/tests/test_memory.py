"""Puts, gets, signals, atomics and batches, and closing regions, keys and tables."""

import weakref

import numpy as np
import pytest

import uctrs


def create_remote_region(pair, array=None, access="all"):
    """Returns a region of worker b, with the key that worker a has unpacked."""
    context = pair.b.context
    region = (
        context.allocate(1 << 20, access)
        if array is None
        else context.register(array, access)
    )
    return region, pair.to_b.unpack(region.key)


@pytest.mark.parametrize("registered", [False, True])
def test_put_and_get(pair, registered):
    region, remote = create_remote_region(
        pair, np.zeros(1 << 20, np.uint8) if registered else None
    )
    assert (len(remote), remote.peer, remote.on_gpu) == (1 << 20, pair.to_b, False)
    data, target = np.arange(100_000, dtype=np.int32), pair.a.context.allocate(400_008)
    remote.put(data, 12)
    remote.iput(b"head").wait()
    pair.to_b.flush()
    assert region[:4].read() == b"head"
    assert np.array_equal(np.frombuffer(region[12:400_012], np.int32), data)
    remote.get(target[8:], 12)
    assert target[8:].read() == data.tobytes()


def test_access_and_bounds_are_checked(pair):
    _region, remote = create_remote_region(pair, access="read")
    with pytest.raises(uctrs.InvalidError, match="access denied"):
        remote.put(b"x")
    with pytest.raises(uctrs.InvalidError, match="out of bounds"):
        remote.get(bytearray(2), len(remote) - 1)
    with pytest.raises(uctrs.InvalidError, match="not one of"):
        pair.a.context.allocate(8, "rw")


def test_signal_is_ordered_after_put_data(pair):
    region, remote = create_remote_region(pair)
    with pytest.raises(uctrs.TimedOutError):
        pair.to_a.wait_signal(region, 0, 1, timeout=0.01)
    remote.put(b"\1" * 500_000, 8, signal=(remote, 0))
    assert pair.to_a.wait_signal(region, 0, 1) == 1
    assert region[8:500_008].read() == b"\1" * 500_000
    remote.signal(0)
    assert pair.to_a.wait_signal(region, 0, 2) == region.signal_count(0) == 2
    pair.a.close()
    with pytest.raises(uctrs.PeerError):
        pair.to_a.wait_signal(region, 0, 3)


@pytest.mark.parametrize("size", [4, 8])
def test_atomics_return_previous_value(pair, size):
    region, remote = create_remote_region(pair)
    steps = [("add", 12), ("and", 10), ("or", 3), ("xor", 1), ("swap", 0), ("add", -1)]
    assert [remote.atomic(op, 8, value, size=size) for op, value in steps] == [
        0,
        12,
        8,
        11,
        10,
        0,
    ]
    assert (
        remote.iatomic("compare_swap", 8, 5, compare=-1, size=size).wait()
        == 256**size - 1
    )
    assert region[:24].read() == bytes(8) + b"\5" + bytes(15)
    for op, value in ("sub", 1), ("compare_swap", 1), ("add", 256**size):
        with pytest.raises(uctrs.InvalidError):
            remote.atomic(op, 8, value, size=size)


def create_tables(pair):
    """Creates two regions of 50 blocks on each worker. Only those of worker b hold data."""
    local_data, remote_data = (
        np.zeros((2, 50, 16), np.int64),
        np.arange(1600).reshape(2, 50, 16),
    )
    regions = [create_remote_region(pair, layer) for layer in remote_data]
    local = uctrs.LocalTable(
        [pair.a.context.register(layer) for layer in local_data], 128
    )
    remote = uctrs.RemoteTable([remote for _, remote in regions], 128)
    return (
        local_data.reshape(100, 16),
        remote_data.reshape(100, 16),
        local,
        remote,
        regions,
    )


@pytest.mark.parametrize(
    "convert",
    [
        *(
            lambda a, dtype=dtype: a.astype(dtype)
            for dtype in ("i8", "u8", "i4", "u4", "i2", ">i4")
        ),
        lambda a: np.repeat(a, 2)[::2],
        list,
        iter,
    ],
)
def test_batch_selects_blocks_by_index(shm, convert):
    local_data, remote_data, local, remote, _regions = create_tables(shm)
    local_indices, remote_indices = (
        np.random.default_rng(seed).permutation(100)[:60] for seed in (1, 2)
    )
    batch = uctrs.Batch(shm.to_b, "get")
    batch.select(local, convert(local_indices), remote, convert(remote_indices))
    batch.run()
    assert (len(local), len(remote), batch.size) == (100, 100, 60 * 128)
    assert np.array_equal(local_data[local_indices], remote_data[remote_indices])
    assert not np.delete(local_data, local_indices, axis=0).any()


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (np.array([-1]), "-1 is not an index"),
        (np.array([-1], np.int32), "-1 is not an index"),
        (np.array([2**32]), "4294967296 is not an index"),
        (np.array([1.0]), "1.0 is not an index"),
        (np.array([True]), "True is not an index"),
        (np.array([[1]]), "is not an index"),
        (np.array([100]), "past the end"),
        (np.array([1, 2]), "2 local_indices, but 1"),
    ],
)
def test_invalid_indices_leave_batch_empty(shm, indices, message):
    *_, local, remote, _regions = create_tables(shm)
    batch = uctrs.Batch(shm.to_b, "put")
    with pytest.raises(uctrs.InvalidError, match=message):
        batch.select(local, indices, remote, [0])
    assert batch.size == 0


def test_batch_with_table_rows_strides_signal_and_message(pair):
    region, remote = create_remote_region(pair)
    source = pair.a.context.register(bytearray(b"abcdefghij"))
    local = uctrs.LocalTable([source], np.array([[0, 0, 1], [0, 7, 3]]))
    remote_table = uctrs.RemoteTable([remote], [(0, 8, 3), (0, 11, 1)])
    batch = uctrs.Batch(pair.to_b, "put")
    batch.select(local, range(2), remote_table, [1, 0])
    batch.add(source[:2], remote, 12, count=3, local_stride=4)
    batch.signal(remote, 0)
    batch.notify(b"arrived", 9)
    request = batch.irun()
    batch.clear()
    assert pair.to_a.recv(tag=9).data == b"arrived"
    assert (pair.to_a.wait_signal(region, 0, 1), region[8:18].read()) == (
        1,
        b"hijaabefij",
    )
    request.wait()


@pytest.mark.parametrize("blocks", [0, -4, 3, [(0, 8, 1)], [(1, 0, 1)], [(0, 1)], 1.5])
def test_invalid_blocks_are_refused(shm, blocks):
    with pytest.raises(uctrs.InvalidError, match="blocks"):
        uctrs.LocalTable([shm.a.context.allocate(8)], blocks)


def test_closed_region_releases_buffer_and_refuses_use(shm):
    buffer = bytearray(16)
    with shm.a.context.register(buffer) as region:
        head = region[:4]
        with pytest.raises(BufferError):
            buffer.clear()
    buffer.clear()
    region.close()
    calls = shm.to_b.send, shm.to_b.irecv, memoryview, uctrs.Slice.read
    for memory in region, head:
        for call in calls:
            with pytest.raises(uctrs.InvalidError, match="region is closed"):
                call(memory)
    with pytest.raises(uctrs.InvalidError, match="region is closed"):
        _ = region.key
    assert (len(region), len(head)) == (16, 4)


def test_view_and_operation_keep_closed_region_valid(shm):
    data = np.full(1 << 20, 7, np.uint8)
    reference, region = weakref.ref(data), shm.a.context.register(data)
    view, request = memoryview(region[:2]), shm.to_b.isend(region)
    del data
    region.close()
    assert shm.to_a.recv().data == b"\7" * (1 << 20)
    request.wait()
    assert (bytes(view), reference() is None) == (b"\7\7", False)
    view.release()
    assert reference() is None


def test_closed_key_and_tables_refuse_use_but_batch_keeps_its_blocks(shm):
    local_data, remote_data, local, remote, regions = create_tables(shm)
    batch, key = uctrs.Batch(shm.to_b, "get"), regions[0][1]
    with local, remote, key:
        batch.select(local, [0], remote, [1])
    batch.run()
    assert np.array_equal(local_data[0], remote_data[1])
    with pytest.raises(uctrs.InvalidError, match="local table is closed"):
        batch.select(local, [0], remote, [1])
    with pytest.raises(uctrs.InvalidError, match="remote region is closed"):
        key.get(bytearray(1))


def get_mapped_size():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[0]) * 4096


@pytest.mark.parametrize("reads_address", [False, True])
def test_removing_dead_peer_unmaps_memory_of_live_keys(
    shm, start_script, reads_address
):
    size = 1 << 30
    code = f"""
        region = worker.context.allocate({size})
        peer.send(region.key)
        peer.recv()
    """
    child = start_script(code, shm.a)
    key = shm.a.recv(timeout=60)
    remote, local = key.peer.unpack(key), shm.a.context.allocate(8)
    table, batch = uctrs.RemoteTable([remote], size), uctrs.Batch(key.peer, "get")
    batch.add(local, remote)
    address = remote.address if reads_address else None
    child.kill()
    child.wait()
    mapped_size = get_mapped_size()
    key.peer.remove()
    if reads_address:
        assert get_mapped_size() > mapped_size - size // 2
        assert remote.address == address
        remote.close()
    assert get_mapped_size() < mapped_size - size // 2
    for call in batch.run, lambda: remote.get(local):
        with pytest.raises(uctrs.InvalidError, match="has been removed"):
            call()
    assert len(table) == 1
