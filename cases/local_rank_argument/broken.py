"""Train a script that was written for torch 1's launcher.

Run with: python -m torch.distributed.launch --nproc_per_node=2 FILE
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int)  # FAULT: since torch 2.0 the launcher spells it --local-rank
    args = parser.parse_args()
    assert args.local_rank == int(os.environ["LOCAL_RANK"]), "the local rank did not arrive"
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
