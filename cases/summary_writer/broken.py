"""Log to TensorBoard from ranks started by mp.spawn. Run with: python FILE"""

import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from easydict import EasyDict
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.tensorboard import SummaryWriter
from torchvision.datasets import FakeData
from torchvision.transforms import ToTensor


def setup(rank, world_size):
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= world_size else "gloo"  # NCCL needs a GPU for each rank
    dist.init_process_group(backend, rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    return device


def fit(rank, args, device):
    config = args["config"]
    writer = args["tensorboard"]
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 10)).to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=config.lr)
    data = FakeData(24 * config.world_size, image_size=(1, 28, 28), transform=ToTensor())
    for step, (images, labels) in enumerate(DataLoader(data, batch_size=8, sampler=DistributedSampler(data))):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        writer.add_scalar("loss", loss.item(), step)
    writer.close()
    events = EventAccumulator(writer.log_dir).Reload().Scalars("loss")
    assert [event.step for event in events] == [0, 1, 2], "the events are not on disk"


def cleanup():
    rank = dist.get_rank()
    time.sleep(0.05)  # let gloo's threads free the last collective, or the process can abort at exit
    dist.destroy_process_group()
    print(f"rank {rank} done")


def train(rank, args):
    device = setup(rank, args["config"].world_size)
    fit(rank, args, device)
    cleanup()


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    config = EasyDict(world_size=int(os.environ.get("WORLD_SIZE", "2")), lr=0.01)
    args = {"log_dir": tempfile.mkdtemp(), "config": config}
    args["tensorboard"] = SummaryWriter(args["log_dir"])  # FAULT: it holds locks, which cannot be pickled
    mp.spawn(train, args=(args,), nprocs=config.world_size)
