"""A stream of messages through each of the worker's calls.

`probe stream` and `c/calls.h` do the same work in Rust and C.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

# The maximum number of outstanding sends or receives.
WINDOW = 64
TAG = 0
ACKNOWLEDGEMENT_TAG = 1
HANDLER_ID = 1
MAX_STRIDED_BLOCK_LEN = 1024

# Posts one operation, given the peer and the buffer, and returns its request.
Post = Callable[[Any, Any], Any]

# The calls whose sender or receiver differs from that of `plain`.
SENDS: dict[str, Post] = {
    "plain": lambda peer, data: peer.isend(data, TAG),
    "synchronous": lambda peer, data: peer.isend(data, TAG, synchronous=True),
    "immediate": lambda peer, data: peer.isend(data, TAG, immediate=1),
    "context": lambda peer, data: peer.isend(data, TAG, context=1),
    "active": lambda peer, data: peer.isend_active(HANDLER_ID, data),
}
RECEIVES: dict[str, Post] = {
    "plain": lambda peer, buffer: peer.irecv(buffer, TAG),
    "claim": lambda peer, buffer: peer.claim(TAG, timeout=None).irecv(buffer),
    "any_size": lambda peer, _: peer.irecv(None, TAG),
    "truncate": lambda peer, buffer: peer.irecv(buffer, TAG, truncate=True),
    "context": lambda peer, buffer: peer.irecv(buffer, TAG, context=1),
}


def stream_in_order(_: Any, post: Post, peer: Any, buffer: Any, count: int) -> None:
    pending = deque[Any]()
    for _ in range(count):
        if len(pending) == WINDOW:
            pending.popleft().wait()
        pending.append(post(peer, buffer))
    for request in pending:
        request.wait()


def stream_tracked(worker: Any, post: Post, peer: Any, buffer: Any, count: int) -> None:
    window_len = min(count, WINDOW)
    for index in range(count + window_len):
        if index >= window_len and (error := worker.next_completion(None).error):
            raise error
        if index < count:
            worker.track(post(peer, buffer), index)


def stream_any(worker: Any, post: Post, peer: Any, buffer: Any, count: int) -> None:
    pending = [post(peer, buffer) for _ in range(min(count, WINDOW))]
    for _ in range(count - len(pending)):
        index = worker.wait_any(pending)
        pending[index].wait()
        pending[index] = post(peer, buffer)
    for request in pending:
        request.wait()


STREAMS = {"completion_queue": stream_tracked, "wait_any": stream_any}
CALLS = sorted({*SENDS, *RECEIVES, *STREAMS, "vector", "strided"})


def create_buffer(call: str, is_sender: bool, size: int) -> Any:
    if call == "vector":
        return [bytearray(b"\1") * (size // 2) for _ in range(2)]
    if call == "strided":
        block_len = max(1, min(size // 2, MAX_STRIDED_BLOCK_LEN))
        row_count = 2 * (size // block_len)
        rows = memoryview(bytearray(b"\1") * (row_count * block_len))
        return rows.cast("B", [row_count, block_len])[::2]
    return bytearray(b"\1") * (size - (call == "truncate" and not is_sender))


def set_counting_handler(worker: Any) -> Callable[[int], None]:
    """Returns a function that waits for a number of further active messages."""
    handled_count, expected_count, is_reached = 0, 0, threading.Event()

    def count_message(_: Any) -> None:
        nonlocal handled_count
        handled_count += 1
        if handled_count == expected_count:
            is_reached.set()

    def wait_handled(count: int) -> None:
        nonlocal expected_count
        expected_count += count
        while handled_count < expected_count:
            is_reached.wait()
            is_reached.clear()

    worker.set_handler(HANDLER_ID, count_message)
    return wait_handled


def create_call_stream(call: str, world: Any, size: int) -> Callable[..., None]:
    """Returns a function that runs one round of messages from rank 0 to rank 1."""
    is_sender, peer = world.rank == 0, world.peers[1 - world.rank]
    posts = SENDS if is_sender else RECEIVES
    post, stream = posts.get(call, posts["plain"]), STREAMS.get(call, stream_in_order)
    buffer = create_buffer(call, is_sender, size)
    has_handler = call == "active" and not is_sender
    wait_handled = set_counting_handler(world.worker) if has_handler else None
    # The previous size's handler must not get this size's messages.
    world.barrier()

    def run_round(_side: Any, _buffers: Any, count: int) -> None:
        if wait_handled:
            wait_handled(count)
        else:
            stream(world.worker, post, peer, buffer, count)
        (peer.recv if is_sender else peer.send)(bytearray(), ACKNOWLEDGEMENT_TAG)

    return run_round
