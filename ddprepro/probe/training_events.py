"""Records that a process initialized its process group, and tells the observers of each optimizer step."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from typing import Any, Callable

from . import hide_from_compile, patch_table, stack_frames, stack_snapshots
from .callbacks import Callbacks, report_error
from .event_log import emit
from .probe_state import probe_state
from .protocol import RECORDING_VARIABLE, ProcessGroupInitialized
from .safe_introspection import identity
from .wrapping import CallCallbacks, when_imported, wrap


class _State:
    steps = 0
    ignores_steps = False  # The optimizer's steps are not training steps, or are only parts of one.
    needs_before_step = True  # It is a flag, because to add and remove the hook would make torch.compile recompile.


state = probe_state.section(_State)
before_step: Callbacks[Callable[[Any], None]] = Callbacks()  # given the optimizer
after_step: Callbacks[Callable[[Any, int], None]] = Callbacks()  # given the optimizer and the number of steps
_may_be_nested: dict[int, bool] = {}  # by the optimizer's identity


def _agree_on_job_name(c10d: Any) -> str | None:
    """Return a name that is the same on all nodes, so that their recordings can be told from those of another job."""
    may_have_other_nodes = os.environ.get("LOCAL_WORLD_SIZE", "1") != str(c10d.get_world_size())
    if os.environ.get(RECORDING_VARIABLE) and may_have_other_nodes:
        with contextlib.suppress(AttributeError, RuntimeError):  # Not every store has compare_set.
            return str(c10d._get_default_store().compare_set("ddprepro/job", "", os.urandom(8).hex()).decode())
    return None


def _backend_name(c10d: Any) -> str:
    """Return the backend. If the job named none, torch says "undefined" and chooses one for each type of device."""
    name = str(c10d.get_backend())
    if name != "undefined" or not hasattr(c10d, "get_backend_config"):
        return name
    return ",".join(sorted({pair.rpartition(":")[2] for pair in str(c10d.get_backend_config()).split(",")}))


def _after_init_process_group(*_: Any, **__: Any) -> None:
    c10d = sys.modules[patch_table.C10D]
    emit(ProcessGroupInitialized(c10d.get_rank(), c10d.get_world_size(), _backend_name(c10d), _agree_on_job_name(c10d)))
    stack_snapshots.start(c10d.get_rank(), c10d.get_world_size())


def _is_inside_another_step() -> bool:
    """Return True for a step that runs inside another optimizer's step, as under ZeroRedundancyOptimizer."""
    codes = (frame.f_code for frame in stack_frames.walk_stack(sys._getframe()))
    return sum(code.co_name == "wrapper" and code.co_filename.endswith("optim/optimizer.py") for code in codes) > 1


def _before_step(optimizer: Any, *_: Any, **__: Any) -> None:
    if (
        state.needs_before_step
        and not state.ignores_steps
        and not (_may_be_nested.get(identity(optimizer), True) and _is_inside_another_step())
    ):
        before_step.notify_safely(optimizer)


def ignore_steps(*_: Any, **__: Any) -> None:
    state.ignores_steps = True


def observe_steps(*_: Any, **__: Any) -> None:
    state.ignores_steps = False


def _is_nested(optimizer: Any) -> bool:
    # Walking the stack would be most of the cost of a step, so an optimizer whose first step is not nested is trusted.
    key, is_nested = identity(optimizer), _is_inside_another_step()
    if key not in _may_be_nested:
        _may_be_nested[key] = is_nested
        weakref.finalize(optimizer, _may_be_nested.pop, key).atexit = False
    return is_nested


def count_step(optimizer: Any) -> None:
    """Tell the observers of a step that has ended. The job's code calls this, so no error may leave it."""
    try:
        if state.ignores_steps or (_may_be_nested.get(identity(optimizer), True) and _is_nested(optimizer)):
            return
        state.steps += 1
        after_step.notify_safely(optimizer, state.steps)
    except Exception as error:
        report_error(count_step, error)


def _wrap_step_method(_: None, optimizer: Any, *__: Any, **___: Any) -> None:
    """Wrap `step` of an optimizer's class when its first instance is created. Before 2.0, torch has no step hooks."""
    optimizer_class = type(optimizer)
    if not getattr(optimizer_class.step, "ddprepro_wrapped", False):
        callbacks = CallCallbacks(_before_step, lambda _, optimizer, *__, **___: count_step(optimizer))
        optimizer_class.step = wrap(optimizer_class.step, callbacks)
        optimizer_class.step.ddprepro_wrapped = True


def _register_step_hooks(_: Any) -> None:
    register_pre_hook, register_post_hook = patch_table.STEP_PRE_HOOK.get(), patch_table.STEP_POST_HOOK.get()
    if register_post_hook:
        register_pre_hook(hide_from_compile.step_hook(_before_step, is_after_step=False))
        register_post_hook(hide_from_compile.step_hook(count_step, is_after_step=True))
    else:
        patch_table.OPTIMIZER_INIT.observe(after=_wrap_step_method)


def install() -> None:
    patch_table.INIT_PROCESS_GROUP.observe(after=_after_init_process_group)
    # torch's get_state_dict creates an optimizer's state by taking a step with zero gradients.
    patch_table.INIT_OPTIMIZER_STATE.observe(ignore_steps, observe_steps, failed=observe_steps)
    for symbol in (patch_table.STEP_PRE_HOOK, patch_table.STEP_POST_HOOK, patch_table.STEP_WRAPPER):
        symbol.require(__name__)
    when_imported(patch_table.STEP_POST_HOOK.module, _register_step_hooks)
