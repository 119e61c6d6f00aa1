"""Finds a backward pass that goes through the result of a collective that autograd does not know about.

The result's node is marked in its `metadata`, which keeps no graph alive. The next backward pass's graph is searched.
"""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any, NamedTuple

from ... import device_reads, patch_table, stack_frames
from ...checksums import is_readable
from ...event_log import log_measurement
from ...probe_state import probe_state
from ...protocol import Frame, GradientDropped
from .. import step_counters
from ..training import trained_models
from .call_sites import KnownSite
from .collective_log import GroupLog

_METADATA_KEY = "ddprepro"
_MAX_SEARCHES_PER_SITE = 4
_MAX_NODES = 100_000
_SUM_REDUCTION = 2  # the value of reduction="sum" in torch's losses
_SCALE_PRESERVING = ("Add", "Sub", "Clone", "View", "Squeeze", "Unsqueeze", "ToCopy", "Alias", "Sum", "Mean", "Warn")


class _Mark(NamedTuple):
    """The facts about a collective that are stored on the autograd node of its tensor."""

    site: int
    operation: str
    averages: bool
    is_sum_over_samples: bool
    output_number: int
    shape: tuple[int, ...]
    group_size: int
    is_data_parallel: bool  # A wrapper averages gradients over the same ranks.
    next_sequence_number: int | None  # of the first node that is created after the collective
    position: Frame | None


# At these call sites, activations cross ranks that no wrapper spans. That is tensor parallelism.
tensor_parallel_sites: set[int] = probe_state.container(set)
_searches_by_site: Counter[int] = probe_state.container(Counter)
_marked_sites: set[int] = probe_state.container(set)  # since the last backward pass


def is_data_parallel(log: GroupLog) -> bool:
    return any(model.model_id.group == sorted(log.members) for model in trained_models.wrapped_models.values())


def parameter_ids_under(tensor: Any) -> set[int]:
    """Return the ids of the parameters that the tensor was computed from."""
    nodes, unvisited = {tensor.grad_fn}, [tensor.grad_fn]
    while unvisited and len(nodes) < _MAX_NODES:
        new_nodes = {node for node, _ in unvisited.pop().next_functions if node is not None} - nodes
        nodes |= new_nodes
        unvisited += new_nodes
    return {id(node.variable) for node in nodes if node.name().endswith("AccumulateGrad")}


def mark_result(log: GroupLog, site: KnownSite, operation: str, tensor: Any, reduce: str) -> None:
    adds = operation == "all_reduce" and reduce in ("", "SUM", "AVG")
    if not (adds or operation == "all_gather") or _searches_by_site[site.number] >= _MAX_SEARCHES_PER_SITE:
        return
    node, next_sequence_number = tensor.grad_fn, patch_table.AUTOGRAD_SEQUENCE_NUMBER.get()
    node.metadata[_METADATA_KEY] = _Mark(
        site.number,
        operation,
        reduce == "AVG",
        node.name().startswith("Sum") or getattr(node, "_saved_reduction", None) == _SUM_REDUCTION,
        tensor.output_nr,
        tuple(tensor.shape),
        len(log.members) or sys.modules[patch_table.C10D].get_world_size(),
        is_data_parallel(log),
        next_sequence_number() if next_sequence_number and hasattr(node, "_sequence_nr") else None,
        stack_frames.user_frame(),
    )
    _marked_sites.add(site.number)
    step_counters.before_backward.add(_before_backward)  # It is added only now, so that most jobs never pay for it.


def _paths_to_loss(loss: Any) -> list[tuple[_Mark, list[Any]]]:
    """Return, for each use of a marked tensor after its collective, the mark and the nodes from there to the loss."""
    paths: list[tuple[_Mark, list[Any]]] = []
    if _METADATA_KEY in loss.grad_fn.metadata:
        paths.append((loss.grad_fn.metadata[_METADATA_KEY], []))
    consumers, unvisited = {loss.grad_fn: None}, [loss.grad_fn]
    while unvisited and len(consumers) < _MAX_NODES:
        consumer = unvisited.pop()
        for node, output_number in consumer.next_functions:
            mark = None if node is None else node.metadata.get(_METADATA_KEY)
            if mark and mark.output_number == output_number and _is_after_collective(consumer, mark):
                path = [consumer]
                while consumers[path[-1]] is not None:
                    path.append(consumers[path[-1]])
                paths.append((mark, path))
            if node is not None and node not in consumers:
                consumers[node] = consumer
                unvisited.append(node)
    return paths


