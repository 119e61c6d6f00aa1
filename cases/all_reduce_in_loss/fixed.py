"""Train on a statistic of all the ranks' samples, then compare each gradient with that of a single process.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    return device


def make_batches(world_size, device):
    """Return the batches for four steps. Each batch has 8 samples for every rank."""
    generator = torch.Generator().manual_seed(0)  # the same data on every rank
    return torch.randn(4, world_size, 8, 4, generator=generator).to(device)


def decorrelation_loss(moments):
    return (moments - torch.eye(len(moments), device=moments.device)).pow(2).sum()


def one_process_gradient(weight, batch):
    weight = weight.clone().requires_grad_()
    features = batch.flatten(0, 1) @ weight.t()
    decorrelation_loss(features.t() @ features / len(features)).backward()
    return weight.grad


def train(device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(1 + rank)
    model = DistributedDataParallel(nn.Linear(4, 3, bias=False).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    steps = []
    for batch in make_batches(world_size, device):
        optimizer.zero_grad()
        features = model(batch[rank])
        moments = features.t() @ features / (len(features) * world_size)  # this rank's part of the mean
        total = moments.detach().clone()
        dist.all_reduce(total)
        # FIX: the value is the sum; the gradient is scaled to cancel DDP's division (all ranks have the same loss)
        moments = total + world_size * (moments - moments.detach())
        decorrelation_loss(moments).backward()
        steps.append((batch, model.module.weight.detach().clone(), model.module.weight.grad.clone()))
        optimizer.step()
    errors = []
    for batch, weight, gradient in steps:
        expected = one_process_gradient(weight, batch)
        errors.append(((gradient - expected).norm() / expected.norm()).item())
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
