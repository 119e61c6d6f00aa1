"""Runs a user's command on one torch release, for `bisect`."""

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
from ddprepro.process.job import SupervisedJob
from ddprepro.reproduce.bisection.report import ReleaseResult
from ddprepro.reproduce.script_output import log_files, read_tail
from ddprepro.text import one_line

_SKIP_STATUS = 125  # the release cannot be tested, as in `git bisect run`
_NOT_EXECUTABLE_STATUSES = (126, 127)
_PTH_LINE = "import os; os.path.exists(os.getenv('DDPREPRO_WITNESS', '')) and os.utime(os.environ['DDPREPRO_WITNESS'])"


def _install_startup_marker(python: str, marker: Path) -> dict[str, str]:
    """Make an interpreter touch `marker` when it starts, and return the environment variables that enable this.

    Python runs a line of a .pth file at startup. If the marker's modification time is still 0 afterwards, the command
    never used this interpreter.
    """
    (packages,) = Path(python).parent.parent.glob("lib/python3.*/site-packages")
    files.replace_file(packages / "ddprepro-witness.pth", _PTH_LINE + "\n")
    marker.touch()
    os.utime(marker, (0, 0))
    return {"DDPREPRO_WITNESS": str(marker)}


def _belongs_to_another_python(program: str) -> bool:
    """Return True if a program is a Python, a version manager's shim, or a script with a Python's path in `#!`."""
    with open(program, "rb") as file:
        start = file.read(4096)
    has_python_shebang = start.startswith(b"#!") and re.match(rb"(.*\n'''exec')?.*/python[\d.]*\b", start)
    return bool(has_python_shebang or re.search(r"/python[\d.]*$|/shims/[^/]*$", program))


@dataclass(frozen=True)
class BisectedCommand:
    """A user's command to bisect. Exit status 0 is a success, 125 skips the release, and most others are failures."""

    words: list[str]
    timeout: float | None

    def skip_reason(self, release: str) -> str | None:
        """Return None, because a command can be tried on every release."""
        return None

    def _variables(self, programs: Path) -> dict[str, str]:
        """Return environment variables that activate the environment whose `bin` folder is `programs`."""
        path = f"{programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        program = shutil.which(self.words[0], path=path)
        if not program:
            raise UsageError(f"cannot run {self.words[0]}: no such program; add its package with --with")
        if Path(program).parent != programs and _belongs_to_another_python(program):
            raise UsageError(
                f"{program} would run on its own Python, not with the torch release under test; "
                "start the command with plain 'python', or add the program's package with --with"
            )
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        return inherited | {"PATH": path, "VIRTUAL_ENV": str(programs.parent)}

    def run(self, release: str, python: str, log_stem: Path) -> ReleaseResult:
        variables = self._variables(Path(python).parent)
        stdout, stderr = log_files(log_stem)
        log_stem.parent.mkdir(parents=True, exist_ok=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="ddp") as scratch:
            marker = Path(scratch, "witness")
            variables |= _install_startup_marker(python, marker)
            with SupervisedJob(self.words, variables, Path.cwd(), stdout, stderr, scratch=Path(scratch)) as job:
                while not job.has_exited(within=0.1) and time.monotonic() < started + (self.timeout or math.inf):
                    pass
            remark = "" if marker.stat().st_mtime else " (the command never started this release's Python)"
        seconds = round(time.monotonic() - started, 3)
        if job.returncode is None:
            seen = f"timed out after {self.timeout:g} s"
            return ReleaseResult(torch=release, behaviour="failure", seen=seen, seconds=seconds)
        seen = describe_returncode(job.returncode) + remark
        if job.returncode and (tail := read_tail(stderr) or read_tail(stdout)):
            seen += f"; last line: {one_line(Masker(self.words, variables).text(tail).splitlines()[-1], 200)}"
        if job.returncode in _NOT_EXECUTABLE_STATUSES:
            raise UsageError(f"the command could not be run on torch {release}: {seen}")
        behaviour = {0: "success", _SKIP_STATUS: None}.get(job.returncode, "failure")
        return ReleaseResult(torch=release, behaviour=behaviour, seen=seen, seconds=seconds)
