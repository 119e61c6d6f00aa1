"""Steps so small that any cost for each one shows. Run under torchrun with the number of steps."""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(4096, 4)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(data, 4, sampler=DistributedSampler(data))


def batches():
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


started = time.monotonic()
for inputs in itertools.islice(batches(), int(sys.argv[1])):
    optimizer.zero_grad()
    model(inputs).pow(2).mean().backward()
    optimizer.step()
if dist.get_rank() == 0:
    print(f"weights {model.module.weight.detach().numpy().tobytes().hex()} after {time.monotonic() - started:.2f} s")
del model
dist.barrier()
time.sleep(0.05)
dist.destroy_process_group()
