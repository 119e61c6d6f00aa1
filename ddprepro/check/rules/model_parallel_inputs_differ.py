"""The ranks that share one copy of a model must work on the same samples.

Tensor-parallel peers each compute a part of every layer, and add the parts up. A layer whose input is declared as
`Replicate()` trusts that input to be equal on all of them. This rule reports peers whose samples differ, if a tensor
that is declared as `Replicate()` differs too. So it accepts inputs that are sharded, as in sequence parallelism, and a
batch that one peer broadcasts. It also reports peers that compute different activations from the same samples and
weights, if their replicas then diverge.

In a pipeline, the first stage takes the inputs and the last stage takes the targets. If each of them loads its own
batch, this rule compares the two batches. It compares only the targets where it can recognize them, so the inputs may
be augmented differently.

The finding points to the line that creates the sampler or the DataLoader, or else to the call of the model.
"""

from collections.abc import Iterator

from ddprepro.check import model_evidence
from ddprepro.check.data.pipeline_samples import stage_batches
from ddprepro.check.data.rank_samples import dataloader_shards
from ddprepro.check.replicas.divergence_search import find_divergences, replica_histories
from ddprepro.check.replicas.tensor_parallel_peers import (
    PeerInputs,
    first_with_different_activations,
    first_with_different_samples,
)
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import TrainingEpoch

_PIPELINE_FIX = (
    "Give all stages of a pipeline the same samples in the same order. Seed the shuffle, and split the data, by the "
    "data-parallel rank and not by the global rank."
)
_ACTIVATIONS_FIX = (
    "Look for code outside the tensor-parallel layers that depends on the rank. If it draws random numbers, as dropout "
    "does, give the peers the same seed."
)


def _epoch_with_different_batches(recording: Recording, ranks: tuple[int, int]) -> TrainingEpoch | None:
    """Return the first epoch in which a DataLoader gave these two ranks different batches."""
    shards = {(shard.rank, shard.epoch.number): shard for shard in dataloader_shards(recording) if shard.epoch}
    for (rank, number), shard in shards.items():
        other = shards.get((ranks[1], number))
        if rank == ranks[0] and other and any(a != b for a, b in zip(shard.batches, other.batches, strict=False)):
            return shard.epoch
    return None


def _report_samples(recording: Recording, pair: PeerInputs) -> RuleResult:
    first, second = pair.ranks
    message = (
        f"Ranks {first} and {second} are tensor-parallel peers, but their inputs differ in step {pair.first.step}."
    )
    evidence = ["The model declares its input as Replicate(), so it adds up results that belong to different samples."]
    position = pair.first.position
    if epoch := _epoch_with_different_batches(recording, pair.ranks):
        position = (epoch.sampler and epoch.sampler.made_at) or epoch.built_at or position
        sampler = f" Its sampler has num_replicas={epoch.sampler.replicas}." if epoch.sampler else ""
        evidence.append(f"The DataLoader gives the two ranks different batches.{sampler}")
    return RuleResult(message, location_of(position), evidence, "tp_inputs_differ")


def _find_in_tensor_parallel_peers(recording: Recording) -> Iterator[RuleResult]:
    if pair := first_with_different_samples(recording):
        yield _report_samples(recording, pair)
        return
    pair, divergences = first_with_different_activations(recording), find_divergences(recording)
    earlier = [history.divergence for history in replica_histories(recording) if history.divergence]
    if (
        pair
        and divergences
        and all(each.cause != "start" and pair.first.step <= each.last_equal_step + 1 for each in earlier)
    ):
        first, second = pair.ranks
        message = (
            f"Ranks {first} and {second} are tensor-parallel peers, "
            f"but their activations differ in step {pair.first.step}."
        )
        evidence = [
            "Their samples and replicated weights were equal, but a tensor that is declared as Replicate() was not."
        ]
        yield RuleResult(
            message, location_of(pair.first.position), evidence + divergences[0].describe(), fix=_ACTIVATIONS_FIX
        )


def _find_in_pipelines(recording: Recording) -> Iterator[RuleResult]:
    batches = stage_batches(recording)
    if differing := [each for each in batches if not each.is_same]:
        first = differing[0]
        message = "The pipeline's targets do not belong to its inputs."
        evidence = [
            f"In call {first.first.call} of the schedule, the first stage (rank {first.ranks[0]}) and the last stage "
            f"(rank {first.ranks[1]}) had different batches.",
            f"The batches differed in {len(differing)} of the {len(batches)} comparisons.",
        ]
        yield RuleResult(message, location_of(first.last.loader_at or first.last.position), evidence, fix=_PIPELINE_FIX)


def find(recording: Recording) -> Iterator[RuleResult]:
    yield from _find_in_tensor_parallel_peers(recording)
    yield from _find_in_pipelines(recording)


RULE = Rule(
    kind="silent",
    title="Tensor-parallel peers or pipeline stages work on different samples",
    checks="inputs of model-parallel ranks",
    needs=model_evidence.MODEL_PARALLEL_INPUTS,
    supersedes=("parameters_differ", "sampler_size_wrong"),
    cases=("tp_inputs_differ",),
    example="""\
model_parallel_inputs_differ at train.py:82
  Ranks 0 and 1 are tensor-parallel peers, but their inputs differ in step 1.
  The model declares its input as Replicate(), so it adds up results that belong to different
  samples.
  The DataLoader gives the two ranks different batches. Its sampler has num_replicas=2.
  Case: tp_inputs_differ
  Fix: ...""",
)
