"""Sums a PyTorch tensor over all ranks with the ring algorithm.

    torchrun --nproc-per-node 4 all_reduce.py

It also starts under mpirun or srun, or without a launcher, and uses GPUs if there are any.
"""

import sys

import torch

import uctrs


def all_reduce(world: uctrs.World, tensor: torch.Tensor) -> None:
    rank, size = world.rank, world.size
    left, right = world.peers[rank - 1], world.peers[(rank + 1) % size]
    chunks = tensor.view(-1).tensor_split(size)
    for step in range(2 * (size - 1)):
        send = right.isend(chunks[(rank - step) % size])
        chunk = chunks[(rank - step - 1) % size]
        if step < size - 1:
            addend = torch.empty_like(chunk)
            left.recv(addend)
            chunk.add_(addend)
        else:
            left.recv(chunk)
        send.wait()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        local_rank = uctrs.launch().local_rank or 0
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    ramp = torch.arange(1_000_003, device=device)
    world = uctrs.World()
    tensor = ramp + world.rank
    all_reduce(world, tensor)
    expected = ramp * world.size + sum(range(world.size))
    if not torch.equal(tensor, expected):
        sys.exit(f"rank {world.rank}: all-reduce mismatch: {tensor=}, {expected=}")
    placement = f"{world.ranks_per_node} on its node, under {uctrs.launch().launcher}"
    sys.stdout.write(
        f"rank {world.rank} of {world.size} ({placement}): the sums are right\n"
    )
    world.barrier()


if __name__ == "__main__":
    main()
