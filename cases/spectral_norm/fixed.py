"""Train a spectrally normalised classifier on ranks started by mp.spawn. Run with: python FILE"""

import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrizations import spectral_norm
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
    model = nn.Sequential(nn.Conv2d(1, 4, 4, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 13 * 13, 10))
    for layer in model:
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            spectral_norm(layer)
    return model


class Trainer:
    def __init__(self, world_size):
        self.world_size = world_size

    def fit(self, device):
        self.model = build_model()  # FIX: each process builds its own model
        model = DistributedDataParallel(self.model.to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        data = FakeData(24 * self.world_size, image_size=(1, 28, 28), transform=ToTensor())
        for images, labels in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()

    def train(self, rank):
        device = setup(rank, self.world_size)
        self.fit(device)
        cleanup()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    trainer = Trainer(int(os.environ.get("WORLD_SIZE", "2")))
    mp.spawn(trainer.train, nprocs=trainer.world_size)
