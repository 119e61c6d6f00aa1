"""Train with one expert on each rank, and compare an expert's gradient with that of a single process.

Run with: torchrun --nproc_per_node=2 FILE
"""

import copy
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
    return device


class AllToAll(torch.autograd.Function):
    """Sends tokens[i] to rank i, and returns what each rank has sent to this one. The gradients are sent back."""

    @staticmethod
    def forward(ctx, tokens):
        received = tokens.new_empty(tokens.shape)
        dist.all_to_all_single(received, tokens.contiguous())
        return received

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient)


def one_process_gradient(shared, experts, inputs, targets):
    """Return the gradient of expert 0 for the mean loss over the tokens of all the ranks."""
    hidden = shared(inputs).detach()
    outputs = torch.stack([expert(hidden[:, index]) for index, expert in enumerate(experts)], dim=1)
    return torch.autograd.grad(nn.functional.mse_loss(outputs, targets), experts[0].weight)[0]


def train(device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank makes the whole batch, and trains on its own row
    shared = DistributedDataParallel(nn.Linear(4, 4).to(device))
    initial_experts = [nn.Linear(4, 4).to(device) for _ in range(world_size)]
    expert = copy.deepcopy(initial_experts[rank])  # no other rank has this expert, so it is not in DDP
    optimizer = torch.optim.SGD([*shared.parameters(), *expert.parameters()], lr=0.1)
    for step in range(3):
        # The routing is fixed: inputs[r, e] holds the 8 tokens that rank r sends to expert e.
        inputs, targets = torch.randn(2, world_size, world_size, 8, 4).to(device)
        optimizer.zero_grad()
        outputs = AllToAll.apply(expert(AllToAll.apply(shared(inputs[rank]))))
        loss = nn.functional.mse_loss(outputs, targets[rank])
        loss.backward()
        for parameter in expert.parameters():  # FIX: divide the sum, as DDP does for the shared layer
            parameter.grad /= world_size
        if step == 0 and rank == 0:
            expected = one_process_gradient(shared.module, initial_experts, inputs, targets)
            print(f"measured scale of the expert's gradient = {expert.weight.grad.norm() / expected.norm():.3g}")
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
