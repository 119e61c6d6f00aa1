"""Train with FSDP2, log the norm of a layer's gradient, and compare it with the norm of the gathered gradient.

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
    torch.manual_seed(0)
    world_size = dist.get_world_size()
    model = nn.Linear(4, 4 * world_size).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (world_size,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    errors = []
    for _ in range(3):
        inputs, targets = torch.randn(8, 4, device=device), torch.randn(8, 4 * world_size, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        expected = model.weight.grad.full_tensor().norm().item()
        norm = model.weight.grad.norm()
        logged_norm = norm.item()  # FAULT: the norm is a DTensor, and item() reads only this rank's part of it
        errors.append(abs(logged_norm / expected - 1))
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"measured relative error of the logged norm = {max(errors):.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
