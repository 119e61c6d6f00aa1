"""Train a small MNIST-shaped GAN. Run with: torchrun --nproc_per_node=2 FILE"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.datasets import FakeData
from torchvision.transforms import ToTensor


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    torch.manual_seed(dist.get_rank())
    return device


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 4, 2, 1), nn.BatchNorm2d(4), nn.LeakyReLU(0.2))
        self.score = nn.Sequential(nn.Flatten(), nn.Linear(4 * 14 * 14, 1))

    def forward(self, *batches):
        return torch.stack([self.score(self.features(images)) for images in batches])


def build_generator():
    hidden = [nn.ConvTranspose2d(16, 4, 14), nn.BatchNorm2d(4), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.ConvTranspose2d(4, 1, 4, 2, 1), nn.Sigmoid())


def distribute(module, device):
    device_ids = [device] if device.type == "cuda" else None
    return DistributedDataParallel(module.to(device), device_ids=device_ids, process_group=dist.new_group())


def loss_for(scores, target):
    return nn.BCEWithLogitsLoss()(scores, torch.full_like(scores, target))


def train(device):
    generator = distribute(build_generator(), device)
    discriminators = nn.ModuleList([distribute(Discriminator(), device) for _ in range(2)])
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4)
    d_optimizer = torch.optim.Adam(discriminators.parameters(), lr=2e-4)
    data = FakeData(24 * dist.get_world_size(), image_size=(1, 28, 28), transform=ToTensor())
    for real, _ in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
        real = real.to(device)
        fake = generator(torch.randn(len(real), 16, 1, 1, device=device))

        d_optimizer.zero_grad()
        # FIX: each discriminator has a DDP and a process group of its own, and one forward for both batches
        for discriminator in discriminators:
            fake_scores, real_scores = discriminator(fake.detach(), real)
            (loss_for(fake_scores, 0.0) + loss_for(real_scores, 1.0)).backward()
        d_optimizer.step()

        g_optimizer.zero_grad()
        sum(loss_for(discriminator(fake), 1.0) for discriminator in discriminators).backward()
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
