"""Train a gated MLP with tensor parallelism, and compare its first output with that of a single process.

Run with: torchrun --nproc_per_node=2 FILE
"""

import copy
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    return device


class GatedMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = nn.Linear(8, width, bias=False), nn.Linear(8, width, bias=False)
        self.down = nn.Linear(width, 8, bias=False)

    def forward(self, inputs):
        gate, up = self.gate(inputs), self.up(inputs)
        return self.down(nn.functional.silu(gate) * up)


def train(device):
    torch.manual_seed(0)  # tensor-parallel ranks need the same weights and the same batches
    world_size = dist.get_world_size()
    model = GatedMLP(width=4 * world_size).to(device)
    reference = copy.deepcopy(model)
    # FIX: shard each projection by itself, so that a rank gets the same rows of both
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, init_device_mesh(device.type, (world_size,)), plan)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        inputs, targets = torch.randn(2, 4, 8).to(device)
        optimizer.zero_grad()
        outputs = model(inputs)
        if step == 0:
            expected = reference(inputs)
            error = ((outputs - expected).norm() / expected.norm()).item()
        nn.functional.mse_loss(outputs, targets).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"measured relative output error = {error:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
