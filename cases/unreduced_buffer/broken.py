"""Train an autoencoder with a codebook, and compare the samples that the codebook counted with the true number.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 6
BATCH_SIZE = 8


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    torch.manual_seed(dist.get_rank())
    return device


class Codebook(nn.Module):
    """A layer that replaces each vector with the nearest code. A code is the mean of all the vectors assigned to it."""

    def __init__(self, size, width):
        super().__init__()
        self.register_buffer("codes", torch.randn(size, width))
        self.register_buffer("counts", torch.zeros(size))
        self.register_buffer("sums", torch.zeros(size, width))

    def forward(self, vectors):
        nearest = torch.cdist(vectors.detach(), self.codes).argmin(dim=1)
        quantized = self.codes[nearest]
        if self.training:
            self.update(vectors.detach(), nearest)
        return vectors + (quantized - vectors).detach()  # the gradient passes straight through

    def update(self, vectors, nearest):
        chosen = nn.functional.one_hot(nearest, len(self.codes)).float()
        counts, sums = chosen.sum(dim=0), chosen.t() @ vectors
        self.counts += counts  # FAULT: this rank's samples only, and DDP's next forward keeps only rank 0's buffers
        self.sums += sums
        used = self.counts > 0
        self.codes[used] = self.sums[used] / self.counts[used].unsqueeze(1)


def train(device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    codebook = Codebook(size=4, width=2)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 2), codebook, nn.Linear(2, 4)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        inputs = torch.randn(BATCH_SIZE, 4, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
    share = codebook.counts.sum().item() / (STEPS * BATCH_SIZE * world_size)
    if rank == 0:
        print(f"measured share of samples counted = {share:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
