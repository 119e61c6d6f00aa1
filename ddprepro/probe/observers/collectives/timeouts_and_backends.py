"""Adds to each stack snapshot what could still end a wait: a short timeout, an unknown backend or a restart."""

import os
import re
from datetime import timedelta
from typing import Any

from ... import ddp_registry, device_reads, patch_table, stack_snapshots
from ...probe_state import probe_state
from ...protocol import Progress

_GLOO_DEFAULT_TIMEOUT = timedelta(minutes=30)
# NCCL moves nothing until CUDA is in use. If the job names no backend, torch chooses from gloo and NCCL.
_KNOWN_BACKEND_WORDS = {"cpu", "cuda", "gloo", "nccl", "undefined"}
_seen = probe_state.section(Progress)


def _note_timeout(*args: Any, **kwargs: Any) -> None:
    timeouts = [value for value in (*args, *kwargs.values()) if isinstance(value, timedelta)]
    _seen.short_timeout |= any(timeout < _GLOO_DEFAULT_TIMEOUT for timeout in timeouts)


def _note_backend(*args: Any, **kwargs: Any) -> None:
    backend = args[3] if len(args) > 3 else kwargs.get("backend")
    _seen.other_backend |= not _KNOWN_BACKEND_WORDS.issuperset(re.findall(r"\w+", str(backend).lower()))
    _note_timeout(*args, **kwargs)


def _add_to_snapshot(progress: Progress) -> None:
    progress.short_timeout, progress.other_backend = _seen.short_timeout, _seen.other_backend
    progress.evaluating = ddp_registry.is_any_in_eval_mode()
    progress.accelerated = bool(device_reads.accelerators_in_use())
    allowed, used = (int(os.environ.get(f"TORCHELASTIC_{name}", 0)) for name in ("MAX_RESTARTS", "RESTART_COUNT"))
    progress.restarts_left = allowed - used


def install() -> None:
    stack_snapshots.on_snapshot.add(_add_to_snapshot)
    patch_table.CREATE_BACKEND.observe(before=_note_backend)
    patch_table.SET_TIMEOUT.observe(before=_note_timeout)
    patch_table.BARRIER.observe(before=_note_timeout)
