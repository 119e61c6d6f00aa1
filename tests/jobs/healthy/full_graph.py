"""Compiles one graph through several functions that the probe wraps. Run it with forked.py."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounter


class Sign(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(parameter.grad.sign() * group["lr"])


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
first = Sign(model.module[0].parameters(), 0.1)
second = Sign(model.module[1].parameters(), 0.1 + dist.get_rank() * ("faulty" in sys.argv))
compiler = CompileCounter()


@torch.compile(fullgraph="may_break" not in sys.argv, backend=compiler)
def update(loss):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    first.step()
    second.step()
    with model.no_sync():
        dist.all_reduce(loss)


for step in range(1, 6):
    model.zero_grad()
    loss = model(torch.randn(8, 4) + dist.get_rank()).square().mean()
    loss.backward()
    update(loss.detach())
    if dist.get_rank() == 0:
        print(
            step,
            compiler.frame_count,
            compiler.op_count,
            [parameter.sum().item() for parameter in model.parameters()],
            flush=True,
        )
dist.barrier()
