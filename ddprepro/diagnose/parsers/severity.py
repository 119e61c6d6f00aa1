"""Deciding from the way in which an error was printed whether it ended its process."""

import re
from dataclasses import replace

from ddprepro.diagnose.events import ErrorEvent, Severity
from ddprepro.diagnose.parsers.exceptions import LoggedError
from ddprepro.diagnose.reading.log_window import LogWindow

# An exception that nothing catches has passed through every frame, so its traceback starts at one of these functions.
# The pattern is for normalized text.
_FIRST_FRAME = re.compile(r"calllast\).{0,200}?File[^,]{1,400},line\d+,in")
_ENTRY_POINT = re.compile(r"module|runmoduleasmain|main|wrap(?!pe[dr])|bootstrap(?!inner)")
_LOGGED_TRACEBACK = re.compile(r"(?:ERROR|WARNING|Error).{0,200}Traceback \(most")
_HANDLED = re.compile(r"(?i)retrying|skipp(?:ing|ed)|recover|fall(?:ing)? back|continuing")
_WARNING = re.compile(r"[a-z]Warning: |\bWARNING\b|\bWarning\b|\[W\]")
_CONTEXT_CHARS = 200


def _is_entry_point(frame: re.Match[str], rank: int | None) -> bool:
    """Return False for a frame in the middle of a stack, such as that of a package that catches its own error."""
    is_import = "packages" in frame[0] and frame.string.startswith("module", frame.end())
    return bool(_ENTRY_POINT.match(frame.string, frame.end())) and not (is_import and rank is None)


def _was_caught(window: LogWindow, error: LoggedError) -> bool:
    """Return True if the program printed the exception's traceback itself, or if the exception ended only a thread."""
    traceback = window.traceback_at(error.position)
    if "HYDRAFULLERROR" in traceback.text:  # Hydra prints an uncaught exception without its first frames
        return False
    first_frames = list(_FIRST_FRAME.finditer(traceback.text))
    if first_frames and not any(_is_entry_point(frame, window.line_at(error.position).rank) for frame in first_frames):
        return True
    if not window.has_traceback_header(error.position):
        return False
    header = window.line_start(traceback.start)
    line_before = window.text[max(0, header - _CONTEXT_CHARS) : header].rstrip("\n").rpartition("\n")[2]
    line_after = window.text[window.text_index(error.position) :][:_CONTEXT_CHARS].partition("\n")[2].partition("\n")[0]
    is_logged = _LOGGED_TRACEBACK.search(window.line_at(traceback.start).text[: 2 * _CONTEXT_CHARS])
    return bool(is_logged or _HANDLED.search(f"{line_before}\n{line_after}"))


def severity_of_message(window: LogWindow, position: int) -> Severity:
    """Return the severity of a message that has no traceback."""
    index = window.text_index(position)
    before = window.text[max(window.line_start(position), index - _CONTEXT_CHARS) : index]
    return Severity.WARNING if window.line_at(position).level == "W" or _WARNING.search(before) else Severity.PRINTED


def error_event(window: LogWindow, error: LoggedError, position: int, support: int | None) -> ErrorEvent:
    """Return the event for a message inside an exception. Python frames above a C++ exception do not belong to it."""
    where = window.occurrence(position, support, error.span)
    if error.is_ignored or window.line_at(position).level == "W":
        return ErrorEvent(where, Severity.WARNING)
    if error.is_cpp:
        return ErrorEvent(replace(where, location=None, package_frame=None, frames_text=""), Severity.FATAL)
    if window.last_frame(error.position):
        return ErrorEvent(where, Severity.CAUGHT if _was_caught(window, error) else Severity.FATAL)
    return ErrorEvent(where, severity_of_message(window, position))
