"""The warm-start server of `reduce`, which runs each trial in a sandbox. Its arguments are those of warm_server."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from . import case_supervisor, emulate_python, sandbox, spawn_forkserver, warm_server, warm_start

_CELL_RUNNER = """\
import sys
from ddprepro_probe.programs.trial_server import run_cells
sys.exit(run_cells({cells!a}))
"""


def run_cells(cells: list[str]) -> int:
    """Run cells in IPython's shell until one fails, and return the exit status. A Jupyter kernel starts slower."""
    config = importlib.import_module("traitlets.config").Config(HistoryManager={"enabled": False})
    shell = importlib.import_module("IPython.core.interactiveshell").InteractiveShell.instance(config=config)
    has_failed = not all(shell.run_cell(cell, store_history=True).success for cell in cells)
    return int(has_failed or hasattr(sys, "last_value"))  # %run shows a script's error, and its cell still succeeds.


def _refuse_to_run(original_files: set[str]) -> None:
    """Make an import of one of the user's original files fail. A trial must use only its own copies."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "exec" and getattr(args[0], "co_filename", None) in original_files:
            raise ImportError(f"{args[0].co_filename} is not part of the trial")

    sys.addaudithook(audit)


def _run(job: case_supervisor.JobSpec, preloaded: list[str]) -> None:
    if job["sandbox"]:
        sandbox.enter(job["job_folders"], **job["sandbox"])
    _refuse_to_run(set(job["original_files"]))
    if job["launcher"] != "notebook":
        warm_start.run(job, preloaded)
    os.environ["IPYTHONDIR"] = os.environ["TMPDIR"]
    spawn_forkserver.install()
    emulate_python.run(["-c", _CELL_RUNNER.format(cells=job["cells"])])


if __name__ == "__main__":
    warm_server.main(_run)
