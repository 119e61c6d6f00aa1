"""Train with a helper class that sets up the process group for itself. Run with: torchrun --nproc_per_node=2 FILE"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


class Trainer:
    def __init__(self, module):
        dist.init_process_group("gloo")  # FAULT: the caller has already done this
        self.model = DistributedDataParallel(module)

    def fit(self):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.mse_loss(self.model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
            optimizer.step()


def train():
    Trainer(nn.Linear(4, 1)).fit()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
