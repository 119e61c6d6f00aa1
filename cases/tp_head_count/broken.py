"""Train an attention layer with tensor parallelism, which gives each rank some of the heads.

Run with: torchrun --nproc_per_node=2 FILE
"""

import copy
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    return device


class Attention(nn.Module):
    def __init__(self, num_heads, head_dim):
        super().__init__()
        self.num_heads, self.head_dim = num_heads, head_dim
        self.query, self.key, self.value = (nn.Linear(8, num_heads * head_dim) for _ in range(3))
        self.output = nn.Linear(num_heads * head_dim, 8)

    def split_heads(self, projected):
        batch, length, _ = projected.shape
        # FAULT: this rank has only num_heads / world_size heads
        return projected.view(batch, length, self.num_heads, self.head_dim).transpose(1, 2)

    def forward(self, sequences):
        query, key, value = (self.split_heads(layer(sequences)) for layer in (self.query, self.key, self.value))
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        return self.output(attended.transpose(1, 2).flatten(2))


def train(device):
    torch.manual_seed(0)  # tensor-parallel ranks need the same weights and the same batches
    world_size = dist.get_world_size()
    model = Attention(num_heads=2 * world_size, head_dim=4).to(device)
    reference = copy.deepcopy(model)
    plan = {name: ColwiseParallel() for name in ("query", "key", "value")}
    parallelize_module(model, init_device_mesh(device.type, (world_size,)), {**plan, "output": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        sequences, targets = torch.randn(2, 3, 5, 8).to(device)
        optimizer.zero_grad()
        outputs = model(sequences)
        if step == 0:
            assert torch.allclose(outputs, reference(sequences), atol=1e-4), "the output differs from one process's"
        nn.functional.mse_loss(outputs, targets).backward()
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
