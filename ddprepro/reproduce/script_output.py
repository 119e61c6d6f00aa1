"""Reads what a script printed, in constant memory."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from ddprepro.reproduce.script_evidence import ScriptOutput
from ddprepro.reproduce.timed_regex import first_match
from ddprepro.text import one_line, printable

_CHUNK_BYTES = 2**20
_OVERLAP_BYTES = 4096
_TAIL_BYTES = 2000
_MAX_MEASURED_VALUES = 4096
_RANK_DONE = re.compile(r"rank (\d{1,4}) done")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|inf)"


def log_files(stem: Path) -> tuple[Path, Path]:
    """Return the paths of the stdout and stderr logs of one run of a script."""
    return stem.with_name(f"{stem.name}.stdout"), stem.with_name(f"{stem.name}.stderr")


def _read_chunks(path: Path) -> Iterator[str]:
    """Yield a file in chunks of whole lines. A very long line is split into chunks that overlap."""
    with path.open("rb") as file:
        overlap = b""
        while block := file.read(_CHUNK_BYTES):
            block = overlap + block + file.readline(_OVERLAP_BYTES)
            overlap = b"" if block.endswith(b"\n") else block[-_OVERLAP_BYTES:].rpartition(b"\n")[2]
            yield block.decode(errors="replace")


def read_output(stdout: Path, stderr: Path, measures: list[str], stderr_patterns: list[str]) -> ScriptOutput:
    """Search the logs for 'rank N done' lines, for measurements, and for the patterns that the case declares."""
    done_ranks: set[int] = set()
    measurements: dict[str, list[float]] = {measure: [] for measure in measures}
    for chunk in _read_chunks(stdout):
        done_ranks.update(map(int, _RANK_DONE.findall(chunk)))
        for measure, values in measurements.items():
            values.extend(map(float, set(re.findall(rf"measured {re.escape(measure)} = ({_NUMBER})", chunk))))
            if len(values) > _MAX_MEASURED_VALUES:  # only the minimum, the maximum and a NaN affect the verdict
                numbers = sorted(value for value in values if not math.isnan(value))
                values[:] = numbers[:1] + numbers[-1:] + [value for value in values if math.isnan(value)][:1]
    searches = {pattern: first_match(pattern, _read_chunks(stderr)) for pattern in stderr_patterns}
    matches = {pattern: one_line(text) for pattern, text in searches.items() if text is not None}
    return ScriptOutput(sorted(done_ranks), measurements, matches, read_tail(stderr))


def read_tail(path: Path) -> str:
    """Return the end of a log file as printable text."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return printable(file.read(_TAIL_BYTES).decode(errors="replace")).strip()
