"""Show that mp.spawn can send an AttrDict, which the forum thread also suspected. Run with: python FILE"""

import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from attrdict import AttrDict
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


def fit(args, device):
    config = args["config"]
    assert isinstance(config, AttrDict), "the config lost its type"
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=config.optimizer.lr)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4, device=device)).pow(2).mean().backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


def train(rank, args):
    device = setup(rank, args["config"].world_size)
    fit(args, device)
    cleanup()


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    config = AttrDict(world_size=int(os.environ.get("WORLD_SIZE", "2")), optimizer={"lr": 0.01})
    mp.spawn(train, args=({"name": "control", "config": config},), nprocs=config.world_size)
