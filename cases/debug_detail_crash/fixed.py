"""Train with torch's distributed debugging turned on. Run with: torchrun --nproc_per_node=1 FILE"""

import faulthandler
import os
import time

# torch reads this variable when it is imported.
os.environ["TORCH_DISTRIBUTED_DEBUG"] = "INFO"  # FIX: this level does not wrap the group

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    faulthandler.enable()  # print the Python stack if the process crashes
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def train():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
