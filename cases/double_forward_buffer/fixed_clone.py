"""Train on two batches per step, with a layer that keeps each batch's scale in a buffer.

Run with: torchrun --nproc_per_node=2 FILE
"""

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


class ScaledLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, inputs):
        self.scale = inputs.abs().max()
        return inputs @ self.weight / self.scale.clone()  # FIX: autograd saves a copy that DDP never touches


def true_gradient(weight, batches):
    """Return the correct gradient, averaged over the ranks. It is computed in closed form, without autograd or DDP."""
    gradient = torch.zeros_like(weight)
    for inputs in batches:
        scaled = inputs / inputs.abs().max()
        gradient += 2 * scaled.t() @ (scaled @ weight - 1) / len(inputs)
    dist.all_reduce(gradient)
    return gradient / dist.get_world_size()


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def train(device):
    rank = dist.get_rank()
    model = DistributedDataParallel(ScaledLinear().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    errors = []
    for _ in range(3):
        batches = [torch.rand(8, 4, device=device) * (1 + 3 * rank) for _ in range(2)]  # each rank has its own scale
        optimizer.zero_grad()
        sum((model(inputs) - 1).pow(2).mean() for inputs in batches).backward()
        expected = true_gradient(weights(model), batches)
        errors.append(((model.module.weight.grad - expected).norm() / expected.norm()).item())
        optimizer.step()
    if rank == 0:
        print(f"measured relative gradient error = {max(errors):.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
