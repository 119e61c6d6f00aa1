"""Accumulate gradients with no_sync(), and measure how far the ranks' weights diverge.

Run with: torchrun --nproc_per_node=2 FILE
"""

import contextlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

MICRO_BATCHES = 3  # for each optimizer step


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    torch.manual_seed(dist.get_rank())
    return device


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def drift(model):
    """Return the largest difference between two ranks' copies of any weight."""
    highest, lowest = weights(model), weights(model)
    dist.all_reduce(highest, op=dist.ReduceOp.MAX)
    dist.all_reduce(lowest, op=dist.ReduceOp.MIN)
    return (highest - lowest).max().item()


def train(device):
    rank = dist.get_rank()
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range(4 * MICRO_BATCHES):
        inputs, targets = torch.randn(8, 4, device=device), torch.randn(8, 1, device=device)
        is_last = (index + 1) % MICRO_BATCHES == 0
        sync = index % MICRO_BATCHES == 0  # FAULT: true for the first micro-batch of a step, not the last
        with contextlib.nullcontext() if sync else model.no_sync():
            (nn.functional.mse_loss(model(inputs), targets) / MICRO_BATCHES).backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
    difference = drift(model)
    if rank == 0:
        print(f"measured parameter drift = {difference:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
