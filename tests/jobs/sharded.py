"""A small sharded job: `sharded.py LAYOUT[+WORD...]...`. It is correct unless a word turns on a fault.

With four ranks, each layout has two dimensions. Each rank prints a checksum of its final weights.
"""

import os
import sys
import time
import zlib
from itertools import islice

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, parallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS = int(os.environ.get("STEPS", "6"))


def build_model(words):
    torch.manual_seed(rank if "seed" in words else 0)  # the model's seed
    layers = [nn.Linear(8, 8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Dropout(0.1), nn.Linear(8, 8)]
    if "dropout" not in words:
        layers[4] = nn.Identity()
    return nn.Sequential(*layers)


def split_layers(model, mesh, words):
    if "sequence" in words:  # Each peer has its own samples, which the first layer gathers.
        model[0] = model[5] = nn.Identity()
    layouts = Shard(0) if "sequence" in words else None
    plan = {"1": parallel.ColwiseParallel(input_layouts=layouts), "3": parallel.RowwiseParallel(output_layouts=layouts)}
    return parallel.parallelize_module(model, mesh, plan)


def distribute(model, layout, words):
    """Return the distributed model, and the mesh of the ranks that should see different data."""
    mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("outer", "inner"))
    everyone = init_device_mesh("cpu", (world,))
    if layout in ("tp", "pipeline"):
        if layout == "tp":
            split_layers(model, mesh["inner"], words)
        if layout == "pipeline":  # Each stage keeps the names that its layers have in the whole model.
            for index in range(3) if mesh["inner"].get_local_rank() else range(3, 6):
                model[index] = nn.Identity()
        if world > 2:
            fsdp.fully_shard(model, mesh=mesh["outer"])
        return model, mesh, everyone if "sequence" in words else mesh["outer"]
    if layout == "fsdp1":
        hybrid = {"sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh} if world > 2 else {}
        model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **hybrid)
    elif layout == "hsdp":
        fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("replicate", "shard")))
    elif layout == "fsdp":
        fsdp.fully_shard(model, mesh=everyone)
    return model, mesh, everyone


def start_deepspeed(model, optimizer, stage):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would need a C++ compiler.
    os.environ.setdefault("LOCAL_RANK", str(rank))
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def make_loader(data_mesh, words):
    inputs = torch.randn(STEPS * 4 * world, 8, generator=torch.Generator().manual_seed(0))
    if "nan" in words:
        inputs[8:12] = torch.nan
    data = TensorDataset(inputs, inputs.sin())
    shards, shard = data_mesh.size(), data_mesh.get_local_rank()
    if "global_rank" in words or "broadcast" in words:
        shards, shard = world, rank
    sampler = DistributedSampler(data, shards, 0 if "same_shard" in words else shard, shuffle="nan" not in words)
    return DataLoader(data, 4, sampler=sampler)


def save(model, optimizer, words):
    options = StateDictOptions(flatten_optimizer_state_dict="flat" in words)
    weights, state = get_state_dict(model, optimizer, options=options)
    key = "rng" if "one_key" in words else f"rng_{rank}"
    own_state = torch.Generator().manual_seed(rank).get_state()
    checkpoint = {"model": weights, "optimizer": state, key: own_state, "args": {"local_rank": rank}}
    result = (dcp.async_save if "async" in words else dcp.save)(checkpoint, checkpoint_id="saved")
    if "async" in words:
        result.result()
    resumed = torch.optim.Adam(model.parameters())
    state = resumed.state_dict() if "empty_optimizer" in words else get_state_dict(model, resumed, options=options)[1]
    dcp.load({"optimizer": state}, checkpoint_id="saved")


def train(variant):
    layout, *words = variant.split("+")
    model = build_model(words)
    stale = torch.optim.Adam(model.parameters())
    model, mesh, data_mesh = distribute(model, layout, words)
    groups = [{"params": [parameter]} for parameter in model.parameters()]
    lr = 0.02 if "lr" in words and rank == world - 1 else 0.01
    optimizer = stale if "stale" in words else torch.optim.Adam(groups, lr)
    engine = start_deepspeed(model, optimizer, int(layout[-1])) if layout.startswith("zero") else None
    if layout == "pipeline":
        stage = pipelining.PipelineStage(model, rank % 2, 2, torch.device("cpu"), group=mesh["inner"].get_group())
        schedule = pipelining.Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
    torch.manual_seed(rank if layout != "tp" or "own_rng" in words else rank // 2)
    started = time.monotonic()
    for step, (inputs, targets) in enumerate(islice(make_loader(data_mesh, words), STEPS), 1):
        if "augment" in words:
            inputs += torch.rand(8)
        if "broadcast" in words:
            for tensor in inputs, targets:
                dist.broadcast(tensor, rank // 2 * 2, mesh["inner"].get_group())
        if engine:
            engine.backward(nn.functional.mse_loss(engine(inputs), targets))
            engine.step()
        else:
            if layout == "pipeline":
                schedule.step(target=targets) if rank % 2 else schedule.step(inputs)
            else:
                nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        if step == 2 and "dropout" in words and layout != "pipeline":
            model.eval()
            with torch.no_grad():
                model(inputs)
            if "stays_in_eval" not in words:
                model.train()
        if step == 3 and "edit" in words and rank == world - 1:
            next(model.parameters()).data.mul_(2)
        if step == 3 and "rank0_save" in words and rank == 0:
            engine.save_checkpoint("saved") if engine else torch.save(model.state_dict(), "saved.pt")
    seconds = time.monotonic() - started
    if "save" in words:
        save(model, optimizer, words)
    shards = [
        each.to_local() if isinstance(each, DTensor) else getattr(each, "ds_tensor", each)
        for each in model.parameters()
    ]
    checksum = zlib.crc32(b"".join(shard.detach().numpy().tobytes() for shard in shards))
    sys.stdout.write(f"{variant} on rank {rank}: weights {checksum} after {seconds:.2f} s\n")


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
for argument in sys.argv[1:]:
    train(argument)
dist.barrier()
time.sleep(0.05)
dist.destroy_process_group()
