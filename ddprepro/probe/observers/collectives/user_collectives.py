"""Notes what the user's own collectives carry. That tells local SGD and model parallelism from diverging replicas."""

from __future__ import annotations

import math
from types import CodeType
from typing import Any

from ...probe_state import probe_state
from ..data import pipeline_batches
from ..training import object_origins, trained_models
from . import autograd_graph
from .call_sites import KnownSite
from .collective_log import GroupLog

_MAX_SHAPES = 256
_BUCKET_NUMEL = 2**18  # A tensor with more values than this may hold any part of the weights.


class _State:
    def __init__(self) -> None:
        self.activations_cross_ranks = self.has_point_to_point = False
        self.callers: dict[int, str] = {}  # by call site
        self.count = 0
        self.count_by_shape: dict[tuple[str, tuple[int, ...]], int] = {}  # at the latest with this operation and shape
        self.count_at_last_check: object_origins.ObjectMap[int] = object_origins.ObjectMap()  # by model
        self.local_parameter_ids: set[int] = set()  # parameters that see only this rank's own samples


state = probe_state.section(_State)


def _is_autograd_function(code: CodeType) -> bool:
    is_apply = code.co_name == "apply" and code.co_filename.endswith("torch/autograd/function.py")
    # Before torch 2.0, `apply` has no frame.
    return is_apply or (code.co_name in ("forward", "backward") and code.co_varnames[:1] == ("ctx",))


def _kind_of_caller(site: KnownSite) -> str:
    if any(code.co_filename.endswith("torch/nn/modules/_functions.py") for code in site.codes):
        return "SyncBatchNorm"
    return "Function" if any(map(_is_autograd_function, site.codes)) else ""


def on_collective(log: GroupLog, site: KnownSite, operation: str, tensor: Any, reduce: str) -> None:
    numel = tensor.numel()
    if operation not in ("all_reduce", "reduce", "reduce_scatter") and numel > 1:
        pipeline_batches.on_transfer()
    if operation == "all_gather" and str(tensor.dtype) == "torch.uint8":
        operation = "all_gather_object"
    elif not tensor.is_floating_point():
        return
    if site.number not in state.callers:
        state.callers[site.number] = _kind_of_caller(site)
        for model in trained_models.live_models() if numel > 1 else ():
            model.request_check("user collective")  # It may have averaged the weights.
    caller = state.callers[site.number]
    is_first_gather = not state.activations_cross_ranks and operation == "all_gather" and caller == "Function"
    if is_first_gather and tensor.grad_fn is not None and autograd_graph.is_data_parallel(log):
        state.local_parameter_ids.update(autograd_graph.parameter_ids_under(tensor))
    state.activations_cross_ranks |= operation == "all_to_all" or (caller == "Function" and numel > 1)
    if tensor.grad_fn is not None and not caller:
        autograd_graph.mark_result(log, site, operation, tensor, reduce)
    key = operation, tuple(tensor.shape)
    if tensor.grad_fn is None and (len(state.count_by_shape) < _MAX_SHAPES or key in state.count_by_shape):
        state.count += 1
        state.count_by_shape[key] = state.count


def may_see_other_ranks(parameters: list[Any]) -> bool:
    """Return True if the activations of these parameters may have come from other ranks, as in tensor parallelism."""
    has_crossed = state.activations_cross_ranks or bool(autograd_graph.tensor_parallel_sites)
    return has_crossed and not state.local_parameter_ids.issuperset(map(id, parameters))


def take_weight_collectives(model: trained_models.TrainedModel, parameters: list[Any]) -> list[str]:
    """Return the collectives since the last call whose tensor may be the model's largest parameter, or all of them."""
    since = state.count_at_last_check.replace(model, state.count) or 0
    sizes = [parameter.numel() for parameter in parameters]
    largest, total = max(sizes), sum(sizes)
    shapes = {(largest,), (total,), *(tuple(p.shape) for p in parameters if p.numel() == largest)}
    operations = set()
    for (operation, shape), count in state.count_by_shape.items():
        is_large = math.prod(shape) > (2 * total if operation == "all_gather_object" else _BUCKET_NUMEL)
        if count > since and (shape in shapes or is_large):
            operations.add(operation)
    return sorted(operations)
