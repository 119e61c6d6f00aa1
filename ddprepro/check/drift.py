"""Where the ranks' copies of a DDP first differ, and by how much."""

import base64
import math
import struct
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ddprepro.check.peers import compared_weights
from ddprepro.check.rule import Fault, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import Layout, Weights, values_kept
from ddprepro.text import some_of


@dataclass(frozen=True)
class _Parameter:
    checksum: int
    total: float
    values: list[float]
    size: int


@dataclass(frozen=True)
class Drift:
    ours: Weights
    theirs: Weights
    differing: list[str]
    late: set[str]  # the parameters that DDP does not know
    size: str

    def as_fault(self, *evidence: str, case: str | None = None) -> Fault:
        ours, theirs = self.ours, self.theirs
        return Fault(
            f"parameters differ between ranks {ours.ddp.rank} and {theirs.ddp.rank} after step {ours.step}",
            location_of(ours.position),
            [f"differing: {some_of(self.differing)}", self.size, *evidence],
            case,
            subject=f"DDP {ours.ddp.number}",
        )


def _unpacked(code: str, text: str) -> list[Any]:
    return [number for (number,) in struct.iter_unpack(f"<{code}", base64.b64decode(text))]


def _parameters(weights: Weights, layout: Layout) -> dict[str, _Parameter]:
    values = iter(_unpacked("f", weights.values))
    kept = [list(islice(values, count)) for count in values_kept(layout.sizes)]
    parameters = map(_Parameter, _unpacked("I", weights.checksums), _unpacked("f", weights.sums), kept, layout.sizes)
    return dict(zip(layout.names.split("\n"), parameters, strict=True))


def _size(pairs: list[tuple[_Parameter, _Parameter]]) -> str:
    if not all(math.isfinite(ours.total) and math.isfinite(theirs.total) for ours, theirs in pairs):
        return "size: some values are NaN or infinite"
    values = [pair for ours, theirs in pairs for pair in zip(ours.values, theirs.values, strict=False)]
    if largest := max((abs(ours - theirs) for ours, theirs in values), default=0):
        scale = max(abs(value) for pair in values for value in pair)
        whole = sum(ours.size for ours, _ in pairs)
        sampled = f", in a sample of {len(values):,} of their {whole:,} values" if len(values) < whole else ""
        return f"size: up to {largest:.2g}, among weights of up to {scale:.2g}{sampled}"
    if largest := max(abs(ours.total - theirs.total) for ours, theirs in pairs):
        return f"size: the sum of a parameter's values differs by up to {largest:.2g}"
    return "size: too small to show in a parameter's sum, or in the values sampled"


def _compare(ours: Weights, theirs: Weights, layouts: dict[int, Layout]) -> Drift | None:
    # A full disk can spoil a layout's line in the log.
    if ours.checksums == theirs.checksums or not {ours.layout, theirs.layout} <= layouts.keys():
        return None
    here, there = (_parameters(weights, layouts[weights.layout]) for weights in (ours, theirs))
    differing = [name for name in here if name in there and here[name].checksum != there[name].checksum]
    if not differing:
        return None
    late = set(layouts[ours.layout].late.split("\n"))
    return Drift(ours, theirs, differing, late, _size([(here[name], there[name]) for name in differing]))


def drifts(recording: Recording) -> list[Drift]:
    """One for each DDP that has any."""
    layouts = {layout.number: layout for layout in recording.of(Layout)}
    found: dict[int, Drift] = {}
    for first, *others in compared_weights(recording):
        for other in others:
            if first.ddp.number not in found and (drift := _compare(first, other, layouts)):
                found[first.ddp.number] = drift
    return list(found.values())
