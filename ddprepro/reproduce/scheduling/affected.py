"""--torch affected: each case on a torch that has its failure."""

import contextlib
import functools
from collections.abc import Callable

from ddprepro.catalog.case import Case
from ddprepro.catalog.versions import declared_ranges, expectation_for, in_range, release_of
from ddprepro.errors import Interrupted, UsageError
from ddprepro.reproduce.execution import Peers
from ddprepro.reproduce.interpreters.inspection import Interpreter, NoTorch
from ddprepro.reproduce.interpreters.recipe import MODULES, Release, preferred_pythons
from ddprepro.reproduce.interpreters.store import newest_available, use_environment
from ddprepro.reproduce.launch.placement import absent_modules, missing_on_this_machine
from ddprepro.reproduce.launch.plan import Plan
from ddprepro.reproduce.listener import Listener
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.results.model import AFFECTED, CaseResult, Environment, RunReport, Verdict
from ddprepro.reproduce.scheduling.logs import LogFolder
from ddprepro.reproduce.scheduling.suite import describe_environment, prepare_interpreter, run_suite

INSTALLED = ""
Newest = Callable[[str], Release | None]


def _has_failure(case: Case, torch: str, python: str, backend: str | None) -> bool:
    needs = [script.requires for script in case.scripts if script.is_essential]
    can_run = all(in_range(torch, need.torch) and in_range(python, need.python) for need in needs)
    return can_run and expectation_for(case.record, torch, python, backend) is not None


def _newest_affected(case: Case, backend: str | None, newest: Newest) -> str | None:
    needs = [script.requires.torch for script in case.scripts if script.is_essential]
    found = []
    for expected in case.record.expect:
        release = newest(",".join(sorted({expected.torch, *needs} - {""})))
        if release and _has_failure(case, release.version, preferred_pythons(release)[0], backend):
            found.append(release.version)
    return max(found, key=release_of, default=None)


def choose_torch(
    case: Case, installed: Interpreter | None, options: RunOptions, newest: Newest, listener: Listener
) -> str:
    backend = None
    if installed:
        broken = Plan.of(case, case.scripts[0], installed, options.ranks)
        backend = broken.placement.backend
        essential = [script for script in case.scripts if script.is_essential]
        # A torch with no torchvision beside it need not mean a skip: a built environment has the catalog's modules.
        absent = {name for script in essential for name in absent_modules(script, installed)}
        a_build_has_them = absent and (absent <= MODULES or options.extras)
        if _has_failure(case, installed.torch, installed.python, backend) and not a_build_has_them:
            return INSTALLED
        if missing_on_this_machine(case, broken.script, broken.placement):  # it would be skipped on any torch
            return INSTALLED
    if version := _newest_affected(case, backend, newest):
        return version
    listener.note(f"{case.id} fails on {declared_ranges(case.record)}, and --torch can build no such environment here")
    return INSTALLED if installed else "latest"


def _could_not_run(cases: list[Case], error: UsageError, listener: Listener) -> list[CaseResult]:
    reason = f"no torch that has its failure could be had: {error}"
    results = [
        CaseResult(id=case.id, title=case.record.title, verdict=Verdict.ERROR, reason=reason, seconds=0, scripts=[])
        for case in cases
    ]
    for result in results:
        listener.case(result)
    return results


def installed_interpreter(python: str | None, cases: list[Case], options: RunOptions) -> Interpreter | None:
    """`python` is the interpreter that the user named. ddprepro's own may lack torch."""
    try:
        return prepare_interpreter(python, cases, options)
    except NoTorch:
        if python:
            raise
        return None


def run_affected(
    cases: list[Case], python: str | None, options: RunOptions, logs: LogFolder, listener: Listener
) -> RunReport:
    installed = installed_interpreter(python, cases, options)
    newest = functools.cache(functools.partial(newest_available, notify=listener.note))
    groups: dict[str, list[Case]] = {}
    results: list[CaseResult] = []
    runs: list[RunReport] = []
    interrupted = True
    with contextlib.suppress(Interrupted):
        for case in cases:
            try:
                groups.setdefault(choose_torch(case, installed, options, newest, listener), []).append(case)
            except UsageError as error:
                results += _could_not_run([case], error, listener)
        if installed and INSTALLED in groups:
            runs.append(run_suite(groups.pop(INSTALLED), installed, options, logs, listener, Peers()))
        for version, group in groups.items():
            if runs and runs[-1].interrupted:
                break
            try:
                runs.append(_run_on_release(group, version, options, logs, listener))
            except UsageError as error:
                results += _could_not_run(group, error, listener)
        interrupted = any(run.interrupted for run in runs)

    results += [result for run in runs for result in run.cases]
    order = [case.id for case in cases]
    environments = [run.environment for run in runs]
    unused = describe_environment(installed, options) if installed else Environment.unbuilt(AFFECTED, options.ranks)
    return RunReport(
        environment=next(iter(environments), unused),
        environments=environments,
        cases=sorted(results, key=lambda result: order.index(result.id)),
        interrupted=interrupted,
    )


def _run_on_release(
    cases: list[Case], version: str, options: RunOptions, logs: LogFolder, listener: Listener
) -> RunReport:
    listener.note(f"\nFor {', '.join(case.id for case in cases)}: torch {version}")
    with use_environment(version, listener.note, extras=options.extras) as python:
        return run_suite(cases, prepare_interpreter(python, cases, options), options, logs, listener, Peers())
