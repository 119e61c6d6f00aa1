"""Records the names of the parameters that got no gradient, when DDP raises an error because of them."""

from __future__ import annotations

import re
from traceback import walk_tb
from typing import Any

from ... import ddp_registry, patch_table, process_failures
from ...event_log import emit
from ...protocol import UnusedParameters
from ...safe_introspection import named_parameters, wrapped_module

_DDP_ERROR = "Expected to have finished reduction"
_original_messages: dict[int, str] = {}  # by the id of the error


def _keep_original_message(_: Any, exception: BaseException) -> None:
    """Keep torch's message, with the parameters' indices, before Lightning 2 replaces it."""
    if _DDP_ERROR in str(exception):
        _original_messages[id(exception)] = str(exception)


def _report_unused_parameters(error: BaseException) -> None:
    message = _original_messages.pop(id(error), None) or str(error)
    if _DDP_ERROR not in message:
        return
    callers = [frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__)]
    indices = re.search(r"did not receive grad for rank \d+: ([\d ]+)", message)
    for info, ddp in ddp_registry.live_wrappers():
        if any(caller is ddp for caller in callers):
            if indices:
                names = [info.synchronised_names[int(index)] for index in indices[1].split()]
            else:
                parameters = named_parameters(wrapped_module(ddp)).items()
                names = [name for name, parameter in parameters if parameter.requires_grad and parameter.grad is None]
            emit(UnusedParameters(names, bool(ddp.find_unused_parameters)))


def install() -> None:
    process_failures.on_exception.add(_report_unused_parameters)
    for patch in patch_table.LIGHTNING_ON_EXCEPTION:
        patch.observe(before=_keep_original_message)
