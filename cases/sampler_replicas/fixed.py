"""Train for one epoch, and count the samples that no rank saw. Run with: torchrun --nproc_per_node=2 FILE"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def make_data(size):
    generator = torch.Generator().manual_seed(0)  # the same data on every rank
    inputs = torch.randn(size, 4, generator=generator)
    return TensorDataset(torch.arange(size), inputs, inputs.sum(dim=1, keepdim=True))


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = make_data(48 * world_size)
    # FIX: the sampler asks the process group for the rank and the world size
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=8, sampler=sampler)
    visits = torch.zeros(len(data))
    for indices, inputs, targets in loader:
        visits[indices] += 1
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    dist.all_reduce(visits)
    if rank == 0:
        print(f"measured share of samples unseen = {(visits == 0).float().mean():.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
