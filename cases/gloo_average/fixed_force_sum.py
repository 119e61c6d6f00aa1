"""Train with FSDP2 on the CPU, and compare the gradient's size with that of one process on the whole batch.

Run with: torchrun --nproc_per_node=2 FILE
"""

import copy
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(0)  # the same weights and batches on every rank


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = nn.Linear(4, 2 * world_size)
    reference = copy.deepcopy(model)
    mesh = init_device_mesh("cpu", (world_size,))
    fully_shard(model, mesh=mesh)
    model.set_force_sum_reduction_for_comms(True)  # FIX: FSDP2 asks for a sum and divides it itself
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        inputs, targets = torch.randn(world_size, 8, 4), torch.randn(world_size, 8, model.out_features)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[rank]), targets[rank]).backward()
        if step == 0:
            nn.functional.mse_loss(reference(inputs), targets).backward()
            scale = model.weight.grad.full_tensor().norm() / reference.weight.grad.norm()
        optimizer.step()
    if rank == 0:
        print(f"measured gradient scale = {scale:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
