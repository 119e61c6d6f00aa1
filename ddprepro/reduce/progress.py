"""Tells the user how a reduction is going."""

import time
from collections.abc import Callable

from ddprepro.reduce.search import Search
from ddprepro.text import counted

_SECONDS_BETWEEN_LINES = 15.0


class Progress:
    """Prints one line when a stage begins with a smaller program, and another now and then during a long stage."""

    def __init__(self, search: Search, notify: Callable[[str], None], started: float) -> None:
        self._search, self._notify, self._started = search, notify, started
        self._stage = ""
        self._shown_at, self._shown_lines = time.monotonic(), -1

    def begin(self, stage: str) -> None:
        self._stage = stage
        self.update(is_due=self._search.best.line_count != self._shown_lines)

    def update(self, is_due: bool = False) -> None:
        now, best = time.monotonic(), self._search.best
        if self._stage and (is_due or now - self._shown_at > _SECONDS_BETWEEN_LINES):
            self._shown_at, self._shown_lines = now, best.line_count
            size = f"{counted(best.line_count, 'line')} in {counted(len(best.files), 'file')}"
            trials = counted(len(self._search.runner.seconds), "trial")
            self._notify(f"{now - self._started:5.0f} s  {size}, after {trials}. {self._stage}.")
