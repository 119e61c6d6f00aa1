"""Train a classifier, and count the samples of each class that all ranks saw.

Run with: torchrun --nproc_per_node=2 FILE
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CLASSES = 4
STEPS = 3


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def train():
    model = DistributedDataParallel(nn.Linear(4, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tally = torch.zeros(CLASSES, 2)  # for each class: the samples seen, and the sum of their losses
    for _ in range(STEPS):
        inputs, labels = torch.randn(CLASSES, 4), torch.arange(CLASSES)  # one sample of each class
        optimizer.zero_grad()
        losses = nn.functional.cross_entropy(model(inputs), labels, reduction="none")
        losses.mean().backward()
        optimizer.step()
        tally[labels, 0] += 1
        tally[labels, 1] += losses.detach()
    seen = tally[:, 0].contiguous()  # FIX: a copy whose elements are adjacent
    dist.all_reduce(seen)
    if dist.get_rank() == 0:
        print(f"measured samples miscounted = {(seen - STEPS * dist.get_world_size()).abs().sum():.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
