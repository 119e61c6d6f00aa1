"""Finds out which torch, GPUs and modules an interpreter has, without importing torch in this process."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from ddprepro.catalog.case import Case
from ddprepro.errors import UsageError
from ddprepro.process.environment_variables import PROBE_FOLDER, case_variables
from ddprepro.text import one_line

_MAX_INSPECTION_SECONDS = 300


class TorchUnavailable(UsageError):
    """The interpreter cannot import torch, or its torch has no torch.distributed."""


@dataclass(frozen=True)
class Interpreter:
    """A Python interpreter with torch. `python` and `torch` are versions. `gpu_problem` says why a GPU is unusable."""

    executable: str
    python: str
    torch: str
    backends: list[str]
    gpus: dict[str, str]  # the name of each GPU that ran a kernel, by its id in CUDA_VISIBLE_DEVICES
    gpu_problem: str
    modules: list[str]
    gpus_hidden: bool = False
    exclusive_gpus: list[str] = field(default_factory=list)  # the GPUs in exclusive-process compute mode
    gpu_needs_another_torch: bool = False  # True if this build of torch does not support a GPU or its driver


def locate_python(path: str | None) -> str:
    """Return the absolute path of the interpreter that --python names: a program or a virtual environment."""
    if path is None:
        return sys.executable
    path = os.path.expanduser(path)
    executable = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if not executable:
        raise UsageError(f"--python {path}: no such interpreter")
    return os.path.abspath(executable)  # resolving the symlink would leave the virtual environment


def inspect_interpreter(
    executable: str, cases: Iterable[Case], *, hide_gpus: bool = False, variables: dict[str, str] | None = None
) -> Interpreter:
    """Run an interpreter to learn its versions, its working GPUs, and which of the cases' modules it has."""
    modules = {"ipykernel"} | {name for case in cases for script in case.scripts for name in script.requires.modules}
    try:
        result = subprocess.run(
            [executable, "-m", "ddprepro_probe.programs.describe_interpreter", *sorted(modules)],
            env=case_variables(variables) | ({"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {}),
            cwd=PROBE_FOLDER,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_MAX_INSPECTION_SECONDS,
        )
    except OSError as error:
        raise UsageError(f"cannot run {executable}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UsageError(f"{executable} did not import torch within {_MAX_INSPECTION_SECONDS} s") from None
    try:
        description = dict(json.loads(result.stdout.splitlines()[-1]))
    except (IndexError, ValueError, TypeError):
        cause = one_line(result.stderr.strip().rpartition("\n")[2]) or f"exit status {result.returncode}"
        raise UsageError(f"{executable} is not a working Python 3.8 or later with torch ({cause})") from None
    if "problem" in description:
        advice = "give an interpreter that has torch with --python, or build one with --torch VERSION"
        raise TorchUnavailable(f"{executable} {one_line(description['problem'])}; {advice}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = {index: visible.split(",")[int(index)].strip() if visible else index for index in description["gpus"]}
    description["gpus"] = {ids[index]: name for index, name in description["gpus"].items()}
    description["exclusive_gpus"] = [ids[str(index)] for index in description["exclusive_gpus"]]
    if hide_gpus:
        description.update(gpu_problem="--device cpu was given", gpu_needs_another_torch=False)
    return Interpreter(executable=executable, gpus_hidden=hide_gpus, **description)
