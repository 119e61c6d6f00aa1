"""Searches text with a regular expression from a case.toml, under a time limit.

`re` has no time limit and holds the GIL while it backtracks, so each search runs in a separate process. The timer
counts CPU time, so a busy machine does not trigger it, and its signal kills the search even if ddprepro has exited.

The `regex` package is not a replacement. Its timeout does not cover compiling a pattern, which can take gigabytes, and
it reads text such as "{e}" as a request for fuzzy matching.
"""

import contextlib
import json
import signal
import subprocess
import sys
from collections.abc import Iterable

from ddprepro.text import one_line

_MAX_CPU_SECONDS = 2
_CHARACTERS_PER_EXTRA_SECOND = 2_000_000
_SEARCH_PROGRAM = f"""
import json, re, signal, sys
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.setitimer(signal.ITIMER_PROF, {_MAX_CPU_SECONDS})
pattern = re.compile(json.loads(sys.stdin.readline()))
for line in sys.stdin:
    seconds_left = signal.getitimer(signal.ITIMER_PROF)[0]
    signal.setitimer(signal.ITIMER_PROF, seconds_left + len(line) / {_CHARACTERS_PER_EXTRA_SECOND})
    if match := pattern.search(json.loads(line)):
        print(json.dumps(match[0][:1000]))
        break
"""


class PatternTimeout(Exception):
    """A search with a regular expression reached its time limit."""


def first_match(pattern: str, texts: Iterable[str]) -> str | None:
    """Return the first match of the pattern in any of the texts, cut to 1,000 characters, or None."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _SEARCH_PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as search:
        assert search.stdin and search.stdout
        with contextlib.suppress(BrokenPipeError), search.stdin:  # the search stops reading at the first match
            search.stdin.write(json.dumps(pattern).encode() + b"\n")
            search.stdin.writelines(json.dumps(text).encode() + b"\n" for text in texts)
        answer = search.stdout.read()
    if search.returncode == -signal.SIGPROF:
        raise PatternTimeout(
            f"the pattern /{one_line(pattern, 100)}/ in case.toml is too slow (over {_MAX_CPU_SECONDS} s); "
            "remove nested quantifiers such as (a+)+, which can backtrack without end"
        )
    if search.returncode:
        raise OSError(f"the search for /{one_line(pattern, 100)}/ exited with status {search.returncode}")
    return str(json.loads(answer)) if answer else None
