"""Train on shards of different lengths. Run with: torchrun --nproc_per_node=2 FILE"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def train():
    rank = dist.get_rank()
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    shard = [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(3 if rank == 0 else 4)]
    for inputs, targets in shard:  # FAULT: rank 0 leaves the loop while the others still need its gradients
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    dist.barrier()  # the end of the epoch
    rank0_weight = model.module.weight.detach().clone()
    dist.broadcast(rank0_weight, src=0)
    assert torch.equal(model.module.weight, rank0_weight), "the ranks disagree"


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
