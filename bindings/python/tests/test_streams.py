"""Stream order and exchanges on host memory, where the calling thread is the stream."""

import signal
import threading

import numpy as np
import pytest
from support import run_rank_threads

import uctrs


@pytest.fixture(params=["shm", "tcp"])
def run_on_two_ranks(request):
    """Runs a function on two ranks, with the rank's world, its proxy and the remote proxy."""

    def run(function):
        def run_rank(rank):
            worker = uctrs.Worker(uctrs.Context(tls=request.param))
            world = uctrs.World(worker, rank=rank, size=2, unique_id=unique_id)
            proxy = uctrs.Proxy(world)
            function(world, proxy, proxy.peers[1 - rank])
            world.barrier()

        unique_id = uctrs.create_unique_id()
        run_rank_threads(2, run_rank)

    return run


@pytest.fixture
def loopback():
    """Returns a proxy, with its loopback endpoint."""
    proxy = uctrs.Proxy()
    return proxy, proxy.add_peer(proxy.address)


def test_group_swaps_rendezvous_messages(run_on_two_ranks):
    def swap_messages(world, proxy, peer):
        target = np.zeros(300_001)
        with proxy.host_stream(timeout=60).group() as group:
            group.send(peer, np.full(300_000, world.rank + 1.0), 5)
            receipt = group.recv(peer, target, 5)
            assert receipt.size is None
        assert (receipt.size, target.sum()) == (2_400_000, 300_000 * (2 - world.rank))

    run_on_two_ranks(swap_messages)


def test_put_with_signal(run_on_two_ranks):
    def put_and_wait(world, proxy, peer):
        region, stream = world.worker.context.allocate(8), proxy.host_stream(timeout=60)
        inbox = uctrs.Inbox(peer, region)
        outbox = uctrs.Outbox(peer, world.all_gather(inbox.key)[1 - world.rank])
        stream.put_signal(outbox, b"from %d" % world.rank, 2)
        stream.signal(outbox)
        stream.wait_signal(inbox, 2)
        assert (inbox.count, region.read()) == (2, b"\0\0from %d" % (1 - world.rank))

    run_on_two_ranks(put_and_wait)


def test_strided_and_indexed_exchanges(run_on_two_ranks):
    def run_exchanges(world, proxy, peer):
        grid, points = np.zeros((5, 6, 7)), np.zeros((9, 3), np.int32)
        faces = uctrs.Exchange(
            proxy,
            0,
            [grid],
            sends=[(peer, 0, grid[1:-1, 1:-1, 1]), (peer, 1, grid[1:-1, 1, 1:-1].T)],
            receives=[(peer, 1, grid[0, :5, :3]), (peer, 0, grid[1:-1, 1:-1, -1])],
        )
        indexed = uctrs.Exchange(
            proxy,
            1,
            [points],
            sends=[(peer, 0, points, np.array([4, 0]))],
            receives=[(peer, 0, points, [7, 8])],
        )
        for step in range(3):
            grids = [
                np.random.default_rng([step, n]).random(grid.shape) for n in (0, 1)
            ]
            grid[:], peer_grid = grids[world.rank], grids[1 - world.rank]
            points[:] = np.arange(27).reshape(9, 3) * step + world.rank
            uctrs.schedule_exchanges([faces, indexed])
            uctrs.schedule_waits([indexed, faces])
            assert np.array_equal(grid[1:-1, 1:-1, -1], peer_grid[1:-1, 1:-1, 1])
            assert np.array_equal(grid[0, :5, :3], peer_grid[1:-1, 1, 1:-1].T)
            assert np.array_equal(points[7:], points[[4, 0]] + 1 - 2 * world.rank)

    run_on_two_ranks(run_exchanges)


@pytest.mark.parametrize(
    ("create_part", "message"),
    [
        (lambda field: (field[[0, 1]],), "is it a copy"),
        (lambda field: (field[::-1],), "negative stride"),
        (lambda field: (np.broadcast_to(field, (2, 4)),), "read-only"),
        (lambda field: (field[1:], [0]), "whole field"),
        (lambda field: (field, [4]), "out of bounds"),
        (lambda field: (field, np.array([-1], np.int32)), "-1 is not an index"),
    ],
)
def test_invalid_parts_are_refused(loopback, create_part, message):
    (proxy, self_peer), field = loopback, np.zeros(4)
    with pytest.raises(uctrs.InvalidError, match=message):
        uctrs.Exchange(
            proxy, 0, [field], receives=[(self_peer, 0, *create_part(field))]
        )


def test_invalid_stream_is_refused(loopback):
    class FutureVersionStream:
        def __cuda_stream__(self):
            return (1, 0)

    with pytest.raises(uctrs.InvalidError, match="version 1, not 0"):
        loopback[0].stream(FutureVersionStream())
    with pytest.raises(TypeError, match="int has no __cuda_stream__"):
        loopback[0].stream(0)


def test_host_stream_times_out_and_is_interruptible(loopback):
    proxy, self_peer = loopback
    with pytest.raises(uctrs.TimedOutError):
        proxy.host_stream(timeout=0.07).recv(self_peer, bytearray(1))
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
    silent_proxy = uctrs.Proxy()
    with pytest.raises(KeyboardInterrupt):
        proxy.host_stream().recv(proxy.add_peer(silent_proxy.address), bytearray(1))
    signal.signal(signal.SIGUSR1, previous_handler)
