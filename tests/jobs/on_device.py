"""Trains a small model on any device: `on_device.py cpu|standin|cuda [WORD...]`.

Each word turns on one fault or one way to train. The comment at the end of a line names the fault that must be found
there. On CUDA the backend is NCCL, even if the ranks share one GPU.
"""

import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

DEVICE_TYPE, ON = sys.argv[1], set(sys.argv[2:])
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GLOBAL_BATCH, STEPS_PER_EPOCH = 16, 13  # Three epochs end at step 39, and the last checked step is then step 32.


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 16)
        self.dropout = nn.Dropout(0 if "reduce_overhead" in ON else 0.1)  # Compiled draws cannot be replayed.
        self.last = nn.Linear(16, 1)
        self.spare = nn.Linear(1, 1) if "unused" in ON else None
        self.register_buffer("total", torch.zeros(()))

    def forward(self, inputs):
        if "running_total" in ON:
            self.total += inputs.sum()  # running_total
        if "checkpoint" in ON:
            return checkpoint(self.noisy_layers, self.first(inputs), use_reentrant="reentrant" in ON)
        return self.last(self.dropout(torch.tanh(self.first(inputs))))

    def noisy_layers(self, hidden):
        return self.last(torch.tanh(hidden * torch.rand_like(hidden)))


def setup():
    device, backend = torch.device(DEVICE_TYPE if DEVICE_TYPE != "standin" else "cpu"), "gloo"
    if DEVICE_TYPE == "standin":
        sys.path.append(os.path.join(os.path.dirname(__file__), "site-packages"))
        import stand_in_device

        device, backend = stand_in_device.DEVICE, stand_in_device.BACKEND
    elif DEVICE_TYPE == "cuda":
        device, backend = torch.device("cuda", RANK % torch.cuda.device_count()), "nccl"
        torch.cuda.set_device(device)
        if torch.cuda.device_count() < WORLD_SIZE:
            # NCCL refuses two ranks on one GPU of one host. If their host ids differ, it connects them by sockets.
            os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if "cuda_graph" in ON:
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # torch's notes on CUDA graphs require this.
    dist.init_process_group(backend)
    return device


def make_batches(device):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(GLOBAL_BATCH * STEPS_PER_EPOCH, 8, generator=generator)
    inputs = inputs.to(device) if "data_on_device" in ON else inputs
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    batch_size = GLOBAL_BATCH // WORLD_SIZE
    seed = RANK if "sampler_seed" in ON else 0
    sampler = None if "no_sampler" in ON else DistributedSampler(dataset, seed=seed)  # sampler_seed
    loader = DataLoader(dataset, batch_size, sampler=sampler, pin_memory=inputs.is_cpu and DEVICE_TYPE == "cuda")
    for epoch in range(3):
        if "short_epoch" in ON and (RANK, epoch) == (1, 2):
            return
        if sampler and "no_set_epoch" not in ON:
            sampler.set_epoch(epoch)
        for inputs, targets in loader:  # no_sampler no_set_epoch
            yield inputs.to(device), targets.to(device)


def wrap(network, device):
    if "fsdp" in ON:
        from torch.distributed.fsdp import fully_shard

        return fully_shard(network, mesh=dist.device_mesh.init_device_mesh(device.type, (WORLD_SIZE,)))
    model = DistributedDataParallel(network, **{"broadcast_buffers": False} if "own_buffers" in ON else {})
    return torch.compile(model, mode="reduce-overhead") if "reduce_overhead" in ON else model


def log_gradient(gradient):
    os.write(1, b"stuck\n")
    time.sleep(600)  # stuck_hook


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, outputs):
        return outputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        os.write(1, b"stuck\n")
        time.sleep(600)  # stuck_function
        return gradient


