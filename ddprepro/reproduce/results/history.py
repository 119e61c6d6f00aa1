"""Where the catalog's cases have really been run, according to the stored measurements."""

import functools
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ddprepro.catalog.case import Case
from ddprepro.catalog.selection import is_built_in
from ddprepro.catalog.versions import release_of
from ddprepro.reproduce.results.model import CaseResult, Environment, RunReport
from ddprepro.reproduce.results.reading import read_report

_PACKAGE = Path(__file__).resolve().parents[2]
_INSTALLED = _PACKAGE / "measured.json"
MEASURED = _INSTALLED if _INSTALLED.exists() else _PACKAGE.parent / "docs" / "measured.json"


class Setting(str, Enum):
    CPU = "the CPU"
    SHARED_GPU = "a shared GPU"
    NCCL_ALONE = "NCCL with one rank"
    NCCL = "NCCL with a GPU for each rank"


@dataclass(frozen=True)
class Trial:
    torch: str
    result: CaseResult


def setting_of(result: CaseResult, environment: Environment) -> Setting:
    if result.device != "cuda":
        return Setting.CPU
    if result.backend != "nccl" or len(environment.gpus) * environment.nodes < environment.world_size:
        return Setting.SHARED_GPU
    return Setting.NCCL if environment.world_size > 1 else Setting.NCCL_ALONE


@functools.cache
def measured_runs() -> list[RunReport]:
    """One for each environment, with the current result of each case in it."""
    return read_report(str(MEASURED)).runs if MEASURED.exists() else []


def trials(case: Case, setting: Setting) -> list[Trial]:
    """The stored results in which some script of the case ran, oldest torch first."""
    found = [
        Trial(str(release_of(run.environment_of(result).torch)), result)
        for run in measured_runs()
        for result in run.cases
        if result.id == case.id
        and any(script.start for script in result.scripts)
        and setting_of(result, run.environment_of(result)) is setting
    ]
    return sorted(found, key=lambda trial: release_of(trial.torch))


def describe_trials(case: Case, setting: Setting, brief: bool = False) -> str:
    versions: dict[str, dict[str, None]] = {}
    for trial in trials(case, setting):
        how = "failed" if trial.result.verdict.fails else "run" if trial.result.scripts[0].start else "fix only"
        versions.setdefault(how, {})[trial.torch] = None
    described = [how if brief else f"{how}, on torch {', '.join(torches)}" for how, torches in versions.items()]
    return "; ".join(described) or "never run"


def settings_for(case: Case) -> list[Setting]:
    return [Setting.CPU] if case.record.device == "cpu" else list(Setting)


def caveat(case: Case, result: CaseResult, environment: Environment) -> str:
    """A clause for a failing verdict in a setting that is new to the case. A user's own case has no history here."""
    setting = setting_of(result, environment)
    if result.verdict.fails and is_built_in(case) and not trials(case, setting):
        return f"; this case has never been run on {setting.value} before, so the mistake may be the case's"
    return ""
