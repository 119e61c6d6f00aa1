"""Finds a way to run the unreduced program as a trial, in which it fails as the user's command did."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ddprepro.errors import UsageError
from ddprepro.probe.protocol import CudaUsed
from ddprepro.reduce.first_run import FirstRun
from ddprepro.reduce.passes.launch import drop_unnamed_links
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Search
from ddprepro.reduce.trials import Trial

_RUNS = 4
_MORE_RUNS_IF_UNSTEADY = 8
_SLOWDOWN = 3


@dataclass(frozen=True)
class Reliability:
    """In how many runs a program showed the failure."""

    failures: int
    runs: int


def _variants(program: Program, run: FirstRun) -> Iterator[Program]:
    """Yield ways to start the program, the quickest first."""
    if program.launcher == "python" and program.ranks > 1 and run.recording.processes[0].role == "rank":
        # Rank 0 starts the other ranks cold, as under Lightning. Under torchrun, all of them get a warm start.
        yield replace(program, launcher="torchrun", rendezvous_env=True)
    if not program.rendezvous_env:
        yield replace(program, rendezvous_env=True)  # `run` can then give each script a free port.
    yield program


def _step_limits(run: FirstRun) -> list[int | None]:
    """Return the step limits to try. Only a silent finding in a job that was stopped needs one."""
    is_unfinished = run.recording.deciding_node.ending in ("timeout", "steps")
    return [2**power for power in range(2, 15, 2)] if is_unfinished and run.symptom.kind == "finding" else [None]


def _allow_for_noise(search: Search, trials: list[Trial]) -> None:
    """If the numbers in the message differ between runs of one program, stop comparing them."""
    target = search.target
    loose = replace(target, numbers_vary=True)
    similar = [symptom for trial in trials if (symptom := trial.symptom_of(loose))]
    if len({target.variable_text.sub("", symptom.message or "") for symptom in similar}) > 1:
        search.target = loose
    if target.symptom.kind == "exit":  # The last line of standard error is seldom about the exit.
        silent = replace(target, symptom=replace(target.symptom, message=None))
        if any(trial.symptom_of(silent) and not trial.symptom_of(search.target) for trial in trials):
            search.target = silent


def _find_failing_variant(search: Search, run: FirstRun, runs_each: int) -> list[Trial]:
    """Return the trials of the first variant that has the failure, or else those of the last variant."""
    uses_gpus = bool(run.recording.events_of(CudaUsed) and search.runner.interpreter.gpus)
    starts = [(True, False)] if runs_each > search.workers else [(True, False), (False, uses_gpus)]
    trials: list[Trial] = []
    for search.runner.is_warm, with_gpus in starts:
        search.workers = 1 if with_gpus else search.workers
        for variant in _variants(replace(search.best, uses_gpus=with_gpus), run):
            for steps in _step_limits(run):
                runs = runs_each if search.runner.is_warm else 1
                trials = search.run([replace(variant, steps=steps)] * runs, _SLOWDOWN * run.seconds)
                _allow_for_noise(search, trials)
                if any(trial.symptom_of(search.target) for trial in trials):
                    return trials
                if trials[0].recording.deciding_node.ending != "steps":
                    break
    return trials


def establish_baseline(search: Search, run: FirstRun) -> Reliability:
    """Make the best program one that fails in a trial, and measure how often. Raise UsageError if none does."""
    trials = _find_failing_variant(search, run, search.workers)
    if not any(trial.symptom_of(search.target) for trial in trials):
        instead = trials[-1].describe()
        trials = _find_failing_variant(search, run, _MORE_RUNS_IF_UNSTEADY)
        if not any(trial.symptom_of(search.target) for trial in trials):
            raise UsageError(
                f"the failure did not come back when the script was started alone ({instead}). Either it is rare, "
                "or the script needs the network, or something that another part of the command does first"
            )
    program = trials[0].program
    search.history[:] = [program]
    trials += search.measure(program, max(_RUNS - len(trials), 1))
    _allow_for_noise(search, trials)
    if run.attempts > 1 or not all(trial.symptom_of(search.target) for trial in trials):
        trials += search.measure(program, _MORE_RUNS_IF_UNSTEADY)
    search.changed_files = set().union(*(trial.changed_files for trial in trials))
    failures = sum(bool(trial.symptom_of(search.target)) for trial in trials)
    reliability = Reliability(failures + 1, len(trials) + run.attempts)
    search.failure_rate = reliability.failures / reliability.runs
    search.try_candidate(search.scrubber.with_links_to_home(search.scrubber.program(program)))
    drop_unnamed_links(search)
    return reliability
