"""Train a small GAN, using each fake batch for both updates. Run with: torchrun --nproc_per_node=2 FILE"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    torch.manual_seed(dist.get_rank())
    return device


def train(device):
    generator = DistributedDataParallel(nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 4)).to(device))
    discriminator = DistributedDataParallel(nn.Linear(4, 1).to(device))
    g_optimizer = torch.optim.SGD(generator.parameters(), lr=0.1)
    d_optimizer = torch.optim.SGD(discriminator.parameters(), lr=0.1)
    criterion = nn.BCEWithLogitsLoss()
    ones, zeros = torch.ones(8, 1, device=device), torch.zeros(8, 1, device=device)
    for _ in range(3):
        real, fake = torch.randn(8, 4, device=device) + 1, generator(torch.randn(8, 2, device=device))

        d_optimizer.zero_grad()
        scores = discriminator(torch.cat([real, fake.detach()]))  # FIX: no gradient flows to the generator
        criterion(scores, torch.cat([ones, zeros])).backward()
        d_optimizer.step()

        g_optimizer.zero_grad()
        criterion(discriminator(fake), ones).backward()
        g_optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
