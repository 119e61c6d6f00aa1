"""Telling a library's files from the user's, for the probe and the harness alike."""

from __future__ import annotations

import functools
import re

_IN_TORCH = (
    r"(_\w+|amp|ao|autograd|backends|cuda|distributed|distributions|export|fx|jit|multiprocessing|nn|onnx|optim|utils"
    r"|functional|hub|overrides|random|serialization|storage|tensor)"
)
_LIBRARY_FILE = re.compile(
    r"/(site|dist)-packages/"
    r"|/lib(64)?/python3[\d.]*t?/"
    r"|^<(frozen|string)"
    rf"|(^|/)torch/{_IN_TORCH}(/|\.py)"  # a source build, but not a folder of the user's that is called torch
    r"|/(bin|Scripts)/(torchrun|accelerate|deepspeed)"
    r"|/ddprepro[/_]probe(/| \(hidden)"
)
WRAPPERS_CALLS = ("backward", "DDP.forward", "DDP.__init__", "FSDP.forward")  # among the answers of made_by


@functools.lru_cache(4096)
def is_library_file(path: str) -> bool:
    in_windows_standard_library = "\\lib\\" in path.lower()
    return in_windows_standard_library or bool(_LIBRARY_FILE.search(path.replace("\\", "/")))


def is_idle_worker(functions: list[str]) -> bool:
    """Whether a DataLoader's worker is waiting for its next indices, from its stack's functions, outermost first."""
    return "_worker_loop" in functions and functions[functions.index("_worker_loop") + 1 :][:1] == ["get"]


def enclosing_torch_call(stack: list[tuple[str, str]]) -> str:
    """The call into torch that a collective serves, from each frame's file and function, outermost first."""
    if any(file.endswith(("torch/autograd/__init__.py", "torch/autograd/graph.py")) for file, _ in stack):
        return "backward"
    via = ""
    for file, function in reversed(stack):
        if not is_library_file(file):
            break
        if file.endswith("torch/distributed/distributed_c10d.py") and function[0] != "_" and function != "wrapper":
            via = function
        elif file.endswith("torch/nn/parallel/distributed.py") and function in ("forward", "__init__"):
            return f"DDP.{function}"
        elif "torch/distributed/" in file and "fsdp" in file and "forward" in function:
            return "FSDP.forward"
    return via
