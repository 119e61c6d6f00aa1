"""Save each rank's random number generator in a distributed checkpoint, and compare the next batch after a resume.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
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


def train(device):
    torch.manual_seed(0)
    model = nn.Linear(4, 4).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    generator = torch.Generator().manual_seed(dist.get_rank())  # each rank draws its own batches
    for _ in range(3):
        inputs, targets = torch.randn(2, 8, 4, generator=generator).to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    key = "generator"  # FAULT: a plain tensor that has the same key on every rank is saved from only one of them
    dcp.save({"model": get_model_state_dict(model), key: generator.get_state()}, checkpoint_id=CHECKPOINT)
    expected = torch.randn(2, 8, 4, generator=generator)  # the next batch if the job is not interrupted

    generator = torch.Generator()  # the job starts again
    checkpoint = {"model": get_model_state_dict(model), key: generator.get_state()}
    dcp.load(checkpoint, checkpoint_id=CHECKPOINT)
    set_model_state_dict(model, checkpoint["model"])
    generator.set_state(checkpoint[key])
    resumed = torch.randn(2, 8, 4, generator=generator)
    wrong_ranks = torch.tensor(int(not torch.equal(resumed, expected)), device=device)
    dist.all_reduce(wrong_ranks)
    if dist.get_rank() == 0:
        print(f"measured number of ranks with the wrong batch = {wrong_ranks.item()}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
