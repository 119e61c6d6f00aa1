"""Train a backbone and a head, and measure how far the ranks' weights diverge.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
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
    torch.manual_seed(0)  # the same initial weights on every rank
    backbone, head = nn.Linear(4, 4).to(device), nn.Linear(4, 1).to(device)
    torch.manual_seed(1 + rank)  # but different batches
    model = nn.Sequential(DistributedDataParallel(backbone), DistributedDataParallel(head))  # FIX: wrap each part
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4, device=device)), torch.randn(8, 1, device=device)).backward()
        optimizer.step()
    assert drift(backbone) == 0, "the backbone was not averaged"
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
