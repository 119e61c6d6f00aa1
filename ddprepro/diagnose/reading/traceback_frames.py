"""Parsing frames from tracebacks in the formats of Python, IPython, rich, pytest and faulthandler."""

import re

from ddprepro.probe.library_frames import is_library_file
from ddprepro.text import one_line

_PYTHON_FRAME = re.compile(r"""File ?\\?["\u201c]([^"\u201c\u201d]{1,400}?)\\?["\u201d], ?line ?(\d{1,9})""")
_OTHER_FRAME = re.compile(
    r"""Cell\ (In\ ?\[\d+\]),\ line\ (\d{1,9})
    | File\ (\S{1,400}\.py):(\d{1,9})
    | (?<![^\s\u2502])([^\s\u2502]{1,400}\.py):(\d{1,9})[,:]?\ in\b
    | ^\ ?(\S{1,400}\.py|<ipython-input-[\w-]{1,40}>)\ in\ .*\n(?:\ +\d+\b.*\n){0,20}\ ?-+>\ (\d{1,9})""",
    re.VERBOSE | re.MULTILINE,
)
STACK_DUMP_HEADER = "(most recent call first)"
_CRASH_HEADER = re.compile(r".*(?:Fatal Python error|Current thread)")
_CRASHED_THREAD = re.compile(r"Current thread .*\n((?:\s*File .*)+)")


def faulthandler_frames(text: str) -> list[str] | None:
    """Return the user's frames in the thread that crashed, or None if the text does not start with a crash report."""
    stack = _CRASH_HEADER.match(text) and _CRASHED_THREAD.search(text)
    return user_frames(stack[1])[::-1] if stack else None


def user_frames(traceback: str) -> list[str]:
    """Return each frame in the user's code as path:line, with the outermost frame first."""
    traceback = traceback.partition(STACK_DUMP_HEADER)[0]  # frames in a stack dump do not belong to the exception
    frames = _PYTHON_FRAME.findall(traceback.replace("\n", ""))
    frames = frames or [tuple(filter(None, groups)) for groups in _OTHER_FRAME.findall(traceback)]
    return [f"{one_line(path, 400)}:{line}" for path, line in frames if not is_library_file(path)]


def package_frame(traceback: str) -> str | None:
    """Return the last frame as path:line if it is in an installed package, and otherwise None."""
    frames = _PYTHON_FRAME.findall(traceback.replace("\n", ""))
    path = frames[-1][0].replace("\\", "/").partition("-packages/")[2] if frames else ""
    return f"{one_line(path, 200)}:{frames[-1][1]}" if path else None
