"""Train with FSDP2 and tensor parallelism, and clip the gradients. One layer is not tensor-parallel.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

MAX_NORM = 0.1


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    return device


def clip(parameters):
    # FIX: make each norm a plain tensor before combining them, and scale each gradient by itself
    total_norm = torch.stack([parameter.grad.norm().full_tensor() for parameter in parameters]).norm()
    nn.utils.clip_grads_with_norm_(parameters, MAX_NORM, total_norm, foreach=False)


def train(device):
    torch.manual_seed(0)
    world_size = dist.get_world_size()
    tp_size = 2 if world_size % 2 == 0 else world_size
    mesh = init_device_mesh(device.type, (world_size // tp_size, tp_size), mesh_dim_names=("dp", "tp"))
    layers = [nn.Linear(4, 4 * world_size), nn.Tanh(), nn.Linear(4 * world_size, 4), nn.LayerNorm(4)]
    model = nn.Sequential(*layers).to(device)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])  # the linear layers are now on (dp, tp), and the LayerNorm is on (dp,)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)  # update one parameter at a time
    torch.manual_seed(mesh["dp"].get_local_rank())
    for _ in range(3):
        inputs, targets = torch.randn(2, 8, 4).to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        clip(list(model.parameters()))
        gradient = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
        assert abs(gradient.norm() / MAX_NORM - 1) < 0.001, "the gradient was not clipped to MAX_NORM"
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
