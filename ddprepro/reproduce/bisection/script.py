"""Trying a case's broken script on one release."""

import threading
from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.case import Case
from ddprepro.catalog.versions import in_range
from ddprepro.errors import UsageError
from ddprepro.reproduce.bisection.report import Trial
from ddprepro.reproduce.execution import Limits, Peers, execute
from ddprepro.reproduce.interpreters.inspection import inspect_interpreter
from ddprepro.reproduce.launch.placement import absent_modules, missing_on_this_machine, missing_requirement, place
from ddprepro.reproduce.launch.plan import Plan
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.patterns import SlowPattern
from ddprepro.reproduce.scheduling.script import deadlock_after
from ddprepro.reproduce.verdicts import expectations


@dataclass(frozen=True)
class BrokenScript:
    case: Case
    options: RunOptions

    def why_not_on(self, release: str) -> str | None:
        needed = self.case.scripts[0].requires.torch
        return None if in_range(release, needed) else f"the script needs torch {needed}"

    def run(self, release: str, python: str, logs: Path) -> Trial:
        case, script = self.case, self.case.scripts[0]
        interpreter = inspect_interpreter(python, [case], hide_gpus=self.options.device == "cpu")
        plan = Plan.of(case, script, interpreter, self.options.ranks)
        missing = missing_on_this_machine(case, script, plan.placement)
        machine = place(interpreter, self.options.ranks)
        lacks_gpu = self.options.device == "cuda" and not machine.gpus
        if missing or lacks_gpu:
            reason = f"{case.id} {missing.reason}" if missing else f"no GPU works: {machine.gpu_problem}"
            is_the_torch = interpreter.gpu_needs_another_torch or machine.gpus_need_a_newer_torch
            if is_the_torch and (not missing or missing.fails_strict):
                return Trial(torch=release, seen=reason)
            raise UsageError(reason)
        if absent := absent_modules(script, interpreter):
            raise UsageError(f"{case.id} needs the module {', '.join(absent)}; name its package with --with")
        if missing := missing_requirement(case, script, interpreter, plan.placement):
            return Trial(torch=release, seen=f"the script {missing.reason}")
        limits = Limits(self.options.seconds_per_script, deadlock_after(case.record.expect), threading.Event())
        try:
            evidence = execute(plan, logs, limits, Peers())
        except SlowPattern as error:
            raise UsageError(str(error)) from None
        ranks = plan.placement.world_size
        return Trial(
            torch=release,
            device=plan.placement.device,
            behaviour=expectations.form(case, ranks, evidence),
            seen=expectations.shortfall(case, ranks, evidence) or expectations.describe_success(case, ranks, evidence),
            seconds=round(evidence.seconds, 3),
        )
