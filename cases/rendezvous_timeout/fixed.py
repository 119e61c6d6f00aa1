"""Train on spawned ranks, with a timeout of seconds instead of the default 30 minutes. Run with: python FILE"""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup(rank, world_size):
    dist.init_process_group("gloo", rank=rank, world_size=world_size, timeout=timedelta(seconds=3 + world_size))
    torch.manual_seed(rank)


def fit(module, optimizer):
    model = DistributedDataParallel(module)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


def train(rank, world_size, started):
    module = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    started.wait()  # so that a slow start-up does not count against the short timeout
    setup(rank, world_size)
    fit(module, optimizer)
    cleanup()


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    processes = int(os.environ.get("WORLD_SIZE", "2"))
    world_size = processes  # FIX: count the processes that really start
    started = mp.get_context("spawn").Barrier(processes)
    mp.spawn(train, args=(world_size, started), nprocs=processes)
