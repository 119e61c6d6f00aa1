"""Whether a case's steps really train. Only `run` loads this: it reads every parameter at every step."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from . import comm_counters, ddp_registry, device_reads, training_events
from .checksums import has_data, sum_of_bits
from .event_log import publish
from .patching import observe, when_imported
from .protocol import Replica, TrainingVerification


@dataclass
class _Optimizer:
    """What has been seen of one optimizer's steps."""

    backwards_seen: int = 0
    exchanged_seen: int = 0
    gradients_used: Counter[int] = field(default_factory=Counter)  # by the id of each wrapped parameter
    had_gradient: bool = False
    moved: bool = False
    nan: bool = False
    sharded: bool = False
    reduced_by_hand: bool = False
    went_round_wrapper: bool = False


# The lists keep the records of optimizers and wrappers that have been freed.
_optimizers: list[_Optimizer] = []
_replicas: list[Replica] = []
_record_of: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
_replica_of: weakref.WeakKeyDictionary[Any, Replica] = weakref.WeakKeyDictionary()
_before: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def _is_sharded(parameter: Any) -> bool:
    """FSDP2's parameters are DTensors; the first FSDP marks its own."""
    return any(hasattr(parameter, mark) for mark in ("to_local", "_is_flat_param", "_fsdp_flattened"))


def _local(parameter: Any) -> Any:
    """This rank's values, whose sum cannot be a collective."""
    values = parameter.detach()
    return values.to_local() if hasattr(values, "to_local") else values.to_dense() if values.is_sparse else values


def _readable(tensors: list[Any]) -> list[Any]:
    return list(filter(has_data, map(_local, tensors)))


def _checksums(parameters: list[Any]) -> list[int]:
    return [value for (value,) in device_reads.read_at_once(list(map(sum_of_bits, _readable(parameters))))]


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _size(parameters: list[Any]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _wrapped_ids() -> set[int]:
    return {number for wrapper, _ in ddp_registry.living() for number in wrapper.parameter_ids}


def _replicated(optimizer: Any) -> list[tuple[Replica, int]]:
    """The record and the present checksum of each DDP in this step, and of the step's parameters outside any."""
    models = []
    for wrapper, ddp in ddp_registry.stepped_by(optimizer):
        ignored = getattr(ddp, "parameters_to_ignore", ())
        models.append((ddp, wrapper.group, [p for name, p in ddp.module.named_parameters() if name not in ignored]))
    groups = {tuple(wrapper.group) for wrapper, _ in ddp_registry.living()} or {()}
    if len(groups) == 1:  # or else there is no telling which ranks should agree
        wrapped = _wrapped_ids()
        models.append((optimizer, list(groups.pop()), [p for p in _parameters(optimizer) if id(p) not in wrapped]))
    found = []
    for owner, group, parameters in models:
        if parameters and not any(map(_is_sharded, parameters)):
            if owner not in _replica_of:
                _replica_of[owner] = Replica(group, _size(parameters))
                _replicas.append(_replica_of[owner])
            _replica_of[owner].may_differ |= owner is optimizer and comm_counters.seen.partitioned
            found.append((_replica_of[owner], hash(tuple(_checksums(parameters)))))
    return found


def _before_step(optimizer: Any) -> None:
    if device_reads.is_capturing():
        return
    _before[optimizer] = _checksums(_parameters(optimizer))
    if optimizer in _record_of:
        between_steps = comm_counters.seen.exchanged_by_last_backward - _record_of[optimizer].exchanged_seen
        for replica, now in _replicated(optimizer):  # local SGD averages the weights now and then
            replica.may_differ |= replica.steps > 0 and now != replica.checksum and between_steps >= replica.size


def _note_gradients(record: _Optimizer, trained: list[Any]) -> None:
    isnan = sys.modules["torch"].isnan
    gradients = _readable([parameter.grad for parameter in trained])
    record.sharded |= any(map(_is_sharded, trained))  # and then this rank's share may be empty
    record.had_gradient = record.had_gradient or record.sharded or any((one != 0).any() for one in gradients)
    record.nan = any(isnan(values).any() for values in _readable(trained))
    record.reduced_by_hand |= comm_counters.seen.exchanged - record.exchanged_seen >= _size(trained)
    record.gradients_used.update(_wrapped_ids().intersection(map(id, trained)))
    # DDP reduces a gradient once for each forward of its own.
    record.went_round_wrapper |= bool(record.gradients_used - comm_counters.seen.reducing_forwards)


def _after_step(optimizer: Any, steps: int) -> None:
    publish("steps", steps)
    if device_reads.is_capturing():
        return
    if optimizer not in _record_of:
        _record_of[optimizer] = _Optimizer()
        _optimizers.append(_record_of[optimizer])
    record, parameters = _record_of[optimizer], _parameters(optimizer)
    record.moved |= _checksums(parameters) != _before[optimizer]
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    if trained and record.backwards_seen < comm_counters.seen.backwards:
        _note_gradients(record, trained)
    record.backwards_seen, record.exchanged_seen = comm_counters.seen.backwards, comm_counters.seen.exchanged
    for replica, now in _replicated(optimizer):
        replica.steps, replica.checksum = replica.steps + 1, now
    _publish()


def _publish() -> None:
    shared_at_all = comm_counters.seen.reducing_forwards or any(
        one.sharded or one.reduced_by_hand for one in _optimizers
    )
    went_round = any(one.went_round_wrapper and not one.reduced_by_hand for one in _optimizers)
    facts = TrainingVerification(
        without_gradients=not all(one.had_gradient for one in _optimizers),
        unmoved=not any(one.moved for one in _optimizers),
        nan=any(one.nan for one in _optimizers),
        unshared=went_round or not shared_at_all,
        replicas=_replicas,
    )
    publish("learning", facts)


def _forget_unwrapped_steps(*_: Any, **__: Any) -> None:
    """A first DDP copies rank 0's weights over whatever each rank had trained alone."""
    if not comm_counters.seen.reducing_forwards:
        _replicas.clear()
        _replica_of.clear()


def install() -> None:
    comm_counters.install()
    training_events.before_step_observers.append(_before_step)
    training_events.step_observers.append(_after_step)
    when_imported(
        "torch.nn.parallel.distributed",
        lambda module: observe(module.DistributedDataParallel, "__init__", after=_forget_unwrapped_steps),
    )
