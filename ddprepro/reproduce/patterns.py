"""Searching with a record's regular expressions in bounded time.

`re` has no time limit, and holds the GIL while it backtracks, so the search runs in a process of its own.
"""

import contextlib
import json
import signal
import subprocess
import sys
from collections.abc import Iterable

from ddprepro.text import one_line

_SECONDS = 2
_CHARACTERS_PER_EXTRA_SECOND = 2_000_000
# The timer counts CPU time, so a busy machine trips nothing; its signal ends the process even if the harness is gone.
_SEARCH = f"""
import json, re, signal, sys
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.setitimer(signal.ITIMER_PROF, {_SECONDS})
pattern = re.compile(json.loads(sys.stdin.readline()))
for line in sys.stdin:
    left = signal.getitimer(signal.ITIMER_PROF)[0]
    signal.setitimer(signal.ITIMER_PROF, left + len(line) / {_CHARACTERS_PER_EXTRA_SECOND})
    if found := pattern.search(json.loads(line)):
        print(json.dumps(found[0][:1000]))
        break
"""


class SlowPattern(Exception):
    pass


def first_match(pattern: str, texts: Iterable[str]) -> str | None:
    """The start of what the pattern matches, in the first text that has a match."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _SEARCH],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as search:
        assert search.stdin and search.stdout
        with contextlib.suppress(BrokenPipeError), search.stdin:  # it stops reading at the first match
            search.stdin.write(json.dumps(pattern).encode() + b"\n")
            search.stdin.writelines(json.dumps(text).encode() + b"\n" for text in texts)
        answer = search.stdout.read()
    if search.returncode == -signal.SIGPROF:
        raise SlowPattern(
            f"the pattern /{one_line(pattern, 100)}/ in case.toml is too slow, and was stopped after {_SECONDS} s; "
            "look for a repeat inside a repeat, which can backtrack for ever"
        )
    if search.returncode:
        raise OSError(f"the search for /{one_line(pattern, 100)}/ ended with status {search.returncode}")
    return str(json.loads(answer)) if answer else None
