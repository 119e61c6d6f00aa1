"""--steps: ends the process after that many optimizer steps."""

from __future__ import annotations

import os
import sys
import time
from typing import Any

from .. import training
from ..events import count_marks, emit, mark
from ..patching import notify
from ..protocol import STEPS_VARIABLE, Stopped

_SECONDS_FOR_OTHERS = 20.0
_SECONDS_FOR_OTHER_NODES = 2.0
# They need the GIL to free the last collective's tensors, and abort the rank if Python has begun to exit by then.
_SECONDS_FOR_GLOO_THREADS = 0.2


def _wait_for_other_ranks() -> None:
    """Leaving would break the connection of a rank that is still receiving this step's gradients."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    world_size = c10d.get_world_size() if c10d and c10d.is_initialized() else 1
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    deadline = time.monotonic() + _SECONDS_FOR_OTHERS
    while count_marks("stopped") < local_size and time.monotonic() < deadline:
        time.sleep(0.02)
    time.sleep(_SECONDS_FOR_OTHER_NODES if local_size < world_size else _SECONDS_FOR_GLOO_THREADS)


def _after_step(_: Any, steps: int) -> None:
    if steps >= int(os.environ[STEPS_VARIABLE]):
        mark("stopped")
        notify(_wait_for_other_ranks)
        emit(Stopped())
        raise SystemExit(0)


def install() -> None:
    if os.environ.get(STEPS_VARIABLE):
        training.step_observers.append(_after_step)
