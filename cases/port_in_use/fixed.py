"""Start a job on a machine where something else holds the usual port. Run with: python FILE"""

import os
import socket
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def setup(rank, world_size, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
    torch.manual_seed(rank)


def fit():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


def train(rank, world_size, port):
    setup(rank, world_size, port)
    fit()
    cleanup()


if __name__ == "__main__":
    world_size = int(os.environ.get("WORLD_SIZE", "2"))
    usual_port = int(os.environ.get("MASTER_PORT", "29500"))
    other_job = socket.create_server(("127.0.0.1", usual_port))  # simulates an earlier job that is still running
    reservation = socket.socket()  # FIX: get a free port from the system, and reserve it without listening
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    port = reservation.getsockname()[1]
    mp.spawn(train, args=(world_size, port), nprocs=world_size)
    other_job.close()
