"""This module decodes the weights that the probe recorded, and measures how much two ranks' weights differ."""

import base64
import math
import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import ParameterLayout, WeightChecksums, values_kept

_MAX_ROUNDINGS_PER_STEP = 4
_FLOAT32_EPSILON = 2.0**-23


@dataclass(frozen=True)
class RecordedParameter:
    """What the probe recorded of one parameter on one rank, after a checked step."""

    checksum: int
    total: float  # the sum of all its values
    values: list[float]  # some of its values, evenly spaced
    size: int  # the number of all its values

    @property
    def magnitude(self) -> float:
        """The largest recorded absolute value, or an estimate from the sum if no value was recorded."""
        return max(map(abs, self.values)) if self.values else abs(self.total) / math.sqrt(self.size or 1)


def unpack(format_code: str, encoded: str) -> list[Any]:
    """Decode base64 text into little-endian numbers. `format_code` is a format character of `struct`."""
    return [number for (number,) in struct.iter_unpack(f"<{format_code}", base64.b64decode(encoded))]


@cached_per_recording
def layouts_by_number(recording: Recording) -> dict[int, ParameterLayout]:
    """Return the recorded parameter layouts. One may be missing, because a full disk can corrupt a line of the log."""
    return {layout.number: layout for layout in recording.events_of(ParameterLayout)}


def parameter_names(layout: ParameterLayout) -> list[str]:
    return layout.names.split("\n")


def _decode_parameters(weights: WeightChecksums, layout: ParameterLayout) -> dict[str, RecordedParameter]:
    all_values = iter(unpack("f", weights.values))
    values = [list(islice(all_values, count)) for count in values_kept(layout.sizes)]
    parameters = map(RecordedParameter, unpack("I", weights.checksums), unpack("f", weights.sums), values, layout.sizes)
    return dict(zip(parameter_names(layout), parameters, strict=True))


@dataclass(frozen=True)
class ReplicaPair:
    """Two ranks' replicas of a model after the same checked step. `first` is from the lower rank."""

    first: WeightChecksums
    second: WeightChecksums
    layout: ParameterLayout  # of `first`
    second_layout: ParameterLayout

    @cached_property
    def _common_parameters(self) -> dict[str, tuple[RecordedParameter, RecordedParameter]]:
        first = _decode_parameters(self.first, self.layout)
        second = _decode_parameters(self.second, self.second_layout)
        return {name: (first[name], second[name]) for name in first if name in second}

    @cached_property
    def differing_names(self) -> list[str]:
        """The names of the parameters that are not bitwise equal on the two ranks."""
        return [name for name, (first, second) in self._common_parameters.items() if first.checksum != second.checksum]

    def compare_checksums(self, first_checksums: str, second_checksums: str) -> list[str]:
        """Return the names of the parameters that differ in two lists of checksums, such as those of the gradients.

        Each list is in the order of its rank's layout. The result is empty if either list is empty.
        """
        first = dict(zip(parameter_names(self.layout), unpack("I", first_checksums), strict=False))
        second = dict(zip(parameter_names(self.second_layout), unpack("I", second_checksums), strict=False))
        return [name for name in first if name in second and first[name] != second[name]]

    @cached_property
    def _differing(self) -> list[tuple[RecordedParameter, RecordedParameter]]:
        return [self._common_parameters[name] for name in self.differing_names]

    @property
    def is_finite(self) -> bool:
        """True if no parameter that differs contains NaN or infinity."""
        return all(math.isfinite(first.total) and math.isfinite(second.total) for first, second in self._differing)

    @cached_property
    def relative_difference(self) -> float:
        """The largest difference, divided by the most that rounding errors could have added up to by this step.

        Rounding cannot explain a result above 1.
        """
        magnitudes = (first.magnitude for first, _ in self._common_parameters.values())
        # A weight near zero keeps the rounding error of any larger number that was added to it and subtracted again.
        min_magnitude = max(filter(math.isfinite, magnitudes), default=0) / 8 or _FLOAT32_EPSILON
        roundings = _MAX_ROUNDINGS_PER_STEP * math.sqrt(self.first.step)  # the errors add up as a random walk
        ratios = [0.0]
        for first, second in self._differing:
            value_tolerance = roundings * self.layout.epsilon * max(first.magnitude, min_magnitude)
            sum_tolerance = value_tolerance * math.sqrt(first.size) + roundings * _FLOAT32_EPSILON * abs(first.total)
            ratios.append(abs(first.total - second.total) / sum_tolerance)
            ratios += [abs(a - b) / value_tolerance for a, b in zip(first.values, second.values, strict=False)]
        return max(ratios)

    def describe_difference(self) -> str:
        """Return a line of evidence that says how large the difference is."""
        values = [pair for first, second in self._differing for pair in zip(first.values, second.values, strict=False)]
        if largest := max((abs(first - second) for first, second in values), default=0):
            magnitude = max(abs(value) for pair in values for value in pair)
            size = sum(first.size for first, _ in self._differing)
            subset = f" Only {len(values):,} of their {size:,} values were compared." if len(values) < size else ""
            return f"They differ by up to {largest:.2g}, and their largest absolute value is {magnitude:.2g}.{subset}"
        if largest := max(abs(first.total - second.total) for first, second in self._differing):
            return f"The sum of a parameter's values differs by up to {largest:.2g}."
        return "The difference is too small to show in a parameter's sum or in the values that were recorded."
