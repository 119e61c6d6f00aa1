"""Train for a few steps under DDP. Run with: torchrun --nproc_per_node=2 FILE"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def train():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    features = model.module.in_features  # FIX: read the attribute from the model inside the wrapper
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, features)).pow(2).mean().backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
