"""Assigns devices and a backend to the ranks of a script, and checks the script's requirements."""

from dataclasses import dataclass

from ddprepro.catalog.case import Case, Script
from ddprepro.catalog.versions import in_range
from ddprepro.process.machine import can_mount_private_shm
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.text import counted

_EXCLUSIVE_GPU_PROBLEM = "a GPU in exclusive-process mode cannot be shared"
_OLD_DDP_PROBLEM = "before torch 1.9, a DDP without device_ids uses every visible GPU"


@dataclass(frozen=True)
class Placement:
    """The number of ranks, the GPUs and the backend with which a script runs. With no GPUs, it runs on the CPU."""

    local_ranks: int
    nodes: int
    gpus: list[str]
    backend: str
    exclusive: bool = False  # True if one of the GPUs is in exclusive-process compute mode
    gpu_problem: str = ""
    gpus_need_a_newer_torch: bool = False

    @property
    def world_size(self) -> int:
        return self.local_ranks * self.nodes

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


@dataclass(frozen=True)
class MissingRequirement:
    """A requirement of a script that is not met, so that the script is skipped."""

    reason: str
    fails_strict: bool = False


def place_ranks(interpreter: Interpreter, local_ranks: int, nodes: int = 1, case: Case | None = None) -> Placement:
    """Choose the GPUs and the backend. NCCL is used only if each rank has its own GPU."""
    gpus = list(interpreter.gpus)[:local_ranks]
    if case:
        gpus = [] if case.record.device == "cpu" else gpus[: case.record.visible_gpus]
    exclusive = any(gpu in interpreter.exclusive_gpus for gpu in gpus)
    if exclusive and len(gpus) < local_ranks:
        return Placement(local_ranks, nodes, [], "gloo", gpu_problem=_EXCLUSIVE_GPU_PROBLEM)
    if len(gpus) > 1 and in_range(interpreter.torch, "<1.9"):
        return Placement(local_ranks, nodes, [], "gloo", gpu_problem=_OLD_DDP_PROBLEM, gpus_need_a_newer_torch=True)
    backend = "nccl" if len(gpus) == local_ranks and "nccl" in interpreter.backends else "gloo"
    return Placement(local_ranks, nodes, gpus, backend, exclusive, interpreter.gpu_problem)


def missing_requirement(
    case: Case, script: Script, interpreter: Interpreter, placement: Placement
) -> MissingRequirement | None:
    """Return the reason to skip a script, or None if it can run.

    A requirement that adding a GPU or a module cannot meet is preferred, so that --strict does not fail a case that
    would be skipped anyway.
    """
    candidates = [missing_on_this_machine(case, script, placement), _missing_in_interpreter(script, interpreter)]
    return min(filter(None, candidates), key=lambda missing: missing.fails_strict, default=None)


def missing_on_this_machine(case: Case, script: Script, placement: Placement) -> MissingRequirement | None:
    """Return a requirement that the nodes, ranks, GPUs or permissions do not meet, or None."""
    needs = script.requires
    needs_one_host = case.record.one_host or case.runs_under_check
    if placement.nodes > 1 and (needs_one_host or any(s.launcher != "torchrun" for s in case.scripts)):
        return MissingRequirement("needs all ranks on one node")
    if absent := [name for name in needs.files if not (case.folder / name).exists()]:
        return MissingRequirement(f"needs {', '.join(absent)} in the case's folder", fails_strict=True)
    if placement.world_size < needs.min_ranks:
        return MissingRequirement(f"needs at least {needs.min_ranks} ranks")
    if needs.max_ranks and placement.world_size > needs.max_ranks:
        return MissingRequirement(f"needs at most {counted(needs.max_ranks, 'rank')}")
    if script.shm_size and not can_mount_private_shm():
        return MissingRequirement("needs permission to create a mount namespace (unshare -rm)")
    if needs.shared_gpu and placement.exclusive:
        return MissingRequirement(f"needs two processes on one GPU ({_EXCLUSIVE_GPU_PROBLEM})")
    if len(placement.gpus) < needs.gpus:
        cause = placement.gpu_problem or f"{len(placement.gpus)} in use"
        return MissingRequirement(f"needs {counted(needs.gpus, 'CUDA GPU')} ({cause})", fails_strict=True)
    if needs.gpu_per_rank and 0 < len(placement.gpus) < placement.local_ranks:
        return MissingRequirement("needs a GPU for each rank", fails_strict=True)
    return None


def missing_modules(script: Script, interpreter: Interpreter) -> list[str]:
    """Return the modules that the script needs and the interpreter does not have."""
    modules = script.requires.modules + (["ipykernel"] if script.launcher == "notebook" else [])
    return [name for name in modules if name not in interpreter.modules]


def _missing_in_interpreter(script: Script, interpreter: Interpreter) -> MissingRequirement | None:
    needs = script.requires
    if not in_range(interpreter.torch, needs.torch):
        return MissingRequirement(f"needs torch {needs.torch}")
    if not in_range(interpreter.python, needs.python):
        return MissingRequirement(f"needs Python {needs.python}")
    if needs.cpu_build and "nccl" in interpreter.backends:
        return MissingRequirement("needs a build of torch without NCCL")
    if absent := missing_modules(script, interpreter):
        return MissingRequirement(f"needs the module {', '.join(absent)}", fails_strict=True)
    return None
