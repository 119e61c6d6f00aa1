"""Train on records that are read from a file, on ranks started by mp.spawn. Run with: python FILE"""

import os
import struct
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

RECORD = struct.Struct("5f")


def setup(rank, world_size):
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    torch.manual_seed(rank)


class Records(Dataset):
    def __init__(self, path):
        self.path = path
        self.file = None  # FIX: each process opens the file when it first reads

    def __len__(self):
        return os.path.getsize(self.path) // RECORD.size

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(self.path, "rb")  # noqa: SIM115
        self.file.seek(index * RECORD.size)
        record = torch.tensor(RECORD.unpack(self.file.read(RECORD.size)))
        return record[:4], record[4:]


def fit(data):
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


def train(rank, world_size, data):
    setup(rank, world_size)
    fit(data)
    cleanup()


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    world_size = int(os.environ.get("WORLD_SIZE", "2"))
    torch.manual_seed(0)
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(RECORD.pack(*row) for row in torch.randn(24 * world_size, 5).tolist())
        file.flush()
        mp.spawn(train, args=(world_size, Records(file.name)), nprocs=world_size)
