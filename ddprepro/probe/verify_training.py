"""Verifies that a case's optimizer steps really train. Only `run` uses this, since it reads every parameter."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from . import ddp_registry, device_reads, gradient_sync_counters, training_events
from .checksums import has_data, sum_of_bits
from .event_log import publish
from .gradient_sync_counters import counters
from .probe_state import probe_state
from .protocol import Replica, TrainingVerification


@dataclass
class _OptimizerRecord:
    """What the probe has seen of one optimizer's steps."""

    backward_passes: int = 0  # This and `values_sent` are the counters at the optimizer's last step.
    values_sent: int = 0
    gradients_used: Counter[int] = field(default_factory=Counter)  # by the id of each parameter in a DDP
    had_gradient: bool = False
    changed_weights: bool = False
    has_nan: bool = False
    is_sharded: bool = False
    reduced_manually: bool = False
    bypassed_ddp: bool = False


# The two lists also keep the records of optimizers and wrappers that have been freed.
_records: list[_OptimizerRecord] = probe_state.container(list)
_replicas: list[Replica] = probe_state.container(list)
_record_of: WeakKeyDictionary[Any, _OptimizerRecord] = probe_state.container(WeakKeyDictionary)
_replica_of: WeakKeyDictionary[Any, Replica] = probe_state.container(WeakKeyDictionary)
_checksums_before_step: WeakKeyDictionary[Any, list[int]] = probe_state.container(WeakKeyDictionary)


def _is_sharded(parameter: Any) -> bool:
    """Return True for a DTensor, as FSDP2 uses, or for a parameter that FSDP1 has marked."""
    return any(hasattr(parameter, mark) for mark in ("to_local", "_is_flat_param", "_fsdp_flattened"))


def _local_values(tensor: Any) -> Any:
    """Return this rank's values as a dense tensor, so that an operation on them cannot issue a collective."""
    values = tensor.detach()
    if hasattr(values, "to_local"):
        return values.to_local()
    return values.to_dense() if values.is_sparse else values


def _readable(tensors: list[Any]) -> list[Any]:
    return list(filter(has_data, map(_local_values, tensors)))


def _checksums(parameters: list[Any]) -> list[int]:
    return [value for (value,) in device_reads.read_together(list(map(sum_of_bits, _readable(parameters))))]


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _numel(parameters: list[Any]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _ddp_parameter_ids() -> set[int]:
    return {key for info, _ in ddp_registry.live_wrappers() for key in info.parameter_ids}


def _replica_checksums(optimizer: Any) -> list[tuple[Replica, int]]:
    """Return the record and the current checksum of each DDP in this step, and of the step's unwrapped parameters."""
    models = []
    for info, ddp in ddp_registry.trained_by(optimizer):
        ignored = getattr(ddp, "parameters_to_ignore", ())
        models.append((ddp, info.ranks, [p for name, p in ddp.module.named_parameters() if name not in ignored]))
    groups = {tuple(info.ranks) for info, _ in ddp_registry.live_wrappers()} or {()}
    if len(groups) == 1:  # With several process groups, it is not known which ranks should agree.
        wrapped = _ddp_parameter_ids()
        models.append((optimizer, list(groups.pop()), [p for p in _parameters(optimizer) if id(p) not in wrapped]))
    checksums = []
    for owner, ranks, parameters in models:
        if parameters and not any(map(_is_sharded, parameters)):
            if owner not in _replica_of:
                _replica_of[owner] = Replica(ranks, _numel(parameters))
                _replicas.append(_replica_of[owner])
            _replica_of[owner].may_differ |= owner is optimizer and counters.moves_tensors
            checksums.append((_replica_of[owner], hash(tuple(_checksums(parameters)))))
    return checksums


def _before_step(optimizer: Any) -> None:
    if device_reads.is_capturing():
        return
    _checksums_before_step[optimizer] = _checksums(_parameters(optimizer))
    if optimizer in _record_of:
        sent = counters.values_sent_before_last_backward - _record_of[optimizer].values_sent
        for replica, checksum in _replica_checksums(optimizer):  # Local SGD averages the weights between steps.
            replica.may_differ |= replica.steps > 0 and checksum != replica.checksum and sent >= replica.size


def _record_gradients(record: _OptimizerRecord, trained: list[Any]) -> None:
    gradients = _readable([parameter.grad for parameter in trained])
    record.is_sharded |= any(map(_is_sharded, trained))  # This rank's FSDP shard may then be empty.
    record.had_gradient = record.had_gradient or record.is_sharded or any((grad != 0).any() for grad in gradients)
    record.has_nan = any(sys.modules["torch"].isnan(values).any() for values in _readable(trained))
    record.reduced_manually |= counters.values_sent - record.values_sent >= _numel(trained)
    record.gradients_used.update(_ddp_parameter_ids().intersection(map(id, trained)))
    # DDP reduces a gradient once for each of its own forward passes.
    record.bypassed_ddp |= bool(record.gradients_used - counters.reducing_forwards)


def _after_step(optimizer: Any, steps: int) -> None:
    publish("steps", steps)
    if device_reads.is_capturing():
        return
    if optimizer not in _record_of:
        _record_of[optimizer] = _OptimizerRecord()
        _records.append(_record_of[optimizer])
    record, parameters = _record_of[optimizer], _parameters(optimizer)
    record.changed_weights |= _checksums(parameters) != _checksums_before_step[optimizer]
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    if trained and record.backward_passes < counters.backward_passes:
        _record_gradients(record, trained)
    record.backward_passes, record.values_sent = counters.backward_passes, counters.values_sent
    for replica, checksum in _replica_checksums(optimizer):
        replica.steps += 1
        replica.checksum = checksum
    publish("learning", _summarise(_records))


def _summarise(records: list[_OptimizerRecord]) -> TrainingVerification:
    is_reduced = counters.reducing_forwards or any(record.is_sharded or record.reduced_manually for record in records)
    return TrainingVerification(
        without_gradients=not all(record.had_gradient for record in records),
        unmoved=not any(record.changed_weights for record in records),
        nan=any(record.has_nan for record in records),
        unshared=not is_reduced or any(record.bypassed_ddp and not record.reduced_manually for record in records),
        replicas=_replicas,
    )


def _forget_steps_before_ddp(_: ddp_registry.DdpInfo) -> None:
    """Forget what each rank trained alone, because the first DDP copies rank 0's weights over it."""
    if not counters.reducing_forwards:
        _replicas.clear()
        _replica_of.clear()


def install() -> None:
    gradient_sync_counters.install()
    training_events.before_step.add(_before_step)
    training_events.after_step.add(_after_step)
    ddp_registry.on_ddp_created.add(_forget_steps_before_ddp)
