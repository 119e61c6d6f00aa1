"""Asking an interpreter what it has, without importing torch here."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from ddprepro.catalog.case import Case
from ddprepro.errors import UsageError
from ddprepro.process.variables import PROBE_FOLDER, case_variables
from ddprepro.text import one_line

_SECONDS_TO_ANSWER = 300


class NoTorch(UsageError):
    pass


@dataclass(frozen=True)
class Interpreter:
    executable: str
    python: str
    torch: str
    backends: list[str]
    gpus: dict[str, str]  # the name of each GPU that ran a kernel, by its id in CUDA_VISIBLE_DEVICES
    gpu_problem: str
    modules: list[str]
    gpus_hidden: bool = False
    exclusive_gpus: list[str] = field(default_factory=list)  # those that admit one process only

    @property
    def gpu_needs_another_torch(self) -> bool:
        return self.gpu_problem.startswith(("this torch has no kernels", "the NVIDIA driver is too old"))


def locate_python(path: str | None) -> str:
    if path is None:
        return sys.executable
    path = os.path.expanduser(path)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if not found:
        raise UsageError(f"--python {path}: no such interpreter")
    return os.path.abspath(found)  # not resolved: a virtual environment's python is a link out of it


def inspect_interpreter(executable: str, cases: Iterable[Case], *, hide_gpus: bool = False) -> Interpreter:
    modules = {"ipykernel"} | {name for case in cases for script in case.scripts for name in script.requires.modules}
    try:
        answer = subprocess.run(
            [executable, "-m", "ddprepro_probe.programs.describe_interpreter", *sorted(modules)],
            env=case_variables() | ({"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {}),
            cwd=PROBE_FOLDER,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
        )
    except OSError as error:
        raise UsageError(f"cannot run {executable}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UsageError(f"{executable} did not import torch within {_SECONDS_TO_ANSWER} s") from None
    try:
        facts = dict(json.loads(answer.stdout.splitlines()[-1]))
    except (IndexError, ValueError, TypeError):
        said = one_line(answer.stderr.strip().rpartition("\n")[2]) or f"exit status {answer.returncode}"
        raise UsageError(f"{executable} is not a working Python 3.8 or later with torch ({said})") from None
    if "problem" in facts:
        advice = "name an interpreter that has torch with --python, or let --torch VERSION build one"
        raise NoTorch(f"{executable} {one_line(facts['problem'])}; {advice}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = {index: visible.split(",")[int(index)].strip() if visible else index for index in facts["gpus"]}
    facts["gpus"] = {ids[index]: name for index, name in facts["gpus"].items()}
    facts["exclusive_gpus"] = [ids[str(index)] for index in facts["exclusive_gpus"]]
    if hide_gpus:
        facts["gpu_problem"] = "--device cpu was given"
    return Interpreter(executable=executable, gpus_hidden=hide_gpus, **facts)
