"""Train with hybrid sharding (HSDP), and compare the weights of the replicas.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    return device


def train(device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    replicas = 2 if world_size % 2 == 0 else world_size
    mesh = init_device_mesh(device.type, (replicas, world_size // replicas), mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(0)  # FIX: build the same weights on every rank, and only then give each rank its own seed
    model = nn.Linear(4, 4).to(device)
    torch.manual_seed(rank)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        inputs, targets = torch.randn(2, 8, 4, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    weight = model.weight.detach().full_tensor()  # gathers the shards of this rank's replica only
    weights = [torch.empty_like(weight) for _ in range(world_size)]
    dist.all_gather(weights, weight)
    if rank == 0:
        print(f"measured difference between the replicas = {(torch.stack(weights) - weight).abs().max():.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
