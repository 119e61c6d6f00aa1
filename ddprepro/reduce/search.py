"""Keeps the best version of the program, and finds out by trials which changes of it keep the failure."""

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ddprepro.reduce.privacy import Scrubber
from ddprepro.reduce.program import Program
from ddprepro.reduce.project import Project
from ddprepro.reduce.static_checks import is_worth_a_trial
from ddprepro.reduce.syntax import INVALID_EDIT
from ddprepro.reduce.trials import Trial, TrialRunner

T = TypeVar("T")
_SLOWDOWN_ALLOWED = 2.0
_SECONDS_ALLOWED_IN_ADDITION = 1.5
_CHANCE_TO_MISS = 0.1  # of a failure that comes and goes, in all the attempts for one candidate
_MAX_ATTEMPTS = 8
_SLOWDOWN_WHILE_MEASURING = 3  # The machine may have become busy.


class OutOfTime(Exception):
    """The budget is spent."""


@dataclass(frozen=True)
class Choices(Generic[T]):
    """Possible changes of one program. `apply` returns that program with some of them."""

    items: Sequence[T]
    apply: Callable[[list[T]], Program]
    together: bool = False  # True if most of them are likely to be kept, so that the first trial has them all
    is_needless: Callable[[T, Program], bool] = lambda *_: False  # True if the best program so far has no use for it


class Search(contextlib.AbstractContextManager["Search"]):
    """The state of a reduction. Its methods raise OutOfTime at the deadline, and `best` is valid at any time."""

    def __init__(self, runner: TrialRunner, project: Project, scrubber: Scrubber, workers: int) -> None:
        self.runner, self.scrubber, self.workers = runner, scrubber, workers
        self.target = replace(project.target, scrub=scrubber.text)
        self.deadline = math.inf
        self.history = [project.program]  # each version that was the best, the latest last
        self.on_trial: Callable[[], None] = lambda: None
        self.failure_rate = 1.0  # the share of runs in which the user's own program fails
        self.confirmations = 1  # how many trials of a candidate must all fail
        self.usual_seconds = 0.0  # how long the best program took when it was last measured
        self.timeouts = 0
        # The result will run without a sandbox, so it may change only the files that the unreduced program changes.
        self.changed_files: set[str] = set()
        self._results: dict[str, bool] = {}
        self._pool = ThreadPoolExecutor(workers)

    def __exit__(self, *_: object) -> None:
        self.runner.stop.set()
        self._pool.shutdown(cancel_futures=True)

    @property
    def best(self) -> Program:
        return self.history[-1]

    @property
    def time_limit(self) -> float:
        return _SLOWDOWN_ALLOWED * self.usual_seconds + _SECONDS_ALLOWED_IN_ADDITION

    def run(self, programs: Sequence[Program], timeout: float | None = None) -> list[Trial]:
        """Run each program once, several at a time."""

        def run_one(program: Program) -> Trial:
            limit, left = timeout or self.time_limit, self.deadline - time.monotonic()
            if left > 0:
                trial = self.runner.run(program, min(limit, left))
                if limit < left or not trial.has_timed_out:
                    return trial
            raise OutOfTime

        trials: list[Trial] = []
        for start in range(0, len(programs), self.workers):
            trials += self._pool.map(run_one, programs[start : start + self.workers])
            self.on_trial()
        self.timeouts += sum(trial.has_timed_out for trial in trials)
        return trials

    def measure(self, program: Program, runs: int) -> list[Trial]:
        """Run a program that has the failure, and set the time limit from it.

        The limit does not follow every accepted trial, because slower and slower versions would then be accepted.
        """
        trials = self.run([program] * runs, _SLOWDOWN_WHILE_MEASURING * self.time_limit)
        seconds = [trial.seconds for trial in trials if trial.symptom_of(self.target)]
        self.usual_seconds = statistics.median(seconds or [self.usual_seconds])
        return trials

    def _still_fail(self, programs: list[Program]) -> list[bool]:
        """Return for each program whether it has the failure. No program is judged twice."""
        undecided = {program.key: program for program in programs if program.key not in self._results}
        misses = math.log(_CHANCE_TO_MISS) / math.log(1 - self.failure_rate) if self.failure_rate < 1 else 1
        attempts = min(math.ceil(misses), _MAX_ATTEMPTS)
        outcomes: dict[str, list[bool]] = {key: [] for key in undecided}
        while undecided:
            for trial in self.run(list(undecided.values())):
                seen = outcomes[trial.program.key]
                seen.append(bool(trial.symptom_of(self.target)) and trial.changed_files <= self.changed_files)
                if seen.count(True) == self.confirmations or seen.count(False) == attempts:
                    self._results[trial.program.key] = seen[-1]
                    del undecided[trial.program.key]
        return [self._results[program.key] for program in programs]

    def forget_results(self) -> None:
        self._results = {key: result for key, result in self._results.items() if not result}

    def try_candidate(self, candidate: Program) -> bool:
        """Make a program the best one if it has the failure, and return True if it is now the best one."""
        self.choose(Choices([candidate], lambda chosen: chosen[0]))
        return self.best == candidate

    def choose(self, choices: Choices[Any]) -> None:
        """Keep as many of the changes as the failure allows.

        A group that loses the failure is split in two. If several groups keep it when they are tried at the same time,
        the first is accepted, and the others are tried again as one group on top of it.
        """
        kept: list[Any] = []
        groups = deque([list(choices.items)] if choices.together else ([item] for item in choices.items))

        def split(group: list[Any]) -> list[list[Any]]:
            return [group[: len(group) // 2], group[len(group) // 2 :]] if len(group) > 1 else []

        while groups:
            batch: list[tuple[list[Any], Program]] = []
            while groups and len(batch) < self.workers:
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                group = [item for item in groups.popleft() if not choices.is_needless(item, self.best)]
                candidate = None
                with contextlib.suppress(*INVALID_EDIT):
                    candidate = choices.apply(kept + group) if group else self.best
                if candidate == self.best:
                    continue
                if (
                    candidate
                    and self._results.get(candidate.key, True)
                    and is_worth_a_trial(candidate, self.best, self.target)
                ):
                    batch.append((group, candidate))
                else:
                    groups.extendleft(reversed(split(group)))
            results = self._still_fail([candidate for _, candidate in batch])
            good = [entry for entry, result in zip(batch, results, strict=True) if result]
            halves = [
                half for (group, _), result in zip(batch, results, strict=True) if not result for half in split(group)
            ]
            groups.extendleft(reversed(halves))
            if good:
                kept += good[0][0]
                self.history.append(good[0][1])
                groups.appendleft([item for group, _ in good[1:] for item in group])
