"""Train a model to predict the noise added to its input, and count how many of the noise vectors are different.

Run with: torchrun --nproc_per_node=2 FILE
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SEED = 42


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(SEED + dist.get_rank())  # FIX: a different seed per rank; DDP still copies rank 0's weights


def make_data(size):
    generator = torch.Generator().manual_seed(0)  # the same data on every rank
    return TensorDataset(torch.randn(size, 4, generator=generator))


def from_all_ranks(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.cat(parts)


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = make_data(24 * world_size)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=8, sampler=sampler)
    drawn = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for (clean,) in loader:
            noise = torch.randn_like(clean)
            drawn.append(noise)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(clean + noise), noise).backward()
            optimizer.step()
    draws = from_all_ranks(torch.cat(drawn))  # a row for each sample in each epoch
    if rank == 0:
        print(f"measured distinct noise vectors per sample = {len(draws.unique(dim=0)) / len(draws):.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
