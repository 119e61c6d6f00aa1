"""Prints what this interpreter has, as one line of JSON. Run with the module names to look for."""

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


def _try_gpus(torch: Any) -> tuple[dict[int, str], str]:
    """The GPUs that run a kernel, by index, and why any other does not."""
    if not (torch.version.cuda or getattr(torch.version, "hip", None)):
        return {}, "this is a CPU build of torch"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        said = " ".join(str(warning.message) for warning in caught)
        if "too old" in said or "insufficient" in said:
            return {}, f"the NVIDIA driver is too old for this torch's CUDA {torch.version.cuda}"
        return {}, said.partition("\n")[0][:200] if said and "no NVIDIA driver" not in said else "none is visible"
    working, problem = {}, ""
    for index in range(torch.cuda.device_count()):
        try:
            (torch.ones(1, device=f"cuda:{index}") + 1).item()
            working[index] = torch.cuda.get_device_name(index)
        except Exception as error:
            problem = f"GPU {index} fails: " + str(error).partition("\n")[0]
            if "no kernel image" in problem:
                major, minor = torch.cuda.get_device_capability(index)
                problem = f"this torch has no kernels for GPU {index}'s architecture, sm_{major}{minor}"
    return working, problem


def _is_exclusive(index: int) -> bool:
    """torch does not tell a GPU's compute mode, so the driver that it has loaded is asked."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:  # ROCm
        return False
    device, mode = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetAttribute(ctypes.byref(mode), _ATTRIBUTE_COMPUTE_MODE, device)
    return mode.value == _MODE_EXCLUSIVE_PROCESS


def _describe(modules: list[str]) -> dict[str, Any]:
    try:
        import torch
        import torch.distributed as dist

        version = str(torch.__version__)
    except Exception as error:
        return {"problem": f"cannot import torch ({type(error).__name__}: {error})"}
    if not dist.is_available():
        return {"problem": f"has torch {version}, built without torch.distributed"}
    gpus, gpu_problem = _try_gpus(torch)
    return {
        "python": platform.python_version(),
        "torch": version,
        "backends": [name for name in ("gloo", "nccl", "mpi") if getattr(dist, f"is_{name}_available")()],
        "gpus": gpus,
        "exclusive_gpus": [index for index in gpus if _is_exclusive(index)],
        "gpu_problem": gpu_problem,
        "modules": [name for name in modules if importlib.util.find_spec(name.partition(".")[0])],
    }


if __name__ == "__main__":
    gc.disable()  # collecting would only slow the import down
    print("\n" + json.dumps(_describe(sys.argv[1:])), flush=True)
    os._exit(0)  # unloading torch takes half a second
