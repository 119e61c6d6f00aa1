"""The report of `compare`."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from ddprepro.check.report import CheckReport
from ddprepro.evidence.finding import Finding
from ddprepro.probe.protocol import Frame
from ddprepro.text import counted

Result = Literal["same", "different", "not_comparable"]
Quantity = Literal["weights", "optimizer_state", "inputs", "settings", "outputs", "gradients", "update"]
_LINES_OF_STDERR = 12
_JSON_KEYS = (
    *("result", "steps", "first_difference", "findings", "advice", "not_compared"),
    *("reason", "compared", "alterations", "relative_error", "tolerance"),
)


@dataclass(frozen=True)
class FirstDifference:
    """The earliest thing that differs by more than its tolerance. A number is None where it is not defined."""

    step: int
    what: Quantity
    names: list[str]  # The first is where the difference first shows.
    relative_error: float | None
    tolerance: float | None
    ratio: float | None  # the norm in the command's run over that in the other run
    location: str | None

    def describe(self) -> str:
        text = f"The first difference is at step {self.step}, in the {self.what.replace('_', ' ')}."
        if self.relative_error is None or self.tolerance is None:
            return text
        return f"{text} Its relative error is {self.relative_error:.2g}, and the tolerance is {self.tolerance:.2g}."


@dataclass(frozen=True)
class StepValues:
    """The values of one step in the first run and in the second. A value is None if it could not be read."""

    step: int
    losses: tuple[float | None, float | None]
    gradient_norms: tuple[float | None, float | None]


@dataclass(frozen=True)
class ModuleError:
    """The tensor of a module that is furthest from the reference. A number is None where it is not defined."""

    module: str
    tensor: str  # the rest of its name, such as ".weight"
    relative_error: float | None
    tolerance: float | None
    share_of_tolerance: float  # the error divided by the tolerance
    differs: bool  # It is False for an error over the tolerance that proves nothing, such as amplified rounding noise.
    is_first: bool  # True if the difference first shows here


@dataclass(frozen=True)
class ComparedRun:
    """The name of one of the two runs, such as "the reference", and its command."""

    name: str
    command: list[str]  # It is empty for a reference that is the first command on one rank.


@dataclass(frozen=True)
class CompareDetails:
    """What only the HTML report shows."""

    runs: list[ComparedRun] = field(default_factory=list)
    steps: list[StepValues] = field(default_factory=list)
    recorded_steps: int = 0  # `steps` has only some of them if the runs are long
    step: int = 0  # the step of `modules`
    kind: str = ""  # the tensors of `modules`, such as "gradients"
    modules: list[ModuleError] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)  # the recorded lines of the files of the findings


@dataclass(frozen=True)
class CompareReport:
    """The result of comparing two runs."""

    result: Result
    steps: int = 0  # how many steps were compared
    first_difference: FirstDifference | None = None
    findings: list[Finding] = field(default_factory=list)
    advice: list[Finding] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    reason: str | None = None  # why the runs are not comparable; it is also the first of `not_compared`
    compared: list[str] = field(default_factory=list)  # sentences that say what was compared with what
    alterations: list[str] = field(default_factory=list)  # sentences that say what ddprepro changed in the runs
    relative_error: float | None = None  # for "same": the largest of the whole gradient in any step
    tolerance: float | None = None  # for "same": the largest of the whole gradient in any step
    failed_run: CheckReport | None = field(default=None, repr=False)  # what `check` says of a run that went wrong
    details: CompareDetails = field(default_factory=CompareDetails, repr=False)

    @property
    def exit_status(self) -> int:
        return ("same", "different", "not_comparable").index(self.result)

    def headline(self) -> str:
        """Return the sentences that explain the result."""
        if self.first_difference:
            return self.first_difference.describe()
        if self.reason:
            return self.reason
        size = f"differ by at most {self.relative_error:.2g} of their norm" if self.relative_error else "are identical"
        return (
            f"The runs agree in {counted(self.steps, 'step')}. The gradients {size}. "
            f"A fault that changes them by more than {self.tolerance:.2g} of their norm would have shown."
        )

    def unexplained_stderr(self) -> list[str]:
        """Return the end of the standard error of a run that failed, unless a finding has a location."""
        if not (self.failed_run and self.failed_run.returncode) or any(finding.location for finding in self.findings):
            return []
        return [line for line in self.failed_run.stderr.splitlines() if line.strip()][-_LINES_OF_STDERR:]

    def as_data(self) -> dict[str, Any]:
        """Return the data that --json writes."""
        data = asdict(replace(self, failed_run=None, details=CompareDetails()))
        return {"schema": 1} | {key: data[key] for key in _JSON_KEYS}
