"""Train a model that adds position embeddings to the output of a module that FSDP2 shards.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    return device


class Projector(nn.Module):
    """Turns each feature vector into a sequence of 4 tokens."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4 * 8))

    def forward(self, features):
        return self.layers(features).view(-1, 4, 8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.projector = Projector()
        self.positions = nn.Parameter(torch.randn(4, 8))
        self.head = nn.Linear(8, 4)

    def forward(self, features):
        tokens = self.projector(features)
        tokens = tokens + self.positions  # FIX: make a new tensor, so that the view keeps FSDP's hook
        return self.head(tokens).mean(dim=1)


def train(device):
    torch.manual_seed(0)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model = Model().to(device)
    fully_shard(model.projector, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        features, targets = torch.randn(2, 8, 4, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features), targets).backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
