"""Files, folders and standard input, as streams of text."""

import codecs
import contextlib
import gzip
import io
import json
import re
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ddprepro.diagnose.reading.dump_detection import Snapshots
from ddprepro.errors import UsageError
from ddprepro.report_files import is_json_report

STDIN = "-"
_CHUNK = 2**15
_GZIP_MAGIC = b"\x1f\x8b"
_LARGEST_PARSED_NOTEBOOK = 2**23
_NOTEBOOK_START = re.compile(r'\s*\{\s*"(cells|metadata|nbformat\w*)"\s*:')
# Logs do hold NUL, bell, backspace and escape.
_CONTROL = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_MAX_CONTROLS_IN_TEXT = 0.03
_NOT_LOGS = {".py", ".pyc", ".sh", ".md", ".toml", ".yaml", ".yml"}
_TORCHRUN_FOLDER = re.compile(r"attempt_\d+/(\d{1,6})/[^/]+$")


@dataclass(frozen=True)
class Source:
    name: str
    chunks: Iterable[str]
    rank: int | None = None  # where the path tells it


class _Binary(UsageError):
    pass


def text_source(text: str, snapshots: Snapshots | None = None) -> Source:
    chunks = _slices(text)
    return Source("text", snapshots.copying_stacks("text", next(chunks, ""), chunks) if snapshots else chunks)


def open_sources(
    arguments: Sequence[str], snapshots: Snapshots | None = None, unreadable: list[str] | None = None
) -> Iterator[Source]:
    """Yield every log that the arguments name, except the empty ones.

    Inside a folder, binary files and ddprepro's own reports are skipped, and the reason for each file that cannot be
    read is added to `unreadable`.
    """
    found_text, snapshots = False, snapshots or Snapshots()
    unreadable = [] if unreadable is None else unreadable
    for name, in_folder in _expand(arguments, unreadable):
        shown = "stdin" if name == STDIN else name
        try:
            with _reading(shown, unreadable if in_folder else None), _open(name) as stream:
                if in_folder and is_json_report(Path(name)):
                    continue
                if snapshots.takes_pickle(name, stream):
                    if not in_folder and name in snapshots.other_pickles:
                        raise _not_a_dump(name)
                    continue
                chunks = _guarded(shown, _chunks(shown, stream), unreadable if in_folder else None)
                first = next((chunk for chunk in chunks if chunk.strip("\0 \t\r\n")), None)
                if first is not None:
                    found_text = True
                    yield Source(shown, snapshots.copying_stacks(shown, first, chunks), _rank_in_path(name))
        except _Binary:
            if not in_folder:
                raise
    if not found_text and not snapshots.dumps:
        if unreadable:
            raise UsageError(f"nothing to diagnose: {unreadable[0]}")
        if snapshots.other_pickles:
            raise _not_a_dump(snapshots.other_pickles[0])
        names = ", ".join("standard input" if name == STDIN else name for name in arguments)
        raise UsageError(f"nothing to diagnose: {names} is empty. Errors go to standard error; capture it with 2>&1")


def _not_a_dump(name: str) -> UsageError:
    return UsageError(
        f"{name} is a binary file, not a log: a pickle that is no Flight Recorder dump, and was not loaded"
    )


@contextlib.contextmanager
def _reading(name: str | Path, unreadable: list[str] | None) -> Iterator[None]:
    """Add an error in reading to `unreadable`. Without such a list, raise it as a UsageError."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        problem = f"cannot read {name}: {getattr(error, 'strerror', None) or error}"
        if unreadable is None:
            raise UsageError(problem) from None
        unreadable.append(problem)


def _expand(arguments: Sequence[str], unreadable: list[str]) -> list[tuple[str, bool]]:
    """Return the name of each log, and whether it was found in a folder."""
    names: dict[str, bool] = {}
    for argument in arguments:
        with _reading(argument, None):
            if argument == STDIN or not (argument and Path(argument).is_dir()):
                names[argument] = False
                continue
            logs = list(_logs_in(Path(argument), unreadable))
        if not logs and not unreadable:
            raise UsageError(f"the folder {argument} holds no logs")
        names.update({str(path): True for path in logs})
    return list(names.items())


def _logs_in(folder: Path, unreadable: list[str]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        with _reading(path, unreadable):
            if path.is_dir() and not path.is_symlink():
                yield from _logs_in(path, unreadable)
            elif path.suffix not in _NOT_LOGS and stat.S_ISREG(path.stat().st_mode):
                yield path


def _rank_in_path(name: str) -> int | None:
    found = _TORCHRUN_FOLDER.search(Path(name).absolute().as_posix())
    return int(found[1]) if found else None


def _open(name: str) -> io.BufferedReader:
    if name != STDIN:
        return open(name, "rb")
    if sys.stdin is None:
        raise UsageError("standard input is closed; name a log file")
    return open(sys.stdin.fileno(), "rb", closefd=False)


def _guarded(name: str, chunks: Iterator[str], unreadable: list[str] | None) -> Iterator[str]:
    with _reading(name, unreadable):
        yield from chunks


def _chunks(name: str, stream: io.BufferedReader) -> Iterator[str]:
    chunks = iter(partial(_as_text(stream).read, _CHUNK), "")
    head = next(chunks, "")
    if len(_CONTROL.findall(head)) > _MAX_CONTROLS_IN_TEXT * len(head.replace("\0", "")):
        raise _Binary(f"{name} is a binary file, not a log; give plain text, gzip or a notebook")
    if _NOTEBOOK_START.match(head):
        parts = [head]
        while len(parts) * _CHUNK < _LARGEST_PARSED_NOTEBOOK and (chunk := next(chunks, None)) is not None:
            parts.append(chunk)
        yield from _slices(_notebook_outputs("".join(parts)))
    else:
        yield head
    yield from chunks


class _Archive(gzip.GzipFile):
    def read1(self, size: int = -1) -> bytes:
        try:
            return super().read1(size)
        except EOFError:  # the job died while it wrote the archive; what it did write is still its log
            return b""


def _may_start(head: bytes, *marks: bytes) -> bool:
    """A pipe may have only one byte to show."""
    return bool(head) and any(mark.startswith(head[:2]) for mark in marks)


def _as_text(stream: io.BufferedReader) -> io.TextIOWrapper:
    plain = _Archive(fileobj=stream) if _may_start(stream.peek(), _GZIP_MAGIC) else stream
    is_utf_16 = _may_start(plain.peek(2), codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(plain, "utf-16" if is_utf_16 else "utf-8-sig", errors="replace", newline="\n")


def _notebook_outputs(text: str) -> str:
    """What the cells printed, without their code; or the text itself if it is not a whole notebook."""

    def printed(output: dict[str, Any]) -> str:
        return "".join(output.get("text", "")) + "\n".join(output.get("traceback", ()))

    try:
        outputs = [printed(output) for cell in json.loads(text)["cells"] for output in cell.get("outputs", ())]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return text
    return "\n".join(outputs)


def _slices(text: str) -> Iterator[str]:
    return (text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))
