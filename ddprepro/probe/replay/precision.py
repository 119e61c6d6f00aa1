"""Finds the coarsest floating-point format that a step computes in, since that sets the size of its rounding errors."""

from __future__ import annotations

from typing import Any

from .. import device_reads
from . import run_state
from .run_state import torch

_TF32_EPSILON = 2.0**-10
_SAMPLE_SIZE = 512
_MIN_DISTINCT_VALUES = 16  # Fewer values may all be round numbers by chance.


def _note_epsilon(epsilon: float) -> None:
    run_state.state.step.precision = max(run_state.state.step.precision, epsilon)


def note_dtype(dtype: Any) -> None:
    if dtype.is_floating_point or dtype.is_complex:
        _note_epsilon(torch().finfo(dtype).eps)


def note_autocast() -> None:
    if hasattr(torch(), "get_autocast_dtype"):  # Before torch 2.4, only the dtypes of the outputs show it.
        accelerators = [name.partition(".")[2] for name in device_reads.accelerators_in_use()]
        for device in filter(torch().is_autocast_enabled, ("cpu", *accelerators)):
            note_dtype(torch().get_autocast_dtype(device))


def matmul_epsilon(tensor: Any) -> float:
    """Return the epsilon of the format that the job lets a float32 matrix product use, or 0 if that is float32."""
    try:
        setting = torch().get_float32_matmul_precision()
    except RuntimeError:  # The job has used the settings for each backend, which came with torch 2.9.
        setting = "high"
    if tensor.is_cpu:
        return float(torch().finfo(torch().bfloat16).eps) if setting == "medium" else 0.0
    return 0.0 if setting == "highest" else _TF32_EPSILON


def note_gradient(gradient: Any) -> None:
    """Note the dtype of a gradient, and a narrower one if its values fit that, as after a compressed all-reduce."""
    note_dtype(gradient.dtype)
    _note_epsilon(matmul_epsilon(gradient))
    if gradient.is_cuda and gradient.dim() > 2:  # cuDNN's convolutions use TF32 by default.
        _note_epsilon(_TF32_EPSILON)
    sample = gradient.reshape(-1)[:: max(1, gradient.numel() // _SAMPLE_SIZE)].cpu()
    if sample.is_floating_point() and len(sample.float().unique()) >= _MIN_DISTINCT_VALUES:
        for dtype in (torch().bfloat16, torch().float16):
            if torch().equal(sample, sample.to(dtype).to(sample.dtype)):
                note_dtype(dtype)
