"""Counts a rank's batches, forward passes and backward passes. They show why its collectives differ from others'."""

from __future__ import annotations

from collections import Counter
from types import FrameType
from typing import Any, Callable

from .. import device_reads, patch_table, stack_frames, stack_snapshots, training_events
from ..callbacks import Callbacks, uses_no_tensor
from ..collective_ring_buffer import StepCounters
from ..probe_state import probe_state
from ..protocol import Progress
from .data import dataloader_epochs
from .data.dataloader_epochs import LoaderEpoch
from .training import ddp_forward

# These are the indices of the fields of StepCounters.
_STEPS, _BATCHES, _FORWARDS, BACKWARDS, _DROPPED_BATCHES, _DROPPED_FORWARDS = range(6)
_WITHOUT_ALLREDUCE, _UNDER_NO_SYNC, _RAISED, _EPOCH_BATCHES, _FULL_EPOCH_BATCHES, _EXHAUSTED = range(6, 12)
_PASSES_UNTIL_USUAL = 3


class _State:
    def __init__(self) -> None:
        self.counts = [0] * len(StepCounters._fields)  # It is a plain list, because every collective copies it.
        self.progress_events = 0  # batches, backward passes, steps and transfers
        self.collectives = self.collectives_before_backward = 0
        self.backward_depth = 0  # Reentrant checkpointing nests backward passes.
        self.has_nested_backward = self.follows_forward = False  # These describe the latest backward pass.
        self.passes_by_kind: Counter[tuple[int, bool]] = Counter()  # by their collectives, and `follows_forward`
        self.backward_caller: FrameType | None = None  # On a GPU, backward runs in a thread without the user's frames.
        self.pending_batch: LoaderEpoch | None = None  # the source of a batch that no backward pass has followed yet
        self.training_epoch: LoaderEpoch | None = None
        self.has_pending_forward = self.in_forward = False
        self.is_sync_enabled = True
        self.unreduced_at: stack_frames.Position | None = None  # the latest backward pass that issued no collective
        self.reductions = 0  # backward passes that issued a collective
        self.last_reduction = 0  # the number of the latest of these, among all backward passes
        self.progress_at_last_snapshot = -1
        self.is_idle = False  # The rank made no progress between the last two stack snapshots.


state = probe_state.section(_State)
# This reports a change that may be followed by no collective, as when a rank skips its last batch and exits.
on_change: Callbacks[Callable[[], None]] = Callbacks()
before_backward: Callbacks[Callable[[Any], None]] = Callbacks()  # given the loss, or a sequence of tensors
after_backward: Callbacks[Callable[[], None]] = Callbacks()  # These callbacks must not use a tensor.
# This reports the first few backward passes that issue each number of collectives, except under no_sync(). It is given
# the loss, and whether other backward passes ran inside this one.
on_unusual_backward: Callbacks[Callable[[Any, bool], None]] = Callbacks()


def _drop_pending_forward() -> None:
    if state.has_pending_forward:
        state.counts[_DROPPED_FORWARDS] += 1
        state.counts[_RAISED] += state.in_forward
        state.has_pending_forward = state.in_forward = False
        on_change.notify()


def _drop_pending_batch(epoch: LoaderEpoch) -> None:
    if epoch is state.training_epoch:
        _drop_pending_forward()
        state.counts[_DROPPED_BATCHES] += state.pending_batch is epoch


@uses_no_tensor
def _on_batch(epoch: LoaderEpoch, _: Any) -> None:
    state.progress_events += 1
    if state.has_pending_forward or state.pending_batch:
        _drop_pending_batch(epoch)
    state.pending_batch = epoch
    if epoch is state.training_epoch:
        state.counts[_BATCHES] += 1
        state.counts[_EPOCH_BATCHES] = epoch.batches


def _on_epoch_end(epoch: LoaderEpoch) -> None:
    _drop_pending_batch(epoch)
    if epoch is state.pending_batch:
        state.pending_batch = None
    if epoch is state.training_epoch:
        state.counts[_FULL_EPOCH_BATCHES] = epoch.batches
        state.counts[_EXHAUSTED] = 1
        on_change.notify()


