"""Train a model that the parent builds and hands to mp.spawn. Run with: python FILE"""

import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup(rank, world_size):
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    torch.manual_seed(rank)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def fit(rank, world_size, model):
    model = DistributedDataParallel(model)  # FAULT: spawn put these weights in memory that all the ranks share
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = weights(model)
    intended = torch.zeros_like(before)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.ones(8, 1)).backward()
        intended -= 0.1 * torch.cat([p.grad.flatten() for p in model.parameters()])
        for turn in range(world_size):  # the ranks take turns only to make the measurement reproducible
            if turn == rank:
                optimizer.step()
            dist.barrier()
    if rank == 0:
        print(f"measured updates per step = {(weights(model) - before).norm() / intended.norm():.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


def train(rank, world_size, model):
    setup(rank, world_size)
    fit(rank, world_size, model)
    cleanup()


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    world_size = int(os.environ.get("WORLD_SIZE", "2"))
    torch.manual_seed(0)
    mp.spawn(train, args=(world_size, nn.Linear(4, 1)), nprocs=world_size)
