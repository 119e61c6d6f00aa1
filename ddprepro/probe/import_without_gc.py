"""Pauses the garbage collector while torch is imported, in a warm run's server and in its real child processes.

An import makes little garbage, yet collecting during it, and again at exit, is about a third of its cost.
"""

from __future__ import annotations

import gc
from typing import Any

from .patching import around_import

VARIABLE = "DDPREPRO_QUICK_IMPORTS"
_was_collecting: list[bool] = []  # one entry for each import in progress


def _pause(*_: Any) -> None:
    _was_collecting.append(gc.isenabled())
    gc.disable()


def _resume(*_: Any) -> None:
    if _was_collecting.pop():
        gc.freeze()  # which also spares a fork from copying the whole heap at its first collection
        gc.enable()


def install(modules: list[str]) -> None:
    for name in modules:
        around_import(name, before=_pause, after=_resume, failed=_resume)
