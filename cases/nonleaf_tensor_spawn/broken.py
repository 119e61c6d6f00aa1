"""Compute features once in the parent, then train a head on them in spawned ranks. Run with: python FILE"""

import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def setup(rank, world_size):
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= world_size else "gloo"  # NCCL needs a GPU for each rank
    dist.init_process_group(backend, rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    return device


def fit(data, device):
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


def train(rank, world_size, data):
    device = setup(rank, world_size)
    fit(data, device)
    cleanup()


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    world_size = int(os.environ.get("WORLD_SIZE", "2"))
    torch.manual_seed(0)
    encoder = nn.Linear(16, 4).eval()
    samples = torch.randn(24 * world_size, 16)
    features = encoder(samples)  # FAULT: the result still points to the encoder's graph
    data = TensorDataset(features, torch.randn(len(samples), 1))
    mp.spawn(train, args=(world_size, data), nprocs=world_size)
