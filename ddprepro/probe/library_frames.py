"""Tells the frames of libraries from the user's own. The probe and the harness both use this."""

from __future__ import annotations

import functools
import os
import re

PROBE_FOLDER = os.path.dirname(os.path.abspath(__file__))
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
DDP_AND_FSDP_CALLS = ("backward", "DDP.forward", "DDP.__init__", "FSDP.forward")  # results of enclosing_torch_call


@functools.lru_cache(4096)
def is_library_file(path: str) -> bool:
    in_windows_standard_library = "\\lib\\" in path.lower()
    return in_windows_standard_library or bool(_LIBRARY_FILE.search(path.replace("\\", "/")))


def is_idle_worker(functions: list[str]) -> bool:
    """Return True if a DataLoader worker is waiting for its next indices. The functions are given outermost first."""
    return "_worker_loop" in functions and functions[functions.index("_worker_loop") + 1 :][:1] == ["get"]


def enclosing_torch_call(stack: list[tuple[str, str]]) -> str:
    """Return the torch function that issues a collective. Each frame is a file and a function, outermost first."""
    if any(file.endswith(("torch/autograd/__init__.py", "torch/autograd/graph.py")) for file, _ in stack):
        return "backward"
    outermost_call = ""
    for file, function in reversed(stack):
        if not is_library_file(file):
            break
        if file.endswith("torch/distributed/distributed_c10d.py") and function[0] != "_" and function != "wrapper":
            outermost_call = function
        elif file.endswith("torch/nn/parallel/distributed.py") and function in ("forward", "__init__"):
            return f"DDP.{function}"
        elif "torch/distributed/" in file and "fsdp" in file and "forward" in function:
            return "FSDP.forward"
    return outermost_call
