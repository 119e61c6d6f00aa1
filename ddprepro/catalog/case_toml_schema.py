"""The schema of case.toml. docs/case-format.md and docs/extending.md describe each key."""

import re
import signal
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from ddprepro.catalog.signature import STRING_OR_LIST, Signature, TomlTable, slow_check


def _check_regex(text: str) -> None:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None


def _check_version_range(text: str) -> None:
    from packaging.specifiers import SpecifierSet  # imported late, so that `diagnose` starts quickly

    try:
        SpecifierSet(text)
    except ValueError:
        raise ValueError(f"'{text}' is not a version range such as '>=1.10,<2.12'") from None


def _validate_signal(name: str) -> str:
    if name not in signal.Signals.__members__:
        raise ValueError(f"'{name}' is not a signal name such as 'SIGABRT'")
    return name


def _validate_inner_path(path: str) -> str:
    if not PurePosixPath(path).parts or path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise ValueError(f"'{path}' is not a path inside the case's folder")
    return path


Regex = Annotated[str, Field(min_length=1), slow_check(_check_regex)]
VersionRange = Annotated[str, slow_check(_check_version_range)]
Names = Annotated[list[str], STRING_OR_LIST, Field(min_length=1)]
Launcher = Literal["python", "torchrun", "torch.distributed.launch", "notebook"]
Role = Literal["launcher", "rank", "worker"]
ShmSize = Annotated[str, Field(pattern=r"^[1-9][0-9]*[kmg]$")]
Ranks = Annotated[int, Field(ge=1, le=64)]
Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Variables = dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Word]


class Citation(TomlTable):
    """A forum thread, bug report or document that describes the failure."""

    title: str
    url: str | None = None


class Requirements(TomlTable):
    """The hardware and software that a script needs in order to run."""

    gpus: int = Field(default=0, ge=0)
    gpu_per_rank: bool = False
    shared_gpu: bool = False
    modules: list[str] = Field(default_factory=list)
    files: list[Annotated[str, AfterValidator(_validate_inner_path)]] = Field(default_factory=list)
    torch: VersionRange = ""
    python: VersionRange = ""
    min_ranks: int = Field(default=1, ge=1)
    max_ranks: int | None = Field(default=None, ge=1)
    cpu_build: bool = False


class ExpectationScope(TomlTable):
    """The versions and the backend to which an [[expect]] table applies. An empty value means all of them."""

    torch: VersionRange = ""
    python: VersionRange = ""
    backend: Literal["gloo", "nccl"] | None = None


class ExpectError(ExpectationScope):
    """The broken script is expected to raise an exception."""

    kind: Literal["error"]
    type: Names
    message: Regex
    role: Role
    through: Regex | None = None


class ExpectExit(ExpectationScope):
    """A process of the broken script is expected to exit with a status or a signal, and raise no exception."""

    kind: Literal["exit"]
    status: int | None = Field(default=None, ge=1, le=255)
    signal: Annotated[str, AfterValidator(_validate_signal)] | None = None
    stderr: Regex | None = None
    role: Role

    @model_validator(mode="after")
    def _require_status_or_signal(self) -> "ExpectExit":
        if (self.status is None) == (self.signal is None):
            raise ValueError("give either 'status' or 'signal'")
        return self

    @property
    def returncode(self) -> int:
        return self.status or -signal.Signals[str(self.signal)].value


class ExpectHang(ExpectationScope):
    """The broken script is expected to hang, with its ranks waiting in the given functions."""

    kind: Literal["hang"]
    calls: Names


class ExpectWrongResult(ExpectationScope):
    """The broken script is expected to finish, but to print a number that is outside its healthy range."""

    kind: Literal["wrong_result"]
    measure: str = Field(min_length=1)
    healthy_min: float | None = None
    healthy_max: float | None = None

    @model_validator(mode="after")
    def _require_valid_bounds(self) -> "ExpectWrongResult":
        if self.healthy_min is None and self.healthy_max is None:
            raise ValueError("give 'healthy_min', 'healthy_max' or both")
        if self.healthy_min is not None and self.healthy_max is not None and self.healthy_min > self.healthy_max:
            raise ValueError("'healthy_min' is above 'healthy_max'")
        return self

    def is_healthy(self, value: float) -> bool:
        meets_min = self.healthy_min is None or value >= self.healthy_min
        return meets_min and (self.healthy_max is None or value <= self.healthy_max)


class ExpectFinding(ExpectationScope):
    """A rule of `check` is expected to have a finding in the broken script."""

    kind: Literal["finding"]
    rule: str = Field(min_length=1)


Expectation = ExpectError | ExpectExit | ExpectHang | ExpectWrongResult | ExpectFinding


class ScriptOptions(TomlTable):
    """A [scripts.NAME] table, which overrides the case's options for one script."""

    does: str = ""
    file: str | None = None
    launcher: Launcher | None = None
    cells: list[str] | None = None
    shm_size: ShmSize | None = None
    ranks: Ranks | None = None
    args: list[Word] | None = None
    env: Variables | None = None
    requires: Requirements = Field(default_factory=Requirements)


class CommonRecord(TomlTable):
    """The keys of case.toml that cases and known errors share."""

    format: Literal[1] = 1
    title: str = Field(min_length=1)
    tags: list[str] = Field(default_factory=list)
    sources: list[Citation] = Field(default_factory=list)


class CaseRecord(CommonRecord):
    """The case.toml of a case."""

    launcher: Launcher
    cells: list[str] | None = None
    args: list[Word] = Field(default_factory=list)
    env: Variables = Field(default_factory=dict)
    ranks: Ranks | None = None
    steps: int | None = Field(default=None, ge=1)
    device: Literal["any", "cpu"] = "any"
    why_cpu: str = ""
    visible_gpus: int | None = Field(default=None, ge=1)
    shm_size: ShmSize | None = None
    rendezvous_env: bool = True
    trains: bool = True
    process_group: bool = True
    cold: bool = False
    one_host: bool = False
    requires: Requirements = Field(default_factory=Requirements)
    expect: list[Annotated[Expectation, Field(discriminator="kind")]] = Field(min_length=1)
    recommended: str = "fixed"
    scripts: dict[str, ScriptOptions] = Field(default_factory=dict)
    signature: Signature | None = None


class KnownErrorRecord(CommonRecord):
    """The case.toml of a known error.

    Every `kind` except "cause" is a symptom of some other failure. "after_effect" is the stored name for a secondary
    error. `precedence` orders the known errors that appear in one log, highest first. `certain_in` is the role of the
    process in which a "possible" match is certain.
    """

    kind: Literal["cause", "after_effect", "wrapper", "timeout"] = "cause"
    precedence: int = 0
    certain_in: Role | None = None
    signature: Signature
