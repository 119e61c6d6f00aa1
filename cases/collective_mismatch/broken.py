"""Train, then gather each rank's predictions. Run with: torchrun --nproc_per_node=2 FILE"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


def train():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
        optimizer.step()
    with torch.no_grad():
        predictions = model.module(torch.randn(4 + rank, 4))  # the ranks' validation shards differ in length
    gathered = [torch.empty_like(predictions) for _ in range(world_size)]
    dist.all_gather(gathered, predictions)  # FAULT: each rank assumes that the others send as much as it does
    dist.barrier()
    assert [len(part) for part in gathered] == [4 + r for r in range(world_size)], "predictions were lost"
    assert torch.equal(gathered[rank], predictions), "predictions were changed"


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
