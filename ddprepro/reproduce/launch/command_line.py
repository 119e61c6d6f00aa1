"""Builds the command line and the environment variables that start one script."""

import json
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.case import Case, Script
from ddprepro.catalog.versions import in_range
from ddprepro.probe.protocol import CHECK_OF_A_CASE, CHECK_VARIABLE, FOLDER_VARIABLE, LOOPBACK_VARIABLE, STEPS_VARIABLE
from ddprepro.process.environment_variables import case_variables, with_probe
from ddprepro.process.machine import private_shm_prefix
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.launch.placement import Placement, place_ranks

_NOTEBOOK_DRIVER = Path(__file__).resolve().with_name("notebook.py")


def split_into_cells(source: str) -> list[str]:
    return re.split(r"(?m)^# %%.*\n", source)


def fill_in_cells(cells: list[str], path: str, args: list[str], python: str) -> list[str]:
    """Replace {script} with the script's file and arguments, and {python} with the interpreter."""

    def quoted(word: str) -> str:  # IPython's %run understands double quotes only
        return word if word == shlex.quote(word) else f'"{word}"'

    script = " ".join(map(quoted, [path, *args]))
    return [cell.replace("{script}", script).replace("{python}", quoted(python)) for cell in cells]


@dataclass(frozen=True)
class Rendezvous:
    """The address at which the ranks of a script connect, with this node's rank and network interface."""

    port: int
    address: str = "127.0.0.1"
    node_rank: int = 0
    interface: str = "lo"


@dataclass(frozen=True)
class LaunchPlan:
    """Everything that determines how one script of a case is launched."""

    case: Case
    script: Script
    interpreter: Interpreter
    placement: Placement
    inherited_variables: dict[str, str] | None = None  # by default, the environment of this process

    @classmethod
    def for_script(
        cls, case: Case, script: Script, interpreter: Interpreter, ranks: int, nodes: int = 1
    ) -> "LaunchPlan":
        return cls(case, script, interpreter, place_ranks(interpreter, script.ranks or ranks, nodes, case))

    @property
    def can_start_warm(self) -> bool:
        if self.case.record.cold or self.case.runs_under_check or self.script.env:
            return False
        if self.placement.gpus or self.placement.nodes > 1:
            return False
        if self.script.launcher == "torchrun":
            return self._has_torchrun and self.case.record.rendezvous_env
        return self.script.launcher in ("python", "notebook")

    @property
    def _has_torchrun(self) -> bool:
        return in_range(self.interpreter.torch, ">=1.10")

    def variables(self, rendezvous: Rendezvous, scratch: Path) -> dict[str, str]:
        variables = case_variables(self.inherited_variables) | {
            "CUDA_VISIBLE_DEVICES": ",".join(self.placement.gpus),
            "GLOO_SOCKET_IFNAME": rendezvous.interface,
            "NCCL_SOCKET_IFNAME": rendezvous.interface,
            "TMPDIR": str(scratch),
            FOLDER_VARIABLE: str(scratch / "evidence"),
            LOOPBACK_VARIABLE: "1" if self.placement.nodes == 1 else "",
        }
        if self.case.record.rendezvous_env:
            variables["WORLD_SIZE"] = str(self.placement.world_size)
            variables["MASTER_ADDR"] = rendezvous.address
            variables["MASTER_PORT"] = str(rendezvous.port)
        if self.case.runs_under_check:
            variables |= {CHECK_VARIABLE: CHECK_OF_A_CASE, STEPS_VARIABLE: str(self.case.record.steps or "")}
        variables |= self.script.env
        return with_probe(variables) if "PYTHONPATH" in self.script.env else variables

    def command(self, rendezvous: Rendezvous) -> list[str]:
        """Return the command that runs the script. Its working directory must be a copy of the case's folder."""
        if self.script.launcher == "notebook":
            driver = [sys.executable, str(_NOTEBOOK_DRIVER), self.interpreter.executable]
            # The probe must run in the kernel and not in the driver, so its variable is passed as an argument.
            shell_script = f'{FOLDER_VARIABLE}= exec "$@" "{FOLDER_VARIABLE}=${FOLDER_VARIABLE}"'
            cells = json.dumps(self._notebook_cells(self.script.path.name))
            return self._with_private_shm(["sh", "-c", shell_script, "sh", *driver, cells])
        return self._with_private_shm([*self._launcher_command(rendezvous), self.script.path.name, *self.script.args])

    def shell_command(self) -> str:
        """Return a shell command with which a user can run the script in the same way without ddprepro."""
        variables = {}
        if self.case.record.rendezvous_env and self.script.launcher in ("python", "notebook"):
            variables["WORLD_SIZE"] = str(self.placement.world_size)
        if list(self.interpreter.gpus) != self.placement.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.placement.gpus)
        variables |= self.script.env
        path = str(self.script.path)
        if self.script.launcher != "notebook":
            line = shlex.join(self._with_private_shm([*self._launcher_command(None), path, *self.script.args]))
        elif self.script.cells:
            source = "\n".join(self._notebook_cells(path))
            line = shlex.join([self.interpreter.executable, "-m", "IPython", "-c", source])
            line = re.sub(r"'[^']*\n[^']*'", lambda quoted: "$" + quoted[0].replace("\n", r"\n"), line)
        else:
            line = f'{shlex.quote(self.interpreter.executable)} -m IPython -c "$(cat {shlex.quote(path)})"'
        line = " ".join([*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), line])
        if changed := self.script.changed_files:  # The fix exists only in a copy of the case's folder.
            sources = shlex.join([f"{self.case.folder}/.", f"{changed}/."])
            line = line.replace(shlex.quote(path), shlex.quote(self.script.path.name))
            return f'(cd "$(mktemp -d)" && cp -RH {sources} . && {line})'
        needs_folder = self.script.args or self.script.requires.files
        return f"(cd {shlex.quote(str(self.case.folder))} && {line})" if needs_folder else line

    def _with_private_shm(self, command: list[str]) -> list[str]:
        return private_shm_prefix(self.script.shm_size) + command if self.script.shm_size else command

    def _notebook_cells(self, path: str) -> list[str]:
        if not self.script.cells:
            return split_into_cells(self.script.source())
        return fill_in_cells(self.script.cells, path, self.script.args, self.interpreter.executable)

    def _launcher_command(self, rendezvous: Rendezvous | None) -> list[str]:
        python = self.interpreter.executable
        if self.script.launcher == "python":
            return [python]
        # Every torch version accepts these flags with underscores; only 2.0 and later accept hyphens.
        flags = [f"--nproc_per_node={self.placement.local_ranks}"]
        if self.placement.nodes > 1:
            flags += [f"--nnodes={self.placement.nodes}", f"--node_rank={rendezvous.node_rank if rendezvous else '0'}"]
        if rendezvous:
            flags += [f"--master_addr={rendezvous.address}", f"--master_port={rendezvous.port}"]
            if in_range(self.interpreter.torch, ">=1.9,<2.4"):  # these versions poll their workers only every 5 s
                flags += ["--monitor_interval=0.1", "--max_restarts=0"]
        if self.script.launcher == "torch.distributed.launch":
            return [python, "-m", "torch.distributed.launch", *flags]
        if self._has_torchrun:
            return [python, "-m", "torch.distributed.run", *flags]
        return [python, "-m", "torch.distributed.launch", "--use_env", *flags]
