"""No message is lost or delivered to the wrong receive under default settings."""

import asyncio
import random
import signal
import threading
import time

import pytest
from jobs import Network, run_pair, start_process, wait_for_success
from support import wait_until

import uctrs


@pytest.mark.parametrize("size", [8, 200_000])
def test_receives_that_race_with_asyncio_timeouts_lose_nothing(pair, size):
    count = 300
    payloads = [index.to_bytes(2) * (size // 2) for index in range(count)]

    def send_all():
        delays = random.Random(size)
        for payload in payloads:
            time.sleep(delays.uniform(0.0005, 0.002))
            pair.to_b.send(payload, timeout=60)

    async def receive_all():
        delivered, withdrawn, deadline = [], [], time.monotonic() + 60
        while len(delivered) < count and time.monotonic() < deadline:
            buffer = bytearray(size)
            try:
                async with asyncio.timeout(0.001):
                    await pair.to_a.irecv(buffer)
            except TimeoutError:
                buffer[:] = b"\xff" * size
                withdrawn.append(buffer)
            else:
                delivered.append(buffer)
        return delivered, withdrawn

    sender = threading.Thread(target=send_all)
    sender.start()
    delivered, withdrawn = asyncio.run(receive_all())
    sender.join()
    assert delivered == payloads
    assert all(buffer.count(0xFF) == size for buffer in withdrawn)


def delete_request(requests):
    requests.clear()


def cancel_request(requests):
    assert requests[0].cancel()


def cancel_unstarted_task(requests):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(requests.pop(), 0)

    asyncio.run(main())


@pytest.mark.parametrize(
    "abandon", [delete_request, cancel_request, cancel_unstarted_task]
)
@pytest.mark.parametrize("size", [8, 1 << 20])
@pytest.mark.parametrize("is_registered", [False, True])
def test_abandoned_receive_returns_its_matched_message(
    pair, abandon, size, is_registered
):
    payload, memory = random.Random(size).randbytes(size), bytearray(size)
    sends = [pair.to_b.isend(payload), pair.to_b.isend(b"second", 1)]
    assert pair.to_a.probe(1, timeout=60)
    target = pair.b.context.register(memory, "none") if is_registered else memory
    requests = [pair.to_a.irecv(target)]
    wait_until(lambda: memory == payload)
    abandon(requests)
    memory[:] = bytes(size)
    assert [pair.to_a.recv(timeout=60).data for _ in sends] == [payload, b"second"]
    assert not any(memory)


@pytest.mark.parametrize("method", ["done", "wait_any"])
def test_receive_that_was_seen_done_is_not_delivered_again(shm, method):
    requests = [shm.to_a.irecv(bytearray(4))]
    shm.to_b.send(b"once")
    if method == "done":
        wait_until(requests[0].done)
    else:
        assert shm.b.wait_any(requests) == 0
    requests.clear()
    assert shm.to_a.probe() is None


def test_timed_out_send_goes_on_from_a_copy(pair):
    pair.to_b.connect()
    data = bytearray(b"x" * (1 << 20))
    with pytest.raises(uctrs.TimedOutError, match="goes on") as caught:
        pair.to_b.send(data, timeout=0.05)
    data.clear()
    assert pair.to_a.recv(timeout=60).data == b"x" * (1 << 20)
    assert caught.value.request.wait(60) is None


def test_interrupted_receive_leaves_buffer_and_message_alone(shm):
    buffer = bytearray(4)
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
    with pytest.raises(KeyboardInterrupt):
        shm.to_a.recv(buffer)
    signal.signal(signal.SIGUSR1, previous_handler)
    shm.to_b.send(b"kept")
    assert (shm.to_a.recv(timeout=60).data, buffer) == (b"kept", bytes(4))


@pytest.mark.parametrize("flushed", ["peer", "world.worker"])
@pytest.mark.parametrize(("count", "size"), [(1, 300_000), (2000, 700)])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_flushed_sends_survive_abrupt_exit(tmp_path, transport, count, size, flushed):
    code = f"""
        if world.rank == 0:
            requests = [peer.isend(b"x" * {size}) for _ in range({count})]
            {flushed}.flush()
            os._exit(0)
        peer.connect()
        assert world.worker.next_ended(60)
        for _ in range({count}):
            assert peer.recv(timeout=0).data == b"x" * {size}
    """
    run_pair(tmp_path, code, UCT_TLS=transport)


def test_flush_on_both_sides_before_receives_does_not_deadlock(pair):
    peers = pair.to_a, pair.to_b
    sends = [peer.isend(bytes(5 << 20)) for peer in peers]
    for flush in [peer.iflush() for peer in peers]:
        flush.wait(60)
    assert [peer.recv(timeout=60).size for peer in peers] == [5 << 20] * 2
    assert [send.wait(60) for send in sends] == [None, None]


def test_flush_rma_does_not_wait_for_sends(pair):
    region = pair.b.context.allocate(4)
    remote = pair.to_b.unpack(region.key)
    send = pair.to_b.isend(b"unmatched", synchronous=True)
    remote.put(b"data")
    pair.to_b.flush_rma(timeout=60)
    assert (region.read(), send.done()) == (b"data", False)


def test_close_names_peer_and_count_of_lost_sends(create_pair, start_script):
    worker = create_pair(close_timeout="60s").a
    child = start_script("peer.send(b''); peer.recv(tag=1)", worker)
    peer = worker.recv(timeout=60).peer
    peer.set_name("the child")
    child.send_signal(signal.SIGSTOP)
    requests = [peer.isend(bytes(1 << 20), synchronous=True) for _ in range(3)]
    threading.Timer(0.1, child.kill).start()
    with pytest.raises(
        uctrs.PeerError, match="3 sends were not delivered to the child"
    ):
        worker.close()
    assert len(requests) == 3


def test_removed_peer_gets_completed_sends_over_slow_link(tmp_path):
    network = Network(tmp_path)
    network.connect_hosts("eth0")
    network.add_command(
        "tc -n a qdisc add dev eth0 root tbf rate 80mbit burst 32k latency 1ms"
    )
    network.run_pair("""
        for index in range(60):
            if world.rank:
                assert peer.recv(timeout=30).data == bytes([index]) * 25_000
            else:
                peer.send(bytes([index]) * 25_000)
        if world.rank == 0:
            start = time.monotonic()
            peer.remove()
            assert time.monotonic() - start < 1
    """)


def test_fallback_from_dead_link_is_logged(tmp_path):
    network = Network(tmp_path)
    for index, host in enumerate("ab", 1):
        network.add_cable(
            (host, "fast0", f"192.168.7.{index}"), ("switch", f"port{index}", None)
        )
    network.connect_hosts("slow0")
    code = """
        import logging
        logging.basicConfig(format="%(name)s %(levelname)s %(message)s")
        peer.send(b"ping", timeout=30)
        peer.recv(timeout=30)
        world.barrier()
    """
    lines = network.run_pair(code, UCT_TCP_TIMEOUT="2s").splitlines()
    assert any("fast0" in line for line in lines), lines


def test_jobs_that_share_master_port_stay_apart(tmp_path):
    code = """
        job_id = os.environ["SLURM_JOB_ID"].encode()
        assert uctrs.World().all_gather(job_id) == [job_id] * 2
    """

    def start_rank(job_id, rank):
        torch = {
            "RANK": rank,
            "WORLD_SIZE": 2,
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": 29511,
        }
        slurm = {
            "JOB_ID": job_id,
            "STEP_ID": 0,
            "PROCID": rank,
            "STEP_NUM_TASKS": 2,
            "STEP_NUM_NODES": 1,
        }
        variables = torch | {f"SLURM_{name}": value for name, value in slurm.items()}
        return start_process(code, HOME=tmp_path, TMPDIR=tmp_path, **variables)

    processes = [start_rank(11, 0), start_rank(12, 1)]
    time.sleep(1)
    wait_for_success([*processes, start_rank(11, 1), start_rank(12, 0)])


@pytest.mark.parametrize("launcher", ["pmi", "srun with WORLD_SIZE"])
def test_launched_process_is_not_rank_0_of_1(tmp_path, launcher):
    def get_variables(rank):
        if launcher == "pmi":
            return {
                "PMI_RANK": rank,
                "PMI_SIZE": 2,
                "UCT_BOOTSTRAP_FILE": tmp_path / "job",
            }
        slurm = {
            "JOB_ID": 3,
            "STEP_ID": 1,
            "PROCID": rank,
            "STEP_NUM_TASKS": 2,
            "STEP_NUM_NODES": 1,
        }
        return {"WORLD_SIZE": 2} | {
            f"SLURM_{name}": value for name, value in slurm.items()
        }

    code, directories = (
        "assert uctrs.World().size == 2",
        {"HOME": tmp_path, "TMPDIR": tmp_path},
    )
    wait_for_success(
        [start_process(code, **directories, **get_variables(rank)) for rank in range(2)]
    )
