"""Calling uv, and saying plainly why it failed."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from ddprepro.errors import UsageError
from ddprepro.process.job import Job
from ddprepro.text import one_line

Notify = Callable[[str], None]
_NO_NETWORK = re.compile(
    r"Failed to fetch|Failed to download|error sending request|dns error|[Nn]etwork (was|connectivity is) disabled"
    r"|Request failed|operation timed out"
)


class NoSolution(UsageError):
    """The index answered, and has nothing that fits."""


class NoNetwork(UsageError):
    pass


class NoRoom(UsageError):
    """No environment of any version can be written."""


def _failure(output: str) -> UsageError:
    said = one_line(re.sub(r"[^\x00-\x7f]", " ", output[max(0, output.find("error:")) :][-1500:]), 400)
    if re.search(r"No space left on device|Disk quota exceeded", output):
        return NoRoom(
            "the disk is full. Free some space ('ddprepro env' lists environments to remove), "
            f"or point DDPREPRO_CACHE_DIR and UV_CACHE_DIR at another disk (uv: {said})"
        )
    if _NO_NETWORK.search(" ".join(output.split())):
        return NoNetwork(f"the package index cannot be reached; check the network and uv's settings (uv: {said})")
    return NoSolution(said) if "No solution found" in output else UsageError(f"uv failed: {said}")


def _command(*arguments: str) -> list[str]:
    try:
        from uv import find_uv_bin  # here, so that everything but --torch works without it
    except ImportError:
        raise UsageError("--torch needs uv to build an environment: pip install uv") from None
    return [find_uv_bin(), "--color=never", *arguments]


def ask(*arguments: str, stdin: str = "", variables: Mapping[str, str] | None = None) -> str:
    """A quick call, in the user's folder and environment so that their uv settings apply."""
    answer = subprocess.run(
        _command(*arguments),
        input=stdin,
        env=variables,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if answer.returncode:
        raise _failure(answer.stderr)
    return answer.stdout


def work(*arguments: str, notify: Notify) -> None:
    """A long call, which passes on uv's progress and never outlives this process."""
    command = _command(*arguments)
    output = ""
    with tempfile.TemporaryDirectory(prefix="ddp") as scratch:
        # A pipe, since a full disk would swallow the very message that says so.
        pipe = Path(scratch, "uv")
        os.mkfifo(pipe)
        with (
            open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader,
            Job(command, os.environ, Path.cwd(), pipe, pipe, scratch=Path(scratch)) as job,
        ):
            exited, shown = False, 0
            while not exited:
                exited = job.has_exited(within=0.1)
                output += (reader.readall() or b"").decode(errors="replace")
                lines = output.split("\n")[:-1]
                for line in lines[shown:]:
                    if re.match(r" ?(Download|Prepared|Installed)", line):
                        notify(f"  {line.strip()}")
                shown = len(lines)
    if job.returncode:
        raise _failure(output)
