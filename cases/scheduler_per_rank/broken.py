"""Lower the learning rate when the loss stops improving, and measure how far the ranks' weights diverge.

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
    torch.manual_seed(dist.get_rank())
    return device


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def drift(model):
    """Return the largest difference between two ranks' copies of any weight."""
    highest, lowest = weights(model), weights(model)
    dist.all_reduce(highest, op=dist.ReduceOp.MAX)
    dist.all_reduce(lowest, op=dist.ReduceOp.MIN)
    return (highest - lowest).max().item()


def train_epoch(model, optimizer, device):
    """Train for one epoch, and return the mean loss of this rank's batches."""
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(torch.randn(8, 4).to(device)), torch.randn(8, 1).to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean()


def train(device):
    rank = dist.get_rank()
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    for _ in range(8):
        epoch_loss = train_epoch(model, optimizer, device)
        scheduler.step(epoch_loss.item())  # FAULT: each rank detects a plateau in a different epoch
    assert optimizer.param_groups[0]["lr"] < 0.1, "the scheduler never lowered the learning rate"
    difference = drift(model)
    if rank == 0:
        print(f"measured parameter drift = {difference:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
