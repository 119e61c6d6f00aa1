"""The report of `check` and `attach`: the findings, and what was and was not checked."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from ddprepro.evidence.finding import Finding as Finding
from ddprepro.evidence.recording import JobEnding, LeftoverProcess
from ddprepro.probe.protocol import Frame

CheckStatus = Literal["failed", "advice", "passed", "ignored", "not checked", "limitation"]
_JSON_KEYS = (
    *("findings", "advice", "checked", "not_checked", "unchecked_rules", "ignored"),
    *("ending", "returncode", "recovered_from", "left_running", "left_open", "compare_command"),
)


@dataclass(frozen=True)
class TableRow:
    """The checks that have the same status for the same reason. A check is the rules that share a `checks` label.

    A "limitation" row names no check. It describes something that was left out, although the checks could run.
    """

    status: CheckStatus
    explanation: str  # the rule that has the finding, or the reason why something was not checked
    checks: list[str]


@dataclass(frozen=True)
class CollectiveCell:
    """What one rank did at one collective number."""

    text: str  # the operation and its arguments, or the reason why there is none
    is_known: bool = False
    via: str = ""  # the torch function that the user called, if it is not the operation itself
    location: str = ""
    is_unfinished: bool = False


@dataclass(frozen=True)
class CollectiveColumn:
    """The ranks that agree in every row of a grid."""

    ranks: list[int]
    cells: list[CollectiveCell]


@dataclass(frozen=True)
class CollectiveGrid:
    """Consecutive collectives of one process group, with a row for each number."""

    title: str
    numbers: list[int]
    columns: list[CollectiveColumn]
    mismatch: int | None  # the number of the row that a finding reports
    omitted_ranks: list[int]  # the ranks of the columns that are left out


@dataclass(frozen=True)
class RankMessage:
    """The message of an exception, with all the ranks that have it."""

    ranks: list[int]
    message: str


@dataclass(frozen=True)
class RankStack:
    """A stack or a traceback, with all the ranks that have it."""

    ranks: list[int]
    process: str  # the words that name a process which is not a rank itself, such as "the launching process"
    text: str  # what the process was doing, such as "in barrier" or "raised KeyError"
    frames: list[Frame]
    messages: list[RankMessage] = field(default_factory=list)  # of the exception
    other_messages: int = 0  # how many different messages are left out


@dataclass(frozen=True)
class JobDetails:
    """What only the HTML report shows."""

    command: list[str] = field(default_factory=list)
    mismatches: list[CollectiveGrid | None] = field(default_factory=list)  # for each finding, and then each advice
    last_collectives: list[CollectiveGrid] = field(default_factory=list)
    other_groups: int = 0  # how many process groups are left out
    stacks: list[RankStack] = field(default_factory=list)
    other_stacks: int = 0  # how many different stacks are left out
    frames: list[Frame] = field(default_factory=list)  # the recorded lines of the files of the findings and stacks


@dataclass(frozen=True)
class CheckReport:
    """The result of checking one job.

    `job_status`, `died_of_ctrl_c` and `recording_problem` are set only by the process that ran or attached to the job.
    They are not set when a stored recording is analysed.
    """

    findings: list[Finding]
    advice: list[Finding]
    checked: list[str]  # the checks that had enough data to detect a problem, whether or not they found one
    not_checked: list[str]  # sentences that say what was not checked, and why
    unchecked_rules: list[str]  # the ids of the rules that did not have enough data
    ignored: list[str]
    ending: JobEnding
    returncode: int | None  # None if ddprepro stopped the job, or if the recording ends before the job does
    recovered_from: list[str]  # the failure before torchrun restarted a job that then finished
    left_running: list[LeftoverProcess]
    left_open: list[str]  # the files that were open for writing when --steps stopped the job
    table: list[TableRow]
    is_complete: bool  # False if the recording was cut off, or if the probe could not write all of its data
    last_places: list[str]  # where each rank was, in a job that was interrupted, cut off or attached to
    references: dict[str, str]  # for the case of each finding, the argument that names it on a command line
    stderr: str = field(repr=False)  # the first and the last half megabyte of the job's standard error
    probe_error: str | None  # an error in the probe that made a process of the job exit
    is_stuck: bool | None  # None unless ddprepro attached to the job, and could tell
    hang_rules: tuple[str, ...]
    compare_command: str | None = None  # It judges the loss and the scale of the gradients, which `check` cannot.
    strict: bool = False
    job_status: int | None = None
    died_of_ctrl_c: bool = False
    recording_problem: str | None = None
    details: JobDetails = field(default_factory=JobDetails, repr=False)

    @property
    def failed(self) -> bool:
        """Return True for a finding, a fatal error in the probe, or something not checked under `strict`."""
        return bool(self.findings or self.probe_error or (self.strict and self.not_checked))

    def likely_cause(self) -> list[str]:
        """Return the lines that explain a hang in a job that is still running, or no lines if no rule explains it."""
        hang = next((finding for finding in self.findings if finding.rule in self.hang_rules), None)
        if not hang:
            return []
        return [f"Likely cause: {hang.rule}{f' at {hang.location}' if hang.location else ''}", *hang.evidence]

    def as_data(self) -> dict[str, Any]:
        """Return the data that --json writes."""
        data = asdict(replace(self, details=JobDetails()))
        attach_keys = {"stuck": self.is_stuck, "places": self.last_places} if self.ending == "attached" else {}
        return {"schema": 1} | {key: data[key] for key in _JSON_KEYS} | attach_keys
