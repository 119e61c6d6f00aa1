"""The events that are found in a log. The timeline puts them in order, and the root cause is chosen among them."""

from dataclasses import dataclass, field
from enum import IntEnum

from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import Confidence
from ddprepro.diagnose.model import Occurrence, ProcessExit, Quote

_STOP_SIGNALS = ("SIGTERM", "SIGHUP")


class Severity(IntEnum):
    """How an error was printed. The way that most surely ends a job comes first."""

    REPORTED = 0  # a launcher, a scheduler or a shell reports that a process has ended
    FATAL = 1  # an exception that nothing caught
    CAUGHT = 2  # a traceback that the program printed itself, or that ended only a thread
    PRINTED = 3  # an error message without a traceback
    WARNING = 4  # a warning, or an exception that Python ignored
    ERROR_LINE = 5  # a line that is marked as an error, but names no exception


@dataclass(frozen=True)
class ErrorEvent:
    """One error in a log: a match of a signature, a report of a process exit, or an error that is neither."""

    where: Occurrence
    severity: Severity
    item: CatalogItem | None = None
    confidence: Confidence = "certain"
    may_follow: bool = False  # True if another failure could have caused this one
    exit: ProcessExit | None = None
    line_before: Quote | None = None  # for a secondary error, unless that line reports a step

    @property
    def offset(self) -> int:
        return self.where.quote.offset

    @property
    def kind(self) -> str:
        """Return "exit", "interrupt", "unknown", or the `kind` of the matched item. A case is a "cause"."""
        if self.exit:
            return "interrupt" if self.exit.signal == "SIGINT" else "exit"
        if not self.item:
            return "unknown"
        return self.item.record.kind if isinstance(self.item, KnownError) else "cause"

    @property
    def may_be_cause(self) -> bool:
        """Return True for a matched cause or an unknown error, and False for a symptom or a process exit."""
        return self.kind in ("cause", "unknown")

    @property
    def is_independent(self) -> bool:
        """Return True unless the error is of a type that another failure can cause."""
        return self.may_be_cause and not self.may_follow

    @property
    def is_new_failure(self) -> bool:
        """Return True if the error ends a process, and an earlier error of the same launch would not explain it."""
        if self.exit:
            is_first = self.exit.failed_first or self.exit.label == "a process"
            return is_first and self.exit.signal in ("SIGKILL", "SIGSEGV", "SIGBUS", "SIGINT")
        return self.is_independent and self.severity <= Severity.FATAL

    @property
    def ends_launch(self) -> bool:
        """Return True if a launcher or a scheduler says that the whole launch is over."""
        if self.exit:
            return self.kind == "exit" and self.exit.failed_first and "worker" not in self.exit.label
        return self.severity == Severity.REPORTED and self.confidence == "certain"

    @property
    def is_outside_stop(self) -> bool:
        """Return True if a person or a scheduler stopped the job. A rank's SIGTERM may come from its own launcher."""
        is_whole_job = (
            self.exit
            and self.exit.label in ("the launcher", "the job", "the command")
            and self.exit.signal in _STOP_SIGNALS
        )
        return bool(is_whole_job) or self.kind == "interrupt"


@dataclass(frozen=True, order=True)
class NcclWarning:
    """One warning from NCCL. A warning that torch repeats in its error is certainly about it, so it sorts first."""

    is_outside_error: bool
    quote: Quote
    text: str


@dataclass(frozen=True)
class WatchdogLine:
    """A line in which a rank's NCCL watchdog reports a timeout, or the last collective that the rank has enqueued."""

    where: Occurrence
    rank: int
    is_in_subgroup: bool
    fields: dict[str, str | None]  # the values in the line, by the names that parsers/nccl_watchdog.py gives them


@dataclass
class FileEvents:
    """Everything that was found in one file of a log.

    Attributes:
        steps: The offsets of the lines that report training steps.
        first_line_repeats: The offset and the number of each line that repeats the file's first line.
        truncation: The last line, if the file ends inside a traceback.
        last_frame_offset: The place of that traceback's last frame.
        guesses: The causes that the last frame of that traceback suggests.
    """

    source: str
    attempt: int  # the number of the restart, if the file is in a torchrun log folder
    errors: list[ErrorEvent] = field(default_factory=list)
    steps: set[int] = field(default_factory=set)
    finish_lines: set[Quote] = field(default_factory=set)
    first_line_repeats: set[tuple[int, int]] = field(default_factory=set)
    nccl_warnings: list[NcclWarning] = field(default_factory=list)
    watchdog_lines: list[WatchdogLine] = field(default_factory=list)
    truncation: Occurrence | None = None
    last_frame_offset: int = 0
    guesses: list[ErrorEvent] = field(default_factory=list)
    last_line: int = 0
