"""The factor by which a rank clips its shards of FSDP2's gradients, which is wrong unless every rank has the same."""

from __future__ import annotations

import sys
from typing import Any

from ... import stack_frames, training_events
from ...checksums import is_plain
from ...patching import observe
from ...protocol import CLIPPING_FACTOR, Frame, Hyperparameter, StepInputs
from ...topics import Topic
from ..training import deferred_reads, trained_models

TOPIC = Topic.GRADIENT_CLIPPING
_UNITS = 10_000
_latest: list[tuple[float, Any, Frame | None]] = []  # the limit, the norm and the line
_is_watching = False


def _clipping(parameters: Any, max_norm: float, total_norm: Any, *_: Any, **__: Any) -> None:
    if is_plain(total_norm):  # a DTensor's norm is of the whole
        _latest[:] = [(float(max_norm), total_norm.detach(), stack_frames.user_position())]


def request(model: trained_models.Model, inputs: StepInputs) -> None:
    if model.identity.kind != "fsdp" or not model.has_copies or not _latest:
        return
    limit, norm, position = _latest.pop()

    def receive(answers: list[list[int]]) -> None:
        inputs.settings[CLIPPING_FACTOR] = Hyperparameter(
            [f"{answers[0][0] / _UNITS:g}"], position, training_events.steps_taken(), False
        )

    deferred_reads.request(__name__, [((limit / norm).clamp(max=1).nan_to_num() * _UNITS).long()], receive)


def _start_watching(*_: Any) -> None:
    """Only a job that has FSDP2 pays for this."""
    global _is_watching
    module = sys.modules["torch.nn.utils.clip_grad"]
    if not _is_watching and hasattr(module, "_clip_grads_with_norm_"):
        observe(module, "_clip_grads_with_norm_", before=_clipping)
    _is_watching = True


def install() -> None:
    trained_models.sharded_forward_observers.append(_start_watching)
