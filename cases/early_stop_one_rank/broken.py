"""Train until rank 0's validation loss is low enough. Run with: torchrun --nproc_per_node=2 FILE"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


@torch.no_grad()
def validation_loss(module):
    inputs = torch.randn(64, 4)
    return nn.functional.mse_loss(module(inputs), inputs.sum(dim=1, keepdim=True)).item()


def train():
    rank = dist.get_rank()
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _epoch in range(50):
        for inputs in torch.randn(3, 8, 4):
            targets = inputs.sum(dim=1, keepdim=True)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
        stop = torch.tensor(int(rank == 0 and validation_loss(model.module) < 0.1))
        if stop:  # FAULT: only rank 0 stops, and the other ranks begin another epoch
            break
    dist.barrier()  # the end of training
    assert stop, "training did not stop early"


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
