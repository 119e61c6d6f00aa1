"""Train, save, resume in a new model, and measure how far the ranks' weights diverge.

Run with: torchrun --nproc_per_node=2 FILE
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

PATH = "checkpoint.pt"


def setup():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo")  # NCCL needs a GPU for each rank
    torch.manual_seed(dist.get_rank())
    return device


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def drift(model):
    """Return the largest difference between two ranks' copies of any weight."""
    highest, lowest = weights(model), weights(model)
    dist.all_reduce(highest, op=dist.ReduceOp.MAX)
    dist.all_reduce(lowest, op=dist.ReduceOp.MIN)
    return (highest - lowest).max().item()


def run(device, resume):
    """Run the job once, from a new model to a saved checkpoint, and return how far the ranks' weights diverge."""
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if resume and dist.get_rank() == 0:  # FAULT: DDP has already copied rank 0's weights, and will not do so again
        checkpoint = torch.load(PATH, map_location=device)
        model.module.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4, device=device)), torch.randn(8, 1, device=device)).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}, PATH)
    dist.barrier()  # wait until the file is complete
    return drift(model)


def train(device):
    difference = run(device, resume=False)
    assert difference == 0, "the ranks differed before the job was resumed"
    difference = run(device, resume=True)
    if dist.get_rank() == 0:
        os.remove(PATH)
        print(f"measured parameter drift = {difference:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    device = setup()
    train(device)
    cleanup()
