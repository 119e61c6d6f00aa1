"""Makes many small collectives from ten frames deep, and prints the main thread's CPU time for each.

With the backend `fake`, torch does all its own work for a call but sends nothing, so the thread never sleeps.
"""

import sys
import time

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


def reduce(tensor, calls, depth):
    if depth:
        return reduce(tensor, calls, depth - 1)
    started = time.thread_time()
    for _ in range(calls):
        dist.all_reduce(tensor)
    return (time.thread_time() - started) / calls


if sys.argv[2] == "fake":
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
else:
    dist.init_process_group(sys.argv[2])
seconds = min(reduce(torch.zeros(8), int(sys.argv[1]), depth=8) for _ in range(5))
if dist.get_rank() == 0:
    print(f"{seconds * 1e6:.2f} microseconds a call")
dist.barrier()
time.sleep(0.1)
dist.destroy_process_group()
