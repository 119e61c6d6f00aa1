"""Runs the uv package manager, and converts its failures to readable errors."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from ddprepro.errors import UsageError
from ddprepro.process.job import SupervisedJob
from ddprepro.text import one_line

Notify = Callable[[str], None]
_NO_NETWORK = re.compile(
    r"Failed to fetch|Failed to download|error sending request|dns error|[Nn]etwork (was|connectivity is) disabled"
    r"|Request failed|operation timed out"
)


class NoSolution(UsageError):
    """The package index was reached, but no versions in it satisfy the requirements."""


class NoNetwork(UsageError):
    """The package index could not be reached."""


class CacheNotWritable(UsageError):
    """The disk is full or not writable, so no environment can be built for any torch version."""


def _error_from_output(output: str) -> UsageError:
    message = one_line(re.sub(r"[^\x00-\x7f]", " ", output[max(0, output.find("error:")) :][-1500:]), 400)
    if re.search(r"No space left on device|Disk quota exceeded", output):
        return CacheNotWritable(
            "the disk is full. Free some space ('ddprepro env' lists environments to remove), "
            f"or point DDPREPRO_CACHE_DIR and UV_CACHE_DIR at another disk (uv: {message})"
        )
    if _NO_NETWORK.search(" ".join(output.split())):
        return NoNetwork(f"the package index cannot be reached; check the network and uv's settings (uv: {message})")
    return NoSolution(message) if "No solution found" in output else UsageError(f"uv failed: {message}")


def _command(*arguments: str) -> list[str]:
    try:
        from uv import find_uv_bin  # imported here, so that only --torch needs uv
    except ImportError:
        raise UsageError("--torch needs uv to build an environment: pip install uv") from None
    return [find_uv_bin(), "--color=never", *arguments]


def query(*arguments: str, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    """Run a quick uv command and return its stdout. It runs in the user's folder, so that their uv settings apply."""
    command = _command(*arguments)
    result = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise _error_from_output(result.stderr)
    return result.stdout


def run(notify: Notify, *arguments: str) -> None:
    """Run a long uv command and pass its progress lines to `notify`. uv is killed if this process exits.

    The output goes through a pipe, because on a full disk a log file would lose the message that the disk is full.
    """
    command = _command(*arguments)
    output = ""
    with tempfile.TemporaryDirectory(prefix="ddp") as scratch:
        pipe = Path(scratch, "uv")
        os.mkfifo(pipe)
        with (
            open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader,
            SupervisedJob(command, os.environ, Path.cwd(), pipe, pipe, scratch=Path(scratch)) as job,
        ):
            exited = False
            lines_read = 0
            while not exited:
                exited = job.has_exited(within=0.1)
                output += (reader.readall() or b"").decode(errors="replace")
                lines = output.split("\n")[:-1]
                for line in lines[lines_read:]:
                    if re.match(r" ?(Download|Prepared|Installed)", line):
                        notify(f"  {line.strip()}")
                lines_read = len(lines)
    if job.returncode:
        raise _error_from_output(output)
