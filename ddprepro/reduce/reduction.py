"""The top-level steps of `reduce`."""

import os
import platform
import shlex
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ddprepro.check.record.scratch_and_sources import scratch_folder
from ddprepro.errors import Interrupted, UsageError
from ddprepro.process.sandbox import NoSandbox, Sandboxes
from ddprepro.reduce.baseline import Reliability, establish_baseline
from ddprepro.reduce.first_run import FirstRun, run_until_it_fails
from ddprepro.reduce.options import ReduceOptions
from ddprepro.reduce.page import render_page
from ddprepro.reduce.privacy import Scrubber
from ddprepro.reduce.progress import Progress
from ddprepro.reduce.project import Project, read_project
from ddprepro.reduce.report import Ending, ReduceReport
from ddprepro.reduce.result import Result
from ddprepro.reduce.schedule import reduce_fully
from ddprepro.reduce.search import OutOfTime, Search
from ddprepro.reduce.trials import TrialRunner
from ddprepro.text import counted, one_line

Notify = Callable[[str], None]
_MAX_WORKERS = 8
_ONE_RANK = {
    True: "This script also fails in this way on one rank.",
    False: "This script does not fail in this way on one rank.",
    None: "ddprepro could not tell whether this script also fails on one rank.",
}


@dataclass
class _State:
    """How far a reduction has come."""

    started: float
    ending: Ending = "interrupted"
    original: Reliability | None = None  # of the unreduced program
    result: Result | None = None


def _choose_sandboxes(scratch: Path, options: ReduceOptions, notify: Notify) -> Sandboxes | None:
    try:
        return Sandboxes.choose(scratch, scratch / "shared", options.cwd)
    except NoSandbox as error:
        if not options.allow_unconfined:
            risk = "A trial runs your code with parts of it deleted, so it could delete or overwrite any of your files"
            raise UsageError(f"{error}. {risk}. To accept that risk, pass --allow-unconfined") from None
    notify("The trials are not confined, so they can change any of your files.")
    return None


def _count_workers(project: Project, sandboxes: Sandboxes | None) -> int:
    """Trials can run at the same time only if each has its own ports and files. A hang uses no CPU while it waits."""
    if not (sandboxes and sandboxes.has_private_network and sandboxes.has_overlay):
        return 1
    workers = len(os.sched_getaffinity(0)) // 2 + 1
    return min(workers + (project.target.symptom.kind == "hang"), _MAX_WORKERS)


def _notes(result: Result, original: Reliability | None) -> list[str]:
    """Return the sentences about the failure that both the page and the summary have."""
    notes = [_ONE_RANK[result.fails_on_one_rank], *result.notes]
    for subject, reliability in (("The original job", original), ("This script", result.reliability)):
        if reliability and reliability.failures < reliability.runs:
            notes.append(
                f"The failure comes and goes. {subject} failed in {reliability.failures} of {reliability.runs} runs."
            )
    if not result.cold_run:
        notes.append("The script has not been confirmed with the real launcher.")
    elif result.cold_run.problem:
        notes.append("With the real launcher, the script did not fail in this way.")
    return notes


def _write_case(result: Result, out: Path, notes: list[str], packages: list[str], needs: list[str]) -> None:
    draft, interpreter, cold_run = result.draft, result.search.runner.interpreter, result.cold_run
    gpus = ", ".join(sorted(set(interpreter.gpus.values()))) if draft.program.uses_gpus else "CPU only"
    versions = [
        f"torch {interpreter.torch}",
        *packages,
        f"Python {interpreter.python}",
        f"Linux {platform.machine()}, {gpus}",
    ]
    failure = cold_run.describe_failure() if cold_run and not cold_run.problem else draft.title
    out.mkdir(parents=True, exist_ok=True)
    draft.write(out)
    (out / "README.md").write_text(render_page(draft, failure, versions, needs, notes), encoding="utf-8")


