"""The schema of the JSON reports of `run` and `matrix`. Keys may be added, but never removed or redefined."""

from collections import Counter
from enum import Enum
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from ddprepro.text import counted

_MAX_CI_SHARDS = 999_999
AFFECTED = "affected"  # the value of --torch that selects a torch version for each case
Outcome = Literal["failed_as_declared", "succeeded", "unexpected", "not_run", "error"]
Behaviour = Literal["success", "error", "hang", "silent"]  # what a script did, whether expected or not


class Verdict(str, Enum):
    """The overall result of a case. docs/verdicts.md explains each value."""

    REPRODUCED = "reproduced"
    UNAFFECTED = "unaffected"
    SKIPPED = "skipped"
    NOT_REPRODUCED = "not_reproduced"
    WRONG_FAILURE = "wrong_failure"
    REGRESSED = "regressed"
    FIX_FAILED = "fix_failed"
    ERROR = "error"

    @property
    def fails(self) -> bool:
        return self not in (Verdict.REPRODUCED, Verdict.UNAFFECTED, Verdict.SKIPPED)


class _ReportModel(BaseModel):
    """The base class of all parts of a report. It keeps unknown keys, which a later release may have written."""

    model_config = ConfigDict(extra="allow", populate_by_name=True, defer_build=True)


class ExceptionInfo(_ReportModel):
    """The exception that a script failed with, and the process that raised it."""

    type: str
    message: str
    role: str
    rank: int | None
    location: str | None


class RankLocation(_ReportModel):
    """Where one rank was when ddprepro killed a script. `call` is the distributed call that it was in, if any."""

    rank: int
    call: str | None
    location: str
    source: str


class ScriptResult(_ReportModel):
    """The result of one script of a case.

    `does` is the script's description from case.toml. `expected` and `seen` describe, for people, what the script
    should do and what it did. `warm_disagreement` is what it did after a warm start, if that gave another verdict than
    the cold start.
    """

    name: str
    does: str = ""
    outcome: Outcome
    behaviour: Behaviour | None = None
    form: str | None = None  # like `behaviour`, but different for different errors
    expected: str = ""
    seen: str
    seconds: float = 0.0
    start: Literal["warm", "cold"] | None = None
    warm_disagreement: str | None = None
    returncode: int | None = None
    backend: str | None = None
    exception: ExceptionInfo | None = None
    waits: list[RankLocation] = []
    measurements: dict[str, float | str] = {}  # "nan" and "inf" are strings, since JSON has no such numbers
    command: str = ""
    logs: list[str] = []
    stderr_tail: str = ""


class CaseResult(_ReportModel):
    """The verdict of one case, with the results of its scripts. The broken script comes first."""

    id: str
    title: str = ""
    verdict: Verdict
    reason: str
    fixed_upstream_in: str | None = None  # for "unaffected": the torch release that fixed the failure
    seconds: float  # the sum over its scripts, which may run in parallel
    elapsed: float | None = None  # from the start of its first script to the end of its last
    torch: str = ""
    python: str = ""
    device: str = ""
    backend: str = ""
    cpu_only: bool = False
    strict_failure: str | None = None
    scripts: list[ScriptResult]
    fix_diff: list[str] = []  # the lines of the diff from the broken script to the recommended fix

    @property
    def failed(self) -> bool:
        return self.verdict.fails or self.strict_failure is not None


class Environment(_ReportModel):
    """The software and hardware that cases ran on."""

    python: str
    torch: str
    device: str
    backend: str
    world_size: int
    nodes: int = 1
    gpus: list[str] = []
    gpu_problem: str = ""
    hardware: str = ""

    @classmethod
    def unbuilt(cls, torch: str, world_size: int) -> "Environment":
        """Return a placeholder for a torch version whose environment has not been built."""
        return cls(python="", torch=torch, device="", backend="", world_size=world_size)

    def describe(self) -> str:
        if not self.python:
            return f"torch {self.torch}"
        ranks = counted(self.world_size, "rank") + (f" across {self.nodes} nodes" if self.nodes > 1 else "")
        if not self.gpus:
            devices = f"on the CPU with gloo (GPU: {self.gpu_problem})"
        else:
            preposition = "sharing" if len(self.gpus) * self.nodes < self.world_size else "on"
            devices = f"{preposition} {len(self.gpus) * self.nodes} x {self.gpus[0]} with {self.backend}"
        return f"torch {self.torch}, Python {self.python}, {ranks} {devices}"


class CiShard(_ReportModel):
    """Identifies the part of a run that a report holds, as chosen by --shard INDEX/COUNT."""

    index: int = Field(ge=1)
    count: int = Field(ge=1, le=_MAX_CI_SHARDS)
    cases: list[str]  # the ids of the cases of all CI shards together
    versions: list[str] = []


class ReportHeader(_ReportModel):
    """The keys that the reports of `run`, `matrix` and `bisect` have in common."""

    format: Literal[1] = Field(default=1, alias="schema")
    ddprepro: str = ""
    command: str = ""
    interrupted: bool = False


class RunReport(ReportHeader):
    """The report of `run` or `run-all`, or of one torch version in a matrix."""

    shard: CiShard | None = None
    requested_torch: str | None = None
    error: str | None = None  # why the run stopped early or did not start
    environment: Environment
    environments: list[Environment] = []  # with --torch affected: all environments that were used
    cases: list[CaseResult]

    @property
    def failed(self) -> bool:
        return self.error is not None or any(case.failed for case in self.cases)

    @property
    def runs(self) -> list["RunReport"]:
        """A list of only this report, so that callers can treat it like a MatrixReport."""
        return [self]

    def environment_of(self, case: CaseResult) -> Environment:
        matching = (env for env in self.environments if (env.torch, env.python) == (case.torch, case.python))
        return next(matching, self.environment)

    def describe_environments(self) -> str:
        return "; ".join(environment.describe() for environment in self.environments or [self.environment])

    def summary(self) -> str:
        """Return one line that counts the verdicts."""
        counts = Counter(case.verdict for case in self.cases)
        parts = [f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]] or ["no results"]
        if strict_failures := sum(case.strict_failure is not None for case in self.cases):
            parts.append(f"{strict_failures} failed by --strict")
        if disagreements := sum(s.warm_disagreement is not None for case in self.cases for s in case.scripts):
            parts.append(f"{counted(disagreements, 'script')} differed between a warm and a cold start")
        if self.interrupted:
            parts.append("interrupted")
        return ", ".join(parts)


class MatrixReport(ReportHeader):
    """The report of `matrix`, with one run for each torch version."""

    shard: CiShard | None = None
    runs: list[RunReport]

    @property
    def failed(self) -> bool:
        return any(run.failed for run in self.runs)


AnyReport = RunReport | MatrixReport
