"""Stacks and tracebacks as plain data."""

from __future__ import annotations

import linecache
import os
import sys
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType
from typing import Iterator

from .library import is_library_file
from .protocol import Frame

_PROBE_FOLDER = os.path.dirname(os.path.abspath(__file__))
_MOST_FRAMES = 80


def describe(positions: list[tuple[CodeType, int]]) -> list[Frame]:
    return [
        Frame(code.co_filename, line or 0, code.co_name, linecache.getline(code.co_filename, line or 0).strip()[:200])
        for code, line in positions[-_MOST_FRAMES:]
        if not code.co_filename.startswith(_PROBE_FOLDER)
    ]


def of_traceback(traceback: TracebackType | None) -> list[Frame]:
    return describe([(frame.f_code, line) for frame, line in walk_tb(traceback)])


def enclosing(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def positions_of(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    """Outermost first. Unlike the frames themselves, these keep none of the program's objects alive."""
    return [(outer.f_code, outer.f_lineno) for outer in enclosing(frame)][::-1]


def own_positions(positions: list[tuple[CodeType, int]]) -> list[tuple[CodeType, int]]:
    """The user's, or else the innermost. A forked process still has its parent's, above those of multiprocessing."""
    files = [code.co_filename for code, _ in positions]
    birth = max((index for index, file in enumerate(files) if file.endswith("multiprocessing/process.py")), default=0)
    own = [position for position in positions[birth:] if not is_library_file(position[0].co_filename)]
    return own or [position for position in positions if not position[0].co_filename.startswith(_PROBE_FOLDER)][-1:]


def user_position() -> Frame | None:
    """The innermost frame of the user's own code."""
    own = next((outer for outer in enclosing(sys._getframe()) if not is_library_file(outer.f_code.co_filename)), None)
    return describe([(own.f_code, own.f_lineno)])[0] if own else None
