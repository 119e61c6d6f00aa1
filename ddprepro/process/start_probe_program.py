"""Starting a program from probe/programs."""

import os
import subprocess
import sys
from typing import Any

from ddprepro.process.environment_variables import PROBE_FOLDER, case_variables

ISOLATED_PYTHON = [os.path.realpath(sys.executable), "-I", "-S"]  # It starts quickly, and does not load the probe.


def program_code(name: str, **arguments: object) -> str:
    """Return Python code that calls the named program's `main` with the arguments."""
    module = f"ddprepro_probe.programs.{name}"
    return f"import sys; sys.path.append({str(PROBE_FOLDER)!a}); from {module} import main; main(**{arguments!a})"


def program_command(name: str, **arguments: object) -> list[str]:
    """Return the command that runs the named program on ddprepro's own Python."""
    return [*ISOLATED_PYTHON, "-c", program_code(name, **arguments)]


def start_program(
    python: str, name: str, *arguments: object, variables: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start the named program on the Python under test. It sees no GPU, and Ctrl-C at the terminal does not reach it.

    `options` are passed to Popen. A standard stream that they do not set is connected to /dev/null.
    """
    defaults: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(
        [python, "-m", f"ddprepro_probe.programs.{name}", *map(str, arguments)],
        env=(variables or case_variables()) | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=PROBE_FOLDER,
        start_new_session=True,
        **defaults | options,
    )
