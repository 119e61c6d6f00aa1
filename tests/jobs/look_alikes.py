"""Sound ways of training that look like silent faults. Run on two ranks, with the names of some of its functions."""

import itertools
import sys
from collections import UserDict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, WeightedRandomSampler

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
data = torch.randn(768, 4)
own_batches = data[rank::2].split(8)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def train(model, batches=own_batches, parameters=None, before_step=None, after_step=None):
    optimizer = torch.optim.Adam(parameters or model.parameters(), lr=0.01)
    for number, inputs in enumerate(batches, 1):
        optimizer.zero_grad()
        model(inputs).pow(2).mean().backward()
        if before_step:
            before_step(inputs)
        optimizer.step()
        if after_step:
            after_step(number)


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2


def sharpness_aware():
    model = DistributedDataParallel(network())

    def again_from_nearby(inputs):
        model.zero_grad()
        with model.no_sync():
            model(inputs).pow(2).mean().backward()
        nudges = [0.05 * parameter.grad for parameter in model.parameters()]
        torch._foreach_add_([parameter.data for parameter in model.parameters()], nudges)
        model.zero_grad()
        model(inputs).pow(2).mean().backward()
        torch._foreach_sub_([parameter.data for parameter in model.parameters()], nudges)

    train(model, before_step=again_from_nearby)


def gradients_averaged_by_hand():
    model = network()
    train(model, before_step=lambda _: average(parameter.grad for parameter in model.parameters()))


def local_sgd():
    model = network()
    train(model, after_step=lambda number: number == 37 and average(one.data for one in model.parameters()))


def steps_that_the_scaler_skips():
    model, scaler = DistributedDataParallel(network()), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number, inputs in enumerate(own_batches[:6]):
        optimizer.zero_grad()
        scaler.scale(model(inputs).pow(2).mean() / ((rank, number) != (1, 2))).backward()
        scaler.step(optimizer)
        scaler.update()


def inputs_that_are_optimized():
    model = DistributedDataParallel(network())

    def attack(inputs):
        nudge = nn.Parameter(torch.zeros_like(inputs))
        optimizer = torch.optim.SGD([nudge], lr=0.1)
        (nudge.grad,) = torch.autograd.grad(model.module(inputs + nudge).sum(), nudge)
        optimizer.step()

    train(model, own_batches[:4], before_step=attack)


def weighted_sampling():
    sampler = WeightedRandomSampler(torch.rand(768), 384, generator=torch.Generator().manual_seed(rank))
    train(DistributedDataParallel(network()), DataLoader(data, 8, sampler=sampler))


def slices_of_one_loader():
    train(DistributedDataParallel(network()), (inputs[rank::2] for inputs in DataLoader(data, 16)))


def a_small_shared_loader_beside_the_main_one():
    main, shared = DataLoader(data, 8, sampler=DistributedSampler(data)), DataLoader(data[:32], 8)
    pairs = zip(main, itertools.chain.from_iterable(itertools.repeat(shared)), strict=False)
    train(DistributedDataParallel(network()), map(torch.cat, pairs))


def oversampling():
    repeated = Subset(data, [*range(768), *range(64), *range(64)])
    train(DistributedDataParallel(network()), DataLoader(repeated, 8, sampler=DistributedSampler(repeated)))


def batches_that_must_not_be_looked_into():
    class Lazy(UserDict):
        def __getitem__(self, key):
            looks.append(key)
            return super().__getitem__(key)

    looks = []
    loader = DataLoader(data[rank:64:2], 8, collate_fn=lambda rows: Lazy(inputs=torch.stack(rows)))
    train(DistributedDataParallel(network()), (batch["inputs"] for batch in loader))
    assert len(looks) == 4


def a_whole_graph_that_builds_a_module():
    model = DistributedDataParallel(network())
    normalise = torch.compile(lambda x: nn.LayerNorm(4, elementwise_affine=False)(x), backend="eager", fullgraph=True)
    train(model, map(normalise, own_batches[:2]))


def tensor_parallel_by_hand():
    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.half_of_it = network()

        def forward(self, inputs):
            outputs = self.half_of_it(inputs) * (1 + rank)
            dist.all_reduce(outputs)
            return outputs

    train(Split(), data.split(8)[:6])


def tensor_parallel():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = nn.Sequential(*network(), nn.LayerNorm(4))
    train(parallel.parallelize_module(model, dist.init_device_mesh("cpu", (2,)), plan), data.split(8)[:6])


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = network()
    schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs in data.split(8)[:4]:
        optimizer.zero_grad()
        schedule.step(target=inputs) if rank else schedule.step(inputs)
        optimizer.step()


for name in sys.argv[1:]:
    globals()[name]()
dist.barrier()
