"""Whether a forward went through each DDP before its latest step, and would make it reduce the gradients."""

from __future__ import annotations

import sys
from typing import Any, Callable

from .. import wrappers
from ..patching import notify, observe, when_imported
from ..protocol import WhyUnreduced
from . import steps

repeat_observers: list[Callable[[Any], None]] = []  # told of a DDP's forward that follows another before its step
training_observers: list[Callable[[Any], None]] = []  # told of each that has gradients
_reduces: dict[int, bool] = {}  # by the id of each DDP that has had a forward, with gradients, since its last step


def _forward(ddp: Any, *_: Any, **__: Any) -> None:
    if id(ddp) in _reduces:
        for observer in repeat_observers:
            notify(observer, ddp)
    if sys.modules["torch"].is_grad_enabled():
        _reduces[id(ddp)] = _reduces.get(id(ddp)) or ddp.require_backward_grad_sync
        for observer in training_observers:
            notify(observer, ddp)


def _after_step(wrapper: wrappers.Wrapper, ddp: Any) -> None:
    wrapper.forward_reduced = _reduces.pop(id(ddp), None)
    wrapper.had_forward |= wrapper.forward_reduced is not None


def why_unreduced(wrapper: wrappers.Wrapper, ddp: Any) -> WhyUnreduced | None:
    is_unseen = getattr(ddp, "_use_python_reducer", False) or getattr(ddp, "_delay_all_reduce_all_params", False)
    if is_unseen or wrapper.forward_reduced:
        return None
    if not wrapper.had_forward:
        return "never_called"
    return "no_forward" if wrapper.forward_reduced is None else "no_sync"


def _watch(module: Any) -> None:
    kind = module.DistributedDataParallel
    # torch.compile may trace forward itself, but then returns before it comes to this method.
    in_each_forward = "_check_sync_bufs_pre_fwd"
    observe(kind, in_each_forward if hasattr(kind, in_each_forward) else "forward", before=_forward)


def install() -> None:
    when_imported("torch.nn.parallel.distributed", _watch)
    steps.observers.append(_after_step)
