"""Turns stacks and tracebacks into plain data, and finds the user's own line in them."""

from __future__ import annotations

import linecache
import sys
from inspect import CO_OPTIMIZED
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType
from typing import Any, Iterator, Tuple

from .library_frames import PROBE_FOLDER, count_parent_frames, is_library_file
from .protocol import MAX_SOURCE_CHARACTERS, Frame

Position = Tuple[CodeType, int]  # a code object and a line. Unlike a frame, it keeps none of the job's objects alive
_MAX_FRAMES = 80
cell_names: dict[str, str] = {}  # by the file name that IPython makes up for each cell


def frame_at(file: str, line: int, function: str) -> Frame:
    source = linecache.getline(file, line).strip()[:MAX_SOURCE_CHARACTERS]
    return Frame(cell_names.get(file, file), line, function, source)


def to_frames(positions: list[Position]) -> list[Frame]:
    return [
        frame_at(code.co_filename, line or 0, code.co_name)
        for code, line in positions[-_MAX_FRAMES:]
        if not code.co_filename.startswith(PROBE_FOLDER)
    ]


def traceback_frames(traceback: TracebackType | None) -> list[Frame]:
    return to_frames([(frame.f_code, line) for frame, line in walk_tb(traceback)])


def walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frame, and then each of its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def caller_frame() -> FrameType:
    """Return the innermost frame outside the probe. In a callback, that is the caller of the wrapped function."""
    frame = sys._getframe(3)  # The callback and the function that calls it are always the probe's own.
    while frame.f_code.co_filename.startswith(PROBE_FOLDER) and frame.f_back:
        frame = frame.f_back
    return frame


def stack_positions(frame: FrameType | None) -> list[Position]:
    """Return the positions of a frame and its callers, outermost first."""
    return [(outer.f_code, outer.f_lineno) for outer in walk_stack(frame)][::-1]


def user_positions(positions: list[Position]) -> list[Position]:
    """Return the positions in the user's code, or else the innermost one.

    A forked process still has its parent's frames, above those of multiprocessing. They are left out.
    """
    start = count_parent_frames([code.co_filename for code, _ in positions])
    in_user_code = [position for position in positions[start:] if not is_library_file(position[0].co_filename)]
    return in_user_code or [entry for entry in positions if not entry[0].co_filename.startswith(PROBE_FOLDER)][-1:]


def user_position(frame: FrameType | None) -> Position | None:
    """Return the innermost position in the user's code, from this frame outwards."""
    while frame:
        code = frame.f_code
        if not is_library_file(code.co_filename):
            return code, frame.f_lineno
        frame = frame.f_back
    return None


def user_frame() -> Frame | None:
    """Return the line of the user's code that is running now."""
    position = user_position(sys._getframe(1))
    return to_frames([position])[0] if position else None


def local_variables(frame: FrameType) -> dict[str, Any]:
    variables, code = frame.f_locals, frame.f_code
    copy = dict(variables)
    # Before Python 3.13 the frame keeps this dictionary, which would keep tensors alive that the job has deleted.
    # Three references are the frame's, this function's and getrefcount's. A fourth is the job's own `locals()`.
    if sys.version_info < (3, 13) and code.co_flags & CO_OPTIMIZED and sys.getrefcount(variables) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return copy
