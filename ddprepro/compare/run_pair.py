"""Two runs side by side, with the tolerances that the perturbed runs have measured.

A *perturbed run* repeats the second run with every first weight changed by about one rounding error. How far it moves
from the second run is the noise of each tensor at each step. The tolerance is a multiple of that noise.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from ddprepro.compare import data_ranks, inputs
from ddprepro.compare.options import CompareOptions
from ddprepro.compare.planning import perturbation
from ddprepro.compare.run_log import RunLog
from ddprepro.compare.sketch_math import Gap, Replicas, Whole, parameter_of, whole_tensors, widest_gap
from ddprepro.probe.replay.formats import Plan, Summary

MARGIN = 4.0
_STEPS_OF_NOISE = 5  # The noise of a step is the largest of this many, since one measurement may be small by chance.


@dataclass(frozen=True)
class Measurement:
    """The gap of one tensor, and the largest error that rounding explains."""

    gap: Gap
    limit: float

    @property
    def differs(self) -> bool:
        return self.gap.error > self.limit

    @property
    def is_only_noise(self) -> bool:
        """True for a tensor that is zero but for rounding, such as the gradient of the bias of attention's keys."""
        return self.gap.reference.norm <= self.limit


@dataclass(frozen=True)
class Totals:
    """The figures of several tensors together, relative to the reference. Each is None where it is not defined."""

    relative_error: float | None
    tolerance: float | None
    ratio: float | None
    cosine: float | None

    @classmethod
    def of(cls, measurements: list[Measurement]) -> "Totals":
        own = math.hypot(*(entry.gap.own.norm for entry in measurements))
        reference = math.hypot(*(entry.gap.reference.norm for entry in measurements))
        error = math.hypot(*(entry.gap.error for entry in measurements))
        limit = math.hypot(*(entry.limit for entry in measurements))
        dot = sum(entry.gap.dot for entry in measurements)
        sketched = math.hypot(*(entry.gap.error_after_scaling(0) for entry in measurements))
        fractions = (error, reference or own), (limit, reference or own), (own, reference), (dot, sketched * reference)
        return cls(*(top / bottom if bottom and math.isfinite(top / bottom) else None for top, bottom in fractions))


def _summary_as_whole(summary: Summary) -> Whole:
    """Return the mean row and the root mean square, so that the size of the batch does not matter."""
    values = [*(value / summary.rows for value in summary.sums), math.sqrt(summary.squares / summary.rows)]
    return Whole(values, math.hypot(*values), [[summary.rows, summary.width]])


