"""The usual CIFAR recipe for ResNet-18, on random pictures. Run under torchrun with the number of steps."""

import hashlib
import itertools
import sys
import time

import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import models, transforms


class Pictures(Dataset):
    def __init__(self):
        self.pixels = torch.randint(256, (50_000, 32, 32, 3), dtype=torch.uint8).numpy()
        self.augment = transforms.Compose(
            [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.augment(Image.fromarray(self.pixels[index])), index % 10


steps = int(sys.argv[1])
dist.init_process_group("gloo")
torch.manual_seed(0)
data = Pictures()
torch.manual_seed(dist.get_rank())
loader = DataLoader(data, 64, sampler=DistributedSampler(data), num_workers=1)
network = models.resnet18(num_classes=10)
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def batches():
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


started = time.monotonic()
for images, labels in itertools.islice(batches(), steps):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    schedule.step()
if dist.get_rank() == 0:
    digest = hashlib.sha256(b"".join(value.numpy().tobytes() for value in network.state_dict().values()))
    print(f"weights {digest.hexdigest()} after {time.monotonic() - started:.2f} s")
del model
dist.barrier()
time.sleep(0.05)
dist.destroy_process_group()
