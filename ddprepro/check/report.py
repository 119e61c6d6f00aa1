"""The result of a check."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ddprepro.evidence.finding import Finding as Finding
from ddprepro.evidence.recording import Ending, LeftoverProcess

_IN_JSON = (
    *("findings", "advice", "checked", "not_checked", "unchecked_rules", "ignored"),
    *("ending", "returncode", "recovered_from", "left_running", "left_open"),
)


@dataclass(frozen=True)
class CheckReport:
    findings: list[Finding]
    advice: list[Finding]
    checked: list[str]
    not_checked: list[str]
    unchecked_rules: list[str]  # those that could not be applied at all
    ignored: list[str]
    ending: Ending
    returncode: int | None  # None if ddprepro ended the job, or the recording stops first
    recovered_from: list[str]
    left_running: list[LeftoverProcess]
    left_open: list[str] = field(default_factory=list)  # files that were open for writing when --steps ended the job

    strict: bool = False
    is_complete: bool = True  # False if the probe could not write all that it saw
    last_places: list[str] = field(default_factory=list)  # of the ranks, in a job that was interrupted or cut off
    references: dict[str, str] = field(default_factory=dict)  # how to name each finding's case on a command line
    stderr: str = field(default="", repr=False)  # its first and last half megabyte
    probe_error: str | None = None  # an error of the probe's own, which ended a process of the job
    is_stuck: bool | None = None  # known only of a job that was attached to
    hang_rules: tuple[str, ...] = ()
    # These three are known only to the check that ran the command.
    job_status: int | None = None
    died_of_ctrl_c: bool = False
    recording_problem: str | None = None

    @property
    def failed(self) -> bool:
        return bool(self.findings or self.probe_error or (self.strict and self.not_checked))

    def likely_cause(self) -> list[str]:
        """Of a hang, in a job that is still running."""
        hang = next((finding for finding in self.findings if finding.rule in self.hang_rules), None)
        if not hang:
            return []
        return [f"likely cause: {hang.rule}{f' at {hang.location}' if hang.location else ''}", *hang.evidence]

    def as_data(self) -> dict[str, Any]:
        """What --json writes."""
        data = asdict(self)
        attached = {} if self.is_stuck is None else {"stuck": self.is_stuck, "places": self.last_places}
        return {"schema": 1} | {key: data[key] for key in _IN_JSON} | attached
