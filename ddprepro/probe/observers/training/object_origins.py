"""The user's lines that made an object or that change a value."""

from __future__ import annotations

import linecache
import re
import weakref
from typing import Any, Iterable

from ... import stack_frames
from ...library_frames import is_library_file
from ...patching import observe
from ...patching import when_imported
from ...protocol import NOTEBOOK_CELL_PREFIX
from ...protocol import Frame
from ...topics import Topic

TOPIC = Topic.OBJECT_CREATION
_notes: dict[int, dict[str, Any]] = {}


def notes_on(owner: Any) -> dict[str, Any]:
    """Kept by its id while it lives: it may have no hash, and an attribute would be copied and pickled with it."""
    if id(owner) not in _notes:
        weakref.finalize(owner, _notes.pop, id(owner), None).atexit = False
        _notes[id(owner)] = {}
    return _notes[id(owner)]


def noted(owner: Any, key: str) -> Any:
    return _notes.get(id(owner), {}).get(key)


def note_making(_: None, made: Any, *__: Any, **___: Any) -> None:
    notes_on(made)["made_at"] = stack_frames.user_position()


def made_at(made: Any) -> Frame | None:
    position: Frame | None = noted(made, "made_at")
    return position


def lines_matching(pattern: str, files: Iterable[str]) -> list[Frame]:
    """For a change that no hook can see, such as an assignment to a dict."""
    return [
        stack_frames.at_line(file, number, "")
        for file in dict.fromkeys(files)
        if not is_library_file(file)
        for number, line in enumerate(linecache.getlines(file), 1)
        if re.search(pattern, line.partition("#")[0])
    ]


def _cached_cell(file: str, _: Any, code: str = "", number: int = 0, *__: Any, **___: Any) -> None:
    stack_frames.cell_names[file] = f"{NOTEBOOK_CELL_PREFIX}{number}]"


def install() -> None:
    when_imported("IPython.core.compilerop", lambda m: observe(m.CachingCompiler, "cache", after=_cached_cell))
