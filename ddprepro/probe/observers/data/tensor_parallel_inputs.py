"""Records the inputs of a tensor-parallel model, and the tensors that it declares to be equal on its ranks.

A tensor-parallel layer converts its input with `DTensor.from_local`. With `Replicate()`, that trusts every rank to have
the same values, and does not check it.
"""

from __future__ import annotations

import sys
from itertools import islice
from types import FrameType
from typing import Any

from ... import device_reads, patch_table, stack_frames, training_events
from ...checksums import is_readable, local_shard
from ...event_log import emit_once, log_measurement
from ...hide_from_compile import is_tracing
from ...probe_state import probe_state
from ...protocol import Frame, TensorParallelInputs, TensorParallelismUsed
from ..training import checked_steps, meshes
from .sample_hashing import BatchExcerpt, members, request_fingerprints

_MAX_CONVERSIONS = 8  # in each step
_MAX_ARGUMENTS = 16


class _Step:
    """The excerpts of one step, which are logged when the device is next read."""

    def __init__(self, number: int) -> None:
        self.number, self.conversions = number, 0
        self.samples: BatchExcerpt | None = None
        self.position: Frame | None = None
        self.replicated: dict[meshes.Ranks, list[BatchExcerpt]] = {}  # by the peers

    def add(self, tensor: Any, device_mesh: Any, placements: Any) -> None:
        mesh = meshes.mesh_of(device_mesh)
        replicas = mesh.replicas(placements)
        peers = replicas if len(replicas) > 1 else mesh.ranks
        if len(peers) == 1 or self.samples is None:
            return
        emit_once(TensorParallelismUsed(len(peers)))
        excerpts = self.replicated.setdefault(peers, [])
        if peers == replicas and is_readable(tensor):
            excerpts.append(BatchExcerpt(tensor))
        event, has_samples = TensorParallelInputs(self.number, list(peers), None, [], self.position), self.samples.count

        def receive(fingerprints: list[int]) -> None:
            event.samples, event.replicated = fingerprints[0] if has_samples else None, fingerprints[1:]
            log_measurement(event)

        request_fingerprints((__name__, self.number, peers), [self.samples, *excerpts], receive)

    def add_arguments(self, call: FrameType) -> None:
        """Add the arguments of the outermost module. The user may have converted them to DTensors already."""
        variables = stack_frames.local_variables(call)
        arguments = list(islice([*members(variables.get("args")), *members(variables.get("kwargs"))], _MAX_ARGUMENTS))
        self.samples = BatchExcerpt(list(map(local_shard, arguments)))
        position = stack_frames.user_position(call)
        self.position = stack_frames.to_frames([position])[0] if position else None
        for argument in filter(meshes.is_dtensor, arguments):
            self.add(local_shard(argument), argument.device_mesh, argument.placements)


class _State:
    step = _Step(0)


_state = probe_state.section(_State)


def _outermost_module_call() -> FrameType | None:
    frames = stack_frames.walk_stack(sys._getframe())
    calls = [frame for frame in frames if frame.f_code.co_name == "_call_impl"]
    return calls[-1] if calls else None


def _before_from_local(_: Any, tensor: Any, device_mesh: Any, placements: Any, *__: Any, **___: Any) -> None:
    number = training_events.state.steps + 1
    if _state.step.number != number:
        _state.step = _Step(number)
    step = _state.step
    if step.conversions == _MAX_CONVERSIONS or not checked_steps.is_scheduled(number) or is_tracing():
        return
    if device_reads.may_keep_new_tensors() and (call := _outermost_module_call()):
        step.conversions += 1
        if step.samples is None:
            step.add_arguments(call)
        step.add(tensor, device_mesh, placements)


def install() -> None:
    patch_table.DTENSOR_FROM_LOCAL.observe(before=_before_from_local)
