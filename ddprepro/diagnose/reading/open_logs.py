"""Opening log files, folders of logs and standard input as streams of text."""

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
from itertools import islice
from pathlib import Path
from typing import Any

import webencodings

from ddprepro.diagnose.reading.dump_detection import DumpsAndStacks
from ddprepro.errors import UsageError
from ddprepro.report_files import is_json_report

STDIN = "-"
_CHUNK_CHARS = 2**15
_GZIP_STARTS = (b"\x1f\x8b", b"\x1f")  # a pipe may have only the first byte ready
_MAX_NOTEBOOK_CHARS = 2**23
_NOTEBOOK_START = re.compile(r'\s*\{\s*"(cells|metadata|nbformat\w*)"\s*:')
# NUL, bell, backspace and escape are left out, because real logs contain them.
_CONTROL_CHARACTER = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_MAX_CONTROL_FRACTION = 0.03
_NON_LOG_SUFFIXES = {".py", ".pyc", ".sh", ".md", ".toml", ".yaml", ".yml"}
_TORCHRUN_FOLDER = re.compile(r"attempt_(\d{1,6})/(\d{1,6})/[^/]+$")


@dataclass(frozen=True)
class LogSource:
    """One log, whose text is read in chunks."""

    name: str
    chunks: Iterable[str]
    rank: int | None = None  # known if the file is in a torchrun log folder
    attempt: int = 0  # likewise; torchrun numbers its restarts


def text_source(text: str, snapshots: DumpsAndStacks | None = None) -> LogSource:
    chunks = _split_chunks(text)
    return LogSource("text", snapshots.collect_stacks("text", next(chunks, ""), chunks) if snapshots else chunks)


def open_sources(
    arguments: Sequence[str], snapshots: DumpsAndStacks | None = None, unreadable: list[str] | None = None
) -> Iterator[LogSource]:
    """Yield every log that the arguments name, except the empty ones.

    Inside a folder, binary files and ddprepro's own reports are skipped, and the reason for each file that cannot be
    read is added to `unreadable`.
    """
    has_text = False
    snapshots = snapshots or DumpsAndStacks()
    unreadable = [] if unreadable is None else unreadable
    for name, in_folder in _expand_folders(arguments, unreadable):
        source = "stdin" if name == STDIN else name
        problems = unreadable if in_folder else None
        with _catch_read_errors(source, problems), _open(name) as stream:
            if in_folder and is_json_report(Path(name)):
                continue
            if snapshots.collect_dump(name, stream):
                if not in_folder and name in snapshots.other_pickles:
                    raise _not_a_dump_error(name)
                continue
            chunks = _read_chunks(source, stream, problems)
            if first := next((chunk for chunk in chunks if chunk.strip("\0 \t\r\n")), None):
                has_text = True
                yield LogSource(source, snapshots.collect_stacks(source, first, chunks), *_rank_and_attempt(name))
    if not has_text and not snapshots.dumps:
        if unreadable:
            raise UsageError(f"nothing to diagnose: {unreadable[0]}")
        if snapshots.other_pickles:
            raise _not_a_dump_error(snapshots.other_pickles[0])
        names = ", ".join("standard input" if name == STDIN else name for name in arguments)
        raise UsageError(f"nothing to diagnose: {names} is empty. Errors go to standard error, so capture it with 2>&1")


def _not_a_dump_error(name: str) -> UsageError:
    return UsageError(
        f"{name} is a binary file, not a log: this pickle is not a Flight Recorder dump and was not loaded"
    )


