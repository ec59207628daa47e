"""POSIX signals, the GIL, peer death, fork and process exit."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
from support import wait_until

import uctrs

BLOCKING_CALLS = {
    "recv": "peer.recv()",
    "send": "peer.send(bytes(1 << 22))",
    "request": "worker.irecv().wait()",
    "probe": "worker.probe(timeout=None)",
    "signal": "peer.wait_signal(worker.context.allocate(8), 0, 1)",
    "asyncio": "asyncio.run(asyncio.wait_for(peer.irecv(), None))",
    "join": "uctrs.World(worker, rank=0, size=2, unique_id=uctrs.create_unique_id(), timeout=999)",
}


@pytest.mark.parametrize("call", BLOCKING_CALLS)
def test_sigint_interrupts_blocking_call(shm, start_script, call):
    code = f"""
        import asyncio, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            print("waiting")
            {BLOCKING_CALLS[call]}
        except KeyboardInterrupt:
            peer.send(b"interrupted", 1)
            peer.recv()
    """
    child = start_script(code, shm.a)
    assert child.stdout.readline() == "waiting\n"
    time.sleep(0.1)
    child.send_signal(signal.SIGINT)
    assert shm.a.recv(tag=1, timeout=60).data == b"interrupted"


def test_sigint_interrupts_close(shm, start_script):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        worker = uctrs.Worker(uctrs.Context(close_timeout="1h"))
        send = worker.add_peer(worker.address).isend(bytes(1 << 22))
        try:
            print("closing")
            worker.close()
        except KeyboardInterrupt:
            peer.send(b"interrupted", 1)
    """
    child = start_script(code, shm.a)
    assert child.stdout.readline() == "closing\n"
    time.sleep(0.1)
    child.send_signal(signal.SIGINT)
    assert shm.a.recv(tag=1, timeout=60).data == b"interrupted"


def test_wait_releases_gil(shm):
    sender = threading.Timer(0.05, shm.to_b.send, [b"ran"])
    sender.start()
    assert shm.to_a.recv(timeout=60).data == b"ran"
    sender.join()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_progress_thread_serves_get_without_gil_and_peer_death_raises(
    create_pair, start_script, transport
):
    worker = create_pair(tls=transport).a
    code = """
        region = worker.context.register(b"served", "read")
        peer.send(region.key)
        sum(range(10**13))
    """
    child = start_script(code, worker)
    key_message, buffer = worker.recv(timeout=60), bytearray(6)
    key_message.peer.set_name("the child")
    key_message.peer.unpack(key_message, timeout=60).get(buffer, timeout=60)
    assert buffer == b"served"
    request = key_message.peer.irecv()
    child.kill()
    with pytest.raises(uctrs.PeerError, match="the child"):
        request.wait(timeout=60)
    peer, error = worker.next_ended()
    assert peer == key_message.peer
    assert isinstance(error, ConnectionError)


def test_exit_delivers_pending_sends(pair, start_script):
    code = """
        import threading
        threading.Thread(target=worker.probe, kwargs={"timeout": None}, daemon=True).start()
        threading.excepthook = id
        for index in range(500):
            peer.isend(b"%d" % index * 100)
    """
    child = start_script(code, pair.a)
    for index in range(500):
        assert pair.a.recv(timeout=60).data == b"%d" % index * 100
    assert child.wait(60) == 0


def test_forked_child_cannot_use_or_close_inherited_worker(pair, start_script):
    code = """
        import os, sys
        peer.send(b"before")
        if os.fork() == 0:
            try:
                peer.send(b"from the child")
            except uctrs.InvalidError as error:
                print(error)
            uctrs.Worker().close()
            sys.exit()
        assert os.wait()[1] == 0
        peer.send(b"after")
    """
    child = start_script(code, pair.a)
    assert [pair.a.recv(timeout=60).data for _ in range(2)] == [b"before", b"after"]
    assert "parent process" in child.stdout.readline()


def test_close_ends_waits_and_releases_descriptors_and_threads():
    def count_resources():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    context = uctrs.Context()
    uctrs.Worker(context).close()
    time.sleep(0.05)
    before = count_resources()
    with uctrs.Worker(context) as worker:
        close_timer = threading.Timer(0.05, worker.close)
        close_timer.start()
        with pytest.raises(uctrs.InvalidError, match="closed"):
            worker.recv()
        close_timer.join()
    wait_until(lambda: count_resources() <= before)


MULTIPROCESSING_PROGRAM = """
    import multiprocessing, sys, threading, time
    import uctrs

    method, variant = sys.argv[1:]
    if variant == "import" and __name__ != "__main__":
        worker = uctrs.Worker()

    def send_payload(peer):
        global request
        request = peer.isend(b"x" * 1_000_000)

    def run_child(address):
        global worker
        if "worker" not in globals():
            worker = uctrs.Worker()
        peer = worker.add_peer(address)
        if variant == "thread":
            threading.Timer(0.3, send_payload, [peer]).start()
        else:
            send_payload(peer)

    if __name__ == "__main__":
        server = uctrs.Worker()
        context = multiprocessing.get_context(method)
        context.set_forkserver_preload([])
        child = context.Process(target=run_child, args=(server.address,))
        child.start()
        assert server.probe(timeout=30), "the send never started"
        time.sleep(0.3)
        assert server.recv(timeout=30).data == b"x" * 1_000_000
        child.join()
        assert child.exitcode == 0
"""


@pytest.mark.parametrize("variant", ["target", "thread", "import"])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_child_delivers_pending_send(tmp_path, method, variant):
    """`variant` says whether the child sends late on a thread, or creates its worker early."""
    program = tmp_path / "program.py"
    program.write_text(textwrap.dedent(MULTIPROCESSING_PROGRAM))
    subprocess.run([sys.executable, program, method, variant], check=True, timeout=90)


@pytest.mark.parametrize(
    ("exit_call", "error_class"),
    [("worker.close()", uctrs.PeerClosedError), ("os._exit(0)", uctrs.PeerLostError)],
)
def test_closed_peer_is_told_from_lost_peer(pair, start_script, exit_call, error_class):
    start_script(f"import os; peer.send(b''); peer.recv(); {exit_call}", pair.a)
    peer = pair.a.recv(timeout=60).peer
    peer.send(b"exit now")
    with pytest.raises(error_class):
        peer.recv(timeout=60)
    assert isinstance(pair.a.next_ended(60)[1], error_class)
