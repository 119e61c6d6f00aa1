"""Records which of DDP's parameters a backward pass reached, if it issued an unusual number of collectives.

DDP reduces a bucket only when each of its parameters has a gradient. So a detached loss and an unused parameter both
leave out collectives, and only the autograd graph tells them apart.
"""

from __future__ import annotations

import sys
from typing import Any

from ... import ddp_registry
from ...event_log import log_measurement
from ...protocol import BackwardReach
from ...safe_introspection import attribute, identity, is_instance, named_parameters, wrapped_module
from .. import step_counters
from ..training import trained_models

_MAX_NODES = 100_000
_MAX_NAMES = 20


def _leaf_ids(losses: list[Any]) -> set[int] | None:
    """Return the ids of the tensors that the losses were computed from, or None if the graph is too large."""
    nodes = {loss.grad_fn for loss in losses} - {None}
    unvisited = list(nodes)
    while unvisited:
        if len(nodes) > _MAX_NODES:
            return None
        new_nodes = {node for node, _ in unvisited.pop().next_functions if node is not None} - nodes
        nodes |= new_nodes
        unvisited += new_nodes
    return {id(node.variable) for node in nodes if node.name().endswith("AccumulateGrad")} | set(map(id, losses))


def _expects_gradients(ddp: Any) -> bool:
    """Return True if this is the first backward pass after a forward pass of the wrapper outside `no_sync()`."""
    model = trained_models.wrapped_models.get(identity(ddp))
    earlier_passes = step_counters.state.counts[step_counters.BACKWARDS] - 1
    return bool(model and model.sync.is_sync_enabled and model.sync.backwards_at_forward == earlier_passes)


def _record_reach(tensors: Any, was_nested: bool) -> None:
    wrappers = [(info, ddp) for info, ddp in ddp_registry.live_wrappers() if info.model_id.size > 1]
    losses = list(tensors) if type(tensors) in (list, tuple) else [tensors]
    if not (wrappers and all(is_instance(loss, sys.modules["torch"].Tensor) for loss in losses)):
        return
    if (reached := _leaf_ids(losses)) is None:
        return
    for info, ddp in wrappers:
        parameters = named_parameters(wrapped_module(ddp))
        ignored = attribute(ddp, "parameters_to_ignore", ())
        names = [name for name in info.synchronised_names if name in parameters and name not in ignored]
        missed = [name for name in names if id(parameters[name]) not in reached]
        if was_nested:  # Reentrant checkpointing keeps parameters out of the graph, but they do get a gradient.
            missed = [name for name in missed if parameters[name].grad is None]
        event = BackwardReach(
            info.model_id.rank,
            step_counters.state.counts[step_counters.BACKWARDS],
            reached=len(names) - len(missed),
            missed=len(missed),
            names=missed[:_MAX_NAMES],
            follows_forward=_expects_gradients(ddp),
            searched=bool(attribute(ddp, "find_unused_parameters")),
            is_static=bool(attribute(ddp, "static_graph")),
        )
        log_measurement(event)


def install() -> None:
    step_counters.on_unusual_backward.add(_record_reach)
