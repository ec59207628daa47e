"""PyTorch tensors: their views, gradients and storage."""

import gc

import pytest
from support import transfer

import uctrs

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64]
)
def test_tensors_are_transferred_in_place(shm, dtype):
    data, target = (
        torch.arange(6000).reshape(2, -1).to(dtype),
        torch.zeros(2, 3000, dtype=dtype),
    )
    send = shm.to_b.isend(data[1])
    shm.to_a.recv(target[0])
    send.wait()
    assert torch.equal(target[0].view(torch.uint8), data[1].view(torch.uint8))
    assert not target[1].view(torch.uint8).any()
    with pytest.raises(uctrs.InvalidError, match="not C-contiguous"):
        shm.a.context.register(data.T)


def test_tensors_are_accepted_as_indices(shm):
    local_tensor, remote_region = (
        torch.zeros(3),
        shm.b.context.register(torch.tensor([1.0, 2, 3])),
    )
    local = uctrs.LocalTable([shm.a.context.register(local_tensor)], 4)
    remote = uctrs.RemoteTable([shm.to_b.unpack(remote_region.key)], 4)
    pairs, batch = torch.tensor([[0, 2], [1, 0]]), uctrs.Batch(shm.to_b, "get")
    batch.select(local, pairs[:, 0], remote, pairs[0].flip(0))
    batch.run()
    assert local_tensor.tolist() == [3, 1, 0]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("gpu: PyTorch finds no GPU")
    return request.param


def test_lazily_negated_and_conjugated_views_are_refused(shm, device):
    conjugated = torch.tensor([1 + 2j], device=device).conj()
    negated, target = conjugated.imag, torch.zeros(1, device=device)
    for call in shm.to_b.isend, shm.to_b.irecv, shm.a.context.register:
        with pytest.raises(uctrs.InvalidError, match=r"negated view; use resolve_neg"):
            call(negated)
        with pytest.raises(uctrs.InvalidError, match=r"view; use resolve_conj"):
            call(conjugated)
    transfer(shm, negated.resolve_neg(), target)
    assert target.item() == -2


def test_tensor_that_requires_grad_is_sent_and_written_only_under_no_grad(shm, device):
    weights = torch.nn.Parameter(torch.ones(300, device=device))
    target = torch.zeros(300, device=device)
    transfer(shm, weights * 2, target)
    assert target.tolist() == [2] * 300
    assert len(shm.a.context.register(weights, "read")) == 1200
    with pytest.raises(uctrs.InvalidError, match="requires gradients"):
        shm.to_a.irecv(weights)
    with torch.no_grad():
        transfer(shm, target, weights)
    assert weights.tolist() == [2] * 300


def test_tensors_without_dense_memory_are_refused(shm):
    freed = torch.zeros(100)[50:]
    freed.untyped_storage().resize_(0)
    for tensor, message in [
        (torch.zeros(4).to_sparse(), "sparse"),
        (torch.zeros(4, device="meta"), "device meta"),
        (freed, "no memory of its own"),
    ]:
        with pytest.raises(uctrs.InvalidError, match=message):
            shm.to_b.isend(tensor)


def replace_by_set(tensor):
    tensor.set_(torch.zeros_like(tensor))


def replace_by_data(tensor):
    tensor.data = torch.zeros_like(tensor)


def grow_tensor(tensor):
    tensor.resize_(1 << 22)


