"""Train with FSDP2, save a distributed checkpoint, and resume from it. One layer is never used.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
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


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.pooler = nn.Linear(4, 4)  # part of the pretrained model, but not needed for this task

    def forward(self, inputs):
        return self.body(inputs)


def build(mesh):
    torch.manual_seed(0)
    model = Encoder().to(mesh.device_type)
    fully_shard(model, mesh=mesh)
    torch.manual_seed(dist.get_rank())
    return model, torch.optim.AdamW(model.parameters())


def step(model, optimizer, device):
    inputs, targets = torch.randn(2, 8, 4, device=device)
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()


def train(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model, optimizer = build(mesh)
    for _ in range(2):
        step(model, optimizer, device)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=CHECKPOINT)

    model, optimizer = build(mesh)  # the job starts again
    weights, state = get_state_dict(model, optimizer)
    checkpoint = {"model": weights, "optimizer": state}
    # FIX: skip the keys that the checkpoint does not have
    dcp.load(checkpoint, checkpoint_id=CHECKPOINT, planner=DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(model, optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
    assert optimizer.state[model.body.weight]["step"] == 2, "the optimizer's state was not restored"
    step(model, optimizer, device)


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
