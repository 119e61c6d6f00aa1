"""Starting one of the probe's long-running programs on the interpreter under test."""

import subprocess
from typing import Any

from ddprepro.process.variables import PROBE_FOLDER, case_variables


def start_program(python: str, name: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """It sees no GPU and no terminal's Ctrl-C. `options` are Popen's; a stream that they do not name is discarded."""
    defaults: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(
        [python, "-m", f"ddprepro_probe.programs.{name}", *map(str, arguments)],
        env=case_variables() | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=PROBE_FOLDER,
        start_new_session=True,
        **defaults | options,
    )
