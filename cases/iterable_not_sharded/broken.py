"""Train for one epoch on a stream, and count how often each sample was used.

Run with: torchrun --nproc_per_node=2 FILE
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


class Stream(IterableDataset):
    def __init__(self, size, rank, world_size):
        self.size, self.rank, self.world_size = size, rank, world_size

    def __iter__(self):
        for index in range(self.size):  # FAULT: each worker of each rank runs this whole loop
            yield index, torch.full((4,), index / self.size), torch.ones(1)


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = Stream(32 * world_size, rank, world_size)
    visits = torch.zeros(data.size)
    for indices, inputs, targets in DataLoader(data, batch_size=8, num_workers=2):
        visits[indices] += 1
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    dist.all_reduce(visits)
    assert visits.min() >= 1, "some items were never used"
    if rank == 0:
        print(f"measured visits per item = {visits.mean():.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
