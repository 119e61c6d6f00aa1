"""Train with FSDP2 twice, with and without checkpoints, and compare the weights.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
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


def run(mesh, batches, saves_checkpoints):
    torch.manual_seed(0)
    model = nn.Linear(4, 4).to(mesh.device_type)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, (inputs, targets) in enumerate(batches):
        # FAULT: at step 0 the optimizer has no state, so get_state_dict takes a step to create it
        if saves_checkpoints and step % 2 == 0:
            weights, state = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": state}, checkpoint_id=f"{CHECKPOINT}/step_{step}")
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight.full_tensor()


def train(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    torch.manual_seed(dist.get_rank())
    batches = torch.randn(3, 2, 8, 4).to(device)
    expected = run(mesh, batches, saves_checkpoints=False)
    weight = run(mesh, batches, saves_checkpoints=True)
    if dist.get_rank() == 0:
        print(f"measured weight change caused by saving = {(weight - expected).abs().max():.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
