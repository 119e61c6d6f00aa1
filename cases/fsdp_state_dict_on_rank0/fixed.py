"""Train with FSDP2, and save the full weights from rank 0.

Run with: torchrun --nproc_per_node=2 FILE
"""

import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def setup():
    dist.init_process_group("gloo")


def train():
    torch.manual_seed(0)
    model = nn.Linear(4, 8)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 8)).backward()
        optimizer.step()
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=options)  # FIX: every rank takes part, and only rank 0 writes
    if dist.get_rank() == 0:
        assert weights["weight"].shape == (8, 4), "the weight is not complete"
        with tempfile.TemporaryFile() as file:
            torch.save(weights, file)
    dist.barrier()  # wait until the file is written


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
