"""What the optimizers train: a DDP's module, FSDP2's, and whatever lies outside both."""

from __future__ import annotations

import os
import sys
import weakref
import zlib
from typing import Any, Callable

from ... import ddp_registry, safe_introspection, stack_frames, training_events
from ...checksums import local_part
from ...event_log import emit_once, measure
from ...patching import observe, when_imported
from ...protocol import Frame, ModelId, NotChecked, ParametersRecreated, UnreducedReason
from ...topics import Topic
from . import object_origins
from . import unwrapped_parameters

TOPIC = Topic.TRAINED_MODELS
_C10D = "torch.distributed.distributed_c10d"
_MAX_LOOSE = 8
_MAX_EXTRA_SAMPLES = 4  # for each reason


class Reduction:
    """What `reductions` keeps of a DDP's forwards."""

    has_had_forward = False
    is_synchronising: bool | None = None  # at the latest; None if there was none since the step
    backwards_at_forward = 0
    switched_off_at: Frame | None = None
    why_not: UnreducedReason | None = None  # at the latest step


class Model:
    def __init__(self, identity: ModelId, position: Frame | None, owner: Any) -> None:
        """The owner is the wrapper, FSDP's root module, or the optimizer."""
        self.identity, self.position, self.owner = identity, position, weakref.ref(owner)
        self.steps, self.next_sample = 0, 1
        self.is_due = True  # its coming step is to be sampled
        self.forwarded_at = -1  # its steps at its latest forward with gradients
        self.reduction = Reduction()
        self.has_copies = False  # an optimizer trains copies of its shards
        self.rates = 0.0  # the sum of its learning rates
        self.wrapper: ddp_registry.Wrapper | None = None
        self.loose: unwrapped_parameters.Loose | None = None
        self._extra_samples: dict[str, int] = {}

    def ddp(self) -> Any | None:
        return self.owner() if self.identity.kind == "ddp" else None

    def parameters(self) -> dict[str, Any]:
        owner = self.owner()
        if owner is None:
            return {}
        if self.loose:
            trained = {id(one): one for group in safe_introspection.param_groups(owner) for one in group["params"]}
            return {name: trained[key] for key, name in self.loose.names.items() if key in trained}
        return safe_introspection.named_parameters(self.modules()[""])

    def modules(self) -> dict[str, Any]:
        """The outermost, by the prefix of their members' names."""
        owner = self.owner()
        if self.loose:
            return {name: one() for name, one in self.loose.modules.items() if one() is not None}
        return {} if owner is None else {"": safe_introspection.wrapped_module(owner) if self.wrapper else owner}

    def want_sample(self, reason: str) -> None:
        """Of the coming step, which is out of the ordinary."""
        taken = self._extra_samples.get(reason, 0)
        if taken < _MAX_EXTRA_SAMPLES and not self.is_due:
            self._extra_samples[reason], self.is_due = taken + 1, True
            training_events.before_steps.are_wanted = True


wrapped: dict[int, Model] = {}  # by the id of the owner, while it lives
_loose: dict[int, tuple[Model, dict[Model, int]]] = {}  # by number, with the other models' steps at its first
_renewed: set[int] = set()
_unstepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # optimizers
_by_optimizer: dict[int, list[Model]] = {}
_sharded_count = 0
sharded_forward_observers: list[Callable[[Model, Any], None]] = []


def living() -> list[Model]:
    return [*wrapped.values(), *(model for model, _ in _loose.values() if model.owner() is not None)]


def may_one_be_due() -> bool:
    """An optimizer that has not stepped yet may bring a model of its own."""
    return bool(_unstepped) or any(model.is_due for model in living())


def _forget(key: int) -> None:
    wrapped.pop(key, None)
    _by_optimizer.clear()


def _adopt(model: Model) -> Model:
    key = id(model.owner())
    wrapped[key] = model
    weakref.finalize(model.owner(), _forget, key).atexit = False
    _by_optimizer.clear()
    training_events.before_steps.are_wanted = True
    return model


def _built(wrapper: ddp_registry.Wrapper) -> None:
    _adopt(Model(wrapper.identity, wrapper.position, wrapper.reference())).wrapper = wrapper


def _adopt_sharded(state: Any, module: Any) -> Model | None:
    global _sharded_count
    c10d = sys.modules[_C10D]
    groups = [
        group
        for one in state._state_ctx.all_states
        for group in getattr(one, "_fsdp_param_groups", None) or filter(None, [one._fsdp_param_group])
    ]
    infos = [group.mesh_info for group in groups if hasattr(group.mesh_info, "shard_process_group")]
    if not infos:
        return None
    members = sorted(c10d.get_process_group_ranks(infos[0].shard_process_group))
    size = len(members) * getattr(infos[0], "replicate_mesh_size", 1)
    _sharded_count += 1
    identity = ModelId(-_sharded_count, c10d.get_rank(), [] if size == c10d.get_world_size() else members, size, "fsdp")
    return _adopt(Model(identity, stack_frames.user_position(), module))


