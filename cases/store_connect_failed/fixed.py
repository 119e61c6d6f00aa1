"""Train on the CPU. Run with: torchrun --nproc_per_node=2 FILE"""

import os
import socket
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup(spare_port):
    os.environ.setdefault("MASTER_PORT", str(spare_port))  # FIX: keep the port that the launcher gave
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
    with socket.socket() as spare:  # kept open, so that no other program can listen on its port
        spare.bind(("127.0.0.1", 0))
        setup(spare.getsockname()[1])
    train()
    cleanup()
