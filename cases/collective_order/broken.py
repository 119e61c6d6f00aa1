"""Train, then count the samples of each label over all ranks. Run with: torchrun --nproc_per_node=2 FILE"""

import time
from collections import Counter

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def shard_labels(rank):
    labels = ["cat"] * 6 + ["dog"] * 2
    return labels if rank % 2 == 0 else labels[::-1]


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
        optimizer.step()
    counts = {label: torch.tensor(count) for label, count in Counter(shard_labels(rank)).items()}
    for label in counts:  # FAULT: the order of the keys depends on this rank's data
        dist.all_reduce(counts[label])
    expected = Counter(label for other in range(world_size) for label in shard_labels(other))
    if rank == 0:
        print(f"measured samples counted under the wrong label = {abs(counts['cat'].item() - expected['cat'])}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
