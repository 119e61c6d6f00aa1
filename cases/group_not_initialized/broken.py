"""Train on a sharded dataset. Run with: torchrun --nproc_per_node=2 FILE"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def make_loader():
    torch.manual_seed(0)
    size = 24 * int(os.environ["WORLD_SIZE"])
    data = TensorDataset(torch.randn(size, 4), torch.randn(size, 1))
    return DataLoader(data, batch_size=8, sampler=DistributedSampler(data))


def train(loader):
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    loader = make_loader()  # FAULT: the sampler asks for the world size of a group that does not exist yet
    setup()
    train(loader)
    cleanup()
