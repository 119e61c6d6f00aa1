"""Train on sequences of different lengths, and compare each gradient with that of a single process.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

PADDING = -100  # cross_entropy ignores this label


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    return device


def make_batch(world_size, device):
    """Return one sequence for each rank. Even ranks have 2 real tokens, and odd ranks have 16."""
    inputs, labels = torch.randn(world_size, 16, 4), torch.randint(3, (world_size, 16))
    labels[::2, 2:] = PADDING
    return inputs.to(device), labels.to(device)


def one_process_gradient(module, inputs, labels):
    weight = module.weight.detach().clone().requires_grad_()
    nn.functional.cross_entropy(inputs.flatten(0, 1) @ weight.t(), labels.flatten()).backward()
    return weight.grad


def train(device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank makes the whole batch, and trains on its own row
    model = DistributedDataParallel(nn.Linear(4, 3, bias=False).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    errors = []
    for _ in range(3):
        inputs, labels = make_batch(world_size, device)
        optimizer.zero_grad()
        total_loss = nn.functional.cross_entropy(model(inputs[rank]), labels[rank], reduction="sum")
        tokens = (labels[rank] != PADDING).sum()
        (total_loss / tokens).backward()  # FAULT: DDP weighs the ranks equally, however many tokens each has
        expected = one_process_gradient(model.module, inputs, labels)
        errors.append(((model.module.weight.grad - expected).norm() / expected.norm()).item())
        optimizer.step()
    if rank == 0:
        print(f"measured relative gradient error = {max(errors):.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
