"""Active messages, and the Python handlers that receive them."""

import asyncio
import queue
import threading

import pytest
from support import wait_until


def count_handler_threads():
    return sum(thread.name == "uct-handlers" for thread in threading.enumerate())


def test_handler_gets_messages_in_order_and_can_reply(pair):
    def echo(message):
        message.peer.send(message, message.tag, immediate=message.immediate)

    payloads = [
        bytes([index]) * size for index, size in enumerate([0, 9, 300_000, 1] * 40)
    ]
    pair.to_b.isend_active(7, payloads[0])  # This one waits for its handler.
    pair.b.set_handler(7, echo)
    for index, payload in enumerate(payloads[1:], 1):
        pair.to_b.isend_active(7, payload, immediate=index)
    for index, payload in enumerate(payloads):
        reply = pair.to_b.recv(tag=7, timeout=60)
        assert (reply.immediate, reply.data) == (index, payload)
    assert pair.b.probe() is None


def test_removed_handler_leaves_messages_for_next_receiver(shm):
    received = queue.Queue()
    shm.b.set_handler(1, lambda message: received.put(("first", message.data)))
    shm.b.set_handler(1, lambda message: received.put(("second", message.data)))
    shm.to_b.send_active(1, b"a")
    assert received.get(timeout=60) == ("second", b"a")
    shm.b.remove_handler(1)
    shm.to_b.send_active(1, b"b")
    assert shm.b.irecv_active(1).wait(60).data == b"b"
    assert received.empty()
    wait_until(lambda: count_handler_threads() == 0)


def test_handler_can_be_coroutine_raise_and_remove_itself(shm, caplog):
    received = queue.Queue()

    async def handle(message):
        if message.data == b"last":
            shm.b.remove_handler(2)
        await asyncio.sleep(0)
        received.put(1 // message.size)

    shm.b.set_handler(2, handle)
    for payload in b"", b"1", b"last", b"after":
        shm.to_b.send_active(2, payload)
    assert [received.get(timeout=60) for _ in range(2)] == [1, 0]
    assert shm.b.irecv_active(2).wait(60).data == b"after"
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(TypeError, match="not a callable"):
        shm.b.set_handler(2, None)


def test_close_ends_handler_thread_silently(shm, caplog):
    for handler_id in range(3):
        shm.b.set_handler(handler_id, print)
    shm.b.close()
    wait_until(lambda: count_handler_threads() == 0)
    assert not caplog.records
