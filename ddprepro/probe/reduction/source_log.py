"""Logs the user's modules that a job runs, how its script was started, and the cells of its notebook."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

from .. import patch_table
from ..callbacks import call_safely
from ..event_log import append_json
from ..library_frames import is_library_file
from ..protocol import SOURCE_LOG_VARIABLE

_STARTED_VARIABLE = "DDPREPRO_SCRIPT_STARTED"  # A process that inherits it was started by the user's script.
_log_path = os.environ.get(SOURCE_LOG_VARIABLE, "")
_open_cells: list[str] = []


@dataclass
class Start:
    """How a process was started."""

    python: str
    cwd: str
    args: list[str]
    variables: dict[str, str]


@dataclass
class SourceRun:
    """One line of the log: a file or a notebook's cell has begun to run."""

    pid: int
    path: str | None = None
    module: str = ""
    package: str = ""  # the package from which its relative imports start
    cell: str | None = None
    start: Start | None = None  # It is set for a cell, and for a script that the user's own code did not start.


def _describe_start() -> Start:
    return Start(sys.executable, os.getcwd(), sys.argv[1:], dict(os.environ))


def _log_file(file: str) -> None:
    path = os.path.abspath(file)
    if is_library_file(path) or os.path.dirname(path) == os.path.dirname(sys.executable):
        return
    for name, module in reversed(list(sys.modules.items())):
        # `python -m` runs a module as __main__, and multiprocessing knows that module under a second name.
        attributes = getattr(module, "__dict__", {}) if type(module) is type(sys) else {}
        if attributes.get("__file__") in (file, path):
            name = attributes.get("__name__", name)
            entry = SourceRun(os.getpid(), path, name, attributes.get("__package__") or "")
            if name == "__main__" and _STARTED_VARIABLE not in os.environ:
                entry.start = _describe_start()
                os.environ[_STARTED_VARIABLE] = "1"
            append_json(_log_path, entry)
            return


def _audit_hook(event: str, args: tuple[Any, ...]) -> None:
    if event == "exec" and getattr(args[0], "co_filename", "<")[:1] != "<":
        call_safely(_log_file, args[0].co_filename)


def _before_cell(_: Any, raw_cell: str, *__: Any, **___: Any) -> None:
    if raw_cell.strip() and not _open_cells:  # A magic command can run a cell inside a cell.
        append_json(_log_path, SourceRun(os.getpid(), cell=raw_cell, start=_describe_start()))
    _open_cells.append(raw_cell)


def _after_cell(*_: Any, **__: Any) -> None:
    _open_cells.pop()


def install() -> None:
    sys.addaudithook(_audit_hook)
    patch_table.RUN_CELL.observe(before=_before_cell, after=_after_cell, failed=_after_cell)
