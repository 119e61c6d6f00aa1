"""Implements `--torch affected`, which runs each case on a torch version that has the case's failure."""

import contextlib
import functools
from collections.abc import Callable

from ddprepro.catalog.case import Case
from ddprepro.catalog.versions import declared_ranges, expectation_for, in_range, release_of
from ddprepro.errors import Interrupted, UsageError
from ddprepro.reproduce.execution import PeerNodes
from ddprepro.reproduce.interpreters.environment_cache import newest_available, use_environment
from ddprepro.reproduce.interpreters.inspection import Interpreter, TorchUnavailable
from ddprepro.reproduce.interpreters.resolver import PREINSTALLED_MODULES, TorchRelease, preferred_pythons
from ddprepro.reproduce.launch.placement import missing_modules, missing_on_this_machine
from ddprepro.reproduce.launch.plan import LaunchPlan
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.results.model import AFFECTED, CaseResult, Environment, RunReport, Verdict
from ddprepro.reproduce.scheduling.log_folder import LogFolder
from ddprepro.reproduce.scheduling.suite import describe_environment, prepare_interpreter, run_suite

INSTALLED = ""  # used in place of a version number to mean the installed torch
_FindNewestRelease = Callable[[str], TorchRelease | None]


def _has_failure(case: Case, torch: str, python: str, backend: str | None) -> bool:
    """Return True if the case can run on these versions and declares a failure for them."""
    requirements = [script.requires for script in case.scripts if script.is_essential]
    can_run = all(in_range(torch, needs.torch) and in_range(python, needs.python) for needs in requirements)
    return can_run and expectation_for(case.record, torch, python, backend) is not None


def _newest_affected(case: Case, backend: str | None, find_newest: _FindNewestRelease) -> str | None:
    """Return the newest available torch release that has the case's failure, or None."""
    torch_ranges = [script.requires.torch for script in case.scripts if script.is_essential]
    versions = []
    for expected in case.record.expect:
        release = find_newest(",".join(sorted({expected.torch, *torch_ranges} - {""})))
        if release and _has_failure(case, release.version, preferred_pythons(release)[0], backend):
            versions.append(release.version)
    return max(versions, key=release_of, default=None)


def choose_torch(
    case: Case, installed: Interpreter | None, options: RunOptions, find_newest: _FindNewestRelease, listener: Listener
) -> str:
    """Return the torch version to run a case on, or INSTALLED."""
    backend = None
    if installed:
        broken = LaunchPlan.for_script(case, case.scripts[0], installed, options.ranks)
        backend = broken.placement.backend
        essential = [script for script in case.scripts if script.is_essential]
        # A missing module such as torchvision need not skip the case, because a built environment has it.
        absent = {name for script in essential for name in missing_modules(script, installed)}
        building_helps = absent and (absent <= PREINSTALLED_MODULES or options.extras)
        if _has_failure(case, installed.torch, installed.python, backend) and not building_helps:
            return INSTALLED
        if missing_on_this_machine(case, broken.script, broken.placement):  # skipped on any torch version
            return INSTALLED
    if version := _newest_affected(case, backend, find_newest):
        return version
    listener.note(f"{case.id} fails only on {declared_ranges(case.record)}, which --torch cannot build here.")
    return INSTALLED if installed else "latest"


def _report_errors(cases: list[Case], error: UsageError, listener: Listener) -> list[CaseResult]:
    """Give the verdict `error` to cases whose environment could not be prepared, and tell the listener."""
    reason = f"could not prepare a torch version that has this failure: {error}"
    results = [
        CaseResult(id=case.id, title=case.record.title, verdict=Verdict.ERROR, reason=reason, seconds=0, scripts=[])
        for case in cases
    ]
    for result in results:
        listener.case(result)
    return results


def installed_interpreter(python: str | None, cases: list[Case], options: RunOptions) -> Interpreter | None:
    """Inspect the --python interpreter, or else ddprepro's own. Return None if ddprepro's own has no torch."""
    try:
        return prepare_interpreter(python, cases, options)
    except TorchUnavailable:
        if python:
            raise
        return None


def run_affected(
    cases: list[Case], python: str | None, options: RunOptions, logs: LogFolder, listener: Listener
) -> RunReport:
    """Group the cases by the torch version that they need, run each group, and return one report."""
    installed = installed_interpreter(python, cases, options)
    find_newest = functools.cache(functools.partial(newest_available, notify=listener.note))
    cases_by_version: dict[str, list[Case]] = {}
    results: list[CaseResult] = []
    runs: list[RunReport] = []
    interrupted = True
    with contextlib.suppress(Interrupted):
        for case in cases:
            try:
                version = choose_torch(case, installed, options, find_newest, listener)
                cases_by_version.setdefault(version, []).append(case)
            except UsageError as error:
                results += _report_errors([case], error, listener)
        if installed and INSTALLED in cases_by_version:
            runs.append(run_suite(cases_by_version.pop(INSTALLED), installed, options, logs, listener, PeerNodes()))
        for version, group in cases_by_version.items():
            if runs and runs[-1].interrupted:
                break
            try:
                runs.append(_run_on_release(group, version, options, logs, listener))
            except UsageError as error:
                results += _report_errors(group, error, listener)
        interrupted = any(run.interrupted for run in runs)

    results += [result for run in runs for result in run.cases]
    order = [case.id for case in cases]
    environments = [run.environment for run in runs]
    fallback = describe_environment(installed, options) if installed else Environment.unbuilt(AFFECTED, options.ranks)
    return RunReport(
        environment=next(iter(environments), fallback),
        environments=environments,
        cases=sorted(results, key=lambda result: order.index(result.id)),
        interrupted=interrupted,
    )


def _run_on_release(
    cases: list[Case], version: str, options: RunOptions, logs: LogFolder, listener: Listener
) -> RunReport:
    listener.note(f"\nUsing torch {version} for {', '.join(case.id for case in cases)}.")
    with use_environment(version, listener.note, extras=options.extras) as python:
        return run_suite(cases, prepare_interpreter(python, cases, options), options, logs, listener, PeerNodes())
