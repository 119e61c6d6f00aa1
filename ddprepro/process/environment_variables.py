"""The environment variables with which ddprepro starts a case or a user's command."""

import os
from collections.abc import Mapping
from pathlib import Path

PROBE_FOLDER = Path(__file__).resolve().parent.parent / "probe" / "boot"

# These may be left over from a job or from debugging. Each changes what a script does, or where its output goes.
_CLEARED_NAMES = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"),
    *("TORCH_DISTRIBUTED_DEBUG", "TORCH_SHOW_CPP_STACKTRACES", "PYTHON_EXEC", "FORCE_COLOR", "PYTHONWARNINGS"),
    *("PYTHONOPTIMIZE", "PYTHONINSPECT", "PYTHONSAFEPATH", "PYTHON_COLORS"),
    # With expandable segments, sending a CUDA tensor needs a permission that containers lack (pytorch/pytorch#165685).
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "TORCH_DIST_USE_NCCL2"),
}
_CLEARED_PREFIXES = ("MASTER_", "PET_", "ROLE_", "TORCHELASTIC_", "DDPREPRO_")


def with_probe(variables: dict[str, str]) -> dict[str, str]:
    """Return the variables with the probe first in PYTHONPATH, so that each Python process loads it."""
    inherited = variables.get("PYTHONPATH")
    return variables | {"PYTHONPATH": f"{PROBE_FOLDER}{os.pathsep}{inherited}" if inherited else str(PROBE_FOLDER)}


def case_variables(inherited: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the environment for a case's script: `inherited` or the current one, cleaned up, and with the probe."""
    kept = {
        name: value
        for name, value in (os.environ if inherited is None else inherited).items()
        if name not in _CLEARED_NAMES and not name.startswith(_CLEARED_PREFIXES)
    }
    # A case runs in a scratch copy of its folder, where a relative entry would mean something else.
    entries = filter(None, kept.get("PYTHONPATH", "").split(os.pathsep))
    kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))
    return with_probe(kept) | {
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
