"""Train, then count the samples of each label over all ranks. Run with: torchrun --nproc_per_node=2 FILE"""

import time
from collections import Counter

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

LABELS = ["cat", "dog", "fox"]


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def shard_labels(rank):
    return LABELS if rank == 0 else LABELS[:2]  # only one data shard has the rare label


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
        optimizer.step()
    seen = Counter(shard_labels(rank))
    counts = {label: torch.tensor(seen[label]) for label in seen}  # FAULT: the keys depend on this rank's data
    for label in sorted(counts):
        dist.all_reduce(counts[label])
    dist.barrier()
    assert (counts["cat"], counts["fox"]) == (world_size, 1), "the counts are wrong"


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
