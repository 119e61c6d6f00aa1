"""Build a model on the meta device, shard it, load pretrained weights, and compare it with the pretrained model.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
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


class PositionEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(8, 4)
        self.register_buffer("frequencies", self.compute_frequencies(), persistent=False)

    @staticmethod
    def compute_frequencies():
        return 100 ** -torch.linspace(0, 1, 8)

    def forward(self, positions):
        return self.projection(torch.sin(positions * self.frequencies))


def train(device):
    torch.manual_seed(0)
    pretrained = PositionEncoder().to(device)
    with torch.device("meta"):
        model = PositionEncoder()
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    model.to_empty(device=device)  # FAULT: the buffer gets uninitialized memory, and it is not in the state dict
    set_model_state_dict(model, pretrained.state_dict(), options=StateDictOptions(full_state_dict=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for step in range(3):
        positions, targets = 10 * torch.rand(8, 1, device=device), torch.randn(8, 4, device=device)
        optimizer.zero_grad()
        outputs = model(positions)
        if step == 0:  # Count the wrong values, because uninitialized memory can also give NaN.
            is_wrong = ~torch.isclose(outputs, pretrained(positions), atol=1e-4)
        nn.functional.mse_loss(outputs, targets).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"measured fraction of wrong outputs = {is_wrong.float().mean():.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
