"""Starting a long-running program from probe/programs on the Python interpreter under test."""

import subprocess
from typing import Any

from ddprepro.process.environment_variables import PROBE_FOLDER, case_variables


def start_program(python: str, name: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Start the named program. It sees no GPU, and Ctrl-C at the terminal does not reach it.

    `options` are passed to Popen. A standard stream that they do not set is connected to /dev/null.
    """
    defaults: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(
        [python, "-m", f"ddprepro_probe.programs.{name}", *map(str, arguments)],
        env=case_variables() | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=PROBE_FOLDER,
        start_new_session=True,
        **defaults | options,
    )
