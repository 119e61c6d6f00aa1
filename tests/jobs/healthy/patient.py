"""Two ranks that are motionless in distributed calls for longer than a proof takes. The argument says why."""

import ctypes
import functools
import multiprocessing
import os
import sys
import threading
import time
import types
from datetime import timedelta

import torch
import torch.distributed as dist

# A proof takes 9 s, and starts again if a resting rank seems to stir, as one may on a busy machine.
SECONDS = 30


def slow_link(rank):
    """For a link of 4 Mbit/s, which carries both ranks' floats."""
    numbers = torch.ones(SECONDS * 4_000_000 // (2 * 32))
    dist.all_reduce(numbers)
    return numbers.sum().item()


def side_group(rank):
    return dist.ProcessGroupGloo(dist.FileStore("side.store", 2), rank, 2)


def generate():
    group = side_group(1)
    time.sleep(SECONDS)
    group.allreduce([torch.ones(1)]).wait()
    time.sleep(1)


def outside_peer(rank):
    rollouts = torch.zeros(1)
    if rank == 0:
        dist.all_reduce(rollouts, group=side_group(0))
    dist.broadcast(rollouts, 0)
    return rollouts.item()


def released_by(rank, start_thread):
    side, flag = dist.new_group(), torch.tensor([float(rank)])
    if rank == 1:
        start_thread(flag, side)
    else:
        dist.recv(flag, 1, group=side)
    dist.barrier()
    return flag.item()


def timer(rank):
    # The thread has no frame of this file's.
    return released_by(rank, lambda flag, side: threading.Timer(SECONDS, dist.send, (flag, 0, side)).start())


def installed_thread(rank):
    import trainer

    return released_by(rank, lambda flag, side: trainer.send_later(SECONDS, flag, side))


def caught_timeout(rank):
    side = dist.new_group(timeout=timedelta(seconds=SECONDS))
    try:
        if rank == 0:
            dist.recv(torch.ones(1), 1, group=side)
    except RuntimeError:
        print("no news", flush=True)
    dist.barrier()


def native_handle(rank):
    upload = types.SimpleNamespace(wait=functools.partial(ctypes.CDLL(None).sleep, SECONDS))
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    if rank == 0:
        upload.wait()


def native_backward(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    loss = model(torch.ones(1)).sum()
    if rank == 0:  # the hook has no Python frame, and returns None
        sleep = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.py_object)(("sleep", ctypes.CDLL(None)))
        loss.register_hook(functools.partial(sleep, SECONDS))
    loss.backward()


def main(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/main.store", rank=rank, world_size=2)
    result = globals()[sys.argv[1]](rank)
    dist.barrier()
    time.sleep(0.5)
    if rank == 0:
        print(result)


fork = multiprocessing.get_context("fork")
processes = [fork.Process(target=main, args=(rank,)) for rank in range(2)]
if sys.argv[1] == "outside_peer":
    processes.append(fork.Process(target=generate))
for process in processes:
    process.start()
for process in processes:
    process.join()
sys.exit(any(process.exitcode for process in processes))