class NoisySgd(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.01 * (parameter.grad + torch.randn_like(parameter))


def compute_loss(model, inputs, targets, step):
    def happens(fault, at_step=3):
        return fault in ON and (RANK, step) == (1, at_step)

    if happens("nan_input") or happens("late_nan", 34) or happens("last_nan", 39):
        inputs = inputs * float("nan")
    outputs = (model.module if "bypass" in ON else model)(inputs)  # nan_input unused short_epoch
    if happens("stuck_hook"):
        outputs.register_hook(log_gradient)
    if happens("stuck_function"):
        outputs = Logged.apply(outputs)
    loss = nn.functional.mse_loss(outputs.float(), targets, reduction="sum" if "sum" in ON else "mean")  # sum
    if "reduced_mean" in ON:
        mean = outputs.mean()
        dist.all_reduce(mean)  # reduced_mean
        loss = loss + (outputs - mean).square().mean()
    return loss


def after_step(network, optimizer, loss, step):
    if "lr_on_one_rank" in ON and (RANK, step) == (1, 5):
        optimizer.param_groups[0]["lr"] = 0.001  # lr_on_one_rank
    if "edit_on_one_rank" in ON and (RANK, step) == (1, 5):
        network.last.bias.data.add_(1)
    if "reduce_op" in ON and step == 3:
        dist.all_reduce(loss.detach(), dist.ReduceOp.MAX if RANK else dist.ReduceOp.SUM)  # reduce_op
    if "extra_collective" in ON and RANK == 0 and step == 3:
        dist.all_reduce(torch.ones(3, device=loss.device))  # extra_collective
    if "both_receive" in ON and step == 3:
        dist.recv(loss.detach(), 1 - RANK)  # both_receive
    if "stuck_rank" in ON and (RANK, step) == (1, 3):
        os.write(1, b"stuck\n")
        time.sleep(600)  # stuck_rank
    if "slow_kernel" in ON:
        os.write(1, b"busy\n")
        torch.cuda._sleep(10**9)  # This takes about half a second.
    if ON & {"slow_kernel", "stuck_rank", "extra_collective", "both_receive"}:
        loss.item()


def train(network, device):
    model = wrap(network, device)
    parameters = list(model.parameters())
    if "unwrapped_head" in ON:
        head = nn.Linear(1, 1).to(device)  # unwrapped_head
        parameters += head.parameters()
    optimizer_class = NoisySgd if "noisy_optimizer" in ON else torch.optim.AdamW
    optimizer = optimizer_class(parameters, lr=0.01, fused="fused" in ON or None)
    # The first scale overflows, so the scaler skips some steps, as it does at the start of real jobs.
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20, enabled="amp" in ON)
    for _ in range(1000 if "slow_kernel" in ON else 1):
        for step, (inputs, targets) in enumerate(make_batches(device), 1):
            if "skipped_batch" in ON and (RANK, step) == (1, 3):
                continue  # skipped_batch
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16) if "amp" in ON else contextlib.nullcontext():
                loss = compute_loss(model, inputs, head(targets) if "unwrapped_head" in ON else targets, step)
            scaler.scale(loss).backward()  # late_nan last_nan bypass
            scaler.step(optimizer)  # edit_on_one_rank noisy_optimizer
            scaler.update()
            after_step(network, optimizer, loss, step)


def train_with_a_cuda_graph(network, device):
    """Capture a whole step, in the way that torch's notes on CUDA graphs describe for DDP."""
    inputs, targets = torch.randn(8, 8, device=device), torch.randn(8, 1, device=device)

    def step():
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model = wrap(network, device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(11):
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


def main():
    device = setup()
    torch.manual_seed(0)
    network = Network().to(device)
    torch.manual_seed(0 if "same_seed" in ON else 1 + RANK)  # same_seed
    (train_with_a_cuda_graph if "cuda_graph" in ON else train)(network, device)


main()
dist.barrier()
time.sleep(0.1)  # gloo's threads need the GIL to free the last collective.
dist.destroy_process_group()
