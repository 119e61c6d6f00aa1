"""Turns the best program of a search into a confirmed case, and finds out what its page should say."""

import bisect
import contextlib
import json
import math
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ddprepro.process.start_probe_program import start_program
from ddprepro.reduce.baseline import Reliability
from ddprepro.reduce.case_folder import CaseDraft
from ddprepro.reduce.confirmation import ColdRun, run_cold
from ddprepro.reduce.passes.launch import drop_links, with_ranks, without_variables
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import OutOfTime, Search
from ddprepro.reduce.symptom import Symptom

_RUNS_OF_THE_RESULT = 4
_COLD_RUNS_IF_UNSTEADY = 4
_MAX_SECONDS_FOR_LAST_TRIALS = 10.0


@dataclass
class Result:
    """The case that will be written. Each step of `confirm` improves it, so it is valid after an interruption."""

    search: Search
    cold_timeout: float
    cold_run: ColdRun | None = None
    fails_on_one_rank: bool | None = None
    reliability: Reliability | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._symptom: Symptom = self.search.target.symptom
        self._joins = True
        self._program = self.search.best
        self.draft = self._draft_of(self.search.best)

    def _draft_of(self, program: Program) -> CaseDraft:
        return CaseDraft.of(program, self._symptom, self.search.target, self.search.scrubber, self._joins)

    def _measure(self, program: Program) -> Program:
        """Run the program a few more times. Return it without the rendezvous variables, if it has no use for them."""
        search = self.search
        is_quick = search.usual_seconds * _RUNS_OF_THE_RESULT < _MAX_SECONDS_FOR_LAST_TRIALS
        trials = search.measure(program, _RUNS_OF_THE_RESULT if is_quick else 1)
        failed = [(trial, symptom) for trial in trials if (symptom := trial.symptom_of(search.target))]
        self.reliability = Reliability(len(failed), len(trials))
        if failed:
            self._symptom, self._joins = failed[0][1], failed[0][0].world_size == program.ranks
        if program.launcher != "torchrun" and program.rendezvous_env and not any(trial.world_size for trial in trials):
            plain = replace(program, rendezvous_env=False)
            return plain if search.run([plain])[0].symptom_of(search.target) else program
        return program

    def _try_one_rank(self, program: Program) -> None:
        """Leave the answer open if the trial may have had more ranks, or failed in another way."""
        single = with_ranks(program, 1)
        if program.launcher != "torchrun" and single.files == program.files and "spawn" in program.text:
            return
        (trial,) = self.search.run([single])
        if trial.world_size > 1 or sum(process.role == "rank" for process in trial.recording.processes) > 1:
            return
        if trial.symptom_of(self.search.target):
            self.fails_on_one_rank = True
        elif not trial.has_timed_out and self.search.failure_rate == 1:
            is_other_error = any(symptom.kind in ("error", "exit") for symptom in trial.symptoms)
            self.fails_on_one_rank = None if is_other_error else False

    def _is_confirmed(self, program: Program) -> bool:
        """Run a program cold. If it fails as expected, it becomes the result."""
        draft = self._draft_of(program)
        for _ in range(1 if self.search.failure_rate == 1 else _COLD_RUNS_IF_UNSTEADY):
            cold_run = run_cold(draft, self.search.runner, self.cold_timeout)
            if cold_run.problem is None or self.cold_run is None:
                self._program, self.draft, self.cold_run = program, draft, cold_run
            if cold_run.problem is None:
                return True
        return False

    def confirm(self, notify: Callable[[str], None]) -> None:
        """Confirm the best program cold. If a warm start has hidden something, go back to a version that holds."""
        search = self.search
        search.deadline = time.monotonic() + _MAX_SECONDS_FOR_LAST_TRIALS
        with contextlib.suppress(OutOfTime):  # After the end of the budget, this may not have been done.
            drop_links(search)
        search.deadline = math.inf
        program = self._measure(search.best)
        self.draft = self._draft_of(program)
        notify("Confirming the result with the real launcher.")
        candidates = [without_variables(program, list(program.env)), program] if program.env else [program]
        if not any(map(self._is_confirmed, candidates)):
            notify("The smallest version fails only in a warm start. Looking for the last one that also fails cold.")
            earlier = search.history[:-1]
            if not bisect.bisect_left(earlier, True, key=lambda version: not self._is_confirmed(version)):
                return
            self.notes.append("A smaller version failed only in a warm start, so this is an earlier one.")
            self.reliability = None
        self._try_one_rank(self._program)

    def package_versions(self) -> list[str]:
        """Return the name and the version of each package that the case imports, apart from torch."""
        modules = self.draft.modules + (["IPython"] if self.draft.program.launcher == "notebook" else [])
        runner = self.search.runner
        with contextlib.suppress(OSError, ValueError, IndexError):
            variables = runner.server_variables
            with start_program(
                runner.interpreter.executable, "package_versions", *modules, variables=variables, stdout=subprocess.PIPE
            ) as process:
                return list(json.loads(process.communicate()[0].splitlines()[-1]))
        return modules