def _set_training_epoch(epoch: LoaderEpoch) -> None:
    """Count the epoch's batches so far. Only a backward pass shows that an epoch is used for training."""
    if not epoch.has_reached_backward:
        epoch.has_reached_backward = True
        state.counts[_BATCHES] += epoch.batches
        state.counts[_DROPPED_BATCHES] += epoch.batches - 1
    state.training_epoch = epoch
    state.counts[_EPOCH_BATCHES] = epoch.batches
    state.counts[_EXHAUSTED] = epoch.exhausted


def _on_training_forward(ddp: Any, _: Any) -> None:
    if state.has_pending_forward:
        _drop_pending_forward()
    state.counts[_FORWARDS] += 1
    state.has_pending_forward = True
    state.is_sync_enabled = ddp.require_backward_grad_sync
    state.in_forward = bool(patch_table.DDP_FORWARD_END.wrapped)  # Otherwise its end cannot be seen.


@uses_no_tensor
def _on_forward_end(*_: Any, **__: Any) -> None:
    state.in_forward = False


@uses_no_tensor
def _before_backward(tensors: Any = None, *_: Any, **__: Any) -> None:
    state.backward_depth += 1
    state.has_nested_backward = state.backward_depth > 1
    if state.has_nested_backward:
        return
    state.progress_events += 1
    state.counts[BACKWARDS] += 1
    if state.pending_batch and state.pending_batch is not state.training_epoch:
        _set_training_epoch(state.pending_batch)
    state.pending_batch = None
    state.follows_forward, state.has_pending_forward = state.has_pending_forward, False
    state.backward_caller = stack_frames.caller_frame()
    if before_backward.functions:
        before_backward.notify_safely(tensors)
    device_reads.state.is_in_backward = True
    state.collectives_before_backward = state.collectives


@uses_no_tensor
def _end_backward(_result: Any = None, tensors: Any = None, *_: Any, has_raised: bool = False, **__: Any) -> None:
    state.backward_depth -= 1
    if state.backward_depth:
        return
    caller, state.backward_caller = state.backward_caller, None
    device_reads.state.is_in_backward = False
    if after_backward.functions:
        after_backward.notify()
    issued = state.collectives - state.collectives_before_backward
    kind = issued, state.follows_forward
    if state.passes_by_kind[kind] < _PASSES_UNTIL_USUAL and state.is_sync_enabled and not has_raised:
        state.passes_by_kind[kind] += 1
        on_unusual_backward.notify_safely(tensors, state.has_nested_backward)
    if issued:
        state.reductions += 1
        state.last_reduction = state.counts[BACKWARDS]
        return
    state.counts[_RAISED if has_raised else _WITHOUT_ALLREDUCE if state.is_sync_enabled else _UNDER_NO_SYNC] += 1
    if state.collectives:  # Otherwise there is no other rank to compare with.
        state.unreduced_at = stack_frames.user_position(caller)
        on_change.notify()


@uses_no_tensor
def _after_step(_: Any, steps: int) -> None:
    state.progress_events += 1
    state.counts[_STEPS] = steps


def _report_progress(progress: Progress) -> None:
    progress.moves = state.progress_events + state.collectives
    state.is_idle = progress.moves == state.progress_at_last_snapshot
    state.progress_at_last_snapshot = progress.moves
    progress.batches = state.counts[_EPOCH_BATCHES] or None
    progress.whole_pass = state.counts[_FULL_EPOCH_BATCHES] or None
    progress.exhausted = bool(state.counts[_EXHAUSTED])


def install() -> None:
    patch_table.BACKWARD.observe(
        _before_backward, _end_backward, failed=lambda *_, **__: _end_backward(has_raised=True)
    )
    patch_table.DDP_FORWARD_END.observe(before=_on_forward_end)
    ddp_forward.on_training_forward.add(_on_training_forward)
    dataloader_epochs.on_batch.add(_on_batch)
    dataloader_epochs.on_epoch_end.add(_on_epoch_end)
    training_events.after_step.add(_after_step)
    stack_snapshots.on_snapshot.add(_report_progress)
