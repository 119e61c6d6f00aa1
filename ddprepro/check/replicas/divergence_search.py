"""How each model's copies fared through the sampled steps: equal, drifting, or rightly different."""

from collections.abc import Iterator
from dataclasses import dataclass

from ddprepro.check.replicas.divergence_cause import Drift, inputs_of
from ddprepro.check.replicas.group_by_model import by_model_and_step, model_of
from ddprepro.check.replicas.unwrapped_models import why_it_may_be_meant
from ddprepro.check.replicas.weight_diff import Pair, layouts, names_in
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import ModelEvent, ParameterLayout, ParametersRecreated, WeightChecksums
from ddprepro.text import some_of

Series = list[list[WeightChecksums]]  # of one model: for each sampled step, its ranks
_JUMP = 16  # times the difference of the sample before
_MAX_RANKS_TRIED = 8
_SHARDING = {"all_gather", "broadcast", "reduce_scatter"}


def _widest_pair(ranks: list[WeightChecksums], known: dict[int, ParameterLayout]) -> Pair | None:
    first = ranks[0]
    others = list({one.checksums: one for one in reversed(ranks) if one.checksums != first.checksums}.values())[::-1]
    pairs = [Pair(first, one, known[first.layout], known[one.layout]) for one in others[:_MAX_RANKS_TRIED]]
    pairs = [pair for pair in pairs if pair.differing]
    return next((pair for pair in pairs if pair.roundings > 1), pairs[0] if pairs else None)


def _first_drift(series: Series, known: dict[int, ParameterLayout]) -> Drift | None:
    """Rounding alone is none, but where a difference outgrows it slowly, the cause is where the bits first differ."""
    first_bits: Drift | None = None
    last_step, last_roundings = 0, 0.0
    for ranks in series:
        pair = _widest_pair(ranks, known)
        if pair and not pair.is_finite:
            return None
        if pair:
            drift = Drift(pair, last_step, was_bit_equal=not first_bits)
            first_bits = first_bits or drift
            is_written = drift.was_bit_equal and drift.before and drift.has_other_writes
            if drift.cause in ("outside", "unreduced") or is_written:
                return drift
            if pair.roundings > 1:
                return drift if pair.roundings > _JUMP * last_roundings else first_bits
        else:
            first_bits = None
        last_step, last_roundings = ranks[0].step, pair.roundings if pair else 0.0
    return None


def _rejoins(series: Series, drift: Drift) -> bool:
    """A collective of the weights' size makes them equal again. A broadcast that comes late only hides a drift."""
    for ranks in series:
        steps_since, inputs = ranks[0].step - drift.pair.ours.step, inputs_of(ranks[0])
        is_averaged = bool(set(inputs.exchanges) - {"broadcast"}) or (steps_since == 1 and bool(inputs.exchanges))
        befores = {inputs_of(one).before for one in ranks}
        is_equal = (len(befores) == 1 and befores != {""}) or len({one.checksums for one in ranks}) == 1
        if steps_since > 0 and is_averaged and is_equal:
            return True
    return False


def _may_be_shards(series: Series, drift: Drift) -> bool:
    inputs, layout = [inputs_of(ranks[0]) for ranks in series], drift.pair.layout
    matrices = {name for place, name in enumerate(names_in(layout)) if place in layout.matrices}
    has_a_matrix = not matrices.isdisjoint(drift.pair.differing)
    is_gathered = any(_SHARDING & set(one.exchanges) for one in inputs[1:])
    if is_gathered and (has_a_matrix or max(layout.sizes) > 1):
        return True
    return any(one.transfers or (one.crosses and has_a_matrix) for one in inputs)


@dataclass(frozen=True)
class ReplicaHistory:
    """How one model's copies fared."""

    series: Series
    drift: Drift | None = None
    excuse: str = ""  # why they may rightly differ
    doubt: str = ""  # why their drift may be what the program means


def _course(recording: Recording, series: Series, known: dict[int, ParameterLayout]) -> ReplicaHistory:
    drift = _first_drift(series, known)
    if drift and _rejoins(series, drift):
        return ReplicaHistory(series, excuse="the ranks' weights part and are made equal again, as in local SGD")
    if drift and drift.pair.ours.ddp.kind == "loose" and _may_be_shards(series, drift):
        names = some_of(drift.pair.differing, 3)
        return ReplicaHistory(
            series, excuse=f"{names} differ outside any wrapper, but may be one model's shards or stages"
        )
    is_loose = drift and drift.pair.ours.ddp.kind == "loose"
    return ReplicaHistory(
        series, drift, doubt=why_it_may_be_meant(recording, drift, series) if drift and is_loose else ""
    )


@cached_per_recording
def _all_series(recording: Recording) -> dict[str, Series]:
    known, renewed = layouts(recording), set(map(model_of, recording.of(ParametersRecreated)))
    return {
        model: [ranks for ranks in series if all(one.layout in known for one in ranks)]
        for model, series in by_model_and_step(recording, WeightChecksums).items()
        if model not in renewed
    }


@cached_per_recording
def courses(recording: Recording) -> list[ReplicaHistory]:
    known = layouts(recording)
    copies = (
        [ranks for ranks in series if not known[ranks[0].layout].may_differ]
        for series in _all_series(recording).values()
    )
    return [_course(recording, series, known) for series in copies if series]


@cached_per_recording
def drifts(recording: Recording) -> list[Drift]:
    """At most one for each model."""
    found = [course.drift for course in courses(recording) if course.drift and not course.doubt]
    # Clipping by the norm passes one model's difference on to the gradients of another.
    has_own_gradients = any(drift.cause in ("outside", "unreduced") for drift in found)
    return [drift for drift in found if not (has_own_gradients and drift.cause == "changed_after_reduction")]


def settings_compared(recording: Recording) -> list[Series]:
    """Of the models whose ranks should have the same: FSDP's, and replicas that nothing excuses."""
    sharded = [series for series in _all_series(recording).values() if series and series[0][0].ddp.kind == "fsdp"]
    replicas = [course.series for course in courses(recording) if not (course.excuse or course.doubt)]
    return [series for series in replicas + sharded if series[0][0].inputs]


def steps_compared(recording: Recording) -> int:
    return len({ranks[0].step for course in courses(recording) if not course.excuse for ranks in course.series})


def left_uncompared(recording: Recording) -> Iterator[str]:
    yield from (f"parameters: {course.excuse}" for course in courses(recording) if course.excuse)
    if any(weights.ddp.kind == "fsdp" for weights in recording.of(WeightChecksums)):
        yield "parameters: under FSDP each rank holds its own part"


@cached_per_recording
def _averaged_by_hand(recording: Recording) -> set[str]:
    found = set()
    for course in courses(recording):
        inputs = [inputs_of(ranks[0]) for ranks in course.series]
        is_split = course.excuse or course.drift or any(one.crosses or one.transfers for one in inputs)
        if not is_split and any("all_reduce" in one.exchanges for one in inputs):
            found.add(model_of(course.series[0][0]))
    return found


def is_data_parallel(recording: Recording, event: ModelEvent) -> bool:
    """With no wrapper, only equal weights and an all-reduce show that the ranks are not the parts of one model."""
    return event.ddp.kind != "loose" or model_of(event) in _averaged_by_hand(recording)