@dataclass
class RunPair:
    """The first run, the second run with its plan, and the perturbed runs."""

    options: CompareOptions
    first: RunLog
    second: RunLog
    plan: Plan
    perturbed: list[RunLog]
    _noise: dict[tuple[int, str], dict[str, float]] = field(default_factory=dict)
    _measured: dict[tuple[int, str], dict[str, Measurement]] = field(default_factory=dict)

    def with_perturbed(self, run: RunLog) -> "RunPair":
        return RunPair(self.options, self.first, self.second, self.plan, [*self.perturbed, run])

    @cached_property
    def step_numbers(self) -> list[int]:
        """The steps that can be compared: those from the second run's first step that every run has recorded."""
        numbers: list[int] = []
        for number in self.second.step_numbers:
            is_in_all = all(
                number in run.ranks[-1].steps and number <= run.step_numbers[-1]
                for run in (self.first, *self.perturbed)
            )
            if not is_in_all or not self.first.ranks[0].steps[number].is_detailed:
                break
            numbers.append(number)
        return numbers

    @cached_property
    def rounding(self) -> float:
        return perturbation(max(self.first.precision, self.second.precision))

    @property
    def is_half_precision(self) -> bool:
        return self.rounding > perturbation(0)

    @cached_property
    def hand_parts(self) -> dict[str, list[int]]:
        return {name: entries[0].parts for name, entries in self.second.first_weights.items() if entries[0].parts}

    @property
    def are_batches_replayed(self) -> bool:
        return any(
            index is not None for order in self.plan.epoch_order for indices in order.values() for index in indices
        )

    def tensors(self, run: RunLog, number: int, kind: str) -> dict[str, Replicas]:
        if kind != "outputs":
            return whole_tensors(run.step(number), kind, self.hand_parts if run is self.first else {})
        summaries = defaultdict(list)
        for step in data_ranks.one_for_each(run.step(number), data_ranks.by_model_inputs(run)):
            for name, summary in step.outputs.items():
                summaries[name].append(summary)
        return {name: {"": _summary_as_whole(inputs.total(found))} for name, found in summaries.items()}

    def _gaps(self, run: RunLog, number: int, kind: str) -> dict[str, Gap]:
        """Return the gap to the second run of each tensor that both runs should have."""
        own, reference = self.tensors(run, number, kind), self.tensors(self.second, number, kind)
        is_restored = self.plan.tests_resume and kind == "optimizer_state"
        if kind == "gradients" or is_restored:
            trained = [
                {name for step in log.step(number) for name in step.tensors["weights"]} for log in (run, self.second)
            ]
            names = [name for name in own | reference if all(parameter_of(name) in each for each in trained)]
        else:
            names = [name for name in own if name in reference]
        if kind == "other_weights":  # Each rank may have BatchNorm statistics of its own, and only rank 0's are saved.
            own, reference = (
                {name: dict([next(iter(found.items()))]) for name, found in side.items()} for side in (own, reference)
            )
        needs_each_rank = is_restored and run.world_size == self.second.world_size
        gaps = {name: widest_gap(own.get(name, {}), reference.get(name, {}), needs_each_rank) for name in names}
        return {name: gap for name, gap in gaps.items() if gap}

    def _noise_at(self, number: int, kind: str) -> dict[str, float]:
        if (number, kind) not in self._noise:
            noise: dict[str, float] = defaultdict(float)
            for run in self.perturbed:
                for name, gap in self._gaps(run, number, kind).items():
                    noise[name] = max(noise[name], gap.error)
            self._noise[number, kind] = noise
        return self._noise[number, kind]

    def _limits(self, number: int, kind: str, gaps: dict[str, Gap]) -> dict[str, float]:
        """Return each tensor's tolerance. A tensor is given at least the relative noise that is typical of its kind."""
        if number == self.step_numbers[0] and kind in ("weights", "optimizer_state"):  # These are only copied.
            return {name: MARGIN * perturbation(0) * (gap.reference.norm or gap.own.norm) for name, gap in gaps.items()}
        norms = {name: gap.reference.norm for name, gap in gaps.items()}
        recent = [
            self._noise_at(step, kind)
            for step in range(max(self.step_numbers[0], number - _STEPS_OF_NOISE + 1), number + 1)
        ]
        noise = {name: max(found.get(name, 0.0) for found in recent) for name in norms}
        by_state_key = defaultdict(list)
        for name, norm in norms.items():
            if norm > MARGIN * noise[name]:
                by_state_key[name.partition("\t")[2]].append(noise[name] / norm)
        typical = {key: max(self.rounding, statistics.median(values)) for key, values in by_state_key.items()}
        typical_norm = statistics.median([norm for norm in norms.values() if norm] or [0.0])
        limits = {}
        for name, norm in norms.items():
            size = norm if norm > MARGIN * noise[name] or "gradients" not in kind else typical_norm
            limits[name] = MARGIN * max(noise[name], typical.get(name.partition("\t")[2], self.rounding) * size)
        return limits

    def measure(self, number: int, kind: str) -> dict[str, Measurement]:
        """Compare the tensors of one kind at one step, by name."""
        if (number, kind) not in self._measured:
            gaps = self._gaps(self.first, number, kind)
            limits = self._limits(number, kind, gaps)
            self._measured = {key: value for key, value in self._measured.items() if key[0] == number}
            self._measured[number, kind] = {name: Measurement(gap, limits[name]) for name, gap in gaps.items()}
        return self._measured[number, kind]

    def differing(self, number: int, kind: str) -> dict[str, Measurement]:
        return {name: entry for name, entry in self.measure(number, kind).items() if entry.differs}

    def ranks_disagree(self, run: RunLog, number: int, kind: str, measurements: dict[str, Measurement]) -> bool:
        """Return True if the replicas within one run differ from each other, although those of the other run do not.

        Two replicas that are both not finite do not show that they differ.
        """

        def has_spread(log: RunLog) -> bool:
            tensors = self.tensors(log, number, kind)
            replicas = ((list(tensors.get(name, {}).values()), entry.limit) for name, entry in measurements.items())
            return any(
                whole.shapes == found[0].shapes
                and (math.isfinite(whole.norm) or math.isfinite(found[0].norm))
                and Gap(whole, found[0]).error > limit
                for found, limit in replicas
                for whole in found[1:]
            )

        return has_spread(run) and not has_spread(self.second if run is self.first else self.first)
