"""Tensors and CUDA state that came from the parent process."""

from __future__ import annotations

import zlib
from typing import Any, Literal

from ... import stack_frames
from ...checksums import is_plain
from ...event_log import emit, measure
from ...patching import observe, when_imported
from ...protocol import CudaUsed, SharedStorage
from ...topics import Topic
from ..training import checked_steps
from ..training.trained_models import Model

TOPIC = Topic.SHARED_TENSORS
_received_cuda: dict[int, str] = {}  # by address: a name for the memory that is the same in every process
_seen: set[str] = set()


def _shared_mappings() -> list[tuple[int, int, str, int]]:
    mappings = []
    with open("/proc/self/maps") as file:
        for span, permissions, offset, device, inode, *_ in map(str.split, file):
            if permissions.endswith("s"):
                start, end = (int(address, 16) for address in span.split("-"))
                mappings.append((start, end, f"{device}/{inode}", int(offset, 16)))
    return mappings


def _find_shared_memory(model: Model, _: Any) -> None:
    ddp = model.ddp()
    if model.steps > 1 or ddp is None:
        return
    trained = {name: p for name, p in model.parameters().items() if is_plain(p) and p.requires_grad}
    memory = {name: _received_cuda[p.data_ptr()] for name, p in trained.items() if p.data_ptr() in _received_cuda}
    on_host = {name: p.data_ptr() for name, p in trained.items() if p.device.type == "cpu" and p.is_shared()}
    for start, end, file, offset in _shared_mappings() if on_host else ():
        memory.update({name: f"{file}+{offset + at - start}" for name, at in on_host.items() if start <= at < end})
    if memory:
        measure(SharedStorage(model.identity, memory, model.position))


def _received(tensor: Any, *args: Any) -> None:
    # The arguments hold the IPC handle (the first bytes among them) and the offsets into its allocation.
    handle = next((argument for argument in args if isinstance(argument, bytes)), None)
    if handle:
        offsets = args[3], args[args.index(handle) + 2]
        _received_cuda[tensor.data_ptr()] = f"cuda/{zlib.crc32(handle)}/{offsets}"


def _cuda_touched(how: Literal["queried", "initialised"]) -> None:
    if how not in _seen:
        _seen.add(how)
        emit(CudaUsed(how, stack_frames.user_position()))


def _watch_cuda(cuda: Any) -> None:
    native = cuda.torch._C
    if hasattr(native, "_cuda_init"):
        observe(native, "_cuda_init", before=lambda: _cuda_touched("initialised"))
        # is_available() starts the driver, which spoils a later fork just as well.
        observe(native, "_cuda_getDeviceCount", after=lambda count: _cuda_touched("queried") if count else None)


def install() -> None:
    checked_steps.sample_observers.append(_find_shared_memory)
    when_imported("torch.multiprocessing.reductions", lambda m: observe(m, "rebuild_cuda_tensor", after=_received))
    when_imported("torch.cuda", _watch_cuda)
