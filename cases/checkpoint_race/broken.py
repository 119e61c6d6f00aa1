"""Train, save on rank 0, and load the checkpoint on every rank. Run with: torchrun --nproc_per_node=2 FILE"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

PATH = "checkpoint.pt"


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    return device


def save(state):
    time.sleep(3)  # simulates a large model and a slow disk
    torch.save(state, PATH)


def train(device):
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4, device=device)), torch.randn(8, 1, device=device)).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        save(model.module.state_dict())
    state = torch.load(PATH, map_location=device)  # FAULT: nothing makes the other ranks wait for the file
    assert torch.equal(state["weight"], model.module.weight), "the checkpoint is not this run's"
    dist.barrier()  # wait until every rank has read the file
    if dist.get_rank() == 0:
        os.remove(PATH)


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
