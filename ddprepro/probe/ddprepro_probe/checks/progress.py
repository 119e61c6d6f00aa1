"""Adds to each stack sample whether the rank is evaluating, and whether it uses an accelerator."""

from __future__ import annotations

import sys
from typing import Any

from .. import stacks, wrappers

_ACCELERATORS = ("cuda", "xpu", "mtia", "npu")


def _report(progress: dict[str, Any]) -> None:
    progress["evaluating"] = int(any(not ddp.module.training for _, ddp in wrappers.living()))
    askers = [getattr(sys.modules.get(f"torch.{kind}"), "is_initialized", None) for kind in _ACCELERATORS]
    progress["accelerated"] = int(any(is_initialized() for is_initialized in askers if is_initialized))


def install() -> None:
    stacks.progress_reporters.append(_report)
