"""Finds training steps that run after an evaluation, while dropout or BatchNorm layers are still in eval mode."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Iterator

from ... import patch_table, stack_frames, training_events
from ...event_log import log_measurement
from ...probe_state import probe_state
from ...protocol import Frame, TrainedInEvalMode
from ...safe_introspection import attributes, is_instance, named_modules, named_parameters, optimizer_parameters
from ..training import checked_steps, ddp_forward, trained_models
from ..training.object_origins import ObjectMap
from ..training.trained_models import TrainedModel

_MAX_NAMES = 16
_MAX_MODULES = 64


class _EvalCall:
    """The latest call that put a module in eval mode."""

    def __init__(self, module: Any, steps: int, is_evaluation: bool) -> None:
        self.module, self.steps = weakref.ref(module), steps
        self.position: Frame | None = stack_frames.user_frame()
        self.is_evaluation = is_evaluation  # Otherwise the module may have been meant for eval mode from the start.
        self.has_training_forward = False  # A forward pass with gradients has followed the call.


_calls: dict[int, _EvalCall] = probe_state.container(dict)  # by the id of the module
_was_in_train_mode: ObjectMap[bool] = ObjectMap()  # by a model's root module, at its previous checked step
_is_reported: ObjectMap[bool] = ObjectMap()  # by model


def _depends_on_mode(module: Any) -> bool:
    values = attributes(module)
    if is_instance(module, patch_table.DROPOUT_BASE.get()):
        return type(values.get("p")) is float and values["p"] > 0
    return is_instance(module, patch_table.NORM_BASE.get()) and values.get("track_running_stats") is True


def _is_training(module: Any) -> bool:
    return attributes(module).get("training") is not False


def _trained_parameter_ids(model: TrainedModel, optimizer: Any) -> set[int]:
    """Return the ids of the optimizer's parameters, or of the model's if the optimizer holds copies of them."""
    parameters = optimizer_parameters(optimizer)
    if model.has_shard_copies or model.model_id.kind == "deepspeed":
        parameters = [each for root in model.root_modules().values() for each in named_parameters(root).values()]
    return {id(parameter) for parameter in parameters if parameter.requires_grad}


def _layers_in_eval_mode(root: Any, trained_ids: set[int]) -> Iterator[str]:
    """Yield the layers that are in eval mode together with their parent, apart from those in a frozen part."""
    modules = dict(named_modules(root))
    for name, layer in modules.items():
        parent = modules[name.rpartition(".")[0]]
        if not _depends_on_mode(layer) or _is_training(layer) or _is_training(parent):
            continue
        owner = name  # Dropout has no parameters, so the nearest module around it decides.
        while owner and not named_parameters(modules[owner]):
            owner = owner.rpartition(".")[0]
        if not trained_ids.isdisjoint(map(id, named_parameters(modules[owner]).values())):
            yield f"{name} ({type(layer).__name__})"


def _find_unseen_calls(model: TrainedModel) -> None:
    """Note a model that has left train mode without `Module.eval`, as with `train(False)`."""
    for root in model.root_modules().values():
        if _was_in_train_mode.replace(root, _is_training(root)) and not _is_training(root):
            seen = (call.module() for call in list(_calls.values()) if call.module() is not None)
            if not any(module is root for outer in seen for _, module in named_modules(outer)):
                _calls[id(root)] = _EvalCall(root, training_events.state.steps - 1, is_evaluation=True)


def _after_checked_step(model: TrainedModel, optimizer: Any) -> None:
    _find_unseen_calls(model)
    if _is_reported.get(model) or not _calls:
        return
    trained_ids = _trained_parameter_ids(model, optimizer)
    for call in reversed(list(_calls.values())):
        module = call.module()
        layers = list(_layers_in_eval_mode(module, trained_ids)) if module is not None and call.is_evaluation else []
        if layers and call.steps + 1 == training_events.state.steps and not call.has_training_forward:
            model.request_check("eval mode")  # The call may have come after this step's forward pass.
            return
        if layers:
            log_measurement(
                TrainedInEvalMode(model.model_id, model.steps, layers[:_MAX_NAMES], len(layers), call.position)
            )
            _is_reported.set(model, True)
            return


def _before_eval(module: Any) -> None:
    if _depends_on_mode(module):
        return
    earlier, steps = _calls.pop(id(module), None), training_events.state.steps
    is_evaluation = bool(earlier and earlier.module() is module and earlier.is_evaluation)
    is_evaluation |= (steps > 0 and _is_training(module)) or not sys.modules["torch"].is_grad_enabled()
    if len(_calls) == _MAX_MODULES:
        del _calls[next(iter(_calls))]
    _calls[id(module)] = _EvalCall(module, steps, is_evaluation)
    for model in trained_models.live_models():
        model.request_check("eval")


def _on_evaluation() -> None:
    if _calls:
        next(reversed(_calls.values())).is_evaluation = True


def _on_inputs(*_: Any) -> None:
    for call in list(_calls.values()):
        call.has_training_forward = True


def install() -> None:
    patch_table.DROPOUT_BASE.require(__name__)
    patch_table.NORM_BASE.require(__name__)
    patch_table.MODULE_EVAL.observe(before=_before_eval)
    patch_table.DEEPSPEED_EVAL.observe(before=_before_eval)
    ddp_forward.on_evaluation.add(_on_evaluation)
    ddp_forward.on_inputs.add(_on_inputs)
    checked_steps.after_checked_step.add(_after_checked_step)
