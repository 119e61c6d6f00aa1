"""Train with FSDP2, and compare the change of the weights with that of a single process.

Run with: torchrun --nproc_per_node=2 FILE
"""

import copy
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


def step(model, optimizer, inputs, targets):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()


def train(device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank makes the whole batch, and trains on its own row
    model = nn.Linear(4, 4).to(device)
    reference, initial = copy.deepcopy(model), model.weight.detach().clone()
    reference_optimizer = torch.optim.Adam(reference.parameters(), lr=0.01)
    fully_shard(model, mesh=init_device_mesh(device.type, (world_size,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)  # FIX: build the optimizer from the sharded parameters
    for _ in range(3):
        inputs, targets = torch.randn(2, world_size, 8, 4).to(device)
        step(model, optimizer, inputs[rank], targets[rank])
        step(reference, reference_optimizer, inputs, targets)
    update, expected = model.weight.full_tensor() - initial, reference.weight - initial
    if rank == 0:
        print(f"measured relative error of the update = {(update - expected).norm() / expected.norm():.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
