"""Prints this interpreter's Python version, torch version, backends and working GPUs, as one line of JSON.

The command-line arguments are module names. The output lists those that are installed.
"""

from __future__ import annotations

import ctypes
import gc
import importlib.util
import json
import os
import platform
import sys
import warnings
from typing import Any

# From cuda.h.
_ATTRIBUTE_COMPUTE_MODE = 20
_MODE_EXCLUSIVE_PROCESS = 3


def _find_working_gpus(torch: Any) -> tuple[dict[int, str], str, bool]:
    """Run a small CUDA kernel on each GPU.

    Return the names of the GPUs that work, by index; the reason why a GPU is unusable ("" if all of them work); and
    whether the reason is that this build of torch does not support the GPU or its driver.
    """
    if not (torch.version.cuda or getattr(torch.version, "hip", None)):
        return {}, "this is a CPU build of torch", False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        warning_text = " ".join(str(warning.message) for warning in caught)
        if "too old" in warning_text or "insufficient" in warning_text:
            return {}, f"the NVIDIA driver is too old for this torch's CUDA {torch.version.cuda}", True
        if not warning_text or "no NVIDIA driver" in warning_text:
            return {}, "none is visible", False
        return {}, warning_text.partition("\n")[0][:200], False
    working = {}
    problem = ""
    lacks_kernels = False
    for index in range(torch.cuda.device_count()):
        try:
            (torch.ones(1, device=f"cuda:{index}") + 1).item()
            working[index] = torch.cuda.get_device_name(index)
        except Exception as error:
            problem = f"GPU {index} fails: " + str(error).partition("\n")[0]
            lacks_kernels = "no kernel image" in problem
            if lacks_kernels:
                major, minor = torch.cuda.get_device_capability(index)
                problem = f"this torch has no kernels for GPU {index}'s architecture, sm_{major}{minor}"
    return working, problem, lacks_kernels


def _is_in_exclusive_mode(index: int) -> bool:
    """Return True if only one process may use this GPU. torch does not expose that, so this asks the CUDA driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:  # ROCm has no libcuda.
        return False
    device, mode = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetAttribute(ctypes.byref(mode), _ATTRIBUTE_COMPUTE_MODE, device)
    return mode.value == _MODE_EXCLUSIVE_PROCESS


def _describe_interpreter(modules: list[str]) -> dict[str, Any]:
    try:
        import torch
        import torch.distributed as dist

        version = str(torch.__version__)
    except Exception as error:
        return {"problem": f"cannot import torch ({type(error).__name__}: {error})"}
    if not dist.is_available():
        return {"problem": f"has torch {version}, built without torch.distributed"}
    gpus, gpu_problem, gpu_needs_another_torch = _find_working_gpus(torch)
    return {
        "python": platform.python_version(),
        "torch": version,
        "backends": [name for name in ("gloo", "nccl", "mpi") if getattr(dist, f"is_{name}_available")()],
        "gpus": gpus,
        "exclusive_gpus": [index for index in gpus if _is_in_exclusive_mode(index)],
        "gpu_problem": gpu_problem,
        "gpu_needs_another_torch": gpu_needs_another_torch,
        "modules": [name for name in modules if importlib.util.find_spec(name.partition(".")[0])],
    }


if __name__ == "__main__":
    gc.disable()  # Garbage collection would only slow down the import of torch.
    print("\n" + json.dumps(_describe_interpreter(sys.argv[1:])), flush=True)
    os._exit(0)  # A normal exit spends half a second unloading torch.
