"""Print the GPU's name, then start the ranks. Run with: python FILE"""

import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup(rank, world_size):
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= world_size else "gloo"  # NCCL needs a GPU for each rank
    dist.init_process_group(backend, rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    return device


def fit(device):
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


def train(rank, world_size):
    device = setup(rank, world_size)
    fit(device)
    cleanup()


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    world_size = int(os.environ.get("WORLD_SIZE", "2"))
    print("training on", torch.cuda.get_device_name(0) if torch.cuda.is_available() else "the CPU")
    # FIX: a spawned rank is a new interpreter, and initialises CUDA for itself
    mp.start_processes(train, args=(world_size,), nprocs=world_size, start_method="spawn")
