"""Train in pairs of ranks that share their leader's features, and count the leaders that get no gradient.

Run with: torchrun --nproc_per_node=4 FILE
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def train():
    rank = dist.get_rank()
    pairs = [dist.new_group([first, first + 1]) for first in range(0, dist.get_world_size(), 2)]
    pair, leader = pairs[rank // 2], rank - rank % 2
    model = DistributedDataParallel(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        features = model(torch.randn(8, 4))
        features.retain_grad()
        shared = all_reduce(features * (rank == leader), group=pair)  # FIX: a sum to which only the leader adds
        nn.functional.mse_loss(shared, torch.randn(8, 2)).backward()
        optimizer.step()
    lost = torch.tensor(float(rank == leader and features.grad.abs().sum() == 0))
    dist.all_reduce(lost)
    if rank == 0:
        print(f"measured leaders with no gradient = {lost:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
