"""Train a small MNIST-shaped classifier from IPython or Jupyter. Run twice in one kernel with: %run FILE"""

import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.datasets import FakeData
from torchvision.transforms import ToTensor


def setup(rank, world_size):
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= world_size else "gloo"  # NCCL needs a GPU for each rank
    dist.init_process_group(backend, rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    return device


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 4, 5, padding=2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(784, 10)
    )


def fit(world_size, device):
    model = DistributedDataParallel(build_model().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = FakeData(24 * world_size, image_size=(1, 28, 28), transform=ToTensor())
    for images, labels in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


def train(rank, world_size):
    device = setup(rank, world_size)
    fit(world_size, device)
    cleanup()


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    world_size = int(os.environ.get("WORLD_SIZE", "2"))
    __spec__ = None  # FIX: this is its value in a script that python starts
    mp.spawn(train, args=(world_size,), nprocs=world_size)
