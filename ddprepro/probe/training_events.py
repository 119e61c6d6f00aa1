"""Records that a process joined a group and stepped an optimizer."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from typing import Any, Callable

from . import stack_frames
from . import stack_snapshots
from . import torch_compile
from .event_log import emit
from .patching import notify, notify_all, observe, when_imported
from .protocol import RECORDING_VARIABLE, ProcessGroupInitialized
from .topics import Topic

TOPIC = Topic.TRAINING_EVENTS
before_step_observers: list[Callable[[Any], None]] = []
step_observers: list[Callable[[Any, int], None]] = []
_steps = 0
_is_nested: dict[int, bool] = {}  # by the optimizer's id


class _BeforeSteps:
    are_wanted = True  # a flag, since to add and remove the hook would make torch.compile start again


before_steps = _BeforeSteps()


def _agree_on_a_job_name(c10d: Any) -> str | None:
    """So that recordings from its nodes can be told from another run's. The first rank to propose a name wins."""
    may_have_other_nodes = os.environ.get("LOCAL_WORLD_SIZE", "1") != str(c10d.get_world_size())
    if os.environ.get(RECORDING_VARIABLE) and may_have_other_nodes:
        with contextlib.suppress(AttributeError, RuntimeError):  # not every store can do this
            return str(c10d._get_default_store().compare_set("ddprepro/job", "", os.urandom(8).hex()).decode())
    return None


def _backend(c10d: Any) -> str:
    """torch calls it undefined where the program named none, and then chooses one for each kind of device."""
    named = str(c10d.get_backend())
    if named != "undefined" or not hasattr(c10d, "get_backend_config"):
        return named
    return ",".join(sorted({pair.rpartition(":")[2] for pair in str(c10d.get_backend_config()).split(",")}))


def _joined(*_: Any, **__: Any) -> None:
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    emit(ProcessGroupInitialized(c10d.get_rank(), c10d.get_world_size(), _backend(c10d), _agree_on_a_job_name(c10d)))
    stack_snapshots.start_sampling(c10d.get_rank(), c10d.get_world_size())


def _is_inner_step() -> bool:
    """ZeroRedundancyOptimizer and its like step another optimizer inside their own step."""
    codes = (frame.f_code for frame in stack_frames.enclosing(sys._getframe()))
    return sum(code.co_name == "wrapper" and code.co_filename.endswith("optim/optimizer.py") for code in codes) > 1


def _stepping(optimizer: Any, *_: Any, **__: Any) -> None:
    if before_steps.are_wanted and not (_is_nested.get(id(optimizer), True) and _is_inner_step()):
        notify(notify_all, before_step_observers, optimizer)


def _stepped(optimizer: Any, *_: Any) -> None:
    global _steps
    # Walking the stack is most of what a step costs us. An inner step ends first, so one look settles it.
    key = id(optimizer)
    if key not in _is_nested:
        _is_nested[key] = _is_inner_step()
        weakref.finalize(optimizer, _is_nested.pop, key).atexit = False
    if _is_nested[key] and _is_inner_step():
        return
    _steps += 1
    notify_all(step_observers, optimizer, _steps)


def steps_taken() -> int:
    return _steps


def _watch_optimizers(module: Any) -> None:
    if hasattr(module, "register_optimizer_step_post_hook"):
        if before_step_observers:
            module.register_optimizer_step_pre_hook(torch_compile.step_hook(_stepping, is_after_step=False))
        after_step = functools.partial(notify, _stepped)
        module.register_optimizer_step_post_hook(torch_compile.step_hook(after_step, is_after_step=True))
        return

    # Before torch 2.0 there is no hook, so each optimizer class is watched when it is first used.
    def watch_class(_: None, optimizer: Any, *__: Any, **___: Any) -> None:
        kind = type(optimizer)
        if not getattr(kind.step, "ddprepro_watched", False):
            observe(kind, "step", before=_stepping, after=lambda _, optimizer, *__, **___: _stepped(optimizer))
            kind.step.ddprepro_watched = True

    observe(module.Optimizer, "__init__", after=watch_class)


def _forget_steps() -> None:
    global _steps
    _steps = 0


def install() -> None:
    os.register_at_fork(after_in_child=_forget_steps)
    when_imported("torch.distributed.distributed_c10d", lambda m: observe(m, "init_process_group", after=_joined))
    when_imported("torch.optim.optimizer", _watch_optimizers)
