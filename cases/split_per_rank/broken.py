"""Split a dataset, train and validate, and count the validation samples that some rank trained on.

Run with: torchrun --nproc_per_node=2 FILE
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def make_data(size):
    generator = torch.Generator().manual_seed(0)  # the same data on every rank
    inputs = torch.randn(size, 4, generator=generator)
    return TensorDataset(torch.arange(size), inputs, inputs.sum(dim=1, keepdim=True))


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = make_data(64 * world_size)
    sizes = [48 * world_size, 16 * world_size]
    training, validation = random_split(data, sizes)  # FAULT: this uses a generator that differs between ranks
    sampler = DistributedSampler(training)
    loader = DataLoader(training, batch_size=8, sampler=sampler)
    trained, validated, error = torch.zeros(len(data)), torch.zeros(len(data)), torch.zeros(1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for indices, inputs, targets in loader:
            trained[indices] += 1
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    model.eval()
    validation_loader = DataLoader(validation, batch_size=8, sampler=DistributedSampler(validation, shuffle=False))
    with torch.no_grad():
        for indices, inputs, targets in validation_loader:
            validated[indices] += 1
            error += nn.functional.mse_loss(model(inputs), targets, reduction="sum")
    for total in (trained, validated, error):
        dist.all_reduce(total)
    if rank == 0:
        print(f"validation loss {error.item() / len(validation):.3g}")
        print(f"measured share of validation samples trained on = {(trained[validated > 0] > 0).float().mean():.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
