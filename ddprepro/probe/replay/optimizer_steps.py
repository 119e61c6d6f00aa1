"""Records the weights, the optimizer's state and the gradients around each optimizer step, and stops at the last."""

from __future__ import annotations

import atexit
import dataclasses
import time
from typing import Any

from .. import patch_table, stack_frames, training_events
from ..event_log import emit
from ..probe_state import probe_state
from ..protocol import StepLimitReached
from ..safe_introspection import is_instance, optimizer_parameters
from . import checkpoints, first_weights, forward_passes, models, precision, random_draws, run_state, settings
from .formats import DONE_SUFFIX, PROGRESS_SUFFIX, Sketch, Step
from .replacing import argument, replace, with_argument
from .run_state import log, note, own_code, plan, torch
from .shards import as_part_of_whole, shard_of, sketch_shard

_WEIGHTS_TO_RECOGNISE_A_STEP = 4
_SECONDS_BEFORE_EXIT = 0.2


class _State:
    def __init__(self) -> None:
        self.parameters: dict[str, Any] = {}  # those of the optimizer that is taking a step
        self.micro_batches_before_step = 0
        self.is_clipping = False
        self.other_models: dict[str, models.Model] | None = None


_state = probe_state.section(_State)


def _sketch_all(tensors: dict[str, Any]) -> dict[str, list[Sketch]]:
    """Sketch tensors by name. The name of an optimizer's state has its key after a tab."""
    sketches = {}
    for name, tensor in tensors.items():
        shard = shard_of(tensor)
        parameter = name.partition("\t")[0]
        first_split, own_split = first_weights.state.splits.get(parameter), first_weights.own_split(parameter)
        if not shard:
            note("unreadable", name)
        elif not (first_split or own_split):
            sketches[name] = sketch_shard(shard)
        elif parameter == name or tensor.shape == _state.parameters[parameter].shape:  # Other state has no parts.
            sketches[name] = (
                sketch_shard(as_part_of_whole(shard, own_split)) if own_split else sketch_shard(shard, first_split)
            )
    return sketches


def _gradients(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}


def _record_gradients() -> None:
    gradients = _gradients(_state.parameters)
    run_state.state.step.tensors["gradients"] = _sketch_all(gradients)
    if gradients and (largest := shard_of(max(gradients.values(), key=lambda gradient: gradient.numel()))):
        precision.note_gradient(largest.local)


def _optimizer_state(optimizer: Any) -> dict[str, Any]:
    tensors = {}
    for name, parameter in _state.parameters.items():
        for key, value in getattr(optimizer, "state", {}).get(parameter, {}).items():
            if isinstance(value, (int, float, torch().Tensor)):
                tensors[f"{name}\t{key}"] = value if isinstance(value, torch().Tensor) else torch().tensor(float(value))
    return tensors


def _other_weights() -> dict[str, Any]:
    """Return the tensors that a checkpoint must restore, though this optimizer does not train them, as of an EMA."""
    if _state.other_models is None:
        modules = {name: value for name, value in models.user_variables() if is_instance(value, torch().nn.Module)}
        unknown = {
            name: models.unwrapped(module)
            for name, module in modules.items()
            if not models.find(models.unwrapped(module))
        }
        _state.other_models = {name: models.Model(module, name) for name, module in unknown.items()}
    trained = set(map(id, _state.parameters.values()))
    members = [member for model in (*models.state.models, *_state.other_models.values()) for member in model.tensors()]
    return {name: tensor for name, tensor, _ in members if id(tensor) not in trained and shard_of(tensor)}


def _register(optimizer: Any) -> None:
    run_state.state.has_started = True
    random_draws.check_other_generators()
    for name, parameter in models.register_trained(optimizer_parameters(optimizer)).items():
        first_weights.equalize(name, parameter, is_parameter=True)


def _after_add_param_group(_: None, optimizer: Any, *__: Any, **___: Any) -> None:
    with own_code():
        _register(optimizer)


