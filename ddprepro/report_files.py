"""Writes the files of --json, --junit, --markdown and --html without destroying a user's file.

A report replaces only an empty file, or an earlier report in the same format.
"""

import contextlib
import json
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from ddprepro import files
from ddprepro.errors import UsageError, describe_os_error

STDOUT = "-"
MAX_REPORT_MEGABYTES = 128
_HEAD_BYTES = 2**14
# In addition to "schema", a JSON report has one of these sets of keys.
_JSON_KEYS = (
    {"cases"},
    {"runs", "ddprepro"},
    {"matches", "notes"},
    {"findings", "checked"},
    {"first_difference"},
    {"fails_on_one_rank"},
)
_JUNIT_START = re.compile(rb'(<\?xml[^>]*>)?\s*<testsuites[^>]* name="ddprepro"')
_MARKDOWN_START = re.compile(rb"# ddprepro\s+(.*\s+\| case \| verdict \| reason \||\| case \|.*\s+\| --- \|)")
_HTML_START = re.compile(rb'<!DOCTYPE html>\s+<html lang="en">\s+<head>\s+<meta name="generator" content="ddprepro ')


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def is_json_report(path: Path) -> bool:
    """Return True if the file is a JSON report that a ddprepro command wrote."""
    if b'"schema"' not in _head(path):
        return False
    try:
        data = json.loads(files.read_limited(path, MAX_REPORT_MEGABYTES))
    except (ValueError, RecursionError, UsageError):
        return False
    return isinstance(data, dict) and data.get("schema") == 1 and any(keys <= data.keys() for keys in _JSON_KEYS)


_REPORT_DETECTORS: dict[str, Callable[[Path], object]] = {
    "json": is_json_report,
    "junit": lambda path: _JUNIT_START.match(_head(path)),
    "markdown": lambda path: _MARKDOWN_START.match(_head(path)),
    "html": lambda path: _HTML_START.match(_head(path)),
}


def _is_same_file(status: os.stat_result, other: str | int | Path) -> bool:
    try:
        return os.path.samestat(status, os.stat(other))
    except (OSError, ValueError):  # an argument of a command need not be a path
        return False


def paths_in(command: Iterable[str]) -> list[str]:
    """Return the words of a command that may name its files, with the value of each `--option=value`."""
    return [part for word in command for part in (word, word.partition("=")[2])]


class ReportFile:
    """The destination of one output option. It is checked before any work starts, and again when it is written."""

    def __init__(self, form: str, name: str, inputs: Iterable[str | int | Path] = (), private: bool = False) -> None:
        """`form` is the name of the option. `inputs` are the paths and file descriptors that the command reads."""
        self.name = name
        self._path = Path(name)
        self._form = form
        self._private = private
        self._option = f"--{form} {name}"
        if self.is_stdout:
            return
        try:
            if not self._stat():  # `absent/../train.log` does not exist, but writing would reach train.log
                self._path = self._path.resolve()
            status = self._stat()
            if status and stat.S_ISREG(status.st_mode) and any(_is_same_file(status, path) for path in inputs):
                raise UsageError(f"{self._option} would overwrite an input of this command; give another name")
            if self._is_stream():
                return
            if problem := self._why_not_replaceable():
                raise UsageError(f"{self._option} {problem}; give another file name after --{form}")
            folder = next(parent for parent in self._path.resolve().parents if parent.exists())
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UsageError(f"cannot write {self._option}: {describe_os_error(error, with_path=False)}") from None

    @property
    def is_stdout(self) -> bool:
        return self.name == STDOUT

    def _stat(self) -> os.stat_result | None:
        with contextlib.suppress(FileNotFoundError):
            return self._path.stat()
        return None

    def _standard_descriptor(self) -> int | None:
        """Return 1 or 2 if the name leads to standard output or standard error, as /dev/stdout does."""
        status = self._stat()
        return next((number for number in (1, 2) if status and _is_same_file(status, number)), None)

    def _is_stream(self) -> bool:
        """Return True for a destination that is written to and not replaced."""
        return self._path.is_char_device() or self._path.is_fifo() or self._standard_descriptor() is not None

    def _why_not_replaceable(self) -> str | None:
        """Return the reason why the file must not be replaced, if there is one."""
        if not (status := self._stat()):
            return None
        if not stat.S_ISREG(status.st_mode):
            return "is a folder" if stat.S_ISDIR(status.st_mode) else "is not a regular file"
        # os.access allows root to write any file.
        if not (status.st_mode & 0o222 and os.access(self._path, os.W_OK)):
            return "would overwrite a read-only file"
        if status.st_size and not _REPORT_DETECTORS[self._form](self._path):
            return f"would overwrite a file that is not an earlier --{self._form} report of ddprepro"
        return None

    def write(self, text: str) -> None:
        """Write the report. If another file now has its name, write to a new file and raise UsageError."""
        try:
            if self.is_stdout:
                print(text, end="", file=sys.stdout, flush=True)
            elif self._is_stream():
                descriptor = self._standard_descriptor()
                with open(descriptor or self._path, "w", encoding="utf-8", closefd=not descriptor) as stream:
                    stream.write(text)
            elif problem := self._why_not_replaceable():  # the job, or another program, has written there since
                fallback = self._path.with_name(f"ddprepro-{os.urandom(4).hex()}{self._path.suffix}")
                files.replace_file(fallback, text, self._private)
                raise UsageError(f"{self._option} was not written, because it now {problem}. See {fallback}")
            else:
                files.replace_file(self._path, text, self._private)
        except OSError as error:
            raise UsageError(f"cannot write {self._option}: {describe_os_error(error, with_path=False)}") from None


class ReportFiles:
    """The destinations of several output options, by format. A format whose name is None is not written."""

    def __init__(
        self, names: Mapping[str, str | None], inputs: Sequence[str | int | Path] = (), private: bool = False
    ) -> None:
        self.files = {form: ReportFile(form, name, inputs, private) for form, name in names.items() if name is not None}
        if len({os.path.realpath(file.name) for file in self.files.values()}) < len(self.files):
            raise UsageError(f"{' and '.join(f'--{form}' for form in self.files)} need different destinations")

    @property
    def use_stdout(self) -> bool:
        return any(file.is_stdout for file in self.files.values())

    def write(self, render: Callable[[str], str]) -> None:
        """Write what `render` returns for each format. If one file cannot be written, the others are still written."""
        problems = []
        for form, file in self.files.items():
            try:
                file.write(render(form))
            except UsageError as error:
                problems.append(str(error))
        if problems:
            raise UsageError("; ".join(problems))
