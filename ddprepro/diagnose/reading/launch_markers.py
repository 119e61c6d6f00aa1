"""Finding the lines that show which launcher started a job, and where a new launch begins.

Every block of the log is searched, including those that the prefilter skips, so that all launches are counted.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ahocorasick_rs import AhoCorasick

from ddprepro.catalog.signature import JobLauncher
from ddprepro.diagnose.reading.prefilter import RawWindow

_OMP_BANNER = "Setting OMP_NUM_THREADS environment variable for each process"
_LOGGED = re.compile(r"WARNING|run\.py|distributed\.run")
_CONTEXT_CHARS = 200
# These are printed before any rank starts.
_LAUNCHER_BANNERS = (
    "nohup: ",
    _OMP_BANNER,
    "The module torch.distributed.launch is deprecated",
    "Starting elastic_operator with launch configs",
    "(Re)starting worker group",
    ":main] cmd = ",
    ":main] WORLD INFO DICT",
    "The following values were not passed to `accelerate launch`",
)
# These are printed once in each launch, but other output may come before them.
_SETUP_MESSAGES = (
    "Started a local Ray instance",
    "Initializing distributed: GLOBAL_RANK: 0,",
    "initializing ddp: GLOBAL_RANK: 0,",
    "| distributed init (rank 0",
    "store_based_barrier_key:1 to store for rank: 0",
    "Initializing TorchBackend in DeepSpeed",
    "> initializing torch distributed ...",
    "INFO - Environment info:",
)
# A launcher comes before those that it uses itself, or that are used to start it.
_LAUNCHER_TEXTS: dict[JobLauncher, tuple[str, ...]] = {
    "accelerate": ("accelerate/commands/launch.py", "not passed to `accelerate launch`"),
    "deepspeed": (":main] cmd = ", ":sigkill_handler] ", ":main] WORLD INFO DICT"),
    "torchrun": ("distributed/run.py", "distributed.run:", "elastic.multiprocessing", "elastic/multiprocessing"),
    "lightning": ("GLOBAL_RANK: 0,", "Forcefully terminating all other processes"),
    "spawn": ("multiprocessing.spawn.Process", "torch/multiprocessing/spawn.py"),
    "mpirun": ("mpirun noticed", "mpirun detected"),
    "srun": ("srun: ",),
}
_TEXTS = sorted({*_LAUNCHER_BANNERS, *_SETUP_MESSAGES, *(text for texts in _LAUNCHER_TEXTS.values() for text in texts)})
_JOB_OUTPUT = re.compile(r"Traceback \(most|[a-z]Error: |: error: |exitcode|oss\W{1,4}\d|it/s|s/it|exits (?:succ|with)")
_MAX_MARKERS = 20_000
_MIN_DIFFERENT_LETTERS = 8
_MAX_FIRST_LINE_CHARS = 200
_NOT_A_FIRST_LINE = re.compile(r'Traceback|File "|frame #|rror|oss\W{1,4}\d|it/s|s/it|NCCL')
_HEAD_CHARS = 2000


@dataclass(frozen=True, order=True)
class LaunchMarker:
    """A line that is printed when a job starts."""

    offset: int
    line: int
    text: str
    follows_output: bool  # True if a job trained or failed between the previous marker and this one

    @property
    def is_from_launcher(self) -> bool:
        return self.text in _LAUNCHER_BANNERS


@dataclass
class LaunchMarkers:
    """The markers in one file."""

    first_line: str = ""  # a pattern for the first line, which a job that is launched again prints again
    first_line_number: int = 0
    markers: list[LaunchMarker] = field(default_factory=list)
    last_offsets: dict[str, int] = field(default_factory=dict)

    def launcher_after(self, offset: int) -> JobLauncher | None:
        """Return the launcher that the log shows from an offset on."""
        seen = {text for text, last in self.last_offsets.items() if last >= offset}
        return next((launcher for launcher, texts in _LAUNCHER_TEXTS.items() if seen.intersection(texts)), None)

    def repeats_of_first_line(self, raw: RawWindow) -> Iterator[tuple[int, int]]:
        """Yield the offset and the number of each line in a window that repeats the first line."""
        for match in re.finditer(self.first_line, raw.text) if self.first_line else ():
            yield raw.offset + match.start(), raw.line_number(match.start())

    def add(self, raw: RawWindow, index: int, text: str) -> None:
        offset = raw.offset + index
        if offset <= self.last_offsets.get(text, -1):  # neighbouring windows overlap
            return
        self.last_offsets[text] = offset
        if text in _LAUNCHER_BANNERS + _SETUP_MESSAGES and len(self.markers) < _MAX_MARKERS:
            previous = (self.markers[-1].offset if self.markers else 0) - raw.offset
            follows_output = previous < 0 or bool(_JOB_OUTPUT.search(raw.text, previous, index))
            if not (follows_output and self._is_buffered(raw, index, text)):
                self.markers.append(LaunchMarker(offset, raw.line_number(index), text, follows_output))

    def _is_buffered(self, raw: RawWindow, index: int, text: str) -> bool:
        """Return True for a banner that an old torch.distributed.launch printed to a buffer, and wrote as it exited."""
        if text != _OMP_BANNER or _LOGGED.search(raw.text, max(0, index - _CONTEXT_CHARS), index):
            return False
        return not (self.markers and self.markers[0].text == _OMP_BANNER)


def _first_line(text: str) -> tuple[str, int]:
    """Return a pattern for the first line with words, in which the numbers may differ, and that line's number.

    The pattern is empty if the log begins in the middle of a job, with a step or an error.
    """
    lines = text[:_HEAD_CHARS].split("\n")
    for number, line in enumerate(lines):
        if len(set(filter(str.isalpha, line))) >= _MIN_DIFFERENT_LETTERS and not line.startswith("nohup: "):
            is_in_traceback = 'File "' in "".join(lines[number + 1 : number + 3]).partition("Traceback")[0]
            if is_in_traceback or _NOT_A_FIRST_LINE.search("".join(lines[: number + 1])):
                return "", number + 1
            literals = re.split(r"\d+", re.sub(r"^[\W\d]+", "", line[:_MAX_FIRST_LINE_CHARS].rstrip()))
            return r"\d+".join(map(re.escape, literals)), number + 1
    return "", 0


def find_markers(windows: Iterable[RawWindow], found: dict[int, LaunchMarkers]) -> Iterator[RawWindow]:
    """Add the markers of each file to `found`, under the file's index, and yield the windows unchanged."""
    automaton = AhoCorasick(_TEXTS)
    for raw in windows:
        if raw.source_index not in found:
            found[raw.source_index] = LaunchMarkers(*_first_line(raw.text))
        core = raw.text[raw.core.start : raw.core.stop]
        for number, start, _ in automaton.find_matches_as_indexes(core, overlapping=True):
            found[raw.source_index].add(raw, raw.core.start + start, _TEXTS[number])
        yield raw