def _finish(options: ReduceOptions, project: Project, run: FirstRun, search: Search, state: _State) -> ReduceReport:
    """Write the case, and return the report."""
    if not (original := state.original):  # No trial has shown yet which of the user's other files are needed.
        search.history.append(replace(search.best, links=search.best.named_links))
    result = state.result or Result(search, cold_timeout=0)
    draft, trial_seconds = result.draft, result.search.runner.seconds
    notes, packages = _notes(result, original), result.package_versions()
    needs = sorted(draft.program.links) + draft.outside_paths
    _write_case(result, options.out, notes, packages, needs)
    python = [] if project.python == sys.executable else ["--python", project.python]
    problem = result.cold_run.problem if result.cold_run else None
    return ReduceReport(
        folder=str(options.out),
        ending=state.ending,
        failure={"kind": draft.symptom.kind, "rule": draft.symptom.rule, "summary": draft.title},
        confirmed=problem is None if result.cold_run else None,
        not_confirmed_because=problem and one_line(draft.scrubber.text(problem)),
        fails_on_one_rank=result.fails_on_one_rank,
        intermittent=any(seen and seen.failures < seen.runs for seen in (original, result.reliability)),
        original_lines=project.line_count,
        original_files=project.file_count,
        lines=sum(len(text.splitlines()) for text in draft.files.values()),
        files=list(draft.files),
        ranks=draft.program.ranks,
        needs_files=needs,
        needs_packages=packages,
        trials=len(trial_seconds),
        seconds=round(time.monotonic() - state.started, 1),
        seconds_per_trial=round(statistics.mean(trial_seconds), 2) if trial_seconds else None,
        seconds_of_first_run=round(run.seconds, 1),
        notes=notes,
        run_command=shlex.join(["ddprepro", "run", os.path.join(".", options.out), *python]),
    )


def _reduce_and_confirm(search: Search, options: ReduceOptions, run: FirstRun, state: _State, notify: Notify) -> None:
    state.original = original = establish_baseline(search, run)
    if original.failures < original.runs:
        notify(f"The failure comes and goes: it showed in {original.failures} of {original.runs} runs.")
    seconds_to_confirm = min(2 * run.seconds, options.budget / 5)
    search.deadline = state.started + options.budget - seconds_to_confirm
    progress = Progress(search, notify, state.started)
    search.on_trial = progress.update
    ending: Ending = "finished"
    try:
        reduce_fully(search, progress.begin)
    except OutOfTime:
        ending = "budget"
    search.on_trial = lambda: None
    state.result = Result(search, cold_timeout=3 * run.seconds + 30)
    state.result.confirm(notify)
    state.ending = ending


def reduce(options: ReduceOptions, notify: Notify) -> ReduceReport:
    """Reduce a command, and write its case. After an interruption or an internal error, write the best case so far."""
    state = _State(time.monotonic())
    with scratch_folder() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="<unknown>")  # Python warns about the user's source when it is parsed.
        (scratch / "shared").mkdir()
        sandboxes = _choose_sandboxes(scratch, options, notify)
        notify(f"Running the command under check.{' Nothing that it writes is kept.' if sandboxes else ''}")
        run = run_until_it_fails(options, sandboxes, scratch / "shared", notify)
        project = read_project(run, options)
        scrubber = Scrubber(options.command, options.variables | project.inherited_variables, project.cwd)
        scrubber.learn_from(project.program)
        notify(f"The failure to keep is: {one_line(run.symptom.summary, 400)}")
        notify(
            f"The job runs {counted(project.line_count, 'line')} of yours, in {counted(project.file_count, 'file')}."
        )
        sandboxes = sandboxes and sandboxes.isolated(options.cwd)
        if sandboxes and not sandboxes.has_private_network:
            notify("This machine allows no network namespace, so the trials can reach the network.")
        with (
            TrialRunner(project, sandboxes, options.ignore) as runner,
            Search(runner, project, scrubber, _count_workers(project, sandboxes)) as search,
        ):
            search.usual_seconds = run.seconds
            try:
                _reduce_and_confirm(search, options, run, state, notify)
            except BaseException as error:
                if isinstance(error, UsageError) and not state.original:
                    raise
                runner.stop.set()
                report = _finish(options, project, run, search, state)
                if not isinstance(error, Interrupted):
                    raise
                return report
            return _finish(options, project, run, search, state)
