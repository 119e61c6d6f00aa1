"""Runs the broken script of a case on one torch release, for `bisect`."""

import threading
from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.case import Case
from ddprepro.catalog.versions import in_range
from ddprepro.errors import UsageError
from ddprepro.reproduce.bisection.report import ReleaseResult
from ddprepro.reproduce.execution import PeerNodes, ScriptLimits, execute_script
from ddprepro.reproduce.interpreters.inspection import inspect_interpreter
from ddprepro.reproduce.launch import placement
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.scheduling.script_runner import deadlock_seconds
from ddprepro.reproduce.timed_regex import PatternTimeout
from ddprepro.reproduce.verdicts import expectations


@dataclass(frozen=True)
class BisectedScript:
    """The broken script of a case, as the subject of a bisection."""

    case: Case
    options: RunOptions

    def skip_reason(self, release: str) -> str | None:
        """Return why the script cannot run on a release, if that is known without building it."""
        needed = self.case.scripts[0].requires.torch
        return None if in_range(release, needed) else f"the script needs torch {needed}"

    def run(self, release: str, python: str, log_stem: Path) -> ReleaseResult:
        """Run the script. Skip the release if another release could run it, and raise UsageError if none could."""
        case = self.case
        script = case.scripts[0]
        interpreter = inspect_interpreter(python, [case], hide_gpus=self.options.device == "cpu")
        plan = LaunchPlan.for_script(case, script, interpreter, self.options.ranks)
        missing = placement.missing_on_this_machine(case, script, plan.placement)
        machine = placement.place_ranks(interpreter, self.options.ranks)
        lacks_gpu = self.options.device == "cuda" and not machine.gpus
        if missing or lacks_gpu:
            reason = f"{case.id} {missing.reason}" if missing else f"no GPU works: {machine.gpu_problem}"
            caused_by_release = interpreter.gpu_needs_another_torch or machine.gpus_need_a_newer_torch
            if caused_by_release and (not missing or missing.fails_strict):
                return ReleaseResult(torch=release, seen=reason)
            raise UsageError(reason)
        if absent := placement.missing_modules(script, interpreter):
            raise UsageError(f"{case.id} needs the module {', '.join(absent)}; add its package with --with")
        if missing := placement.missing_requirement(case, script, interpreter, plan.placement):
            return ReleaseResult(torch=release, seen=f"the script {missing.reason}")
        limits = ScriptLimits(self.options.seconds_per_script, deadlock_seconds(case.record.expect), threading.Event())
        try:
            evidence = execute_script(plan, log_stem, limits, PeerNodes())
        except PatternTimeout as error:
            raise UsageError(str(error)) from None
        world_size = plan.placement.world_size
        return ReleaseResult(
            torch=release,
            device=plan.placement.device,
            behaviour=expectations.behaviour_key(case, world_size, evidence),
            seen=expectations.describe_failure(case, world_size, evidence)
            or expectations.describe_success(case, world_size, evidence),
            seconds=round(evidence.seconds, 3),
        )
