"""Train a student to copy a frozen teacher. Run with: torchrun --nproc_per_node=2 FILE"""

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


def train(device):
    rank = dist.get_rank()
    torch.manual_seed(0)  # simulates loading the same pretrained teacher on every rank
    teacher = nn.Linear(4, 1).requires_grad_(False).to(device)
    teacher = DistributedDataParallel(teacher)  # FAULT: it has no gradients to average
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)
    for _ in range(3):
        inputs = torch.randn(8, 4, device=device)
        targets = teacher(inputs)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
