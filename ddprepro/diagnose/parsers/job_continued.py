"""Deciding whether a job continued to train after it printed an error message."""

import re
from bisect import bisect_right

from ddprepro.diagnose.reading.log_window import LogWindow

_MIN_LATER_STEPS = 3
_ERROR_WORDS = re.compile(r"rror|ERROR|Exception|what\(")
_HANDLED_WORDS = re.compile(r"WARN|[Ww]arning|[Rr]etry|[Ss]kipp|[Rr]ecover|[Ff]all(?:ing)? ?back")
_CONTEXT_CHARS = 240


def job_continued_after(window: LogWindow, position: int) -> bool:
    """Return True if a traceback was logged as a warning, or if training steps follow a message that has none.

    Steps that are printed after a traceback prove nothing, because standard output is often flushed last.
    """
    line = window.line_at(position)
    if window.last_frame(position):
        return line.level == "W"
    earlier_steps = bisect_right(window.step_line_ends, window.line_start(position) + len(line.text))
    return len(window.step_line_ends) - earlier_steps >= _MIN_LATER_STEPS


def was_handled(window: LogWindow, position: int) -> bool:
    """Return True if the job continued after a message, and the message was not printed as a fatal error.

    Later steps alone are not enough. The text on both sides of the line is searched for words such as "Error": the
    first line of a long message is above it, or below it in a log that shows the newest line first.
    """
    if not job_continued_after(window, position):
        return False
    line = window.line_at(position)
    start = window.line_start(position)
    is_error = _ERROR_WORDS.search(window.text, max(0, start - _CONTEXT_CHARS), start + len(line.text) + _CONTEXT_CHARS)
    return line.level == "W" or bool(_HANDLED_WORDS.search(line.text)) or not is_error
