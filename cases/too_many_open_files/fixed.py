"""Train, then collect the targets of a long validation set. Run with: torchrun --nproc_per_node=2 FILE"""

import resource
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def setup():
    # This is like `ulimit -n 256`. With the usual limit of 1024, the same failure takes more batches.
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def train():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
        optimizer.step()
    all_targets = torch.randn(300, 1)
    kept = []
    for targets in DataLoader(all_targets, num_workers=1):
        kept.append(targets.clone())  # FIX: the copy is in ordinary memory, and the original is freed
    assert torch.equal(torch.cat(kept), all_targets), "some targets were lost"


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
