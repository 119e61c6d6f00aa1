"""Reading the ranks' sampled weights, and the size of the difference between two of them."""

import base64
import math
import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import ParameterLayout, WeightChecksums, values_kept

_ROUNDINGS_A_STEP = 4
_FLOAT32_EPSILON = 2.0**-23


@dataclass(frozen=True)
class Parameter:
    checksum: int
    total: float
    values: list[float]
    size: int

    @property
    def scale(self) -> float:
        return max(map(abs, self.values)) if self.values else abs(self.total) / math.sqrt(self.size or 1)


def unpacked(code: str, text: str) -> list[Any]:
    return [number for (number,) in struct.iter_unpack(f"<{code}", base64.b64decode(text))]


@cached_per_recording
def layouts(recording: Recording) -> dict[int, ParameterLayout]:
    """A full disk can spoil a layout's line in the log, so some weights may have none."""
    return {layout.number: layout for layout in recording.of(ParameterLayout)}


def names_in(layout: ParameterLayout) -> list[str]:
    return layout.names.split("\n")


def _parameters(weights: WeightChecksums, layout: ParameterLayout) -> dict[str, Parameter]:
    values = iter(unpacked("f", weights.values))
    kept = [list(islice(values, count)) for count in values_kept(layout.sizes)]
    parameters = map(Parameter, unpacked("I", weights.checksums), unpacked("f", weights.sums), kept, layout.sizes)
    return dict(zip(names_in(layout), parameters, strict=True))


@dataclass(frozen=True)
class Pair:
    """Two ranks' copies of a model after the same step."""

    ours: WeightChecksums
    theirs: WeightChecksums
    layout: ParameterLayout
    their_layout: ParameterLayout

    @cached_property
    def _both(self) -> dict[str, tuple[Parameter, Parameter]]:
        here, there = _parameters(self.ours, self.layout), _parameters(self.theirs, self.their_layout)
        return {name: (here[name], there[name]) for name in here if name in there}

    @cached_property
    def differing(self) -> list[str]:
        return [name for name, (ours, theirs) in self._both.items() if ours.checksum != theirs.checksum]

    def differing_in(self, ours: str, theirs: str) -> list[str]:
        """Of other checksums that are in the layouts' order. None, if a rank has none."""
        here, there = (
            dict(zip(names_in(layout), unpacked("I", packed), strict=False))
            for layout, packed in ((self.layout, ours), (self.their_layout, theirs))
        )
        return [name for name in here if name in there and here[name] != there[name]]

    @cached_property
    def _differing(self) -> list[tuple[Parameter, Parameter]]:
        return [self._both[name] for name in self.differing]

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(ours.total) and math.isfinite(theirs.total) for ours, theirs in self._differing)

    @cached_property
    def roundings(self) -> float:
        """The difference, as a multiple of the most that rounding could have added up to by this step."""
        scales = [ours.scale for ours, _ in self._both.values() if math.isfinite(ours.scale)]
        # A weight near zero takes on the rounding of whatever larger number was added to it and taken off again.
        least_scale = max(scales, default=0) / 8 or _FLOAT32_EPSILON
        walk, largest = _ROUNDINGS_A_STEP * math.sqrt(self.ours.step), 0.0
        for ours, theirs in self._differing:
            of_a_value = walk * self.layout.epsilon * max(ours.scale, least_scale)
            of_the_sum = of_a_value * math.sqrt(ours.size) + walk * _FLOAT32_EPSILON * abs(ours.total)
            by_value = (abs(one - other) / of_a_value for one, other in zip(ours.values, theirs.values, strict=False))
            largest = max(largest, abs(ours.total - theirs.total) / of_the_sum, *by_value)
        return largest

    def describe_size(self) -> str:
        pairs = self._differing
        values = [pair for ours, theirs in pairs for pair in zip(ours.values, theirs.values, strict=False)]
        if largest := max((abs(ours - theirs) for ours, theirs in values), default=0):
            scale = max(abs(value) for pair in values for value in pair)
            whole = sum(ours.size for ours, _ in pairs)
            sampled = f", in a sample of {len(values):,} of their {whole:,} values" if len(values) < whole else ""
            return f"size: up to {largest:.2g}, among weights of up to {scale:.2g}{sampled}"
        if largest := max(abs(ours.total - theirs.total) for ours, theirs in pairs):
            return f"size: the sum of a parameter's values differs by up to {largest:.2g}"
        return "size: too small to show in a parameter's sum, or in the values sampled"
