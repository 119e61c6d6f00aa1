"""Checksums and a few values of the parameters after a step, for the harness to compare."""

from __future__ import annotations

import base64
import struct
import sys
import weakref
import zlib
from typing import Any

from .. import frames, wrappers
from ..checksums import sum_of_bits
from ..events import emit, measure, publish, stamped
from ..protocol import Layout, NotChecked, Unreduced, Weights, values_kept
from . import forwards, readings, steps

_LARGEST_PRIME_IN_32_BITS = 2**32 - 5
_said: set[str] = set()
_logged_layouts: set[int] = set()
# Two for each wrapper, since a rank may be one sample ahead of its peers when the job ends.
_latest: weakref.WeakKeyDictionary[wrappers.Wrapper, list[object]] = weakref.WeakKeyDictionary()


def _why_ranks_may_differ(ddp: Any) -> str | None:
    if getattr(getattr(ddp, "_join_config", None), "enable", False):
        return "join() lets ranks take different numbers of steps"
    if any("post_localSGD" in getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ())):
        return "local SGD lets ranks differ"
    return None


def _log_layout(wrapper: wrappers.Wrapper, parameters: dict[str, Any]) -> Layout | None:
    """The names are logged once. None if there was no room."""
    late = sorted({name for name, p in parameters.items() if p.requires_grad} - set(wrapper.synchronised))
    names, late_names, sizes = "\n".join(parameters), "\n".join(late), [p.numel() for p in parameters.values()]
    layout = Layout(zlib.crc32(repr((names, late_names, sizes)).encode()), names, late_names, sizes)
    if layout.number in _logged_layouts or measure(layout):
        _logged_layouts.add(layout.number)
        return layout
    return None


def _sum_and_values(parameter: Any, count: int) -> Any:
    """The bits of floats, left on the parameter's device: its sum, then `count` evenly spaced values."""
    torch, values = sys.modules["torch"], parameter.detach()
    is_old = torch.__version__.startswith(("1.6.", "1.7."))  # no view of another dtype
    if is_old or not values.is_floating_point() or values.element_size() == 1:
        return torch.zeros(1 + count, dtype=torch.int32, device=values.device)
    floats = values.sum(dtype=torch.float32 if values.element_size() == 2 else None).reshape(1).float()
    if count:
        places = torch.arange(count, device=values.device) * (values.numel() // count)
        floats = torch.cat([floats, values.take(places).float()])
    return floats.view(torch.int32)


def _packed(code: str, numbers: list[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(numbers)}{code}", *numbers)).decode()


def _store(wrapper: wrappers.Wrapper, weights: Weights) -> None:
    # Of the samples between the doublings' own, and of those that a full log refuses, only the latest are kept.
    if weights.step % steps.stride_at(weights.step) or not measure(weights):
        _latest[wrapper] = [*_latest.get(wrapper, [])[-1:], stamped(weights)]
        publish("latest", [line for lines in _latest.values() for line in lines])


def _request(wrapper: wrappers.Wrapper, ddp: Any, parameters: list[Any], layout: Layout) -> None:
    step, position, why = wrapper.steps, frames.user_position(), forwards.why_unreduced(wrapper, ddp)
    gradients = [p.grad for p in parameters if p.grad is not None and not p.grad.is_sparse] if why else []

    def receive(answers: list[list[int]]) -> None:
        count = len(parameters)
        checksums, floats, of_gradients = answers[:count], answers[count : 2 * count], answers[2 * count :]
        weights = Weights(
            wrapper.identity,
            step,
            layout.number,
            checksums=_packed("I", [checksum % _LARGEST_PRIME_IN_32_BITS for (checksum,) in checksums]),
            sums=_packed("i", [own[0] for own in floats]),
            values=_packed("i", [value for own in floats for value in own[1:]]),
            position=position,
            built_at=wrapper.position,
            unreduced=Unreduced(why, zlib.crc32(repr(of_gradients).encode())) if why and of_gradients else None,
        )
        _store(wrapper, weights)

    floats = map(_sum_and_values, parameters, values_kept(layout.sizes))
    readings.request(wrapper, [*map(sum_of_bits, parameters), *floats, *map(sum_of_bits, gradients)], receive)


def _sample(wrapper: wrappers.Wrapper, ddp: Any) -> None:
    reason = _why_ranks_may_differ(ddp)
    if reason:
        if reason not in _said:
            _said.add(reason)
            emit(NotChecked("parameters", reason))
        return
    ignored = getattr(ddp, "parameters_to_ignore", ())
    # A sharded parameter is a tensor subclass, whose sum could be a collective.
    plain = {
        name: parameter
        for name, parameter in ddp.module.named_parameters()
        if name not in ignored and type(parameter).__name__ == "Parameter"
    }
    layout = _log_layout(wrapper, plain)
    if layout:
        _request(wrapper, ddp, list(plain.values()), layout)


def install() -> None:
    steps.sample_observers.append(_sample)
