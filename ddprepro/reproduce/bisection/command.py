"""Trying a user's command on one release."""

import math
import os
import re
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from ddprepro import files
from ddprepro.errors import UsageError
from ddprepro.evidence.model import describe_returncode
from ddprepro.masking import Masker
from ddprepro.process.job import Job
from ddprepro.reproduce.bisection.report import Trial
from ddprepro.reproduce.output import log_files, read_tail
from ddprepro.text import one_line

_CANNOT_BE_TESTED = 125  # as for `git bisect run`
_CANNOT_BE_RUN = (126, 127)
# Python runs this line of a .pth file as it starts, which shows that a command came to use the environment.
_WITNESS = "import os; os.path.exists(os.getenv('DDPREPRO_WITNESS', '')) and os.utime(os.environ['DDPREPRO_WITNESS'])\n"


def _place_witness(python: str, witness: Path) -> dict[str, str]:
    """The variables under which that interpreter touches `witness` as it starts. Until then its time is 0."""
    (packages,) = Path(python).parent.parent.glob("lib/python3.*/site-packages")
    files.replace_file(packages / "ddprepro-witness.pth", _WITNESS)
    witness.touch()
    os.utime(witness, (0, 0))
    return {"DDPREPRO_WITNESS": str(witness)}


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
        stdout, stderr = log_files(logs)
        logs.parent.mkdir(parents=True, exist_ok=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="ddp") as scratch:
            witness = Path(scratch, "witness")
            variables |= _place_witness(python, witness)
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
            seen += f"; last line: {one_line(Masker(self.words, variables).text(said).splitlines()[-1], 200)}"
        if job.returncode in _CANNOT_BE_RUN:
            raise UsageError(f"the command could not be run on torch {release}: {seen}")
        behaviour = {0: "success", _CANNOT_BE_TESTED: None}.get(job.returncode, "failure")
        return Trial(torch=release, behaviour=behaviour, seen=seen, seconds=seconds)