def _is_after_collective(node: Any, mark: _Mark) -> bool:
    return mark.next_sequence_number is None or node._sequence_nr() >= mark.next_sequence_number


def _constant_operand(node: Any) -> float | None:
    """Return the number by which the node multiplies or divides, if that number is on the host."""
    if not node.name().startswith(("Mul", "Div")) or sum(edge is not None for edge, _ in node.next_functions) > 1:
        return None
    if getattr(getattr(node, "_raw_saved_other", None), "unpack_hook", None):
        return None  # Reading it would make activation checkpointing recompute.
    other: Any = getattr(node, "_saved_other", None)
    if is_readable(other):
        other = other.item() if other.device.type == "cpu" and other.numel() == 1 else None
    return other if type(other) in (int, float) and other else None


def _is_multiplied_by_group_size(mark: _Mark, path: list[Any]) -> bool:
    """Return True if the loss is multiplied by the number of ranks, which makes up for the lost gradient."""
    for node in reversed(path):
        if not node.name().startswith(("Mul", "Div", *_SCALE_PRESERVING)):
            break
        if node.name().startswith("Mul") and _constant_operand(node) == mark.group_size:
            return True
    return False


def _is_a_summed_loss(mark: _Mark, path: list[Any]) -> bool:
    """Return True if the loss is the ranks' sum. Each rank then gets its own gradient, as without the collective."""
    if mark.averages or any(length > 1 for length in mark.shape):
        return False
    for node in path:
        name, constant = node.name(), _constant_operand(node)
        # A mean that is divided by another number is being accumulated. A sum that is divided is being made a mean.
        if name.startswith("Div") and (not constant or constant == mark.group_size or mark.is_sum_over_samples):
            return False
        if name.startswith("Mul") and constant == 1 / mark.group_size:
            return False
        if not name.startswith(("Mul", "Div", *_SCALE_PRESERVING)):
            return False
    return True


def _use_of_gathered_tensors(mark: _Mark, path: list[Any]) -> Any:
    """Find an operand that has no gradient and the size of the gathered tensors, which are not in the graph."""
    rows = mark.group_size * (mark.shape or (1,))[0]
    for node in path:
        constants = sum(edge is None for edge, _ in node.next_functions)
        if node.name().startswith(("Cat", "Stack")) and constants + 1 == mark.group_size == len(node.next_functions):
            return "gathered_with_own"
        shapes = [metadata.shape for metadata in getattr(node, "_input_metadata", ())]
        if node.name().startswith(("Mm", "Bmm")) and constants and any(rows in shape for shape in shapes):
            return "gathered"
    return None


def _report_dropped_gradient(mark: _Mark, path: list[Any]) -> None:
    if mark.operation == "all_gather":
        use = _use_of_gathered_tensors(mark, path)
    else:
        # Without sequence numbers, a scalar that was used first, and then summed for the log, looks the same.
        is_ambiguous = mark.next_sequence_number is None and not mark.shape
        use = None if is_ambiguous or _is_a_summed_loss(mark, path) else "reduced"
    is_reported = _searches_by_site[mark.site] > _MAX_SEARCHES_PER_SITE
    if use and not mark.is_data_parallel:
        tensor_parallel_sites.add(mark.site)
    elif use and not is_reported and (use == "gathered" or not _is_multiplied_by_group_size(mark, path)):
        _searches_by_site[mark.site] = _MAX_SEARCHES_PER_SITE + 1
        log_measurement(GradientDropped(use, mark.group_size, mark.position, stack_frames.user_frame()))


def _before_backward(tensors: Any) -> None:
    if not _marked_sites:
        return
    _searches_by_site.update(_marked_sites)
    _marked_sites.clear()
    for loss in tensors if type(tensors) in (list, tuple) else [tensors]:
        if getattr(loss, "grad_fn", None) is not None and not device_reads.is_capturing():
            for mark, path in _paths_to_loss(loss):
                _report_dropped_gradient(mark, path)


def install() -> None:
    patch_table.AUTOGRAD_SEQUENCE_NUMBER.require(__name__)
