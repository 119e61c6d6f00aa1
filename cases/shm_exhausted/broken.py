"""Train on images of growing size. The failure needs a small /dev/shm, as with docker run --shm-size=8m.

Run with: torchrun --nproc_per_node=2 FILE
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


class Images(Dataset):
    sides = (8, 8, 8, 8, 1024)  # the last image takes 12 MB

    def __len__(self):
        return len(self.sides)

    def __getitem__(self, index):
        return torch.rand(3, self.sides[index], self.sides[index]), torch.ones(1)


def train():
    model = DistributedDataParallel(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(Images(), num_workers=1)  # FAULT: a worker passes each batch through /dev/shm
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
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
