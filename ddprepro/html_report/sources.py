"""Gives the highlighted source lines around a location of the job.

A file may have changed since the job ran, or be another file of the same name. So it is read only if its lines are
those that the job recorded. Otherwise only the recorded line is shown.
"""

import contextlib
import tokenize
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

from ddprepro.evidence.recorded_frames import split_location
from ddprepro.masking import Masker
from ddprepro.probe.protocol import MAX_SOURCE_CHARACTERS, Frame
from ddprepro.text import printable

_LINES_BEFORE = 6
_LINES_AFTER = 3
_MAX_LINE_CHARACTERS = 300
_MAX_FILE_BYTES = 2_000_000


@dataclass(frozen=True)
class Excerpt:
    """Highlighted lines by their numbers, of which `line` is the one that the location names."""

    lines: dict[int, Markup]
    line: int
    is_from_file: bool


def _highlighted(lines: list[str]) -> list[Markup]:
    text = "".join(f"{printable(line)[:_MAX_LINE_CHARACTERS]}\n" for line in lines)
    return list(map(Markup, highlight(text, PythonLexer(stripnl=False), HtmlFormatter(nowrap=True)).split("\n")[:-1]))


class Sources:
    """The source of one job. `folder` is the working folder, to which the file names of the frames are relative."""

    def __init__(self, frames: list[Frame], folder: Path, masker: Masker) -> None:
        self._folder, self._masker = folder, masker
        self._recorded: dict[str, dict[int, str]] = defaultdict(dict)
        self._files: dict[str, list[Markup]] = {}
        for frame in frames:
            if frame.source:
                self._recorded[frame.file][frame.line] = frame.source

    def _is_unchanged(self, file: str, lines: list[str]) -> bool:
        def normalized(line: str) -> str:
            return self._masker.text(printable(line.strip()[:MAX_SOURCE_CHARACTERS])).strip()

        return bool(self._recorded[file]) and all(
            0 < number <= len(lines) and normalized(lines[number - 1]) == normalized(source)
            for number, source in self._recorded[file].items()
        )

    def _read(self, file: str) -> list[Markup]:
        """Return the file's lines, or none. It is masked as a whole, because a private key has several lines."""
        path = self._folder / file
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if path.suffix == ".py" and path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
                with tokenize.open(path) as stream:
                    text = stream.read().removesuffix("\n")
                if self._is_unchanged(file, text.split("\n")):
                    return _highlighted(self._masker.text(text, keep_lines=True).split("\n"))
        return []

    def around(self, location: str | None) -> Excerpt | None:
        """Return the lines around a location such as "train.py:27", or None if not even that line is known."""
        file, line = split_location(location or "")
        if not line:
            return None
        if file not in self._files:
            self._files[file] = self._read(file)
        if 0 < line <= len(lines := self._files[file]):
            numbers = range(max(1, line - _LINES_BEFORE), min(len(lines), line + _LINES_AFTER) + 1)
            return Excerpt({number: lines[number - 1] for number in numbers}, line, is_from_file=True)
        source = self._recorded[file].get(line)
        return Excerpt({line: _highlighted([self._masker.text(source)])[0]}, line, False) if source else None
