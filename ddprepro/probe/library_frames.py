"""Telling the stack frames of libraries from the user's own. The probe and the harness both use this module."""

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
AUTOGRAD_FILES = ("torch/autograd/__init__.py", "torch/autograd/graph.py")
AUTOGRAD_THREAD_NAME = "pt_autograd"  # followed by the index of the device whose backward passes the thread runs
C10D_FILE = "torch/distributed/distributed_c10d.py"
DDP_FILE = "torch/nn/parallel/distributed.py"
DDP_AND_FSDP_CALLS = ("backward", "DDP.forward", "DDP.__init__", "FSDP.forward")  # results of enclosing_torch_call


@functools.lru_cache(4096)
def is_library_file(path: str) -> bool:
    in_windows_standard_library = "\\lib\\" in path.lower()
    return in_windows_standard_library or bool(_LIBRARY_FILE.search(path.replace("\\", "/")))


def is_standard_library_file(path: str) -> bool:
    return is_library_file(path) and not re.search(r"(site|dist)-packages/|(^|/)torch/", path)


def is_torch_or_python_file(path: str) -> bool:
    """Return True for a file of torch, Python or the probe, and False for the user's code and for other libraries."""
    return is_library_file(path) and ("-packages/" not in path or "-packages/torch/" in path or PROBE_FOLDER in path)


def is_unnamed_thread(name: str | None) -> bool:
    """Return True for a thread that Python did not start, such as the one in which torch runs a GPU's backward pass."""
    return not name or name.startswith("Dummy-")


def is_idle_worker(functions: list[str]) -> bool:
    """Return True if a DataLoader worker is waiting for its next indices. The functions are given outermost first."""
    return "_worker_loop" in functions and functions[functions.index("_worker_loop") + 1 :][:1] == ["get"]


def count_parent_frames(files: list[str]) -> int:
    """Return how many frames a forked process has inherited from its parent. The files are given outermost first."""
    return max((index for index, file in enumerate(files) if file.endswith("multiprocessing/process.py")), default=0)


def distributed_call_of(file: str, function: str) -> str:
    """Return a name such as "barrier" or "DDP.forward" if a frame is a public call of c10d or DDP, or else ""."""
    if file.endswith(DDP_FILE) and function in ("forward", "__init__"):
        return f"DDP.{function}"
    is_public = not function.startswith("_") and function != "wrapper"
    return function if file.endswith(C10D_FILE) and is_public else ""


def enclosing_torch_call(stack: list[tuple[str, str]]) -> str:
    """Return the torch function that issues a collective. Each frame is a file and a function, outermost first."""
    if any(file.endswith(AUTOGRAD_FILES) for file, _ in stack):
        return "backward"
    call = ""
    for file, function in reversed(stack):
        if not is_library_file(file) or call in DDP_AND_FSDP_CALLS:
            break
        is_fsdp_forward = "torch/distributed/" in file and "fsdp" in file and "forward" in function
        call = "FSDP.forward" if is_fsdp_forward else distributed_call_of(file, function) or call
    return call
