import math
from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.group_by_model import model_of, of_the_first_job
from ddprepro.check.replicas.weight_diff import layouts, names_in, unpacked
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import NonFinite, WeightChecksums
from ddprepro.text import name_ranks, some_of

_SOURCES = {
    "input": "an input of the model",
    "loss": "the loss",
    "gradient": "the gradients, before their reduction, though the loss was finite",
}


def _first_spoilt(recording: Recording) -> tuple[WeightChecksums, list[str], int] | None:
    """With the parameters' names, and the step of the sample before."""
    known = layouts(recording)
    samples = sorted((seen.event for _, seen in of_the_first_job(recording, WeightChecksums)), key=lambda one: one.step)
    first_sums: dict[tuple[str, int], dict[str, float]] = {}
    for one in (one for one in samples if one.layout in known):
        sums = unpacked("f", one.sums)
        if one.step > 1 and math.isfinite(sum(sums)):
            continue
        by_name = dict(zip(names_in(known[one.layout]), sums, strict=True))
        # An infinity that is there from the start, and stays, is a mask.
        first = first_sums.setdefault((model_of(one), one.ddp.rank), by_name if one.step == 1 else {})
        if names := [
            name for name, total in by_name.items() if not math.isfinite(total) and total != first.get(name, 0)
        ]:
            earlier = (other.step for other in samples if model_of(other) == model_of(one) and other.step < one.step)
            return one, names, max(earlier, default=0)
    return None


def _sources(recording: Recording, after: int, until: int) -> list[NonFinite]:
    """The ranks' own, at the first step that has any. An input that did no harm before is a mask."""
    events = [seen.event for _, seen in of_the_first_job(recording, NonFinite) if seen.event.step <= until]
    first = min((one.step for one in events if one.step > after and one.what != "input"), default=None)
    harmed = {one.ddp.rank for one in events if one.step == first and one.what != "input"}
    has_masks = any(one.what == "input" and (one.step != first or one.ddp.rank not in harmed) for one in events)
    for what in list(_SOURCES)[has_masks:]:
        if sources := [one for one in events if (one.step, one.what) == (first, what)]:
            return sources
    return []


def find(recording: Recording) -> Iterator[RuleResult]:
    if not (spoilt := _first_spoilt(recording)):
        return
    weights, names, last_finite = spoilt
    evidence, position = [f"in: {some_of(names)}"], weights.position
    sources = _sources(recording, last_finite, weights.step)
    if sources and len(sources) == weights.ddp.size and sources[0].step > last_finite + 1:
        # Weights that a gradient had already spoilt would make every rank's loss NaN too.
        evidence.append(f"it began after step {last_finite}, and by step {sources[0].step} every rank's loss had it")
    elif sources:
        first, ranks = sources[0], name_ranks(one.ddp.rank for one in sources)
        evidence.append(f"first on {ranks}, in step {first.step}, in {_SOURCES[first.what]}")
        position = first.position or position
    elif last_finite:
        evidence.append(f"they were finite after step {last_finite}, and no loss since was seen not to be")
    yield RuleResult(f"the weights hold NaN or infinity after step {weights.step}", location_of(position), evidence)


RULE = Rule(
    id="non_finite",
    kind="silent",
    title="A NaN or an infinity reached the weights",
    explanation="""\
One rank's NaN is every rank's once the gradients are averaged. The finding names the rank and the step where it began,
and the earliest tensor that had it. Every loss is looked at (if steps take under 2 ms, the first 4,096); the model's
inputs, and from torch 2.14 DDP's gradients before their reduction, only at sampled steps. A step that GradScaler skips
leaves the weights finite, and is no finding.

Why the number arose is not seen, so no fix is given. On one rank, look at that rank's batch; on all at once, at the
learning rate and the initial weights. To skip such a batch, skip it on every rank: see `skipped_batch`.""",
    checks="NaN and infinity",
    needs=required_evidence.FINITE,
    example="""\
non_finite at train.py:11
  the weights hold NaN or infinity after step 3
  in: weight, bias
  first on rank 1, in step 3, in an input of the model""",
    find=find,
)
