"""The user's own frames, in the traceback styles of Python, IPython, rich, pytest and faulthandler."""

import re

from ddprepro.probe.library_frames import is_library_file
from ddprepro.text import one_line

_PYTHON = re.compile(r"""File ?\\?["\u201c]([^"\u201c\u201d]{1,400}?)\\?["\u201d], ?line ?(\d{1,9})""")
_OTHER_STYLES = re.compile(
    r"""Cell\ (In\ ?\[\d+\]),\ line\ (\d{1,9})
    | File\ (\S{1,400}\.py):(\d{1,9})
    | (?<![^\s\u2502])([^\s\u2502]{1,400}\.py):(\d{1,9})[,:]?\ in\b
    | ^\ ?(\S{1,400}\.py|<ipython-input-[\w-]{1,40}>)\ in\ .*\n(?:\ +\d+\b.*\n){0,20}\ ?-+>\ (\d{1,9})""",
    re.VERBOSE | re.MULTILINE,
)
DUMP_HEADER = "(most recent call first)"
_CRASH = re.compile(r".*(?:Fatal Python error|Current thread)")
_CRASHED_THREAD = re.compile(r"Current thread .*\n((?:\s*File .*)+)")


def crash_frames(text: str) -> list[str] | None:
    """If the text starts with faulthandler's report of a crash, the frames of the thread that crashed."""
    stack = _CRASH.match(text) and _CRASHED_THREAD.search(text)
    return user_frames(stack[1])[::-1] if stack else None


def user_frames(traceback: str) -> list[str]:
    """Each as path:line, outermost first."""
    traceback = traceback.partition(DUMP_HEADER)[0]  # a dump's frames are no exception's
    frames = _PYTHON.findall(traceback.replace("\n", ""))
    frames = frames or [tuple(filter(None, groups)) for groups in _OTHER_STYLES.findall(traceback)]
    return [f"{one_line(path, 400)}:{line}" for path, line in frames if not is_library_file(path)]


def raising_package(traceback: str) -> str | None:
    """The last frame as path:line, if it is an installed package's."""
    frames = _PYTHON.findall(traceback.replace("\n", ""))
    path = frames[-1][0].replace("\\", "/").partition("-packages/")[2] if frames else ""
    return f"{one_line(path, 200)}:{frames[-1][1]}" if path else None
