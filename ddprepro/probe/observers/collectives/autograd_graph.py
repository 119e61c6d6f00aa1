"""Whether a backward goes through the result of a collective that autograd does not see.

The tensor's node is marked in its `metadata`, which keeps no graph alive, and the next backward's graph is searched.
"""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any, NamedTuple

from ... import device_reads, stack_frames
from ...checksums import is_plain
from ...event_log import measure
from ...protocol import Frame, GradientDropped
from ...topics import Topic
from .. import step_counters
from ..training import trained_models
from .call_sites import Site
from .collective_log import Group

TOPIC = Topic.AUTOGRAD_GRAPH
_KEY = "ddprepro"
_MAX_SEARCHES = 4  # for one site
_MAX_NODES = 100_000
_SUM = 2  # among the reductions of torch's losses
_KEEPS_THE_SCALE = ("Add", "Sub", "Clone", "View", "Squeeze", "Unsqueeze", "ToCopy", "Alias", "Sum", "Mean", "Warn")


class _Mark(NamedTuple):
    site: int
    operation: str
    averages: bool
    is_a_sum: bool  # over the samples
    output: int  # of the node's
    shape: tuple[int, ...]
    ranks: int
    is_data_parallel: bool  # a wrapper averages gradients over the same ranks
    next_node: int | None  # the sequence number of the first node made after the call
    position: Frame | None


class _Seen:
    crosses = False  # with no wrapper over those ranks, that is tensor parallelism


seen = _Seen()
_searches: Counter[int] = Counter()
_marked: set[int] = set()  # the sites, since the last backward


def is_data_parallel(group: Group) -> bool:
    return any(model.identity.group == sorted(group.members) for model in trained_models.wrapped.values())


def leaves_under(tensor: Any) -> set[int]:
    """The ids of the parameters that it was computed from."""
    found, waiting = {tensor.grad_fn}, [tensor.grad_fn]
    while waiting and len(found) < _MAX_NODES:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - found
        found |= new
        waiting += new
    return {id(node.variable) for node in found if node.name().endswith("AccumulateGrad")}


def mark(group: Group, site: Site, operation: str, tensor: Any, reduce: str) -> None:
    adds = operation == "all_reduce" and reduce in ("", "SUM", "AVG")
    if not (adds or operation == "all_gather") or _searches[site.number] >= _MAX_SEARCHES:
        return
    torch = sys.modules["torch"]
    counter = getattr(getattr(torch._C, "_autograd", None), "_get_sequence_nr", None)
    tensor.grad_fn.metadata[_KEY] = _Mark(
        site.number,
        operation,
        reduce == "AVG",
        tensor.grad_fn.name().startswith("Sum") or getattr(tensor.grad_fn, "_saved_reduction", None) == _SUM,
        tensor.output_nr,
        tuple(tensor.shape),
        len(group.members) or torch.distributed.get_world_size(),
        is_data_parallel(group),
        counter() if counter and hasattr(tensor.grad_fn, "_sequence_nr") else None,
        stack_frames.user_position(),
    )
    _marked.add(site.number)
    if _backward not in step_counters.backward_observers:  # most jobs never pay for it
        step_counters.backward_observers.append(_backward)


def _paths(root: Any) -> list[tuple[_Mark, list[Any]]]:
    """For each use of a marked tensor after its collective, the nodes from there up to the loss."""
    found: list[tuple[_Mark, list[Any]]] = []
    if _KEY in root.grad_fn.metadata:
        found.append((root.grad_fn.metadata[_KEY], []))
    users, waiting = {root.grad_fn: None}, [root.grad_fn]
    while waiting and len(users) < _MAX_NODES:
        user = waiting.pop()
        for node, output in user.next_functions:
            own = None if node is None else node.metadata.get(_KEY)
            if own and own.output == output and (own.next_node is None or user._sequence_nr() >= own.next_node):
                path = [user]
                while users[path[-1]] is not None:
                    path.append(users[path[-1]])
                found.append((own, path))
            if node is not None and node not in users:
                users[node] = user
                waiting.append(node)
    return found


def _constant(node: Any) -> float | None:
    """What a product or a quotient is by, if that is a number on the host."""
    if not node.name().startswith(("Mul", "Div")) or sum(one is not None for one, _ in node.next_functions) > 1:
        return None
    if getattr(getattr(node, "_raw_saved_other", None), "unpack_hook", None):
        return None  # to read it would make a checkpoint compute again
    other: Any = getattr(node, "_saved_other", None)
    if is_plain(other):
        other = other.item() if other.device.type == "cpu" and other.numel() == 1 else None
    return other if type(other) in (int, float) and other else None


def _is_made_up_for(own: _Mark, path: list[Any]) -> bool:
    """The loss is multiplied by the number of ranks."""
    for node in reversed(path):
        if not node.name().startswith(("Mul", "Div", *_KEEPS_THE_SCALE)):
            break
        if node.name().startswith("Mul") and _constant(node) == own.ranks:
            return True
    return False


def _is_a_summed_loss(own: _Mark, path: list[Any]) -> bool:
    """Backward from the ranks' sum gives each its own gradient, just as if the sum had been made only for the log."""
    if own.averages or any(length > 1 for length in own.shape):
        return False
    for node in path:
        name, constant = node.name(), _constant(node)
        # A mean that is divided by some other number is being accumulated; a sum is being made a mean.
        if name.startswith("Div") and (not constant or constant == own.ranks or own.is_a_sum):
            return False
        if name.startswith("Mul") and constant == 1 / own.ranks:
            return False
        if not name.startswith(("Mul", "Div", *_KEEPS_THE_SCALE)):
            return False
    return True


def _use_of_gathered(own: _Mark, path: list[Any]) -> Any:
    """The gathered tensors are not in the graph, but their place is: an operand with no gradient, of their size."""
    rows = own.ranks * (own.shape or (1,))[0]
    for node in path:
        constants = sum(one is None for one, _ in node.next_functions)
        if node.name().startswith(("Cat", "Stack")) and constants == own.ranks - 1 == len(node.next_functions) - 1:
            return "gathered_with_own"
        shapes = [one.shape for one in getattr(node, "_input_metadata", ())]
        if node.name().startswith(("Mm", "Bmm")) and constants and any(rows in shape for shape in shapes):
            return "gathered"
    return None


def _judge(own: _Mark, path: list[Any]) -> None:
    if own.operation == "all_gather":
        how = _use_of_gathered(own, path)
    else:
        # Without sequence numbers, a scalar that was used before it was summed for the log looks the same.
        is_doubtful = own.next_node is None and not own.shape
        how = None if is_doubtful or _is_a_summed_loss(own, path) else "reduced"
    if how and not own.is_data_parallel:
        seen.crosses = True
    elif how and (how == "gathered" or not _is_made_up_for(own, path)) and _searches[own.site] <= _MAX_SEARCHES:
        _searches[own.site] = _MAX_SEARCHES + 1
        measure(GradientDropped(how, own.ranks, own.position, stack_frames.user_position()))


def _backward(tensors: Any) -> None:
    if not _marked:
        return
    _searches.update(_marked)
    _marked.clear()
    for root in tensors if type(tensors) in (list, tuple) else [tensors]:
        if getattr(root, "grad_fn", None) is not None and not device_reads.is_capturing():
            for own, path in _paths(root):
                _judge(own, path)
