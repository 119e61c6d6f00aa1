"""Adds to each stack sample what the stack cannot show: the model's mode, and what else could end a wait."""

from __future__ import annotations

import inspect
import os
import re
from datetime import timedelta
from typing import Any

from ... import ddp_registry
from ... import device_reads
from ... import stack_snapshots
from ...patching import observe, when_imported
from ...protocol import Progress
from ...topics import Topic

TOPIC = Topic.TIMEOUTS
_DEFAULT_TIMEOUT = timedelta(minutes=30)  # gloo's
# NCCL moves nothing until CUDA is in use, and with no backend named torch picks from these two.
_PLAIN_BACKEND_WORDS = {"cpu", "cuda", "gloo", "nccl", "undefined"}
_groups = Progress()


def _setting_a_timeout(*args: Any, **kwargs: Any) -> None:
    timeouts = [value for value in (*args, *kwargs.values()) if isinstance(value, timedelta)]
    _groups.short_timeout |= any(timeout < _DEFAULT_TIMEOUT for timeout in timeouts)


def _making_group(*args: Any, **kwargs: Any) -> None:
    backend = args[3] if len(args) > 3 else kwargs.get("backend")
    _groups.other_backend |= not _PLAIN_BACKEND_WORDS.issuperset(re.findall(r"\w+", str(backend).lower()))
    _setting_a_timeout(*args, **kwargs)


def _report(progress: Progress) -> None:
    progress.short_timeout, progress.other_backend = _groups.short_timeout, _groups.other_backend
    progress.evaluating = ddp_registry.is_any_evaluating()
    progress.accelerated = bool(device_reads.in_use())
    allowed, used = (int(os.environ.get(f"TORCHELASTIC_{name}", 0)) for name in ("MAX_RESTARTS", "RESTART_COUNT"))
    progress.restarts_left = allowed - used


def _watch(c10d: Any) -> None:
    observe(c10d, "_new_process_group_helper", before=_making_group)
    for name in ("barrier", "set_timeout", "_set_pg_timeout"):
        if hasattr(c10d, name) and "timeout" in inspect.signature(getattr(c10d, name)).parameters:
            observe(c10d, name, before=_setting_a_timeout)


def install() -> None:
    stack_snapshots.progress_reporters.append(_report)
    when_imported("torch.distributed.distributed_c10d", _watch)
