"""Where a case's ranks run, and whether a script can run there."""

from dataclasses import dataclass

from ddprepro.catalog.case import Case, Script
from ddprepro.catalog.versions import in_range
from ddprepro.process.machine import can_mount_private_shm
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.text import counted

_EXCLUSIVE = "a GPU in exclusive-process mode cannot be shared"
_TAKES_EVERY_GPU = "before torch 1.9, a DDP without device_ids takes every visible GPU"


@dataclass(frozen=True)
class Placement:
    local_ranks: int
    nodes: int
    gpus: list[str]
    backend: str
    exclusive: bool = False  # a GPU here admits one process only
    gpu_problem: str = ""

    @property
    def world_size(self) -> int:
        return self.local_ranks * self.nodes

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def gpu_per_rank(self) -> bool:
        return len(self.gpus) >= self.local_ranks

    @property
    def gpus_need_a_newer_torch(self) -> bool:
        return self.gpu_problem == _TAKES_EVERY_GPU


@dataclass(frozen=True)
class Missing:
    reason: str
    fails_strict: bool = False


def place(interpreter: Interpreter, local_ranks: int, nodes: int = 1, case: Case | None = None) -> Placement:
    gpus = list(interpreter.gpus)[:local_ranks]
    if case:
        gpus = [] if case.record.device == "cpu" else gpus[: case.record.visible_gpus]
    exclusive = any(gpu in interpreter.exclusive_gpus for gpu in gpus)
    if exclusive and len(gpus) < local_ranks:
        return Placement(local_ranks, nodes, [], "gloo", gpu_problem=_EXCLUSIVE)
    if len(gpus) > 1 and in_range(interpreter.torch, "<1.9"):
        return Placement(local_ranks, nodes, [], "gloo", gpu_problem=_TAKES_EVERY_GPU)
    backend = "nccl" if len(gpus) == local_ranks and "nccl" in interpreter.backends else "gloo"
    return Placement(local_ranks, nodes, gpus, backend, exclusive, interpreter.gpu_problem)


def missing_requirement(case: Case, script: Script, interpreter: Interpreter, placement: Placement) -> Missing | None:
    """What no GPU or module could mend comes first, so that --strict fails only what one could."""
    found = [missing_on_this_machine(case, script, placement), _missing_in_interpreter(script, interpreter)]
    return min(filter(None, found), key=lambda missing: missing.fails_strict, default=None)


def missing_on_this_machine(case: Case, script: Script, placement: Placement) -> Missing | None:
    needs = script.requires
    if placement.nodes > 1 and (case.record.one_host or any(s.launcher != "torchrun" for s in case.scripts)):
        return Missing("needs all ranks on one host")
    if placement.world_size < needs.min_ranks:
        return Missing(f"needs at least {needs.min_ranks} ranks")
    if needs.max_ranks and placement.world_size > needs.max_ranks:
        return Missing(f"needs at most {counted(needs.max_ranks, 'rank')}")
    if script.shm_size and not can_mount_private_shm():
        return Missing("needs the right to make a mount namespace (unshare -rm)")
    if needs.shared_gpu and placement.exclusive:
        return Missing(f"needs two processes on one GPU ({_EXCLUSIVE})")
    if len(placement.gpus) < needs.gpus:
        why = placement.gpu_problem or f"{len(placement.gpus)} in use"
        return Missing(f"needs {counted(needs.gpus, 'CUDA GPU')} ({why})", fails_strict=True)
    if needs.gpu_per_rank and placement.gpus and not placement.gpu_per_rank:
        return Missing("needs a GPU for each rank", fails_strict=True)
    return None


def absent_modules(script: Script, interpreter: Interpreter) -> list[str]:
    modules = script.requires.modules + (["ipykernel"] if script.launcher == "notebook" else [])
    return [name for name in modules if name not in interpreter.modules]


def _missing_in_interpreter(script: Script, interpreter: Interpreter) -> Missing | None:
    needs = script.requires
    if not in_range(interpreter.torch, needs.torch):
        return Missing(f"needs torch {needs.torch}")
    if not in_range(interpreter.python, needs.python):
        return Missing(f"needs Python {needs.python}")
    if needs.cpu_build and "nccl" in interpreter.backends:
        return Missing("needs a build of torch without NCCL")
    if absent := absent_modules(script, interpreter):
        return Missing(f"needs the module {', '.join(absent)}", fails_strict=True)
    return None
