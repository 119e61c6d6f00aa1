"""This module searches the checked steps of each model for the first one at which its replicas diverge."""

from dataclasses import dataclass, replace

from ddprepro.check.grouping import outside_majority
from ddprepro.check.replicas.divergence_cause import Divergence, step_inputs
from ddprepro.check.replicas.group_by_model import (
    events_by_model_and_step,
    has_wrapper,
    model_key,
    weights_by_replicas_and_step,
)
from ddprepro.check.replicas.tensor_parallel_peers import first_with_different_activations, first_with_different_samples
from ddprepro.check.replicas.unwrapped_models import why_divergence_may_be_intended
from ddprepro.check.replicas.weight_diff import ReplicaPair, layouts_by_number, parameter_names
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import (
    ModelEvent,
    ParameterLayout,
    ParametersRecreated,
    UntrainedParameters,
    WeightChecksums,
)
from ddprepro.text import join_with_limit

CheckedSteps = list[
    list[WeightChecksums]
]  # Weights that have the same replicas: a list for each checked step, with an item per rank.
_MAX_GRADUAL_GROWTH = 16  # A difference that grows by a larger factor between two checked steps has a new cause.
_MAX_RANKS_COMPARED = 8
_SHARDING_COLLECTIVES = {"all_gather", "broadcast", "reduce_scatter"}


def _differing_pair(ranks: list[WeightChecksums], layouts: dict[int, ParameterLayout]) -> ReplicaPair | None:
    """Pair the first rank with a rank that differs from it. Prefer one that differs by more than rounding errors."""
    first = ranks[0]
    one_per_checksum = {other.checksums: other for other in reversed(ranks) if other.checksums != first.checksums}
    others = list(reversed(one_per_checksum.values()))[:_MAX_RANKS_COMPARED]
    pairs = [ReplicaPair(first, other, layouts[first.layout], layouts[other.layout]) for other in others]
    pairs = [pair for pair in pairs if pair.differing_names]
    return next((pair for pair in pairs if pair.relative_difference > 1), pairs[0] if pairs else None)


def _first_divergence(steps: CheckedSteps, layouts: dict[int, ParameterLayout]) -> Divergence | None:
    """Return the first divergence of a model's replicas, or None if they differ by rounding errors at most.

    If a difference slowly grows beyond rounding errors, return the step at which the replicas stopped being bitwise
    equal, because that step shows the cause.
    """
    first_bitwise: Divergence | None = None
    previous_step = 0
    previous_difference = 0.0
    for ranks in steps:
        pair = _differing_pair(ranks, layouts)
        if pair and not pair.is_finite:
            return None
        if pair:
            outlying = outside_majority((weights.ddp.rank, weights.checksums) for weights in ranks)
            divergence = Divergence(pair, previous_step, was_bitwise_equal=not first_bitwise, outlying_ranks=outlying)
            first_bitwise = first_bitwise or divergence
            was_overwritten = divergence.differing_before_step and divergence.has_different_writes
            if divergence.cause in ("start", "outside_ddp", "unreduced") or (
                divergence.was_bitwise_equal and was_overwritten
            ):
                return divergence
            if pair.relative_difference > 1:
                is_sudden = pair.relative_difference > _MAX_GRADUAL_GROWTH * previous_difference
                return divergence if is_sudden else first_bitwise
        else:
            first_bitwise = None
        previous_step = ranks[0].step
        previous_difference = pair.relative_difference if pair else 0.0
    return None


def _is_resynchronized(steps: CheckedSteps, divergence: Divergence) -> bool:
    """Return True if a later collective of the weights' size makes the replicas equal again.

    A broadcast counts only in the very next step. A later broadcast only hides the divergence.
    """
    for ranks in steps:
        steps_since = ranks[0].step - divergence.pair.first.step
        collectives = set(step_inputs(ranks[0]).exchanges)
        is_averaged = bool(collectives - {"broadcast"}) or (steps_since == 1 and bool(collectives))
        before_step = {step_inputs(weights).before for weights in ranks}
        after_step = {weights.checksums for weights in ranks}
        is_equal = (len(before_step) == 1 and before_step != {""}) or len(after_step) == 1
        if steps_since > 0 and is_averaged and is_equal:
            return True
    return False


def _may_be_model_parallel(steps: CheckedSteps, divergence: Divergence) -> bool:
    """Return True if the ranks communicate as they would if each held a different part of one model."""
    all_inputs = [step_inputs(ranks[0]) for ranks in steps]
    layout = divergence.pair.layout
    matrices = {name for index, name in enumerate(parameter_names(layout)) if index in layout.matrices}
    matrix_differs = not matrices.isdisjoint(divergence.pair.differing_names)
    is_gathered = any(_SHARDING_COLLECTIVES & set(inputs.exchanges) for inputs in all_inputs[1:])
    if is_gathered and (matrix_differs or max(layout.sizes) > 1):
        return True
    return any(inputs.transfers or (inputs.crosses and matrix_differs) for inputs in all_inputs)


@dataclass(frozen=True)
class ReplicaHistory:
    """The result of comparing one model's replicas at all its checked steps."""

    steps: CheckedSteps
    divergence: Divergence | None = None
    skip_reason: str = ""  # If set, the replicas are expected to differ, and the model counts as not checked.
    advice_reason: str = ""  # If set, the divergence may be intended, and it is reported as advice.


