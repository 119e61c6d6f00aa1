"""The JSON reports. Keys may be added; none is removed or given another meaning."""

from collections import Counter
from enum import Enum
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from ddprepro.text import counted

MAX_SHARDS = 999_999
AFFECTED = "affected"  # as requested_torch: each case chose its own
Outcome = Literal["failed_as_declared", "succeeded", "unexpected", "not_run", "error"]
Behaviour = Literal["success", "error", "hang", "silent"]  # what a script did, whatever was expected of it


class Verdict(str, Enum):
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


class Stored(BaseModel):
    # Keys from a later release survive a merge.
    model_config = ConfigDict(extra="allow", populate_by_name=True, defer_build=True)


class ExceptionSeen(Stored):
    type: str
    message: str
    role: str
    rank: int | None
    location: str | None


class WaitSeen(Stored):
    rank: int
    call: str | None
    location: str
    source: str


class ScriptResult(Stored):
    name: str
    does: str = ""
    outcome: Outcome
    behaviour: Behaviour | None = None
    form: str | None = None  # finer than behaviour: it tells one error from another
    expected: str = ""
    seen: str
    seconds: float = 0.0
    start: Literal["warm", "cold"] | None = None
    warm_disagreement: str | None = None
    returncode: int | None = None
    backend: str | None = None
    exception: ExceptionSeen | None = None
    waits: list[WaitSeen] = []
    measurements: dict[str, float | str] = {}  # "nan" and "inf" are strings, since JSON has no such numbers
    command: str = ""
    logs: list[str] = []
    stderr_tail: str = ""


class CaseResult(Stored):
    id: str
    title: str = ""
    verdict: Verdict
    reason: str
    fixed_upstream_in: str | None = None  # the release, if that is why it is unaffected
    seconds: float  # the sum of its scripts', which may run side by side
    elapsed: float | None = None  # from the start of its first script to the end of its last
    torch: str = ""
    python: str = ""
    device: str = ""
    backend: str = ""
    cpu_only: bool = False
    strict_failure: str | None = None
    scripts: list[ScriptResult]

    @property
    def failed(self) -> bool:
        return self.verdict.fails or self.strict_failure is not None


class Environment(Stored):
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
        return cls(python="", torch=torch, device="", backend="", world_size=world_size)

    def describe(self) -> str:
        if not self.python:
            return f"torch {self.torch}"
        ranks = counted(self.world_size, "rank") + (f" across {self.nodes} nodes" if self.nodes > 1 else "")
        if not self.gpus:
            where = f"on the CPU with gloo (GPU: {self.gpu_problem})"
        else:
            sharing = "sharing" if len(self.gpus) * self.nodes < self.world_size else "on"
            where = f"{sharing} {len(self.gpus) * self.nodes} x {self.gpus[0]} with {self.backend}"
        return f"torch {self.torch}, Python {self.python}, {ranks} {where}"


class Shard(Stored):
    index: int = Field(ge=1)
    count: int = Field(ge=1, le=MAX_SHARDS)
    cases: list[str]  # the whole selection, of which this report holds a part
    versions: list[str] = []


class Header(Stored):
    format: Literal[1] = Field(default=1, alias="schema")
    ddprepro: str = ""
    command: str = ""
    interrupted: bool = False


class Report(Header):
    shard: Shard | None = None


class RunReport(Report):
    requested_torch: str | None = None
    error: str | None = None  # what ended the run early, or kept it from starting
    environment: Environment
    environments: list[Environment] = []  # under --torch affected, every one that was used
    cases: list[CaseResult]

    @property
    def failed(self) -> bool:
        return self.error is not None or any(case.failed for case in self.cases)

    @property
    def runs(self) -> list["RunReport"]:
        return [self]

    def environment_of(self, case: CaseResult) -> Environment:
        used = (one for one in self.environments if (one.torch, one.python) == (case.torch, case.python))
        return next(used, self.environment)

    def describe_environments(self) -> str:
        return "; ".join(environment.describe() for environment in self.environments or [self.environment])

    def summary(self) -> str:
        counts = Counter(case.verdict for case in self.cases)
        parts = [f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]] or ["no results"]
        if strict := sum(case.strict_failure is not None for case in self.cases):
            parts.append(f"{strict} failed by --strict")
        if disagreed := sum(s.warm_disagreement is not None for case in self.cases for s in case.scripts):
            parts.append(f"{counted(disagreed, 'script')} differed between warm and cold")
        return ", ".join(parts + (["interrupted"] if self.interrupted else []))


class MatrixReport(Report):
    runs: list[RunReport]

    @property
    def failed(self) -> bool:
        return any(run.failed for run in self.runs)


AnyReport = RunReport | MatrixReport
