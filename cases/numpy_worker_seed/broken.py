"""Train on samples with NumPy's noise added, and measure how much of that noise is repeated.

Run with: torchrun --nproc_per_node=2 FILE
"""

import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    np.random.seed(dist.get_rank())


class NoisySamples(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full((4,), index / self.size), torch.from_numpy(np.random.normal(0, 0.1, 4)).float()


def train():
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = NoisySamples(16 * dist.get_world_size())
    sampler = DistributedSampler(data)
    # FAULT: before torch 1.9, each worker starts each epoch with a copy of this process's NumPy RNG state
    loader = DataLoader(data, batch_size=4, sampler=sampler, num_workers=2)
    draws = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for clean, noise in loader:
            draws += map(tuple, noise.tolist())
            optimizer.zero_grad()
            nn.functional.mse_loss(model(clean + noise), clean).backward()
            optimizer.step()
    if dist.get_rank() == 0:
        print(f"measured share of draws repeated = {1 - len(set(draws)) / len(draws):.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
