"""Whether a job went on after a message."""

import re
from bisect import bisect_right
from functools import cached_property

from ddprepro.diagnose.reading.log_window import Passage

_STEP = re.compile(r"(?:oss\W{1,4}\d|it/s|s/it|\b(?:[Ss]tep|[Ii]ter|[Ee]poch):? \[?\d).*")
_STEPS_THAT_SHOW_LIFE = 3
_AN_ERROR = re.compile(r"rror|ERROR|Exception|what\(")
_HANDLED = re.compile(r"WARN|[Ww]arning|[Rr]etry|[Ss]kipp|[Rr]ecover|[Ff]all(?:ing)? ?back")
_REACH = 240


class Aftermath:
    def __init__(self, passage: Passage) -> None:
        self._passage = passage

    @cached_property
    def _steps(self) -> list[int]:
        """Where each line ends in the text that tells of a training step."""
        return [step.end() for step in _STEP.finditer(self._passage.text)]

    def was_outlived(self, position: int) -> bool:
        """Whether it was only logged as a warning, or training went on after it.

        Steps after a traceback prove nothing: standard output is often flushed last.
        """
        passage, line = self._passage, self._passage.line(position)
        if passage.last_frame(position):
            return line.level == "W"
        later = len(self._steps) - bisect_right(self._steps, passage.line_start(position) + len(line.text))
        return later >= _STEPS_THAT_SHOW_LIFE

    def was_handled(self, position: int) -> bool:
        """Whether the job outlived it, and its line agrees: steps alone do not excuse what is printed as an error."""
        if not self.was_outlived(position):
            return False
        line, start = self._passage.line(position), self._passage.line_start(position)
        # The head of a message that has several lines is above it, or below in a log that shows the newest line first.
        is_an_error = _AN_ERROR.search(self._passage.text, max(0, start - _REACH), start + len(line.text) + _REACH)
        return line.level == "W" or bool(_HANDLED.search(line.text)) or not is_an_error
