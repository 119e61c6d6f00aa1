"""Train a model for text and images with FSDP2. Only some batches contain images.

Run with: torchrun --nproc_per_node=2 FILE
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def setup():
    dist.init_process_group("gloo")


class Multimodal(nn.Module):
    def __init__(self):
        super().__init__()
        self.text_encoder = nn.Linear(4, 8)
        self.image_encoder = nn.Linear(6, 8)
        self.head = nn.Linear(8, 4)

    def forward(self, text, images):
        hidden = self.text_encoder(text)
        if images is not None:
            hidden = hidden + self.image_encoder(images)
        else:  # FIX: run the encoder on every rank, and keep its output in the graph so that its backward runs too
            hidden = hidden + 0 * self.image_encoder(text.new_zeros(1, 6))
        return self.head(hidden.tanh())


def train():
    torch.manual_seed(0)
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = Multimodal()
    fully_shard(model.image_encoder, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank)
    for step in range(3):
        text, targets = torch.randn(2, 8, 4)
        images = None if (rank, step) == (1, 1) else torch.randn(8, 6)  # rank 1's second batch has only text
        optimizer.zero_grad()
        nn.functional.mse_loss(model(text, images), targets).backward()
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
