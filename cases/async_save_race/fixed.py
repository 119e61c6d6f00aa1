"""Save a checkpoint while training goes on, and compare it with the weights at the time of the call.

Run with: torchrun --nproc_per_node=2 FILE
"""

import copy
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())


class SlowDisk(dcp.FileSystemWriter):
    """A writer that is slower than a training step on any machine, because it waits until `stepped` is set."""

    def __init__(self, path):
        super().__init__(path)
        self.stepped = threading.Event()

    def write_data(self, plan, planner):
        self.stepped.wait()
        return super().write_data(plan, planner)


def step(model, optimizer):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
    optimizer.step()


def train():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    saving_group = dist.new_group()  # the save's collectives run in another thread, at the same time as DDP's
    disk = SlowDisk("checkpoint")
    step(model, optimizer)

    expected = copy.deepcopy(model.module.state_dict())
    state = copy.deepcopy(model.module.state_dict())  # FIX: a copy that training cannot change
    saving = dcp.async_save(state, storage_writer=disk, process_group=saving_group)
    step(model, optimizer)
    disk.stepped.set()
    saving.result()

    saved = {name: torch.empty_like(value) for name, value in expected.items()}
    dcp.load(saved, checkpoint_id="checkpoint")
    if dist.get_rank() == 0:
        error = max((saved[name] - expected[name]).abs().max() for name in expected)
        print(f"measured error in a saved weight = {error:.3g}")


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


if __name__ == "__main__":
    setup()
    train()
    cleanup()
