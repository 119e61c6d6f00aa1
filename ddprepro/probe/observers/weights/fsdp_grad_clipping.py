"""Records the factor by which a rank clips its shards of FSDP2's gradients. It must be the same on every rank."""

from __future__ import annotations

from typing import Any

from ... import patch_table, stack_frames, training_events
from ...checksums import is_readable
from ...probe_state import probe_state
from ...protocol import CLIPPING_FACTOR, Frame, Hyperparameter, StepInputs
from ..training import ddp_forward, deferred_reads, trained_models

_SCALE = 10_000  # The factor is read from the device as an integer, in units of 1 / _SCALE.
_latest_call: list[tuple[float, Any, Frame | None]] = probe_state.container(list)  # max_norm, total_norm and the line


def _before_clipping(parameters: Any, max_norm: float, total_norm: Any, *_: Any, **__: Any) -> None:
    if is_readable(total_norm):  # The norm of a DTensor covers all shards, and is right.
        _latest_call[:] = [(float(max_norm), total_norm.detach(), stack_frames.user_frame())]


def request_factor(model: trained_models.TrainedModel, inputs: StepInputs) -> None:
    """Add the factor to the step's hyperparameters when the device is read."""
    if not (model.has_shard_copies and _latest_call):
        return
    max_norm, total_norm, position = _latest_call.pop()

    def receive(values: list[list[int]]) -> None:
        factor = f"{values[0][0] / _SCALE:g}"
        inputs.settings[CLIPPING_FACTOR] = Hyperparameter([factor], position, training_events.state.steps, False)

    deferred_reads.request(__name__, [((max_norm / total_norm).clamp(max=1).nan_to_num() * _SCALE).long()], receive)


def _on_inputs(model: trained_models.TrainedModel, _: Any) -> None:
    """Add the patch only now, so that only a job with FSDP2 pays for it."""
    if model.model_id.kind == "fsdp":
        ddp_forward.on_inputs.remove(_on_inputs)
        patch_table.CLIP_GRADS.observe(before=_before_clipping)


def install() -> None:
    ddp_forward.on_inputs.add(_on_inputs)
