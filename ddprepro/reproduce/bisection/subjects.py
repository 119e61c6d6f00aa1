"""What is tried on each release: a case's broken script, or a user's command."""

import math
import os
import re
import shutil
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ddprepro import files
from ddprepro.catalog.case import Case
from ddprepro.catalog.versions import in_range
from ddprepro.errors import UsageError
from ddprepro.evidence.cause import failures
from ddprepro.evidence.model import describe_returncode
from ddprepro.process.job import Job
from ddprepro.reproduce.bisection.report import Trial
from ddprepro.reproduce.evidence import Evidence
from ddprepro.reproduce.execution import Limits, Peers, execute
from ddprepro.reproduce.interpreters.inspection import inspect_interpreter
from ddprepro.reproduce.launch.placement import absent_modules, missing_on_this_machine, missing_requirement
from ddprepro.reproduce.launch.plan import Plan
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.output import read_tail
from ddprepro.reproduce.patterns import SlowPattern
from ddprepro.reproduce.scheduling.script import deadlock_after
from ddprepro.reproduce.verdicts import expectations
from ddprepro.text import one_line

_CANNOT_BE_TESTED = 125  # as for `git bisect run`
_CANNOT_BE_RUN = (126, 127)
# Python runs this line of a .pth file as it starts, which shows that a command came to use the environment.
_WITNESS = "import os; os.path.exists(os.getenv('DDPREPRO_WITNESS', '')) and os.utime(os.environ['DDPREPRO_WITNESS'])\n"


def _how_it_ended(case: Case, world_size: int, evidence: Evidence) -> str:
    """An error is known by its type and its line, since torch rewords its messages."""
    behaviour = expectations.behaviour(case, world_size, evidence)
    cause = next(iter(failures(evidence.processes)), None)
    if behaviour != "error":
        return behaviour
    if cause and cause.raised:
        return cause.raised.type + (f" at {cause.location}" if cause.location else "")
    return describe_returncode((cause.process.returncode if cause else evidence.returncode) or 0)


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
        lacks_gpu = self.options.device == "cuda" and not interpreter.gpus
        if missing or lacks_gpu:
            reason = f"{case.id} {missing.reason}" if missing else f"no GPU works: {interpreter.gpu_problem}"
            if interpreter.gpu_needs_another_torch and (not missing or missing.fails_strict):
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
            behaviour=_how_it_ended(case, ranks, evidence),
            seen=expectations.shortfall(case, ranks, evidence) or expectations.describe_success(case, ranks, evidence),
            seconds=round(evidence.seconds, 3),
        )


def _belongs_to_another_python(program: str) -> bool:
    """It is an interpreter, a version manager's shim, or a script that names its interpreter by a path."""
    with open(program, "rb") as file:
        start = file.read(4096)
    names_one = start.startswith(b"#!") and re.match(rb"(.*\n'''exec')?.*/python[\d.]*\b", start)
    return bool(names_one or re.search(r"/python[\d.]*$|/shims/[^/]*$", program))


@dataclass(frozen=True)
class Command:
    words: list[str]
    timeout: float | None

    def why_not_on(self, release: str) -> str | None:
        return None

    def _variables(self, programs: Path) -> dict[str, str]:
        path = f"{programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        program = shutil.which(self.words[0], path=path)
        if not program:
            raise UsageError(f"cannot run {self.words[0]}: no such program; if a package has it, add that with --with")
        if Path(program).parent != programs and _belongs_to_another_python(program):
            raise UsageError(
                f"{program} would run on its own Python, and not on the torch under test; "
                "start the command with plain 'python', or add the program's package with --with"
            )
        kept = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        return kept | {"PATH": path, "VIRTUAL_ENV": str(programs.parent)}

    def run(self, release: str, python: str, logs: Path) -> Trial:
        variables = self._variables(Path(python).parent)
        stdout, stderr = (logs.with_name(f"{logs.name}.{stream}") for stream in ("stdout", "stderr"))
        logs.parent.mkdir(parents=True, exist_ok=True)
        (packages,) = Path(python).parent.parent.glob("lib/python3.*/site-packages")
        files.write(str(packages / "ddprepro-witness.pth"), _WITNESS)
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="ddp") as scratch:
            witness = Path(scratch, "witness")
            witness.touch()
            os.utime(witness, (0, 0))
            variables["DDPREPRO_WITNESS"] = str(witness)
            with Job(self.words, variables, Path.cwd(), stdout, stderr, scratch=Path(scratch)) as job:
                while not job.has_exited(within=0.1) and time.monotonic() < started + (self.timeout or math.inf):
                    pass
            remark = "" if witness.stat().st_mtime else ", without ever starting this release's Python"
        seconds = round(time.monotonic() - started, 3)
        if job.returncode is None:
            return Trial(
                torch=release, behaviour="failure", seen=f"timed out after {self.timeout:g} s", seconds=seconds
            )
        seen = describe_returncode(job.returncode) + remark
        if job.returncode and (said := read_tail(stderr) or read_tail(stdout)):
            seen += f"; last line: {one_line(said.splitlines()[-1], 200)}"
        if job.returncode in _CANNOT_BE_RUN:
            raise UsageError(f"the command could not be run on torch {release}: {seen}")
        behaviour = {0: "success", _CANNOT_BE_TESTED: None}.get(job.returncode, "failure")
        return Trial(torch=release, behaviour=behaviour, seen=seen, seconds=seconds)
