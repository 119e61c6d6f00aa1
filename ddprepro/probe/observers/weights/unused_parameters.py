"""The names of the parameters that got no gradient, when DDP raises because of them."""

from __future__ import annotations

import re
from traceback import walk_tb
from typing import Any

from ... import ddp_registry, process_failures, safe_introspection
from ...event_log import emit
from ...patching import observe, when_imported
from ...protocol import UnusedParameters
from ...topics import Topic

TOPIC = Topic.UNUSED_PARAMETERS
_ERROR = "Expected to have finished reduction"
_torchs_text: dict[int, str] = {}  # by the id of the error


def _keep_text(_: Any, exception: BaseException) -> None:
    if _ERROR in str(exception):
        _torchs_text[id(exception)] = str(exception)


def _name_unused(error: BaseException) -> None:
    text = _torchs_text.pop(id(error), None) or str(error)
    if _ERROR not in text:
        return
    callers = [frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__)]
    listed = re.search(r"did not receive grad for rank \d+: ([\d ]+)", text)
    for wrapper, ddp in ddp_registry.living():
        if any(caller is ddp for caller in callers):
            if listed:
                names = [wrapper.synchronised[int(index)] for index in listed[1].split()]
            else:
                named = safe_introspection.named_parameters(safe_introspection.wrapped_module(ddp)).items()
                names = [name for name, p in named if p.requires_grad and p.grad is None]
            emit(UnusedParameters(names, bool(ddp.find_unused_parameters)))


def _watch_lightning(module: Any) -> None:
    # Lightning 2 replaces torch's text, and with it the parameters' numbers.
    if hasattr(module.DDPStrategy, "on_exception"):
        observe(module.DDPStrategy, "on_exception", before=_keep_text)


def install() -> None:
    process_failures.exception_observers.append(_name_unused)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.strategies.ddp", _watch_lightning)
