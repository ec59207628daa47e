"""Each error names the invalid parameter and its value."""

import re

import pytest

import uctrs

MAX_U32 = 2**32 - 1
MAX_U64 = 2**64 - 1


class Objects:
    """One object of each class whose methods take integers."""

    def __init__(self, pair):
        self.worker, self.peer, self.address = pair.a, pair.to_b, pair.b.address
        self.context = pair.a.context
        self.local = self.context.allocate(128)
        self.targets = [
            pair.b.context.allocate(128, access) for access in ("all", "read")
        ]
        self.remote, self.read_only = (
            self.peer.unpack(target.key) for target in self.targets
        )
        self.batch = uctrs.Batch(self.peer, "put")
        self.world = uctrs.World(self.worker, rank=0, size=1)


@pytest.fixture
def objects(shm):
    return Objects(shm)


@pytest.mark.parametrize(
    ("argument", "maximum", "call"),
    [
        ("context=65536", 65535, lambda o: o.peer.send(b"", context=65536)),
        ("context=-1", 65535, lambda o: o.worker.irecv(context=-1)),
        ("tag=-1", MAX_U64, lambda o: o.peer.isend(b"", -1)),
        (f"tag={2**64}", MAX_U64, lambda o: o.peer.probe(2**64)),
        ("tag=-3", MAX_U64, lambda o: o.batch.notify(b"", -3)),
        ("mask=-1", MAX_U64, lambda o: o.worker.claim(1, mask=-1)),
        ("immediate=-2", MAX_U64, lambda o: o.peer.send(b"", immediate=-2)),
        ("id=70000", 65535, lambda o: o.peer.send_active(70000, b"")),
        ("id=70000", 65535, lambda o: o.worker.set_handler(70000, print)),
        ("offset=-8", MAX_U64, lambda o: o.remote.put(b"x", -8)),
        ("offset=-8", MAX_U64, lambda o: o.remote.atomic("add", -8, 1)),
        (
            "signal offset=-8",
            MAX_U64,
            lambda o: o.remote.put(b"x", signal=(o.remote, -8)),
        ),
        ("count=-1", MAX_U64, lambda o: o.peer.wait_signal(o.local, 0, -1)),
        ("count=-1", MAX_U32, lambda o: o.batch.add(o.local, o.remote, count=-1)),
        (
            "local_stride=-1",
            MAX_U64,
            lambda o: o.batch.add(o.local, o.remote, local_stride=-1),
        ),
        ("size=-1", MAX_U64, lambda o: o.context.allocate(-1)),
        ("gpu=-1", MAX_U32, lambda o: o.context.allocate(8, gpu=-1)),
        ("rank=-1", MAX_U64, lambda o: uctrs.World(rank=-1, size=2)),
        ("root=5", 0, lambda o: o.world.broadcast(b"", root=5)),
    ],
)
def test_range_error_names_the_parameter_the_value_and_the_range(
    objects, argument, maximum, call
):
    with pytest.raises(uctrs.RangeError) as raised:
        call(objects)
    assert str(raised.value) == f"{argument} is out of range: expected 0 to {maximum}"
    assert isinstance(raised.value, OverflowError)
    assert isinstance(raised.value, uctrs.InvalidError)


@pytest.mark.parametrize(
    ("text", "call"),
    [
        (
            "offset=96, length=64, region_length=128",
            lambda o: o.remote.put(bytes(64), 96),
        ),
        ("access=LOCAL_WRITE|REMOTE_READ", lambda o: o.read_only.put(b"x")),
        ("offset=4, length=8", lambda o: o.remote.signal(4)),
        ("offset=121, length=8", lambda o: o.batch.add(o.local[:8], o.remote, 121)),
        (
            "offset=128, length=8, region_length=128",
            lambda o: o.batch.signal(o.remote, 128),
        ),
        (
            "offset=128, length=8, region_length=128",
            lambda o: o.local.signal_count(128),
        ),
        (
            "local_index=0, local_length=64, remote_index=1, remote_length=32",
            lambda o: o.batch.select(
                uctrs.LocalTable([o.local], 64),
                [0],
                uctrs.RemoteTable([o.remote], 32),
                [1],
            ),
        ),
        (
            "out of bounds (last rejected call: source is not the index of a region or key: "
            "block_index=0, source=2, source_count=1)",
            lambda o: uctrs.LocalTable([o.local], [(2, 0, 64)]),
        ),
        (
            "buffer[1] is read-only",
            lambda o: o.peer.irecv([bytearray(2), b"abc"]),
        ),
        ("rank=0, size=None", lambda o: uctrs.World(rank=0)),
        ("got unique_id and file", lambda o: uctrs.World(unique_id="a", file="b")),
    ],
)
def test_invalid_error_names_the_values(objects, text, call):
    with pytest.raises(uctrs.InvalidError, match=re.escape(text)) as raised:
        call(objects)
    assert not re.search(r"(Access|Peer)\(", str(raised.value))


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("tag has the type str, expected an integer", lambda o: o.peer.send(b"", "1")),
        ("timeout has the type str", lambda o: o.peer.send(b"", timeout="x")),
        ("timeout has the type list", lambda o: o.worker.probe(timeout=[])),
        ("data[1]: int implements neither", lambda o: o.peer.send([b"a", 5])),
    ],
)
def test_type_error_names_the_parameter(objects, text, call):
    with pytest.raises(TypeError) as raised:
        call(objects)
    assert str(raised.value).startswith(text)


@pytest.mark.parametrize(
    ("pattern", "call"),
    [
        (
            "peer .+: recv timed out with no effect: timeout=0.01",
            lambda o: o.peer.recv(tag=77, timeout=0.01),
        ),
        (
            "peer .+: recv timed out with no effect: timeout=0",
            lambda o: o.peer.recv(bytearray(8), timeout=0),
        ),
        (
            "recv timed out with no effect: timeout=0.01",
            lambda o: o.worker.recv(tag=77, timeout=0.01),
        ),
        (
            "the wait timed out, and the recv goes on: timeout=0.01",
            lambda o: o.peer.irecv(tag=77).wait(0.01),
        ),
    ],
)
def test_timeout_error_names_the_timeout_and_the_peer(objects, pattern, call):
    with pytest.raises(uctrs.TimedOutError) as raised:
        call(objects)
    assert re.fullmatch(pattern, str(raised.value))


def test_setting_that_excludes_every_transport_is_shown_with_its_value(objects):
    with pytest.raises(uctrs.UnavailableError, match="UCT_TLS=nope"):
        objects.worker.add_peer(objects.address, tls="nope")
