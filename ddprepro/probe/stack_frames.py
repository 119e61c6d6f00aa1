"""Stacks and tracebacks as plain data."""

from __future__ import annotations

import linecache
import os
import sys
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType
from typing import Any, Iterator

from .library_frames import is_library_file
from .protocol import Frame

_PROBE_FOLDER = os.path.dirname(os.path.abspath(__file__))
_MAX_FRAMES = 80
_NEW_LOCALS = 0x1  # CO_OPTIMIZED: the code is a function's
cell_names: dict[str, str] = {}  # by the name of the file that IPython makes up for each


def at_line(file: str, line: int, function: str) -> Frame:
    return Frame(cell_names.get(file, file), line, function, linecache.getline(file, line).strip()[:200])


def describe(positions: list[tuple[CodeType, int]]) -> list[Frame]:
    return [
        at_line(code.co_filename, line or 0, code.co_name)
        for code, line in positions[-_MAX_FRAMES:]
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


def own_line(frame: FrameType | None) -> tuple[CodeType, int] | None:
    """The innermost of the user's own code, from this frame outwards."""
    while frame:
        code = frame.f_code
        if not is_library_file(code.co_filename):
            return code, frame.f_lineno
        frame = frame.f_back
    return None


def user_position() -> Frame | None:
    """The innermost frame of the user's own code."""
    own = own_line(sys._getframe(1))
    return describe([own])[0] if own else None


def variables_of(frame: FrameType) -> dict[str, Any]:
    variables, code = frame.f_locals, frame.f_code
    copy = dict(variables)
    # Before Python 3.13 this is a copy that the frame keeps, and it would hold tensors that the program has let go.
    # Three references are the frame's, ours and the argument; a fourth is the program's own `locals()`.
    if sys.version_info < (3, 13) and code.co_flags & _NEW_LOCALS and sys.getrefcount(variables) <= 3:
        for own in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(own, None)
    return copy
