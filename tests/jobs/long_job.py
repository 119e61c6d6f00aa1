"""As many steps, parameters and epochs as a long job has, without its arithmetic. Rank 1 drifts near the end.

Run under torchrun with the numbers of steps and of parameters.
"""

import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

steps, parameters = map(int, sys.argv[1:])
dist.init_process_group("gloo")
layers = {f"decoder_layers_{index}_attention_projection": nn.Linear(1, 1, bias=False) for index in range(parameters)}
model = nn.parallel.DistributedDataParallel(nn.ModuleDict(layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = torch.arange(10.0 * dist.get_world_size())
loader = DataLoader(data, sampler=DistributedSampler(data))
for epoch in range(steps // len(loader)):
    loader.sampler.set_epoch(epoch)
    for _ in loader:
        optimizer.step()
    subprocess.run(["true"], check=True)
    if epoch == (steps - 600) // len(loader) and dist.get_rank() == 1:
        next(model.parameters()).data += 1
del model
dist.barrier()
time.sleep(0.05)
dist.destroy_process_group()
