"""What the program's own collectives carry, which tells local SGD and model parallelism from replicas that drift."""

from __future__ import annotations

import math
from types import CodeType
from typing import Any

from ...topics import Topic
from ..training import object_origins
from ..training import trained_models
from . import autograd_graph
from .call_sites import Site
from .collective_log import Group

TOPIC = Topic.USER_COLLECTIVES
_MAX_SHAPES = 256
_A_BUCKET = 2**18  # values; so large a tensor may be any part of the weights


class _Seen:
    crosses = transfers = False


seen = _Seen()
_callers: dict[int, str] = {}  # by site
_shapes: dict[tuple[str, tuple[int, ...]], int] = {}  # by operation and shape: the count of calls at the latest
_calls = 0
_before_any_crossing: set[int] = set()  # the ids of parameters that work on a rank's own samples alone


def _is_in_an_autograd_function(code: CodeType) -> bool:
    """Before torch 2.0, `apply` has no frame."""
    is_apply = code.co_name == "apply" and code.co_filename.endswith("torch/autograd/function.py")
    return is_apply or (code.co_name in ("forward", "backward") and code.co_varnames[:1] == ("ctx",))


def _caller(site: Site) -> str:
    if any(code.co_filename.endswith("torch/nn/modules/_functions.py") for code in site.codes):
        return "SyncBatchNorm"
    return "Function" if any(map(_is_in_an_autograd_function, site.codes)) else ""


def calling(group: Group, site: Site, operation: str, tensor: Any, reduce: str) -> None:
    global _calls
    size = tensor.numel()
    if operation == "all_gather" and str(tensor.dtype) == "torch.uint8":
        operation = "all_gather_object"
    elif not tensor.is_floating_point():
        return
    if site.number not in _callers:
        _callers[site.number] = _caller(site)
        for model in trained_models.living() if size > 1 else ():
            model.want_sample("exchange")  # it may have averaged the weights
    is_the_first = not seen.crosses and operation == "all_gather" and _callers[site.number] == "Function"
    if is_the_first and tensor.grad_fn is not None and autograd_graph.is_data_parallel(group):
        _before_any_crossing.update(autograd_graph.leaves_under(tensor))
    seen.crosses |= operation == "all_to_all" or (_callers[site.number] == "Function" and size > 1)
    if tensor.grad_fn is not None and not _callers[site.number]:
        autograd_graph.mark(group, site, operation, tensor, reduce)
    key = operation, tuple(tensor.shape)
    if tensor.grad_fn is None and (len(_shapes) < _MAX_SHAPES or key in _shapes):  # so, no activation
        _shapes[key] = _calls = _calls + 1


def could_see_other_ranks(parameters: list[Any]) -> bool:
    """Whether their activations may have come from other ranks, as a shard's do."""
    has_crossed = seen.crosses or autograd_graph.seen.crosses
    return has_crossed and not _before_any_crossing.issuperset(map(id, parameters))


def take(model: trained_models.Model, parameters: list[Any]) -> list[str]:
    """The operations that were given what may be its largest parameter, or all of them, since this was last asked."""
    notes = object_origins.notes_on(model)
    since, notes["calls"] = notes.get("calls", 0), _calls
    sizes = [parameter.numel() for parameter in parameters]
    largest, total = max(sizes), sum(sizes)
    wanted = {(largest,), (total,), *(tuple(one.shape) for one in parameters if one.numel() == largest)}
    return sorted(
        {
            name
            for (name, shape), at in _shapes.items()
            if at > since
            and (shape in wanted or math.prod(shape) > (2 * total if name == "all_gather_object" else _A_BUCKET))
        }
    )
