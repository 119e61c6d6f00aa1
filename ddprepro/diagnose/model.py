"""The data classes of a diagnosis. `ddprepro.api` returns Diagnosis, Match, Note and Quote."""

from dataclasses import dataclass, field
from typing import Literal

from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import Confidence, JobLauncher
from ddprepro.evidence.finding import Finding

Ending = Literal["failed", "finished", "unknown"]


@dataclass(frozen=True, order=True)
class Quote:
    """One line of a log. Quotes sort by file, and then by their place in the file."""

    source_index: int
    line: int
    offset: int
    source: str = field(compare=False)
    text: str = field(compare=False)

    @property
    def line_id(self) -> tuple[int, int]:
        return self.source_index, self.line


@dataclass(frozen=True)
class Occurrence:
    """One appearance of a message in a log."""

    quote: Quote
    rank: int | None = None
    location: str | None = None  # the last frame in the user's code
    support: Quote | None = None  # a second line that is shown with it
    package_frame: str | None = None  # the frame that raised the error, if it is in an installed package
    error_text: str = ""  # the text from the start of the error that contains the message
    frames_text: str = ""  # the end of the traceback above that error
    error_id: tuple[int, int] = (0, 0)  # the source index and offset of that error; several messages may share it


@dataclass(frozen=True)
class ProcessExit:
    """A report that a process was killed by a signal, or that it exited with an error status.

    `failed_first` is True if the report says that the failure started with this process. Such a report overrides the
    others, which may be about processes that the launcher killed afterwards.
    """

    signal: str | None  # None if the process exited with a status
    label: str  # how the report names the process, with {} for its number, such as "local rank {}"
    rank: int | None
    failed_first: bool
    host: str | None = None  # torchrun's summary gives the host and the time of the failure
    minute: str | None = None


@dataclass(frozen=True)
class Match:
    """A case or known error whose signature matches the log."""

    case: CatalogItem
    confidence: Confidence
    evidence: list[Quote]
    location: str | None  # the last frame in the user's code
    rank: int | None  # the rank that printed the quoted line
    ranks: list[int]  # all the ranks that printed the message
    copies: int  # the number of lines that matched
    facts: list[str] = field(default_factory=list)  # sentences about values in this log, such as memory sizes
    causes: list[int] = field(default_factory=list)  # the numbered causes on the page that the log supports


@dataclass(frozen=True)
class Note:
    """A remark about the log that is not a match, such as an unrecognised error. docs/diagnose.md lists the kinds."""

    kind: str
    text: str
    quote: Quote | None = None
    location: str | None = None
    rank: int | None = None
    support: Quote | None = None  # the last error of a chain, or the line with the type of a C++ exception
    facts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Diagnosis:
    """The result of diagnosing the logs of one job."""

    matches: list[Match]  # the best match is first
    notes: list[Note]
    findings: list[Finding] = field(default_factory=list)  # from Flight Recorder dumps or py-spy stacks
    ending: Ending = "unknown"  # of the last launch in the log, which the matches are about
    runs: int = 1  # the number of launches in the log
    launcher: JobLauncher | None = None
