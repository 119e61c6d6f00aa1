"""Train a classifier, then compare its accuracy over sharded data with its true accuracy.

Run with: torchrun --nproc_per_node=2 FILE
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def make_data(size, mislabelled=0):
    """Return two classes that are easy to separate. The first `mislabelled` samples have the wrong label."""
    labels = torch.arange(size) % 2
    inputs = (2.0 * labels - 1).unsqueeze(1).repeat(1, 4)
    labels[:mislabelled] = 1 - labels[:mislabelled]
    return TensorDataset(inputs, labels)


@torch.no_grad()
def count_correct(module, loader):
    hits = torch.cat([module(inputs).argmax(dim=1) == labels for inputs, labels in loader])
    return torch.tensor([hits.sum().item(), len(hits)])


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, labels in DataLoader(make_data(80), batch_size=8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    validation = make_data(2 * world_size + 1, mislabelled=world_size - 1)
    shard = range(rank, len(validation), world_size)  # FIX: unequal shards, with each sample once
    counts = count_correct(model.module, DataLoader(validation, batch_size=8, sampler=shard))
    dist.all_reduce(counts)
    if rank == 0:
        correct, total = counts.tolist()
        true_correct, true_total = count_correct(model.module, DataLoader(validation, batch_size=8)).tolist()
        print(f"accuracy {correct}/{total}; in one process {true_correct}/{true_total}")
        print(f"measured accuracy error = {abs(correct / total - true_correct / true_total):.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
