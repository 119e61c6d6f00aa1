"""Whether DDP reduced the last gradients before a step, and if not, why."""

from __future__ import annotations

from typing import Any

from ... import ddp_registry, safe_introspection, stack_frames, torch_compile
from ...patching import observe, when_imported
from ...protocol import Frame, UnreducedReason
from ...topics import Topic
from .. import step_counters
from ..training import ddp_forward
from ..training import checked_steps
from ..training import trained_models

TOPIC = Topic.GRADIENT_SYNC
_no_sync_at: Frame | None = None


def _judge(own: trained_models.Reduction) -> UnreducedReason | None:
    if own.is_synchronising is None:
        return "no_forward" if own.has_had_forward else "never_called"
    if not own.is_synchronising:
        return "no_sync"
    backwards = step_counters.counts[step_counters.BACKWARDS]
    if backwards == own.backwards_at_forward:
        return "no_backward"
    if step_counters.now.last_reduction == backwards:
        return None
    return "second_backward" if step_counters.now.last_reduction > own.backwards_at_forward else "hooks_lost"


def position_of(own: trained_models.Reduction) -> Frame | None:
    if own.why_not == "no_sync":
        return own.switched_off_at
    backward = (
        step_counters.now.unreduced_at if own.why_not in ("never_called", "no_forward", "second_backward") else None
    )
    return stack_frames.describe([backward])[0] if backward else None


def note_unused(model: trained_models.Model, optimizer: Any) -> None:
    """At a sampled step. DDP holds a bucket back until each of its parameters has a gradient."""
    ddp, own = model.ddp(), model.reduction
    if ddp is None or own.why_not not in (None, "hooks_lost") or ddp.find_unused_parameters:
        return
    held = {id(one) for one in model.parameters().values() if one.requires_grad}
    lacking = [
        one.grad is None
        for group in safe_introspection.param_groups(optimizer)
        for one in group["params"]
        if id(one) in held
    ]
    if any(lacking) and not all(lacking) and not vars(ddp).get("static_graph"):
        own.why_not = "unused"


def is_plain_average(model: trained_models.Model) -> bool:
    """With a second wrapper, the collectives in a backward may have been that one's."""
    ddp = model.ddp()
    if ddp is None or len(trained_models.wrapped) > 1 or vars(ddp).get("_comm_hooks") or _is_unseen(ddp):
        return False
    return model.reduction.why_not is None


def _is_unseen(ddp: Any) -> bool:
    return bool(vars(ddp).get("_use_python_reducer") or vars(ddp).get("_delay_all_reduce_all_params"))


def _awaits_first_reduction(ddp: Any) -> bool:
    """torch sets the flag in the backward of a node that it puts on the tensors it finds in a static graph's output."""
    return bool(vars(ddp).get("static_graph")) and vars(ddp).get("_static_graph_delay_allreduce_enqueued") is False


def _switching_off(*_: Any) -> None:
    global _no_sync_at
    _no_sync_at = stack_frames.user_position()


def _forward(ddp: Any, model: trained_models.Model | None) -> None:
    if model:
        own = model.reduction
        own.has_had_forward, own.is_synchronising = True, ddp.require_backward_grad_sync
        own.backwards_at_forward = step_counters.counts[step_counters.BACKWARDS]
        if not own.is_synchronising:
            own.switched_off_at = _no_sync_at or stack_frames.user_position()


def _stepped(model: trained_models.Model, _: Any) -> None:
    if not model.wrapper or model.identity.size == 1:
        return
    own = model.reduction
    why_not = _judge(own)
    if why_not and _is_unseen(model.ddp()):
        why_not = None
    if why_not == "hooks_lost" and _awaits_first_reduction(model.ddp()):
        why_not = "output_unseen"
    if why_not and own.why_not is None:  # such as the last step of an epoch, after too few micro-batches
        model.want_sample("unreduced")
    own.why_not, own.is_synchronising = why_not, None


def _built(wrapper: ddp_registry.Wrapper) -> None:
    """With one rank there is nothing to reduce."""
    if wrapper.identity.size > 1 and _stepped not in checked_steps.observers:
        ddp_forward.training_observers.append(_forward)
        checked_steps.observers.insert(0, _stepped)


def _watch(module: Any) -> None:
    # A graph break in a `with` statement would leave the whole function uncompiled.
    observe(module.DistributedDataParallel, "no_sync", before=_switching_off, unless=torch_compile.is_tracing)


def install() -> None:
    when_imported("torch.nn.parallel.distributed", _watch)
    ddp_registry.new_observers.append(_built)
