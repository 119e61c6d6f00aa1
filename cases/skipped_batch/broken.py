"""Train, and skip any batch that holds a NaN. Run with: torchrun --nproc_per_node=2 FILE"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def make_loader():
    inputs, targets = torch.randn(48, 4), torch.randn(48, 1)
    if dist.get_rank() == 1:
        inputs[20, 0] = float("nan")  # one bad sample, in only one rank's data shard
    return DataLoader(TensorDataset(inputs, targets), batch_size=8)


def train():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in make_loader():
        is_spoilt = inputs.isnan().any().int()
        if is_spoilt:
            continue  # FAULT: the other ranks still reduce this step's gradients
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    dist.barrier()  # the end of the epoch


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
