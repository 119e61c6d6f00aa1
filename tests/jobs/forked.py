"""Runs a script on two ranks (or FORKED_RANKS), forked after one import of torch, in a third of torchrun's time."""

import contextlib
import os
import runpy
import socket
import sys
import time

import torch.multiprocessing

with contextlib.suppress(ImportError):  # Optimizers import it from torch 2.0 on.
    import torch._dynamo


def run(rank):
    os.environ.update(RANK=str(rank))
    runpy.run_path(sys.argv[0], run_name="__main__")
    time.sleep(0.5)  # a peer may still be receiving


del sys.argv[0]
ranks = os.environ.get("FORKED_RANKS", "2")
with socket.create_server(("127.0.0.1", 0)) as free:
    os.environ.update(WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
torch.multiprocessing.start_processes(run, nprocs=int(ranks), start_method="fork")
os._exit(0)  # Unloading torch would take a tenth of a short job's time.
