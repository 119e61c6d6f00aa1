"""Looks up the hardware and torch versions on which each built-in case has been run, in measured.json."""

import functools
from enum import Enum
from pathlib import Path

from ddprepro.catalog.case import Case
from ddprepro.catalog.selection import is_built_in
from ddprepro.catalog.versions import release_of
from ddprepro.reproduce.results.model import CaseResult, Environment, RunReport, Verdict
from ddprepro.reproduce.results.report_reader import read_report

_PACKAGE = Path(__file__).resolve().parents[2]
_PACKAGED_COPY = _PACKAGE / "measured.json"
MEASUREMENTS_FILE = _PACKAGED_COPY if _PACKAGED_COPY.exists() else _PACKAGE.parent / "docs" / "measured.json"


class HardwareSetup(str, Enum):
    """A combination of device and backend on which a case can run."""

    CPU = "the CPU"
    SHARED_GPU = "a shared GPU"
    NCCL_ALONE = "NCCL with one rank"
    NCCL = "NCCL with a GPU for each rank"


def _hardware_setup_of(result: CaseResult, environment: Environment) -> HardwareSetup:
    if result.device != "cuda":
        return HardwareSetup.CPU
    if result.backend != "nccl" or len(environment.gpus) * environment.nodes < environment.world_size:
        return HardwareSetup.SHARED_GPU
    return HardwareSetup.NCCL if environment.world_size > 1 else HardwareSetup.NCCL_ALONE


@functools.cache
def measured_runs() -> list[RunReport]:
    """Return the stored runs: one for each environment, with the latest result of each case."""
    return read_report(str(MEASUREMENTS_FILE)).runs if MEASUREMENTS_FILE.exists() else []


def _stored_results(case: Case, setup: HardwareSetup) -> list[tuple[str, CaseResult]]:
    """Return (torch version, result) for each stored run of the case on a hardware setup, oldest torch first."""
    results = [
        (str(release_of(run.environment_of(result).torch)), result)
        for run in measured_runs()
        for result in run.cases
        if result.id == case.id
        and any(script.start for script in result.scripts)
        and _hardware_setup_of(result, run.environment_of(result)) is setup
    ]
    return sorted(results, key=lambda pair: release_of(pair[0]))


def describe_stored_runs(case: Case, setup: HardwareSetup, brief: bool = False) -> str:
    """Say whether the case has been run on a hardware setup and, unless `brief`, on which torch versions."""
    versions: dict[str, dict[str, None]] = {}
    for torch, result in _stored_results(case, setup):
        status = "run" if result.scripts[0].start else "fix only"
        status = "broken script only" if status == "run" and result.verdict is Verdict.SKIPPED else status
        versions.setdefault("failed" if result.verdict.fails else status, {})[torch] = None
    parts = [status if brief else f"{status}, on torch {', '.join(torches)}" for status, torches in versions.items()]
    return "; ".join(parts) or "never run"


def untested_setup_warning(case: Case, result: CaseResult, environment: Environment) -> str:
    """Return a warning to append to a failing verdict if the case has never been run on this hardware setup.

    Return an empty string otherwise, and for a user's own case, which has no stored runs.
    """
    setup = _hardware_setup_of(result, environment)
    if result.verdict.fails and is_built_in(case) and not _stored_results(case, setup):
        return f"; this case has never been run on {setup.value} before, so the case itself may be wrong"
    return ""
