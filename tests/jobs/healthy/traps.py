"""Counts each call of its own code that an observer might make, and prints the counts. Run it with forked.py."""

import collections
import contextlib
import multiprocessing
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

calls = collections.Counter()


def counted(name, function):
    def method(*args, **kwargs):
        calls[name] += 1
        return function(*args, **kwargs)

    return method


def missing(self, name):
    raise AttributeError(name)


class Proxy:
    __class__ = property(counted("__class__", type))
    __getattr__ = counted("Proxy.__getattr__", missing)
    __repr__ = counted("Proxy.__repr__", object.__repr__)


class Place:
    __fspath__ = counted("__fspath__", lambda _: "model.pt")
    __repr__ = counted("Place.__repr__", object.__repr__)


class Rate(float):
    __format__ = counted("__format__", float.__format__)
    __radd__ = counted("__radd__", float.__radd__)


class Reshuffled(Dataset):
    def __init__(self):
        self.rows, self.proxy, self.files = torch.randn(64, 4), Proxy(), [Place() for _ in range(64)]

    def __len__(self):
        calls["__len__"] += 1
        self.order = torch.randperm(64)
        return 64

    def __getitem__(self, index):
        return self.rows[self.order[index]]

    __getattr__ = counted("Reshuffled.__getattr__", missing)


class Sampler(DistributedSampler):
    shuffle = property(counted("shuffle", lambda _: True), lambda *_: None)


class Network(nn.Linear):
    parameters = counted("parameters", nn.Linear.parameters)
    named_parameters = counted("named_parameters", nn.Linear.named_parameters)
    named_modules = counted("named_modules", nn.Linear.named_modules)
    named_buffers = counted("named_buffers", nn.Linear.named_buffers)
    __hash__ = counted("__hash__", nn.Linear.__hash__)

    def forward(self, inputs, _):
        return super().forward(inputs)


class Wrapper(nn.parallel.DistributedDataParallel):
    def __getattr__(self, name):
        calls[f"Wrapper.{name}"] += 1
        return super().__getattr__(name)


class Optimizer(torch.optim.SGD):
    __getattribute__ = counted("Optimizer.__getattribute__", torch.optim.SGD.__getattribute__)


class Scheduler(torch.optim.lr_scheduler.StepLR):
    __getattribute__ = counted("Scheduler.__getattribute__", torch.optim.lr_scheduler.StepLR.__getattribute__)


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        calls["__torch_function__"] += 1
        return function(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        calls["__torch_dispatch__"] += 1
        return function(*args, **kwargs or {})


class Unpicklable:
    __getstate__ = counted("__getstate__", lambda _: {"guard": threading.Lock()})


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
proxy, data, network, scale = Proxy(), Reshuffled(), Network(4, 1), nn.Parameter(torch.ones(1))
network.register_buffer("offset", torch.zeros(1))
model = Wrapper(network)
optimizer = Optimizer([*model.parameters(), scale], Rate(0.1))
scheduler = Scheduler(optimizer, 1)
network.load_state_dict(network.state_dict())
sampler, part = Sampler(data), Subset(data, range(rank, 64, 2))
for loader in (DataLoader(data, 8, sampler=sampler), DataLoader(part, 8)):
    with Functions(), Operators():
        for inputs in loader:
            optimizer.zero_grad()
            (model(inputs, None) + model(inputs, None)).square().mean().backward()
            optimizer.step()
    scheduler.step()
if rank == 0:
    torch.save(network.state_dict(), Place())
    with contextlib.suppress(TypeError):
        multiprocessing.get_context("spawn").Process(args=(Unpicklable(),)).start()
    print(sorted(calls.items()), network.weight.tolist(), Path("model.pt").exists())
dist.barrier()
