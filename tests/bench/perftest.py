"""Some of `uct_perftest`'s tests from Python. mpi4py can run msg_lat and msg_bw.

The test `stream` sends messages through one of the calls in `calls.py`.
The program starts both ranks itself, and prints one JSON object per size.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from calls import CALLS, WINDOW, create_call_stream

SKIP_STATUS = 77
TESTS = ["msg_lat", "msg_bw", "put_bw", "get", "fadd", "stream"]


class Uctrs:
    @staticmethod
    def launch_ranks(command: list[str]) -> int:
        import uctrs

        job = {"UCT_SIZE": "2", "UCT_BOOTSTRAP_ID": uctrs.create_unique_id()}
        environments = [{**os.environ, **job, "UCT_RANK": rank} for rank in "01"]
        processes = [
            subprocess.Popen(command, env=environment) for environment in environments
        ]
        return max(abs(process.wait()) for process in processes)

    def __init__(self, pin: Callable[[int], None]) -> None:
        import uctrs

        pin(uctrs.launch().rank)
        self.world = uctrs.World()
        self.rank, peer = self.world.rank, self.world.peers[1 - self.world.rank]
        self.send, self.recv = peer.send, peer.recv
        self.isend, self.irecv = peer.isend, peer.irecv
        # The second argument of each call: the tag here, and the peer's rank in mpi4py.
        self.argument = 0


class Mpi4py:
    @staticmethod
    def launch_ranks(command: list[str]) -> int:
        options = "--allow-run-as-root --oversubscribe --bind-to none -n 2"
        options += " --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
        if not shutil.which("mpirun"):
            print("needs Open MPI's mpirun")
            return SKIP_STATUS
        return subprocess.call(["mpirun", *options.split(), *command])

    def __init__(self, pin: Callable[[int], None]) -> None:
        from mpi4py.MPI import COMM_WORLD

        self.rank = COMM_WORLD.rank
        pin(self.rank)
        self.send, self.recv = COMM_WORLD.Send, COMM_WORLD.Recv
        self.isend, self.irecv = COMM_WORLD.Isend, COMM_WORLD.Irecv
        self.argument = 1 - self.rank


def run_ping_pong(side: Any, buffers: list[Any], count: int) -> None:
    send, recv, argument, (send_buffer, receive_buffer) = (
        side.send,
        side.recv,
        side.argument,
        buffers,
    )
    if side.rank == 0:
        for _ in range(count):
            send(send_buffer, argument)
            recv(receive_buffer, argument)
    else:
        for _ in range(count):
            recv(receive_buffer, argument)
            send(send_buffer, argument)


def run_stream(side: Any, buffers: list[Any], count: int) -> None:
    post, pending = (side.isend, side.irecv)[side.rank], deque[Any]()
    buffer, argument = buffers[side.rank], side.argument
    for _ in range(count):
        if len(pending) == WINDOW:
            pending.popleft().wait()
        pending.append(post(buffer, argument))
    for request in pending:
        request.wait()
    (side.recv, side.send)[side.rank](bytearray(), argument)


def create_rma_test(test: str, side: Any, size: int) -> Callable[..., None]:
    region = side.world.worker.context.allocate(size)
    peer = side.world.peers[1 - side.rank]
    remote = peer.unpack(side.world.all_gather(region.key)[1 - side.rank])
    # Neither rank may finish, and free its region, before the other one has unpacked the key.
    side.world.barrier()

    def put_bw(buffer: Any, count: int) -> None:
        for _ in range(count // WINDOW):
            for request in [remote.iput(buffer) for _ in range(WINDOW)]:
                request.wait()
        for _ in range(count % WINDOW):
            remote.put(buffer)
        peer.flush()

    def get(buffer: Any, count: int) -> None:
        for _ in range(count):
            remote.get(buffer)

    def fadd(_: Any, count: int) -> None:
        for _ in range(count):
            remote.atomic("add", 0, 1)

    def run_round(
        side: Any, buffers: list[Any], count: int, _keep_alive: object = region
    ) -> None:
        if side.rank == 0:
            {"put_bw": put_bw, "get": get, "fadd": fadd}[test](buffers[0], count)

    return run_round


def measure_iteration_time(
    side: Any, test: Callable[..., None], buffers: list[Any], min_time: float
) -> float:
    """Returns the seconds per iteration of a round that lasts at least `min_time`."""
    count = 2
    while True:
        start = time.perf_counter()
        test(side, buffers, count)
        elapsed = time.perf_counter() - start
        is_long_enough = elapsed >= min_time and count > 2
        next_count = (
            0 if is_long_enough else 3 + int(count * min(8, 1.2 * min_time / elapsed))
        )
        count_bytes = bytearray(next_count.to_bytes(8))
        (side.send, side.recv)[side.rank](count_bytes, side.argument)
        if not any(count_bytes):
            return elapsed / count
        count = int.from_bytes(count_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["uctrs", "mpi4py"])
    parser.add_argument("-t", dest="test", choices=TESTS, required=True)
    parser.add_argument(
        "-s", dest="sizes", default="8", help="bytes, with commas between"
    )
    parser.add_argument("--call", choices=CALLS, default="plain", help="for stream")
    parser.add_argument("-c", dest="cpus", default="0,1")
    parser.add_argument("--time", default="200000us", help="per size, in us")
    parser.add_argument("--numpy", action="store_true", help="arrays, not bytearrays")
    parser.add_argument("--json", action="store_true", help="the only format")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    library = Uctrs if options.library == "uctrs" else Mpi4py
    if not options.child:
        sys.exit(library.launch_ranks([sys.executable, *sys.argv, "--child"]))
    cpus = options.cpus.split(",")
    side = library(lambda rank: os.sched_setaffinity(0, [int(cpus[rank])]))
    min_time = int(options.time.removesuffix("us")) / 1e6
    for size in map(int, options.sizes.split(",")):
        buffers: list[Any] = [bytearray(b"\1") * size for _ in range(2)]
        if options.numpy:
            import numpy as np

            buffers = [np.ones(size, np.uint8) for _ in range(2)]
        test: Callable[..., None] | None
        test = {"msg_lat": run_ping_pong, "msg_bw": run_stream}.get(options.test)
        if options.test == "stream":
            test = create_call_stream(options.call, side.world, size)
        iteration_time = measure_iteration_time(
            side, test or create_rma_test(options.test, side, size), buffers, min_time
        )
        iteration_time /= 2 if test is run_ping_pong else 1
        metrics = {
            "latency_ns": iteration_time * 1e9,
            "messages_per_s": 1 / iteration_time,
            "bytes_per_s": size / iteration_time,
        }
        if side.rank == 0:
            print(json.dumps({"size": size, **metrics}), flush=True)


if __name__ == "__main__":
    main()
