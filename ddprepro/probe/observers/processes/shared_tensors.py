"""Records parameters whose memory is shared with other processes, and the first use of CUDA in a process."""

from __future__ import annotations

import zlib
from typing import Any, Literal

from ... import patch_table, stack_frames
from ...checksums import is_readable
from ...event_log import emit, log_measurement
from ...protocol import CudaUsed, SharedStorage
from ..training import checked_steps
from ..training.trained_models import TrainedModel

_received_cuda_memory: dict[int, str] = {}  # By its address, a name for the memory that is the same in every process.
_reported_cuda_uses: set[str] = set()


def _shared_mappings() -> list[tuple[int, int, str, int]]:
    """Return the start, the end, the file and the file offset of each shared memory mapping of this process."""
    mappings = []
    with open("/proc/self/maps") as file:
        for span, permissions, offset, device, inode, *_ in map(str.split, file):
            if permissions.endswith("s"):
                start, end = (int(address, 16) for address in span.split("-"))
                mappings.append((start, end, f"{device}/{inode}", int(offset, 16)))
    return mappings


def _find_shared_parameters(model: TrainedModel, _: Any) -> None:
    if model.steps > 1 or model.ddp() is None:
        return
    trained = {name: p for name, p in model.parameters().items() if is_readable(p) and p.requires_grad}
    addresses = {name: parameter.data_ptr() for name, parameter in trained.items()}
    memory = {name: _received_cuda_memory[at] for name, at in addresses.items() if at in _received_cuda_memory}
    on_host = {name: addresses[name] for name, p in trained.items() if p.device.type == "cpu" and p.is_shared()}
    for start, end, file, offset in _shared_mappings() if on_host else ():
        memory.update({name: f"{file}+{offset + at - start}" for name, at in on_host.items() if start <= at < end})
    if memory:
        log_measurement(SharedStorage(model.model_id, memory, model.created_at))


def _after_cuda_tensor_received(tensor: Any, *args: Any) -> None:
    # The arguments hold the IPC handle, which is the first bytes object, and the offsets into its allocation.
    handle = next((argument for argument in args if isinstance(argument, bytes)), None)
    if handle:
        offsets = args[3], args[args.index(handle) + 2]
        _received_cuda_memory[tensor.data_ptr()] = f"cuda/{zlib.crc32(handle)}/{offsets}"


def _report_cuda_use(how: Literal["queried", "initialised"]) -> None:
    if how not in _reported_cuda_uses:
        _reported_cuda_uses.add(how)
        emit(CudaUsed(how, stack_frames.user_frame()))


def install() -> None:
    checked_steps.after_checked_step.add(_find_shared_parameters)
    patch_table.REBUILD_CUDA_TENSOR.observe(after=_after_cuda_tensor_received)
    patch_table.CUDA_INIT.observe(before=lambda: _report_cuda_use("initialised"))
    # is_available() starts the driver, which also breaks CUDA in a later fork.
    patch_table.CUDA_DEVICE_COUNT.observe(after=lambda count: _report_cuda_use("queried") if count else None)