def _before_step(optimizer: Any) -> None:
    with own_code():
        step = run_state.state.step
        _register(optimizer)
        for model in models.state.models if not step.micro_batches else ():  # The step's closure calls the model.
            first_weights.equalize_model(model)
        names = models.names_by_id()
        _state.parameters = {names[id(parameter)]: parameter for parameter in optimizer_parameters(optimizer)}
        _state.micro_batches_before_step = step.micro_batches
        step.is_on_cpu = all(parameter.device.type == "cpu" for parameter in _state.parameters.values())
        step.position = stack_frames.user_frame()
        step.tensors["weights"] = _sketch_all(_state.parameters)
        step.tensors["optimizer_state"] = _sketch_all(_optimizer_state(optimizer))
        if plan.tests_resume:
            step.tensors["other_weights"] = _sketch_all(_other_weights())
        _record_gradients()
        settings.before_step(optimizer, names)


def _drop_details(step: Step) -> None:
    step.is_detailed, step.outputs, step.call_positions, step.draws = False, {}, {}, []
    step.tensors = {"weights": dict(list(step.tensors.get("weights", {}).items())[-_WEIGHTS_TO_RECOGNISE_A_STEP:])}


def _after_step(optimizer: Any, _: int) -> None:
    training_events.state.needs_before_step = True
    with own_code():
        step = run_state.state.step
        steps = step.number - plan.first_step + 1
        if "weights" not in step.tensors:
            run_state.give_up("error", "the optimizer's step is inside a compiled graph, where it cannot be read")
        settings.after_step()
        if step.micro_batches > _state.micro_batches_before_step:  # The step has run a closure.
            _record_gradients()
        step.tensors["new_weights"] = _sketch_all(_state.parameters)
        forward_passes.finish_step()
        step.rank, step.world_size = run_state.rank_and_world_size()
        run_state.mark_rank(PROGRESS_SUFFIX)
        is_last = steps == plan.steps
        if plan.tests_resume and plan.is_first_run:
            is_detailed, is_last = checkpoints.after_step(steps)
            if not is_detailed:
                _drop_details(step)
        log(dataclasses.replace(step, tensors={}), step.tensors)
        run_state.state.step = Step(step.number + 1)
        random_draws.start_micro_batch()
    if is_last:
        emit(StepLimitReached())
        run_state.mark_rank(DONE_SUFFIX)
        run_state.block()


def _clip(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Record the gradients before they are clipped, because clipping hides a wrong scale."""
    if _state.is_clipping:
        return original(*args, **kwargs)
    given = argument(args, kwargs, 0, "parameters")
    parameters = [given] if isinstance(given, torch().Tensor) else list(given)
    args, kwargs = with_argument(args, kwargs, 0, "parameters", parameters)
    with own_code():
        step, names = run_state.state.step, models.names_by_id()
        step.clip_position = stack_frames.user_frame()
        gradients = _gradients({names[id(parameter)]: parameter for parameter in parameters if id(parameter) in names})
        step.tensors["unclipped_gradients"] = {**_sketch_all(gradients), **step.tensors.get("unclipped_gradients", {})}
    _state.is_clipping = True
    try:
        return original(*args, **kwargs)
    finally:
        _state.is_clipping = False


def _wait_before_exit() -> None:
    """Let gloo's threads release the last collective. If they do so while Python exits, the process aborts."""
    if _state.parameters:
        time.sleep(_SECONDS_BEFORE_EXIT)


def install() -> None:
    atexit.register(_wait_before_exit)
    patch_table.OPTIMIZER_ADD_PARAM_GROUP.observe(after=_after_add_param_group)
    for row in (patch_table.CLIP_FUNCTIONS, patch_table.CLIP_GRADS):
        replace(row, _clip)
    training_events.before_step.add(_before_step)
    training_events.after_step.add(_after_step)
