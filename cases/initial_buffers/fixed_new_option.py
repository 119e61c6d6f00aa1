"""Train on fixed random features, and measure how much the ranks' outputs for the same input differ.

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
    torch.manual_seed(dist.get_rank())
    return device


class FourierRegressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(4, 16))
        self.head = nn.Linear(16, 1)

    def forward(self, inputs):
        return self.head(torch.sin(inputs @ self.frequencies))


@torch.no_grad()
def disagreement(module, device):
    """Return the largest difference between two ranks' outputs for the same inputs."""
    highest = module(torch.eye(4, device=device))
    lowest = highest.clone()
    dist.all_reduce(highest, op=dist.ReduceOp.MAX)
    dist.all_reduce(lowest, op=dist.ReduceOp.MIN)
    return (highest - lowest).max().item()


def train(device):
    module = FourierRegressor().to(device)
    device_ids = [device] if device.type == "cuda" else None  # before torch 1.9, None means every GPU
    # FIX: this option keeps the initial copy
    model = DistributedDataParallel(module, device_ids=device_ids, forward_sync_buffers=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        inputs, targets = torch.randn(8, 4, device=device), torch.randn(8, 1, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    difference = disagreement(module, device)
    if dist.get_rank() == 0:
        print(f"measured disagreement between ranks = {difference:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