@contextlib.contextmanager
def _catch_read_errors(name: str | Path, unreadable: list[str] | None) -> Iterator[None]:
    """Add the description of a read error to `unreadable`. If that is None, raise a UsageError instead."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        problem = f"cannot read {name}: {getattr(error, 'strerror', None) or error}"
        if unreadable is None:
            raise UsageError(problem) from None
        unreadable.append(problem)


def _expand_folders(arguments: Sequence[str], unreadable: list[str]) -> list[tuple[str, bool]]:
    """Return the name of each log, and whether it was found in a folder."""
    names: dict[str, bool] = {}
    for argument in arguments:
        with _catch_read_errors(argument, None):
            if argument == STDIN or not (argument and Path(argument).is_dir()):
                names[argument] = False
                continue
            logs = list(_logs_in(Path(argument), unreadable))
        if not logs and not unreadable:
            raise UsageError(f"the folder {argument} contains no logs")
        names.update({str(path): True for path in logs})
    return list(names.items())


def _logs_in(folder: Path, unreadable: list[str]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        with _catch_read_errors(path, unreadable):
            if path.is_dir() and not path.is_symlink():
                yield from _logs_in(path, unreadable)
            elif path.suffix not in _NON_LOG_SUFFIXES and stat.S_ISREG(path.stat().st_mode):
                yield path


def _rank_and_attempt(name: str) -> tuple[int | None, int]:
    match = _TORCHRUN_FOLDER.search(Path(name).absolute().as_posix())
    return (int(match[2]), int(match[1])) if match else (None, 0)


def _open(name: str) -> io.BufferedReader:
    if name != STDIN:
        return open(name, "rb")
    if sys.stdin is None:
        raise UsageError("standard input is closed; name a log file")
    return open(sys.stdin.fileno(), "rb", closefd=False)


def _read_chunks(name: str, stream: io.BufferedReader, unreadable: list[str] | None) -> Iterator[str]:
    """Yield the text of a log, or the outputs of a notebook.

    `unreadable` is None for an input that the user named. Such an input must be text. Other binary files are skipped.
    """
    with _catch_read_errors(name, unreadable):
        chunks = _decode(_decompress(stream))
        head = next(chunks, "")
        if len(_CONTROL_CHARACTER.findall(head)) > _MAX_CONTROL_FRACTION * len(head.replace("\0", "")):
            if unreadable is None:
                raise UsageError(f"{name} is a binary file, not a log; give plain text, gzip or a notebook")
            return
        if _NOTEBOOK_START.match(head):
            notebook = head + "".join(islice(chunks, _MAX_NOTEBOOK_CHARS // _CHUNK_CHARS - 1))
            yield from _split_chunks(_notebook_outputs(notebook))
        else:
            yield head
        yield from chunks


def _decompress(stream: io.BufferedReader) -> Iterator[bytes]:
    """Yield the bytes of a plain or gzip log. A gzip file may lack its end, if the job died while writing it.

    xopen is not used, because it loses the last bytes of such a file, and those contain the error.
    """
    plain = gzip.GzipFile(fileobj=stream) if stream.peek()[:2] in _GZIP_STARTS else stream
    yield plain.read1(_CHUNK_CHARS)  # a gzip file that ends before any text is an error
    with contextlib.suppress(EOFError):
        yield from iter(partial(plain.read1, _CHUNK_CHARS), b"")


def _decode(data: Iterable[bytes]) -> Iterator[str]:
    """Decode UTF-8, or UTF-16 with a byte order mark, into chunks of equal size. Invalid bytes are replaced."""
    pieces, _ = webencodings.iter_decode(data, "utf-8", errors="replace")
    pending = ""
    for piece in pieces:
        pending += piece
        if len(pending) >= _CHUNK_CHARS:
            yield pending[:_CHUNK_CHARS]
            pending = pending[_CHUNK_CHARS:]
    yield pending


def _notebook_outputs(text: str) -> str:
    """Return the outputs of a notebook's cells without their code, or the text itself if it is not a whole notebook."""

    def output_text(output: dict[str, Any]) -> str:
        return "".join(output.get("text", "")) + "\n".join(output.get("traceback", ()))

    try:
        outputs = [output_text(output) for cell in json.loads(text)["cells"] for output in cell.get("outputs", ())]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return text
    return "\n".join(outputs)


def _split_chunks(text: str) -> Iterator[str]:
    return (text[start : start + _CHUNK_CHARS] for start in range(0, len(text), _CHUNK_CHARS))
