"""Pauses the garbage collector while torch is imported, in the warm server and in the processes that it starts.

An import makes little garbage, but collections during the import and at exit are about a third of its cost.
"""

from __future__ import annotations

import gc
from typing import Any

from .wrapping import around_import

VARIABLE = "DDPREPRO_QUICK_IMPORTS"
_was_collecting: list[bool] = []  # one entry for each import in progress


def _pause(*_: Any) -> None:
    _was_collecting.append(gc.isenabled())
    gc.disable()


def _resume(*_: Any) -> None:
    if _was_collecting.pop():
        gc.freeze()  # This also keeps a forked child from copying the whole heap at its first collection.
        gc.enable()


def install(modules: list[str]) -> None:
    for name in modules:
        around_import(name, before=_pause, after=_resume, failed=_resume)