def _compare_replicas(recording: Recording, steps: CheckedSteps) -> ReplicaHistory:
    divergence = _first_divergence(steps, layouts_by_number(recording))
    if divergence and _is_resynchronized(steps, divergence):
        return ReplicaHistory(steps, skip_reason="they diverge and are then made equal again, as in local SGD")
    if not (divergence and divergence.is_unwrapped):
        return ReplicaHistory(steps, divergence)
    if _may_be_model_parallel(steps, divergence):
        names = join_with_limit(divergence.pair.differing_names, 3)
        reason = (
            f"the unwrapped parameters that differ ({names}) may be parts of a model that the program splits by hand"
        )
        return ReplicaHistory(steps, skip_reason=reason)
    return ReplicaHistory(steps, divergence, advice_reason=why_divergence_may_be_intended(recording, divergence, steps))


def _judge_undeclared_replicas(recording: Recording, histories: list[ReplicaHistory]) -> list[ReplicaHistory]:
    """Turn a divergence of undeclared replicas into advice, unless it reaches a tensor that is declared replicated.

    Parameters that the program splits among the tensor-parallel peers by hand differ too, but they never do that.
    """
    divergences = [history.divergence for history in histories if history.divergence and not history.advice_reason]
    declared = [each for each in divergences if not (each.pair.layout.is_undeclared or each.is_unwrapped)]
    samples_differ = first_with_different_samples(recording) is not None
    has_spread = bool(first_with_different_activations(recording)) or any(each.cause != "start" for each in declared)

    def judge(history: ReplicaHistory) -> ReplicaHistory:
        if not (history.divergence and history.divergence.pair.layout.is_undeclared):
            return history
        # Different samples make all replicas diverge, so they say nothing about the replicas' first values.
        is_proved = history.divergence.cause != "start" if samples_differ else has_spread
        return history if is_proved else replace(history, advice_reason="they may be shards that are split by hand")

    return list(map(judge, histories))


@cached_per_recording
def replica_histories(recording: Recording) -> list[ReplicaHistory]:
    """Compare each set of replicas, apart from recreated or unused parameters, and steps at which they may differ."""
    layouts = layouts_by_number(recording)
    recreated = set(map(model_key, recording.events_of(ParametersRecreated)))
    untrained = recording.events_of(UntrainedParameters)
    unused = {
        model_key(each) for each in untrained if each.count and each.idle == each.trainable and not has_wrapper(each)
    }
    histories = []
    for steps in weights_by_replicas_and_step(recording):
        comparable = [ranks for ranks in steps if not layouts[ranks[0].layout].may_differ]
        if comparable and model_key(steps[0][0]) not in recreated | unused:
            histories.append(_compare_replicas(recording, comparable))
    return _judge_undeclared_replicas(recording, histories)


@cached_per_recording
def find_divergences(recording: Recording) -> list[Divergence]:
    """Return the divergences to report as findings, at most one for each set of replicas."""
    histories = replica_histories(recording)
    divergences = [history.divergence for history in histories if history.divergence and not history.advice_reason]
    if any(divergence.cause in ("outside_ddp", "unreduced") for divergence in divergences):
        # Clipping by the global norm spreads a difference in one model's gradients to those of another model.
        return [divergence for divergence in divergences if divergence.cause != "changed_after_reduction"]
    return divergences


def hyperparameter_comparisons(recording: Recording) -> list[CheckedSteps]:
    """Return the checked steps of each model whose ranks should use the same hyperparameters.

    These are the sharded models, and the replicated models that have no reason to differ.
    """
    models = events_by_model_and_step(recording, WeightChecksums)
    sharded = [steps for steps in models if steps[0][0].ddp.kind not in ("ddp", "loose")]
    histories = replica_histories(recording)
    replicated = [history.steps for history in histories if not (history.skip_reason or history.advice_reason)]
    return [steps for steps in sharded + replicated if steps[0][0].inputs]


def count_compared_steps(recording: Recording) -> int:
    """Return the number of steps at which the replicas of at least one model were compared."""
    histories = replica_histories(recording)
    return len({ranks[0].step for history in histories if not history.skip_reason for ranks in history.steps})


@cached_per_recording
def _manually_averaged_models(recording: Recording) -> set[str]:
    """Return the keys of the models whose replicas stay equal while the program calls all_reduce itself."""
    models = set()
    for history in replica_histories(recording):
        all_inputs = [step_inputs(ranks[0]) for ranks in history.steps]
        is_equal = not (history.skip_reason or history.divergence)
        is_model_parallel = any(inputs.crosses or inputs.transfers for inputs in all_inputs)
        is_model_parallel |= history.steps[0][0].ddp.kind == "dtensor"
        if is_equal and not is_model_parallel and any("all_reduce" in inputs.exchanges for inputs in all_inputs):
            models.add(model_key(history.steps[0][0]))
    return models


def is_data_parallel(recording: Recording, event: ModelEvent) -> bool:
    """Return True if the event's model is trained with data parallelism.

    For an unwrapped model, only equal weights and an all_reduce show that the ranks do not hold parts of one model.
    """
    return has_wrapper(event) or model_key(event) in _manually_averaged_models(recording)
