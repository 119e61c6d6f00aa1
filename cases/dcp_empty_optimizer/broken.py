"""Resume from a distributed checkpoint, and compare the next step with that of a job that was not interrupted.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CHECKPOINT = "example_checkpoint"


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    return device


def build(mesh):
    torch.manual_seed(0)
    model = nn.Linear(4, 4).to(mesh.device_type)
    fully_shard(model, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def step(model, optimizer, batch):
    inputs, targets = batch
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()


def make_checkpoint(model, optimizer):
    # FAULT: a new optimizer has no state yet, and dcp.load fills only the keys that it is given
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def train(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    torch.manual_seed(dist.get_rank())
    batches = torch.randn(4, 2, 8, 4).to(device)
    model, optimizer = build(mesh)
    for batch in batches[:3]:
        step(model, optimizer, batch)
    dcp.save(make_checkpoint(model, optimizer), checkpoint_id=CHECKPOINT)
    step(model, optimizer, batches[3])
    expected = model.weight.full_tensor()

    model, optimizer = build(mesh)  # the job starts again
    checkpoint = make_checkpoint(model, optimizer)
    dcp.load(checkpoint, checkpoint_id=CHECKPOINT)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    step(model, optimizer, batches[3])
    error = (model.weight.full_tensor() - expected).abs().max()
    if dist.get_rank() == 0:
        print(f"measured weight error after resuming = {error:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
