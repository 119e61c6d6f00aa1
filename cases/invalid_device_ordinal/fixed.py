"""Train with more ranks than GPUs, or on the CPU where there is none.

Run with: CUDA_VISIBLE_DEVICES=0 torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", local_rank % gpus)  # FIX: the ranks share the GPUs that exist
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    torch.manual_seed(dist.get_rank())
    return device


def train(device):
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4, device=device)), torch.randn(8, 1, device=device)).backward()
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