def _sharded_forward(_: Any, state: Any, module: Any, args: Any, kwargs: Any) -> None:
    if state._is_root and sys.modules["torch"].is_grad_enabled():
        model = wrapped.get(id(module)) or _adopt_sharded(state, module)
        for observer in sharded_forward_observers if model else ():
            observer(wrapped[id(module)], (args, kwargs))


def _has_another_trained(earlier: Model, steps_then: dict[Model, int]) -> bool:
    """Return True if a model that is still in use has stepped since the earlier loose one took its first step."""
    if any(one.steps > steps_then.get(one, one.steps) for one in wrapped.values()):
        return True
    # An earlier optimizer that is alive may be one of a list, which were all made in one line.
    return earlier.owner() is None and any(one.loose and one.steps > steps_then.get(one, 0) for one in living())


def _loose_model(optimizer: Any, parameters: list[Any]) -> Model | None:
    """Ranks may have different optimizers, so the number comes from the line and the shapes, not from a count."""
    c10d, position = sys.modules.get(_C10D), object_origins.made_at(optimizer)
    if not (parameters and c10d and c10d.is_initialized()):
        return None
    place = position and (os.path.basename(position.file), position.line)
    number = zlib.crc32(repr((place, [list(parameter.shape) for parameter in parameters])).encode())
    while number in _loose:
        earlier, beside = _loose[number]
        if earlier.owner() is optimizer:
            return earlier
        if number not in _renewed and _has_another_trained(earlier, beside):
            _renewed.add(number)
            measure(ParametersRecreated(earlier.identity))
        if number in _renewed:
            return None
        number += 1
    if len(_loose) == _MAX_LOOSE:
        emit_once(NotChecked(Topic.PARAMETERS, f"outside a wrapper, those of the first {_MAX_LOOSE} optimizers only"))
        return None
    model = Model(ModelId(number, c10d.get_rank(), [], c10d.get_world_size(), "loose"), position, optimizer)
    model.loose = unwrapped_parameters.Loose(parameters)
    _loose[number] = model, {one: one.steps for one in living()}
    return model


def _has_shards_like(model: Model, tensors: list[Any]) -> bool:
    """An optimizer may train more precise copies of FSDP's shards, in their place."""
    shapes = {local_part(parameter).shape for parameter in model.parameters().values()}
    return model.identity.kind == "fsdp" and len(tensors) > 1 and shapes.issuperset(one.shape for one in tensors)


def trained_by(optimizer: Any) -> list[Model]:
    found = _by_optimizer.get(id(optimizer))
    if found is not None:
        return found
    _unstepped.pop(id(optimizer), None)
    trained = {
        id(parameter): parameter
        for group in safe_introspection.param_groups(optimizer)
        for parameter in group["params"]
    }
    if not trained:
        emit_once(
            NotChecked(Topic.PARAMETERS, "an optimizer has no param_groups that can be read without running its code")
        )
    held = [(model, set(map(id, model.parameters().values()))) for model in list(wrapped.values())]
    found = [model for model, ids in held if not ids.isdisjoint(trained)]
    outside = [one for key, one in trained.items() if not any(key in ids for _, ids in held)]
    copied = [] if found else [model for model, _ in held if _has_shards_like(model, outside)]
    for model in copied:
        model.has_copies = True
    rest = None if copied else _loose_model(optimizer, unwrapped_parameters.possible_replicas(outside, bool(held)))
    _by_optimizer[id(optimizer)] = found = [*found, rest] if rest else found + copied
    return found


def _making_optimizer(optimizer: Any, *_: Any, **__: Any) -> None:
    _by_optimizer.pop(id(optimizer), None)  # an id may be used again
    _unstepped[id(optimizer)] = optimizer
    training_events.before_steps.are_wanted = True
    object_origins.notes_on(optimizer).setdefault("made_at", stack_frames.user_position())


def _watch_optimizers(module: Any) -> None:
    observe(module.Optimizer, "add_param_group", before=_making_optimizer)
    observe(module.Optimizer, "__setstate__", before=_making_optimizer)


def _forget_all() -> None:
    for table in (wrapped, _loose, _by_optimizer):
        table.clear()


def install() -> None:
    os.register_at_fork(after_in_child=_forget_all)
    ddp_registry.new_observers.append(_built)
    when_imported("torch.optim.optimizer", _watch_optimizers)
    for package in ("fsdp._fully_shard", "_composable.fsdp"):  # it moved in torch 2.6
        when_imported(
            f"torch.distributed.{package}._fsdp_state",
            lambda m: observe(m.FSDPState, "_root_pre_forward", after=_sharded_forward),
        )
