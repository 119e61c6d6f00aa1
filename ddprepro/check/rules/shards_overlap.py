"""The ranks split an epoch without communicating: each shuffles the same dataset in the same way, and keeps its part.

If the data shards overlap, the ranks' shuffles or datasets differ. Common causes are a seed that depends on the rank, a
`random_split` or a list of files that each rank orders differently, and wrong slice bounds. This rule also reports data
that is split twice, which misses samples without repeating any.

It does not report padding, sampling with replacement, or repeated augmentation of a sample within one step.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ddprepro.check import required_evidence
from ddprepro.check.data.rank_samples import epoch_comparisons, shard_comparisons
from ddprepro.check.data.shard_comparison import ShardComparison
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import Frame
from ddprepro.text import counted, join_with_limit

_MISSED_SAMPLES = "The ranks' data shards miss some samples."


class _OverlapCause(NamedTuple):
    """The reason why data shards overlap, with the line and the case if they are known."""

    reason: str = ""
    position: Frame | None = None
    case: str | None = None


def _describe_counts(comparison: ShardComparison) -> Iterator[str]:
    """Yield the lines of evidence that count the repeated and the missed samples."""
    epoch = comparison.epoch
    drawn = comparison.num_drawn
    distinct = comparison.num_distinct
    period = f"epoch {epoch.number + 1}" if epoch else f"the first {counted(len(comparison.batches[0]), 'step')}"
    if epoch and not comparison.is_complete:
        period = f"the recorded part of {period}"
    yield f"In {period}, the ranks drew {drawn} samples, and {comparison.num_shared} were drawn by more than one rank."
    if comparison.is_complete and epoch and epoch.size and epoch.size >= drawn - len(comparison.shards):
        size = comparison.datasets[0].size if comparison.by_index else epoch.size
        intended = epoch.size if comparison.samplers else min(epoch.size, drawn)
        held_out = f" Only {size - intended} were meant to be left out." if size > intended else ""
        yield f"Of the dataset's {size} samples, {size - distinct} were not used by any rank.{held_out}"
    else:
        yield f"Only {distinct} samples were distinct, so the repeats took the place of {drawn - distinct} others."


def _cause_in_samplers(comparison: ShardComparison) -> _OverlapCause | None:
    """Compare the ranks' DistributedSamplers, which must all shuffle the same dataset in the same way."""
    samplers = comparison.samplers
    if not samplers or len({shard.epoch.size for shard in comparison.shards if shard.epoch}) > 1:
        return None
    if all(sampler.shuffle for sampler in samplers) and len({sampler.order for sampler in samplers}) > 1:
        seeds = [str(sampler.seed) for sampler in samplers]
        if len(set(seeds)) > 1:
            reason = f"The samplers' seeds differ: {join_with_limit(seeds)}."
            return _OverlapCause(reason, samplers[0].made_at, "sampler_seed")
        epochs = join_with_limit([str(sampler.order - (sampler.seed or 0)) for sampler in samplers])
        reason = f"The samplers' epoch numbers differ: {epochs}. Pass the same number to set_epoch on every rank."
        return _OverlapCause(reason, next(filter(None, (sampler.epoch_set_at for sampler in samplers)), None))
    if comparison.by_index and comparison.subsets_differ:
        if comparison.is_complete and not comparison.overlaps:
            reason = "Each rank has its own Subset, and its DistributedSampler then takes only a part of that Subset."
            return _OverlapCause(reason, samplers[0].made_at)
        reason = "The samplers split a Subset, such as one from random_split, that differs between the ranks."
        return _OverlapCause(reason, comparison.datasets[0].split_at, "split_per_rank" if comparison.overlaps else None)
    return None


def _cause_in_data(comparison: ShardComparison) -> _OverlapCause:
    """Say what is known about an overlap that the DistributedSamplers' arguments do not explain."""
    if comparison.subsets_differ:
        reason = "The ranks use different Subsets of the same dataset." if comparison.by_index else ""
        return _OverlapCause(reason, comparison.datasets[0].split_at)
    if comparison.samplers and not comparison.samplers_disagree:
        return _OverlapCause("The samplers agree, so the ranks' datasets must hold their samples in different orders.")
    if comparison.by_index:
        return _OverlapCause("The ranks have the same dataset, so their samplers must differ in order or in bounds.")
    return _OverlapCause()


def _check_double_split(comparison: ShardComparison) -> RuleResult | None:
    """Report a sampler that splits the data shard from a DistributedSampler among the ranks a second time."""
    epoch = comparison.epoch
    if not (epoch and epoch.inner_sampler and epoch.size and comparison.is_complete):
        return None
    num_ranks = len(comparison.shards)
    batch_size = len(comparison.batches[0][0])
    size_if_split_twice = epoch.size / (epoch.inner_sampler.replicas * num_ranks)
    if epoch.inner_sampler.replicas == 1 or abs(comparison.num_drawn / num_ranks - size_if_split_twice) > batch_size:
        return None
    unused = epoch.size - comparison.num_drawn
    if unused < batch_size * num_ranks:  # drop_last can drop that many.
        return None
    evidence = [
        f"In one epoch, {unused} of the dataset's {epoch.size} samples were not used by any rank.",
        "A DistributedSampler selects this rank's data shard, and the sampler that wraps it splits that shard again.",
    ]
    fix = "Leave out the DistributedSampler if a library splits the data itself, as Accelerate's `prepare` does."
    return RuleResult(_MISSED_SAMPLES, location_of(epoch.inner_sampler.made_at), evidence, fix=fix)


def _report(comparison: ShardComparison, cause: _OverlapCause) -> RuleResult:
    message = "The ranks' data shards repeat some samples and miss others."
    if comparison.is_complete and not comparison.num_shared:
        message = _MISSED_SAMPLES
    evidence = list(_describe_counts(comparison)) if comparison.num_shared else []
    if cause.reason:
        evidence.append(cause.reason)
    loop = comparison.shards[0].position
    built_at = comparison.epoch.built_at if comparison.epoch else None
    return RuleResult(message, location_of(cause.position or built_at or loop), evidence, cause.case, location_of(loop))


def find(recording: Recording) -> Iterator[RuleResult]:
    for comparison in (*shard_comparisons(recording), *epoch_comparisons(recording)):
        cause = _cause_in_samplers(comparison)
        if cause or (comparison in shard_comparisons(recording) and comparison.overlaps):
            yield _report(comparison, cause or _cause_in_data(comparison))
            return
        if comparison.has_enough_samples and (result := _check_double_split(comparison)):
            yield result
            return


RULE = Rule(
    kind="silent",
    title="The ranks' data shards repeat some samples and miss others",
    fix="Shuffle and split the data with the same seed on every rank. Then select this rank's data shard, only once.",
    checks="overlap of data shards",
    needs=required_evidence.DATA_SHARDS,
    cases=("sampler_seed", "split_per_rank"),
    example="""\
shards_overlap at train.py:13
  The ranks' data shards repeat some samples and miss others.
  In epoch 1, the ranks drew 64 samples, and 20 were drawn by more than one rank.
  Of the dataset's 64 samples, 20 were not used by any rank.
  The samplers' seeds differ: 0, 1.
  Case: sampler_seed
  Fix: ...""",
)
