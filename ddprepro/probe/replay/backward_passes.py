"""Records the loss of each backward pass, and reads from its autograd graph what the summed loss was divided by."""

from __future__ import annotations

import math
from typing import Any

from .. import patch_table, stack_frames
from . import batches, first_weights, forward_passes, random_draws, run_state
from .formats import Loss
from .replacing import argument, replace, with_argument
from .run_state import own_code, plan, torch
from .shards import shard_of

_MEAN, _SUM = 1, 2  # the values of a loss function's saved `reduction`
_MAX_DEPTH = 12
_IS_LOSS_SCALE = "ddprepro_is_loss_scale"  # a key in the metadata of the node that a GradScaler has added
_TRANSPARENT_NODES = ("Clone", "ToCopy", "View", "Squeeze", "Unsqueeze", "Alias", "Neg", "_DDPSink", "RegisterPost")


def _number(value: Any) -> float | None:
    if not isinstance(value, torch().Tensor):
        return float(value) if isinstance(value, (int, float)) else None
    shard = shard_of(value) if value.numel() == 1 and not value.is_complex() else None
    return float(shard.local) if shard and shard.local.numel() else None


def _divisor(node: Any) -> float | None:
    """Return what a multiplication or a division by one number divides by, or None for any other node."""
    is_on_first = node.next_functions[0][0] is not None
    if node.name().startswith("DivBackward") and is_on_first:
        return _number(node._saved_other)
    if node.name().startswith("MulBackward"):
        factor = _number(node._saved_other if is_on_first else node._saved_self)
        return 1 / factor if factor else None
    return None


def _reduced_elements(node: Any) -> int | None:
    """Return the size of the input of `mean()` or `sum()`, or None for any other node."""
    is_reduction = node.name() in ("MeanBackward0", "SumBackward0")
    return math.prod(node._saved_self_sym_sizes) if is_reduction and hasattr(node, "_saved_self_sym_sizes") else None


def _read_reduction(node: Any, loss: Loss) -> None:
    reduction = getattr(node, "_saved_reduction", None)
    if reduction == _SUM or node.name() == "SumBackward0":
        loss.reduction = "sum"
    elif reduction == _MEAN:
        count = _number(node._saved_total_weight) if hasattr(node, "_saved_total_weight") else node._saved_self.numel()
        loss.reduction, loss.count = ("mean", count) if count else (None, 1.0)
    elif count := _reduced_elements(node):
        loss.reduction, loss.count = "mean", count


def _multipliers(node: Any, depth: int = 0) -> list[float]:
    """Return the Python numbers in the products between a node and the reductions of the loss's terms."""
    if (
        node is None
        or depth > _MAX_DEPTH
        or not node.name().startswith(("AddBackward", "SubBackward", "MulBackward", "DivBackward", *_TRANSPARENT_NODES))
    ):
        return []
    sources = [source for source, _ in node.next_functions if source is not None]
    found = [value for source in sources for value in _multipliers(source, depth + 1)]
    if node.name() == "MulBackward0" and len(sources) == 1 and node.next_functions[0][0] is not None:
        factor = node._saved_other  # torch keeps a Python float as a tensor of float64.
        found += [float(factor)] if factor.dtype is torch().float64 and not factor.dim() else []
    return found


def _describe(tensor: Any) -> Loss | None:
    """Follow the graph from the loss through operations on one number, down to the reduction over the samples."""
    value = _number(tensor)
    if value is None:
        return None
    loss, node = Loss(value, [], None, 1.0, stack_frames.user_frame()), tensor.grad_fn
    loss.multipliers = _multipliers(node)
    while node is not None:
        loss.position = node.metadata.get(forward_passes.LOSS_POSITION) or loss.position
        loss.is_model_output |= forward_passes.MODEL_OUTPUT in node.metadata
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) == 1 and (divisor := _divisor(node)):
            if _IS_LOSS_SCALE in node.metadata:  # The scaler takes this factor out of the gradients again.
                loss.value *= divisor
            else:
                loss.divisors.append(divisor)
        elif len(sources) != 1 or not (node.name().startswith(_TRANSPARENT_NODES) or _reduced_elements(node) == 1):
            _read_reduction(node, loss)
            break
        node = sources[0]
    return loss


def _backward(original: Any, *args: Any, **kwargs: Any) -> None:
    state = run_state.state
    if state.is_in_backward:  # Reentrant checkpointing starts a backward pass inside another one.
        original(*args, **kwargs)
        return
    tensor = argument(args, kwargs, 0, "tensors")
    is_loss = isinstance(tensor, torch().Tensor) and argument(args, kwargs, 1, "grad_tensors") is None
    if is_loss and plan.loss_factor != 1:
        tensor = tensor * plan.loss_factor
        args, kwargs = with_argument(args, kwargs, 0, "tensors", tensor)
    with own_code():
        random_draws.before_backward()
        forward_passes.before_backward()
        if is_loss and (loss := _describe(tensor)):
            state.step.losses.append(loss)
    state.is_in_backward = True
    try:
        original(*args, **kwargs)
    finally:
        state.is_in_backward = False
    state.step.micro_batches += 1
    random_draws.start_micro_batch()
    first_weights.after_backward()
    batches.after_backward()


def _scale(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    scaled = original(scaler, *args, **kwargs)
    if scaler._enabled and getattr(scaled, "grad_fn", None) is not None:
        scaled.grad_fn.metadata[_IS_LOSS_SCALE] = True
    return scaled


def install() -> None:
    replace(patch_table.SCALER_SCALE, _scale)
    replace(patch_table.BACKWARD, _backward)
