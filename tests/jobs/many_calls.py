"""Makes many small collectives from ten frames deep, and prints the main thread's CPU time for each."""

import sys
import time

import torch
import torch.distributed as dist


def reduce(tensor, calls, depth):
    if depth:
        return reduce(tensor, calls, depth - 1)
    started = time.thread_time()
    for _ in range(calls):
        dist.all_reduce(tensor)
    return (time.thread_time() - started) / calls


dist.init_process_group("gloo")
seconds = min(reduce(torch.zeros(8), int(sys.argv[1]), depth=8) for _ in range(5))
if dist.get_rank() == 0:
    print(f"{seconds * 1e6:.2f} microseconds a call")
dist.barrier()
time.sleep(0.1)
dist.destroy_process_group()
