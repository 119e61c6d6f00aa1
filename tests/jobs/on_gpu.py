"""Trains on a GPU: `torchrun --nproc_per_node=2 on_gpu.py BACKEND MODE`. A mode is a way to train, or one fault."""

import datetime
import os
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

backend, mode = sys.argv[1:]
rank = int(os.environ["RANK"])
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    # NCCL refuses two ranks on one GPU of one host. With a host id for each rank, it connects them through sockets.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
if mode == "cuda_graph":
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # as torch's notes on CUDA graphs require
dist.init_process_group(backend, timeout=datetime.timedelta(seconds=20 if mode == "watchdog" else 300))
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(320, 16), torch.randn(320, 1))
network = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1)).to(device)
torch.manual_seed(rank)


def wrap(module):
    if mode == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(module)
    if mode == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(module, device_id=device)
    wrapped = DistributedDataParallel(module, device_ids=[device])
    return torch.compile(wrapped, mode="reduce-overhead") if mode == "reduce_overhead" else wrapped


def batches():
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, 8, sampler=sampler, num_workers=1, pin_memory=True, multiprocessing_context="fork")
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            yield inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True)


def wait_in_backward(gradient):
    time.sleep(600)  # stuck_hook


def train():
    model = wrap(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=mode == "amp_fused")
    # The first scale overflows, so that the scaler skips steps, as it does at the start of real jobs.
    scaler = torch.amp.GradScaler(init_scale=2.0**22, enabled=mode.startswith("amp"))
    for step, (inputs, targets) in enumerate(batches(), 1):
        if mode == "late_nan" and step == 34 and rank == 1:
            inputs = inputs * float("nan")
        if mode == "late_nan" and step == 39:
            break
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=scaler.is_enabled()):
            outputs = model(inputs)  # forward
            loss = nn.functional.mse_loss(outputs, targets)
        if mode == "stuck_hook" and step == 3 and rank == 1:
            outputs.register_hook(wait_in_backward)
        scaler.scale(loss).backward()
        if mode == "lr_on_one_rank" and step == 5 and rank == 0:
            optimizer.param_groups[0]["lr"] = 0.001
        scaler.step(optimizer)
        scaler.update()
        if mode in ("extra_all_reduce", "watchdog") and step == 3 and rank == 0:
            dist.all_reduce(loss.detach())  # rank 0 only
        if mode in ("extra_all_reduce", "watchdog") and step == 3:
            loss.item()
            while rank == 1:
                time.sleep(600)
    return model


def train_with_a_cuda_graph():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    inputs, targets = torch.randn(8, 16, device=device), torch.randn(8, 1, device=device)

    def step():
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    with torch.cuda.stream(stream):
        model = wrap(network)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(11):  # DDP needs this many steps before a capture
            inputs.normal_()
            optimizer.zero_grad()
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        step()
    for _ in range(20):
        inputs.normal_()
        graph.replay()
    torch.cuda.synchronize()
    return model


def count_waits_for_the_gpu():
    """Print the number of times that the host waits for the GPU in each step."""
    model = wrap(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.cuda.set_sync_debug_mode("warn")
    counts = []
    for _ in range(64):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.zero_grad()
            model(torch.randn(8, 16, device=device)).square().mean().backward()
            optimizer.step()
        counts.append(sum("synchronizing" in str(warning.message) for warning in caught))
    torch.cuda.set_sync_debug_mode("default")
    if rank == 0:
        print("waits", *counts, flush=True)
    return model


def train_slowly():
    """The host spends nearly all of each step in one line, where it waits for the GPU."""
    model = wrap(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1000):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 16, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        if step == 3:
            os.write(1, b"ready\n")
        if mode == "slow_then_stuck" and step == 3 and rank == 0:
            dist.all_reduce(loss.detach())
        if mode == "slow_then_stuck" and step == 3 and rank == 1:
            time.sleep(600)  # slow_then_stuck
        torch.cuda._sleep(10**9)  # about half a second
        loss.item()


other_loops = {
    "cuda_graph": train_with_a_cuda_graph,
    "count_waits": count_waits_for_the_gpu,
    "slow": train_slowly,
    "slow_then_stuck": train_slowly,
}
trained = other_loops.get(mode, train)()
sums = [parameter.detach().double().sum().item() for parameter in trained.parameters()]
if rank == 0:
    print("weights", *sums, flush=True)
dist.barrier()
time.sleep(0.1)  # gloo's threads need the GIL to free the last collective
dist.destroy_process_group()
