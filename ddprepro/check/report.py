"""The report of `check` and `attach`: the findings, and what was and was not checked."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ddprepro.evidence.finding import Finding as Finding
from ddprepro.evidence.recording import JobEnding, LeftoverProcess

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
        data = asdict(self)
        attach_keys = {"stuck": self.is_stuck, "places": self.last_places} if self.ending == "attached" else {}
        return {"schema": 1} | {key: data[key] for key in _JSON_KEYS} | attach_keys
