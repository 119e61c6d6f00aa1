"""What a script printed, read in constant memory."""

import re
from collections.abc import Iterator
from pathlib import Path

from ddprepro.reproduce.patterns import first_match
from ddprepro.reproduce.script_evidence import Output
from ddprepro.text import one_line, printable

_CHUNK_BYTES = 2**20
_OVERLAP_BYTES = 4096
_TAIL_BYTES = 2000
_MAX_VALUES = 4096
_DONE = re.compile(r"rank (\d{1,4}) done")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|inf)"


def log_files(stem: Path) -> tuple[Path, Path]:
    """Where one run's standard output and standard error go."""
    return stem.with_name(f"{stem.name}.stdout"), stem.with_name(f"{stem.name}.stderr")


def _chunks(path: Path) -> Iterator[str]:
    """Whole lines; or, inside an enormous line, pieces that overlap."""
    with path.open("rb") as file:
        carried = b""
        while block := file.read(_CHUNK_BYTES):
            block = carried + block + file.readline(_OVERLAP_BYTES)
            carried = b"" if block.endswith(b"\n") else block[-_OVERLAP_BYTES:].rpartition(b"\n")[2]
            yield block.decode(errors="replace")


def read_output(stdout: Path, stderr: Path, measures: list[str], stderr_patterns: list[str]) -> Output:
    done: set[int] = set()
    values: dict[str, list[float]] = {measure: [] for measure in measures}
    for chunk in _chunks(stdout):
        done.update(map(int, _DONE.findall(chunk)))
        for measure, seen in values.items():
            seen.extend(map(float, set(re.findall(rf"measured {re.escape(measure)} = ({_NUMBER})", chunk))))
            if len(seen) > _MAX_VALUES:  # the extremes decide, and a NaN is never healthy
                numbers = sorted(value for value in seen if value == value)
                seen[:] = numbers[:1] + numbers[-1:] + [value for value in seen if value != value][:1]
    found = {pattern: first_match(pattern, _chunks(stderr)) for pattern in stderr_patterns}
    matches = {pattern: one_line(text) for pattern, text in found.items() if text is not None}
    return Output(sorted(done), values, matches, read_tail(stderr))


def read_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return printable(file.read(_TAIL_BYTES).decode(errors="replace")).strip()
