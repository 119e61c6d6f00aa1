"""Train, then add up the weights of the ranks' rare samples. Run with: torchrun --nproc_per_node=2 FILE"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def rare_weights(rank):
    return [] if rank == 0 else [60.0, 40.0]  # rank 0's shard has none


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
        optimizer.step()
    weights = torch.tensor(rare_weights(rank), dtype=torch.float64)
    total = weights.sum() if len(weights) else torch.tensor(0)  # FAULT: this zero is an int64
    dist.all_reduce(total)
    expected = sum(weight for other in range(world_size) for weight in rare_weights(other))
    if rank == 0:
        print(f"measured error in the total = {abs(total.item() - expected):.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
