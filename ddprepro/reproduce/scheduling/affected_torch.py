"""Implements `--torch affected`, which runs each case on a torch version that has the case's failure."""

import contextlib
import functools

from ddprepro.catalog.case import Case
from ddprepro.catalog.versions import declared_ranges, expectation_for, in_range, release_of
from ddprepro.errors import Interrupted, UsageError
from ddprepro.reproduce.interpreters.environment_cache import newest_available, use_environment
from ddprepro.reproduce.interpreters.inspection import Interpreter, TorchUnavailable
from ddprepro.reproduce.interpreters.resolver import PREINSTALLED_MODULES, preferred_pythons
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.launch.placement import missing_modules, missing_on_this_machine
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.results.model import AFFECTED, CaseResult, Environment, RunReport, Verdict
from ddprepro.reproduce.scheduling.log_folder import LogFolder
from ddprepro.reproduce.scheduling.script_runner import ScriptRunner
from ddprepro.reproduce.scheduling.suite import describe_environment, prepare_interpreter, run_suite

INSTALLED = ""  # used in place of a version number to mean the installed torch


def _has_failure(case: Case, torch: str, python: str, backend: str | None) -> bool:
    """Return True if the case can run on these versions and declares a failure for them."""
    requirements = [script.requires for script in case.scripts if script.is_essential]
    can_run = all(in_range(torch, needs.torch) and in_range(python, needs.python) for needs in requirements)
    return can_run and expectation_for(case.record, torch, python, backend) is not None


class TorchChooser:
    """Chooses, for each of the cases, a torch version that has its failure."""

    def __init__(self, cases: list[Case], options: RunOptions, listener: Listener) -> None:
        self._cases = cases
        self._options = options
        self._notify = listener.note
        self._find_newest = functools.cache(functools.partial(newest_available, notify=listener.note))

    @functools.cached_property
    def installed(self) -> Interpreter | None:
        """The --python interpreter, or else ddprepro's own. It is None if ddprepro's own has no torch."""
        try:
            return prepare_interpreter(self._options.python, self._cases, self._options)
        except TorchUnavailable:
            if self._options.python:
                raise
            return None

    def choose(self, case: Case) -> str:
        """Return the torch version to run a case on, or INSTALLED."""
        essential = [script for script in case.scripts if script.is_essential]
        backend = None
        if installed := self.installed:
            broken = LaunchPlan.for_script(case, case.scripts[0], installed, self._options.ranks)
            backend = broken.placement.backend
            # A missing module such as torchvision need not skip the case, because a built environment has it.
            absent = {name for script in essential for name in missing_modules(script, installed)}
            building_helps = absent and (absent <= PREINSTALLED_MODULES or self._options.extras)
            if _has_failure(case, installed.torch, installed.python, backend) and not building_helps:
                return INSTALLED
            if missing_on_this_machine(case, broken.script, broken.placement):  # skipped on any torch version
                return INSTALLED
        affected_versions = []
        for expected in case.record.expect:
            torch_ranges = {expected.torch, *(script.requires.torch for script in essential)} - {""}
            release = self._find_newest(",".join(sorted(torch_ranges)))
            if release and _has_failure(case, release.version, preferred_pythons(release)[0], backend):
                affected_versions.append(release.version)
        if affected_versions:
            return max(affected_versions, key=release_of)
        self._notify(f"{case.id} fails only on {declared_ranges(case.record)}, which --torch cannot build here.")
        return INSTALLED if installed else "latest"


def _report_error(case: Case, error: UsageError, listener: Listener) -> CaseResult:
    """Give the verdict `error` to a case whose environment could not be prepared, and tell the listener."""
    reason = f"could not prepare a torch version that has this failure: {error}"
    result = CaseResult(
        id=case.id, title=case.record.title, verdict=Verdict.ERROR, reason=reason, seconds=0, scripts=[]
    )
    listener.case(result)
    return result


def run_affected(cases: list[Case], options: RunOptions, logs: LogFolder, listener: Listener) -> RunReport:
    """Group the cases by the torch version that they need, run each group, and return one report."""
    chooser = TorchChooser(cases, options, listener)
    installed = chooser.installed
    cases_by_version: dict[str, list[Case]] = {}
    results: list[CaseResult] = []
    runs: list[RunReport] = []
    interrupted = True
    with contextlib.suppress(Interrupted):
        for case in cases:
            try:
                cases_by_version.setdefault(chooser.choose(case), []).append(case)
            except UsageError as error:
                results.append(_report_error(case, error, listener))
        if installed and INSTALLED in cases_by_version:
            runs.append(run_suite(cases_by_version.pop(INSTALLED), installed, ScriptRunner(options, logs), listener))
        for version, group in cases_by_version.items():
            if runs and runs[-1].interrupted:
                break
            listener.note(f"\nUsing torch {version} for {', '.join(case.id for case in group)}.")
            try:
                with use_environment(version, listener.note, extras=options.extras) as python:
                    interpreter = prepare_interpreter(python, group, options)
                    runs.append(run_suite(group, interpreter, ScriptRunner(options, logs), listener))
            except UsageError as error:
                results += [_report_error(case, error, listener) for case in group]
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
