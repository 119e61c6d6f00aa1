"""Records the random tensors that the first run draws from torch, and gives them to the second run.

A draw is known by its function, its caller, and its place among such draws in the micro-batch. Where the ranks of the
first run drew one value per sample, the draws are joined as the batches are. What cannot be replayed is reported.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
import zlib
from collections import Counter
from typing import Any, Iterator

from .. import device_reads, patch_table, stack_frames
from ..checksums import is_readable
from ..library_frames import PROBE_FOLDER, is_unnamed_thread
from ..probe_state import probe_state
from . import nested, run_state, store
from .formats import Draw
from .replacing import replace
from .run_state import own_code, plan, torch


class _State:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.generators: dict[str, int] | None = None  # their checksums, between a forward pass and its backward pass
        self.other_generators: dict[str, int] | None = None  # those of Python and NumPy, when they were last checked


class _ThreadState(threading.local):
    is_loading_data = False


_state = probe_state.section(_State)
_thread_state = _ThreadState()


def torch_generator_checksum() -> int:
    modules = [torch(), *device_reads.accelerators_in_use().values()]
    states = [module.get_rng_state() for module in modules if hasattr(module, "get_rng_state")]
    return zlib.crc32(b"".join(map(store.raw_bytes, states)))


def _generator_checksums() -> dict[str, int]:
    checksums = {"torch": torch_generator_checksum(), "Python": hash(random.getstate()[1])}
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, position, *_ = numpy_random.get_state()
        checksums["NumPy"] = zlib.crc32(key.tobytes(), position)
    return checksums


def _report_unequal(clause: str) -> None:
    clauses = run_state.state.step.unequal_randomness
    if clause not in clauses:
        clauses.append(clause)


def _check_generators() -> None:
    """Report a generator that has advanced since the last check, because no draw that was replayed did that."""
    if _state.generators:
        for name, checksum in _generator_checksums().items():
            if checksum != _state.generators.get(name):
                _report_unequal(f"the forward pass draws numbers from the generator of {name} that cannot be replayed")


@contextlib.contextmanager
def expected_draws() -> Iterator[None]:
    """Let the generators advance inside the block without a report."""
    with own_code():
        _check_generators()
    try:
        yield
    finally:
        with own_code():
            _state.generators = _state.generators and _generator_checksums()


@contextlib.contextmanager
def loading_data() -> Iterator[None]:
    """Leave the draws of a dataset alone, since its batches are replayed whole."""
    was_loading, _thread_state.is_loading_data = _thread_state.is_loading_data, True
    if not _state.generators and not run_state.state.step.micro_batches:
        run_state.state.step.unequal_randomness.clear()  # Those draws have built the dataset.
    try:
        with expected_draws():
            yield
    finally:
        _thread_state.is_loading_data = was_loading


def before_forward() -> None:
    _state.generators = _state.generators or _generator_checksums()


def before_backward() -> None:
    _check_generators()
    _state.generators = None


def check_other_generators() -> None:
    """Note in the step whether the generator of Python or of NumPy has advanced since the last call."""
    checksums = {name: checksum for name, checksum in _generator_checksums().items() if name != "torch"}
    run_state.state.step.may_have_random_data |= _state.other_generators not in (None, checksums)
    _state.other_generators = checksums


def start_micro_batch() -> None:
    _state.counts.clear()


def _joined(own: Any, files: list[str | None]) -> Any:
    """Return what the first run's ranks drew for this rank's samples, or None if that cannot stand in for `own`."""
    step = run_state.state.step
    parts = nested.overlapping(files, *run_state.share(step.micro_batches, plan.micro_batch_sharing))
    drawn = [(store.load(file), begin, end) for file, begin, end in parts if file]
    if not drawn or len(drawn) < len(parts) or any(value.dim() != own.dim() for value, _, _ in drawn):
        return None
    if drawn[0][0].shape == own.shape and len({file for file, _, _ in parts}) == 1:
        return drawn[0][0]
    dim = next((dim for dim, size in enumerate(own.shape) if size != drawn[0][0].shape[dim]), 0)
    if not own.dim() or len({value.transpose(0, dim).shape[1:] for value, _, _ in drawn}) > 1:
        return None
    joined = torch().cat([nested.take(value, begin, end, dim) for value, begin, end in drawn], dim)
    step.has_joined_draws |= joined.shape == own.shape and bool(_state.generators)
    return joined if joined.shape == own.shape else None


def _record_or_replay(name: str, key: str, result: Any, is_in_training: bool) -> None:
    step = run_state.state.step
    if plan.is_first_run:
        if file := store.save(result):
            step.draws.append(Draw(key, step.micro_batches, file))
        return
    files = plan.draws.get(str(step.number), {}).get(key)
    value = _joined(result, files) if files else None
    if value is not None:
        value = value.to(result)
        step.has_changed_draws |= not torch().equal(value, result)
        result.data.copy_(value)
    elif _state.generators or (files and is_in_training):
        place = stack_frames.user_frame()
        where = f" at {os.path.basename(place.file)}:{place.line}" if place else ""
        _report_unequal(f"the numbers that `{name}` draws{where} cannot be made equal in both runs")


def _range_of(name: str, args: tuple[Any, ...]) -> str:
    """Return the range of a draw of indices. Indices into one rank's batch mean nothing in a joined batch."""
    if name == "multinomial":
        return str(args[0].shape[-1]) if args else ""
    return str([value for value in args if isinstance(value, int)]) if name.startswith(("randint", "randperm")) else ""


def _is_training_thread() -> bool:
    """Return True in the main thread, and in the autograd thread of a device, where checkpointing repeats its draws."""
    thread = threading.current_thread()
    return thread is threading.main_thread() or is_unnamed_thread(thread.name)


def _draw(original: Any, *args: Any, **kwargs: Any) -> Any:
    caller = next(
        frame
        for frame in stack_frames.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(PROBE_FOLDER)
    )
    is_for_loader = _thread_state.is_loading_data or "torch/utils/data/" in caller.f_code.co_filename
    # After a resume, a generator of the job's own is state that it has to restore, as is the epoch of a sampler.
    is_skipped = kwargs.get("generator") is not None if plan.tests_resume else is_for_loader
    if is_skipped or run_state.is_compiling() or not run_state.state.has_started or not _is_training_thread():
        return original(*args, **kwargs)
    with contextlib.nullcontext() if is_for_loader else expected_draws():
        result = original(*args, **kwargs)
    if is_readable(result) and not isinstance(result, torch().nn.Parameter):
        is_in_training = torch().is_grad_enabled()
        with own_code():
            name = original.__name__
            kind = (
                f"{name}{_range_of(name, args)} in {caller.f_code.co_name}{'' if is_in_training else ' without grad'}"
            )
            _state.counts[kind] += 1
            _record_or_replay(name, f"{kind} {_state.counts[kind]}", result, is_in_training)
    elif _state.generators:
        _report_unequal(
            f"the numbers that `{original.__name__}` draws for a {type(result).__name__} cannot be replayed"
        )
    return result


def install() -> None:
    replace(patch_table.RANDOM_FUNCTIONS, _draw)
    replace(patch_table.RANDOM_METHODS, _draw, on_tensor=True)
