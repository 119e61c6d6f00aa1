"""Collects what an HTML report shows beside the result: the values of each step, and the error of each module."""

import math
from collections import defaultdict

from ddprepro.compare.first_difference import Difference, Outcome
from ddprepro.compare.losses import StepLosses
from ddprepro.compare.report import CompareDetails, CompareReport, ModuleError, StepValues
from ddprepro.compare.run_log import RunLog
from ddprepro.compare.run_pair import Measurement, RunPair, Totals
from ddprepro.compare.sketch_math import parameter_of
from ddprepro.evidence.recorded_frames import frames_in, split_location
from ddprepro.probe.protocol import Frame
from ddprepro.probe.replay.formats import Step

_MAX_STEPS = 100


def _loss(run: RunLog, number: int) -> float | None:
    losses = StepLosses.of(run, number)
    return losses.mean if all(losses.by_rank) else None


def _gradient_norm(pair: RunPair, run: RunLog, number: int) -> float | None:
    """Return the norm of all gradients before clipping. Where the replicas differ, it is that of the first one."""
    tensors = pair.tensors(run, number, "gradients") | pair.tensors(run, number, "unclipped_gradients")
    return math.hypot(*(next(iter(replicas.values())).norm for replicas in tensors.values())) if tensors else None


def _shown_steps(numbers: list[int], marked: int | None) -> list[int]:
    """Return evenly spaced steps, with the last one, the marked one and the one before it."""
    spaced = numbers[:: max(1, math.ceil(len(numbers) / _MAX_STEPS))]
    around = {marked - 1, marked} & set(numbers) if marked else set()
    return sorted({*spaced, *numbers[-1:], *around})


def _share_of_tolerance(measurement: Measurement) -> float:
    error = measurement.gap.error
    share = error / measurement.limit if measurement.limit else math.inf if error else 0.0
    return math.inf if math.isnan(share) else share


def _module_errors(pair: RunPair, number: int, kind: str, differing: set[str], first: str | None) -> list[ModuleError]:
    """Return each module with its tensor that is furthest off. The module of the tensor `first` comes first."""
    by_module = defaultdict(list)
    for name, measurement in pair.measure(number, kind).items():
        shown = pair.first.display_name(parameter_of(name))
        module = shown if kind == "outputs" else shown.rpartition(".")[0] or shown
        tensor = shown.removeprefix(module) + (f" ({key})" if (key := name.partition("\t")[2]) else "")
        totals = Totals.of([measurement])
        figures = totals.relative_error, totals.tolerance, _share_of_tolerance(measurement)
        by_module[module].append(ModuleError(module, tensor, *figures, name in differing, shown == first))

    def importance(error: ModuleError) -> tuple[bool, bool, float]:
        return error.is_first, error.differs, error.share_of_tolerance

    return sorted((max(errors, key=importance) for errors in by_module.values()), key=importance, reverse=True)


def _frames(pair: RunPair, report: CompareReport, numbers: list[int]) -> list[Frame]:
    """Return the recorded lines of the files that the findings name. Most steps have the same lines as the first."""
    processes = pair.first.processes + pair.second.processes
    records: list[object] = [found for log in processes for kind, found in log.entries.items() if kind is not Step]
    records += [log.steps.get(number) for log in processes for number in numbers]
    files = {split_location(each.location)[0] for each in report.findings + report.advice if each.location}
    return frames_in(records, files)


def compare_details(pair: RunPair, outcome: Outcome, report: CompareReport) -> CompareDetails:
    """Return the details. Steps after the first difference are included, but no step that could not be compared."""
    difference = outcome.ending if isinstance(outcome.ending, Difference) else None
    numbers = pair.step_numbers if difference else pair.step_numbers[: outcome.steps]
    steps = [
        StepValues(
            number,
            (_loss(pair.first, number), _loss(pair.second, number)),
            (_gradient_norm(pair, pair.first, number), _gradient_norm(pair, pair.second, number)),
        )
        for number in _shown_steps(numbers, difference.step if difference else None)
    ]
    step, kind, modules = 0, "update" if outcome.are_gradients_local else "gradients", []
    if difference and difference.kind and report.first_difference:
        step, kind, first = difference.step, difference.kind, report.first_difference.names[0]
        modules = _module_errors(pair, step, kind, set(difference.measurements), first)
    elif difference:
        step = difference.step
        modules = _module_errors(pair, step, kind, set(pair.differing(step, kind)), None)
    elif outcome.gradients:
        shares = [(totals.relative_error or 0) / (totals.tolerance or 1) for totals in outcome.gradients]
        step = numbers[shares.index(max(shares))]
        modules = _module_errors(pair, step, kind, set(), None)
    frames = _frames(pair, report, [*numbers[:1], step])
    return CompareDetails(
        steps=steps, recorded_steps=len(numbers), step=step, kind=kind, modules=modules, frames=frames
    )
