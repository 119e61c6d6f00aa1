"""Train with tensor parallelism, and compare the first output with that of a single process on the same batch.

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
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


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
    mesh = init_device_mesh(device.type, (1, world_size), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(nn.Linear(4, 4 * world_size), nn.Tanh(), nn.Linear(4 * world_size, 4)).to(device)
    reference = copy.deepcopy(model)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    dataset = TensorDataset(*torch.randn(2, 24 * world_size, 4))
    sampler = DistributedSampler(dataset)  # FAULT: the ranks of one tensor-parallel group get different samples
    for step, batch in enumerate(DataLoader(dataset, batch_size=8, sampler=sampler)):
        inputs, targets = (tensor.to(device) for tensor in batch)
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
