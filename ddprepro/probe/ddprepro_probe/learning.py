"""Whether a case's steps really train. Only `run` loads this: it reads every parameter at every step."""

from __future__ import annotations

import re
import sys
import weakref
from collections import Counter
from typing import Any

from . import training, wrappers
from .checksums import checksum
from .events import publish
from .patching import observe, when_imported

_MOVES_DATA = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|gather|broadcast|send|recv)")

_facts = {"backward": False, "moved": False, "nan": False, "by_hand": False, "through_wrapper": False, "round": False}
_backwards = 0
_largest_exchange = 0  # in numbers, of the collectives called since the first backward
_reducing_forwards: Counter[int] = Counter()  # by the id of each parameter


class _Optimizer:
    def __init__(self) -> None:
        self.before_step: list[int] = []
        self.backwards_seen = 0
        self.gradients_used: Counter[int] = Counter()  # by the id of each parameter


# Keyed by the optimizer; and by the DDP or, where there is none, the optimizer.
_optimizers: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
_replica_of: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_replicas: list[dict[str, Any]] = []


def _is_sharded(parameter: Any) -> bool:
    """FSDP2's parameters are DTensors; the first FSDP marks its own."""
    return any(hasattr(parameter, mark) for mark in ("to_local", "_is_flat_param", "_fsdp_flattened"))


def _local(parameter: Any) -> Any:
    """This rank's values, whose sum cannot be a collective."""
    values = parameter.detach()
    return values.to_local() if hasattr(values, "to_local") else values.to_dense() if values.is_sparse else values


def _checksums(parameters: list[Any]) -> list[int]:
    return [checksum(_local(parameter)) for parameter in parameters]


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _replicated(optimizer: Any) -> list[tuple[dict[str, Any], int]]:
    """For each model in this step that other ranks hold a copy of: its record, and its checksum now."""
    models = []
    for wrapper, ddp in wrappers.stepped_by(optimizer):
        ignored = getattr(ddp, "parameters_to_ignore", ())
        models.append((ddp, wrapper.group, [p for name, p in ddp.module.named_parameters() if name not in ignored]))
    if not wrappers.living():
        models.append((optimizer, [], _parameters(optimizer)))
    found = []
    for owner, group, parameters in models:
        if not any(map(_is_sharded, parameters)):
            if owner not in _replica_of:
                _replica_of[owner] = {"group": group, "steps": 0, "checksum": 0, "adjusted": False}
                _replicas.append(_replica_of[owner])
            found.append((_replica_of[owner], hash(tuple(_checksums(parameters)))))
    return found


def _is_capturing() -> bool:
    """Reading a tensor would break the capture of a CUDA graph."""
    cuda = sys.modules["torch.cuda"]
    return bool(cuda.is_initialized() and getattr(cuda, "is_current_stream_capturing", bool)())


def _before_step(optimizer: Any) -> None:
    if _is_capturing():
        return
    _optimizers.setdefault(optimizer, _Optimizer()).before_step = _checksums(_parameters(optimizer))
    for replica, now in _replicated(optimizer):
        replica["adjusted"] |= replica["steps"] > 0 and now != replica["checksum"]


def _note_how_gradients_were_shared(state: _Optimizer, trained: list[Any]) -> None:
    # One number is a loss for the log, or a flag, unless no gradient is any larger.
    _facts["by_hand"] |= _largest_exchange >= min(2, max(parameter.numel() for parameter in trained))
    _facts["through_wrapper"] |= bool(_reducing_forwards) or any(map(_is_sharded, trained))
    if state.backwards_seen < _backwards:
        state.backwards_seen = _backwards
        wrapped = {number for wrapper, _ in wrappers.living() for number in wrapper.parameter_ids}
        state.gradients_used.update(wrapped.intersection(map(id, trained)))
        # DDP reduces a gradient once for each forward of its own.
        _facts["round"] |= bool(state.gradients_used - _reducing_forwards)


def _after_step(optimizer: Any, _: int) -> None:
    if _is_capturing():
        return
    state, parameters = _optimizers[optimizer], _parameters(optimizer)
    _facts["moved"] |= _checksums(parameters) != state.before_step
    if trained := [parameter for parameter in parameters if parameter.grad is not None]:
        _facts["backward"] |= _backwards > 0
        _facts["nan"] = any(bool(sys.modules["torch"].isnan(_local(parameter)).any()) for parameter in trained)
        _note_how_gradients_were_shared(state, trained)
    for replica, now in _replicated(optimizer):
        replica.update(steps=replica["steps"] + 1, checksum=now)
    shared = _facts["by_hand"] or (_facts["through_wrapper"] and not _facts["round"])
    publish(
        "learning",
        {
            "without_gradients": not _facts["backward"],
            "unmoved": not _facts["moved"],
            "nan": _facts["nan"],
            "unshared": not shared,
            "replicas": _replicas,
        },
    )


def _count_backward(*_: Any, **__: Any) -> None:
    global _backwards
    _backwards += 1


def _count_forward(ddp: Any, *_: Any, **__: Any) -> None:
    if sys.modules["torch"].is_grad_enabled() and ddp.require_backward_grad_sync:
        _reducing_forwards.update(map(id, ddp.module.parameters()))


def _size(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        return max(map(_size, value), default=0)
    return value.numel() if isinstance(value, sys.modules["torch"].Tensor) else 0


def _note_exchange(*arguments: Any, **keywords: Any) -> None:
    global _largest_exchange
    if _backwards:
        _largest_exchange = max(_largest_exchange, _size([*arguments, *keywords.values()]))


def _watch_autograd(module: Any) -> None:
    for name in ("backward", "grad"):
        observe(module, name, before=_count_backward)


def _watch_exchanges(owner: Any) -> None:
    for name in filter(_MOVES_DATA.match, dir(owner)):
        if callable(getattr(owner, name)):
            observe(owner, name, before=_note_exchange)


def install() -> None:
    training.before_step_observers.append(_before_step)
    training.step_observers.append(_after_step)
    when_imported("torch.autograd", _watch_autograd)
    when_imported(
        "torch.nn.parallel.distributed", lambda m: observe(m.DistributedDataParallel, "forward", before=_count_forward)
    )
    when_imported("torch.distributed.distributed_c10d", lambda m: _watch_exchanges(m.ProcessGroup))
    when_imported("torch.distributed._functional_collectives", _watch_exchanges)
