"""Finds the lines of the user's code that created an object or that change a value."""

from __future__ import annotations

import linecache
import re
import weakref
from typing import Any, Generic, Iterable, TypeVar

from ... import patch_table, stack_frames
from ...library_frames import is_library_file
from ...protocol import NOTEBOOK_CELL_PREFIX, Frame

T = TypeVar("T")


class ObjectMap(Generic[T]):
    """A value for each of the job's objects or for each TrainedModel, kept for as long as that object lives.

    The key is the object's id. The object may have no hash, and an attribute would be copied and pickled with it.
    """

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, owner: Any) -> T | None:
        return self._values.get(id(owner))

    def setdefault(self, owner: Any, value: T) -> T:
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None).atexit = False
        return self._values.setdefault(id(owner), value)

    def set(self, owner: Any, value: T) -> None:
        self.setdefault(owner, value)
        self._values[id(owner)] = value

    def replace(self, owner: Any, value: T) -> T | None:
        """Set the value, and return the previous one."""
        previous = self.get(owner)
        self.set(owner, value)
        return previous


created_at: ObjectMap[Frame | None] = ObjectMap()


def record_creation(_: None, instance: Any, *__: Any, **___: Any) -> None:
    """Note the user's line. This is an `after` callback for a constructor."""
    created_at.set(instance, stack_frames.user_frame())


def user_lines_matching(pattern: str, files: Iterable[str]) -> list[Frame]:
    """Search the user's source, for a change that no hook can see, such as an assignment to a dictionary."""
    return [
        stack_frames.frame_at(file, number, "")
        for file in dict.fromkeys(files)
        if not is_library_file(file)
        for number, line in enumerate(linecache.getlines(file), 1)
        if re.search(pattern, line.partition("#")[0])
    ]


def _after_cell_cached(file: str, _: Any, code: str = "", number: int = 0, *__: Any, **___: Any) -> None:
    stack_frames.cell_names[file] = f"{NOTEBOOK_CELL_PREFIX}{number}]"


def install() -> None:
    patch_table.CELL_CACHE.observe(after=_after_cell_cached)
