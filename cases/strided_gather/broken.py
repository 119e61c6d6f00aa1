"""Train a classifier, gather its scores on rank 0, and compare them with what one process computes.

Run with: torchrun --nproc_per_node=2 FILE
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


@torch.no_grad()
def evaluate(module):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    shards = torch.randn(world_size, 8, 4, generator=torch.Generator().manual_seed(0))  # the same on every rank
    probabilities = module(shards[rank]).softmax(dim=-1)
    scores = probabilities[:, 1]  # FAULT: before torch 2.9, gather sends adjacent memory and not this column
    gathered = [torch.empty(8) for _ in range(world_size)] if rank == 0 else None
    dist.gather(scores, gathered, dst=0)
    if rank == 0:
        expected = module(shards).softmax(dim=-1)[..., 1]
        print(f"measured error in a gathered score = {(torch.stack(gathered) - expected).abs().max():.3g}")


def train():
    model = DistributedDataParallel(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(8, 4)), torch.randint(2, (8,))).backward()
        optimizer.step()
    evaluate(model.module)


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
