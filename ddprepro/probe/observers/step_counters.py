"""Counts a rank's batches, forwards and backward passes, which tell why it fell out of step with the others."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any, Callable

from .. import stack_frames
from .. import stack_snapshots
from .. import training_events
from ..collective_ring_buffer import StepCounters
from ..patching import notify_all, observe, when_imported
from ..protocol import Progress
from ..topics import Topic
from .data import dataloader_epochs
from .training import ddp_forward

TOPIC = Topic.STEP_COUNTERS
_STEPS, _BATCHES, _FORWARDS, BACKWARDS, _DROPPED_BATCHES, _DROPPED_FORWARDS = range(6)
_CUT_OFF, _UNSYNCHRONISED, _RAISED, _PASS_BATCHES, _WHOLE_PASS, _EXHAUSTED = range(6, 12)

counts = [0] * len(StepCounters._fields)  # a list, since every collective copies it


class _Now:
    moves = 0  # anything that shows progress
    collectives = 0
    collectives_before_backward = 0
    backward_depth = 0  # reentrant checkpointing nests them
    backward_caller: FrameType | None = None  # a GPU's backward runs on a thread that has no frames of the user's
    unused_batch: dataloader_epochs.Pass | None = None  # where the latest came from, until a backward follows it
    feeding: dataloader_epochs.Pass | None = None
    unused_forward = False
    in_forward = False
    synchronising = True
    unreduced_at: tuple[CodeType, int] | None = None  # the latest backward that made no collective
    reductions = 0  # backward passes that made a collective
    last_reduction = 0  # the number of the latest, among all backward passes


now = _Now()
# Told of a change that no collective may follow, as when a rank skips its last batch and exits.
change_observers: list[Callable[[], None]] = []
backward_observers: list[Callable[[Any], None]] = []  # given what it starts from
after_backward_observers: list[Callable[[], None]] = []


def _changed() -> None:
    notify_all(change_observers)


def _close_forward() -> None:
    if now.unused_forward:
        counts[_DROPPED_FORWARDS] += 1
        counts[_RAISED] += now.in_forward
        now.unused_forward = now.in_forward = False
        _changed()


def _close_batch(source: dataloader_epochs.Pass) -> None:
    if source is now.feeding:
        _close_forward()
        counts[_DROPPED_BATCHES] += now.unused_batch is source


def _fetched(source: dataloader_epochs.Pass, _: Any) -> None:
    now.moves += 1
    if now.unused_forward or now.unused_batch:
        _close_batch(source)
    now.unused_batch = source
    if source is now.feeding:
        counts[_BATCHES] += 1
        counts[_PASS_BATCHES] = source.batches


def _ran_out(source: dataloader_epochs.Pass) -> None:
    _close_batch(source)
    if source is now.unused_batch:
        now.unused_batch = None
    if source is now.feeding:
        counts[_WHOLE_PASS], counts[_EXHAUSTED] = source.batches, 1
        _changed()


def _feed_from(source: dataloader_epochs.Pass) -> None:
    """Only a backward shows that a pass is training, so its batches so far are counted now."""
    if not source.has_fed:
        source.has_fed = True
        counts[_BATCHES] += source.batches
        counts[_DROPPED_BATCHES] += source.batches - 1
    now.feeding, counts[_PASS_BATCHES], counts[_EXHAUSTED] = source, source.batches, source.exhausted


def _forward(ddp: Any, _: Any) -> None:
    if now.unused_forward:
        _close_forward()
    counts[_FORWARDS] += 1
    now.unused_forward, now.synchronising = True, ddp.require_backward_grad_sync
    now.in_forward = hasattr(type(ddp), "_check_sync_bufs_post_fwd")  # or its end cannot be seen


def _forward_returned(*_: Any, **__: Any) -> None:
    now.in_forward = False


def _backward(tensors: Any = None, *_: Any, **__: Any) -> None:
    now.backward_depth += 1
    if now.backward_depth > 1:
        return
    now.moves += 1
    counts[BACKWARDS] += 1
    if now.unused_batch and now.unused_batch is not now.feeding:
        _feed_from(now.unused_batch)
    now.unused_batch, now.unused_forward = None, False
    now.backward_caller = sys._getframe(2)  # past the wrapper
    notify_all(backward_observers, tensors)
    now.collectives_before_backward = now.collectives


def _leave_backward(kind_if_unreduced: int) -> None:
    now.backward_depth -= 1
    if now.backward_depth:
        return
    caller, now.backward_caller = now.backward_caller, None
    if after_backward_observers:
        notify_all(after_backward_observers)
    if now.collectives == now.collectives_before_backward:
        counts[kind_if_unreduced] += 1
        if now.collectives:  # or there is no peer to compare with
            now.unreduced_at = stack_frames.own_line(caller)
            notify_all(change_observers)
    else:
        now.reductions, now.last_reduction = now.reductions + 1, counts[BACKWARDS]


def _backward_returned(*_: Any, **__: Any) -> None:
    _leave_backward(_CUT_OFF if now.synchronising else _UNSYNCHRONISED)


def _backward_failed(*_: Any, **__: Any) -> None:
    _leave_backward(_RAISED)


def _stepped(_: Any, steps: int) -> None:
    now.moves += 1
    counts[_STEPS] = steps


def _report(progress: Progress) -> None:
    progress.moves = now.moves + now.collectives
    progress.batches, progress.whole_pass = counts[_PASS_BATCHES] or None, counts[_WHOLE_PASS] or None
    progress.exhausted = bool(counts[_EXHAUSTED])


def _watch_autograd(module: Any) -> None:
    observe(module, "backward", before=_backward, after=_backward_returned, failed=_backward_failed)


def _watch_wrappers(module: Any) -> None:
    if hasattr(module.DistributedDataParallel, "_check_sync_bufs_post_fwd"):
        observe(module.DistributedDataParallel, "_check_sync_bufs_post_fwd", before=_forward_returned)


def install() -> None:
    when_imported("torch.autograd", _watch_autograd)
    when_imported("torch.nn.parallel.distributed", _watch_wrappers)
    ddp_forward.training_observers.append(_forward)
    dataloader_epochs.batch_observers.append(_fetched)
    dataloader_epochs.end_observers.append(_ran_out)
    training_events.step_observers.append(_stepped)
    stack_snapshots.progress_reporters.append(_report)