def free_storage(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("replace", [replace_by_set, replace_by_data])
def test_region_of_replaced_storage_is_refused(shm, device, replace):
    tensor = torch.ones(1000, device=device)
    region = shm.a.context.register(tensor, "none")
    remote_region = shm.b.context.allocate(4000)
    remote = shm.to_b.unpack(remote_region.key)
    added, selected = uctrs.Batch(shm.to_b, "get"), uctrs.Batch(shm.to_b, "put")
    added.add(region, remote)
    tables = uctrs.LocalTable([region], 4), uctrs.RemoteTable([remote], 4)
    selected.select(tables[0], [0], tables[1], [0])
    proxy = uctrs.Proxy(shm.a.context)
    self_peer = proxy.add_peer(proxy.address)
    exchange = uctrs.Exchange(
        proxy,
        0,
        [tensor],
        sends=[(self_peer, 0, tensor[:1])],
        receives=[(self_peer, 0, tensor[1:2])],
    )
    replace(tensor)
    for call in (
        region.read,
        added.run,
        selected.run,
        exchange.schedule_exchange,
        lambda: shm.to_b.isend(region[4:]),
        lambda: shm.to_b.irecv(region),
        lambda: proxy.host_stream().send(self_peer, region),
    ):
        with pytest.raises(uctrs.InvalidError, match="replaced or resized"):
            call()


@pytest.mark.parametrize("replace", [replace_by_set, replace_by_data])
def test_memory_in_use_stays_allocated_when_tensor_is_rebound(shm, device, replace):
    registered, sent = (torch.full((1 << 18,), 7.0, device=device) for _ in range(2))
    region = shm.b.context.register(registered)
    remote, request = shm.to_b.unpack(region.key), shm.to_b.isend(sent)
    replace(registered)
    replace(sent)
    gc.collect()
    targets = [torch.zeros(1 << 18, device=device) for _ in range(4)]
    remote.get(targets[0])
    shm.to_a.recv(targets[1])
    request.wait()
    assert [target.unique().tolist() for target in targets] == [[7], [7], [0], [0]]


@pytest.mark.parametrize("access", ["all", "none"])
@pytest.mark.parametrize("resize", [grow_tensor, free_storage])
def test_storage_is_not_resizable_until_its_last_region_closes(
    shm, device, access, resize
):
    tensor = torch.ones(1000, dtype=torch.bfloat16, device=device)
    regions = [shm.a.context.register(part, access) for part in (tensor, tensor[5:])]
    for region in regions:
        with pytest.raises(RuntimeError, match="not resizable"):
            resize(tensor.view(-1))
        assert region.read()[:4] == b"\x80\x3f" * 2
        region.close()
    resize(tensor)


def test_storage_is_not_resizable_while_in_flight(shm, device):
    source = torch.full((1 << 18,), 7.0, device=device)
    target = torch.zeros_like(source)
    receive, send = shm.to_b.irecv(target), shm.to_b.isend(source)
    for tensor in source, target:
        with pytest.raises(RuntimeError, match="not resizable"):
            free_storage(tensor)
    shm.to_a.send(shm.to_a.recv().data)
    send.wait()
    receive.wait()
    assert target.unique().tolist() == [7]
    free_storage(source)
    free_storage(target)


def test_storage_that_was_not_resizable_stays_so(shm):
    tensor = torch.ones(1000)
    tensor.numpy()
    shm.a.context.register(tensor).close()
    assert not tensor.untyped_storage().resizable()


def test_registered_storage_cannot_move_to_shared_memory(shm):
    tensor = torch.ones(1000)
    with shm.a.context.register(tensor) as region:
        with pytest.raises(uctrs.InvalidError, match="registered or in flight"):
            tensor[1:].share_memory_()
        assert tensor.data_ptr() == region.address
    with shm.a.context.register(tensor.share_memory_()) as region:
        assert tensor.share_memory_().data_ptr() == region.address


def test_strided_tensors_and_lists_of_tensors(shm, device):
    matrix = torch.arange(600.0, device=device).reshape(20, 30)
    target = torch.zeros(30, 20, device=device)
    transfer(shm, matrix.T, target)
    assert torch.equal(target, matrix.T)
    column, tail = target[:, 3], torch.zeros(20)
    assert transfer(shm, [matrix[5], matrix[:, 7]], [column, tail]) == 200
    assert torch.equal(column, matrix[5])
    assert tail.tolist() == matrix[:, 7].tolist()
