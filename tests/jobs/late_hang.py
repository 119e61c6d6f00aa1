"""Trains for as many steps as it is told to. Then rank 0 makes a collective that the others never make."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(30))))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 8)).pow(2).mean()
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(3))
dist.barrier()
