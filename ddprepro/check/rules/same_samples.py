"""Two ranks train on nearly all the same samples.

Samples are compared by index if the ranks' datasets are seen to be the same, and otherwise by value. If there is no
DataLoader, the inputs of the DDP or FSDP model's forward pass are compared. If every step uses the same batch, as in a
benchmark, this rule gives only advice.
"""

from collections.abc import Iterator
from itertools import pairwise

from ddprepro.check import required_evidence
from ddprepro.check.data.rank_samples import shard_comparisons
from ddprepro.check.data.shard_comparison import NEARLY_ALL, DataShard, ShardComparison
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.text import join_with_limit

# This is lower than NEARLY_ALL, because a shuffle buffer makes the ends of two recorded parts of a stream differ.
_MIN_SHARED_FRACTION_OF_STREAM = 0.75
_SEED_FIX = (
    "Seed the RNG that draws the batches once, with a different seed for each data-parallel rank. "
    "Or give each of these ranks its own data shard."
)


def _min_shared_fraction(comparison: ShardComparison, count: int) -> float:
    """Return the fraction of `count` recorded samples that two ranks must share to be reported."""
    epoch = comparison.epoch
    if epoch and epoch.iterable:
        return _MIN_SHARED_FRACTION_OF_STREAM
    is_part_of_one_dataset = not (comparison.subsets_differ or comparison.shards[0].is_complete)
    if epoch and epoch.is_unsplit and epoch.size and is_part_of_one_dataset:
        # Two different shuffles of a whole dataset overlap in proportion to how much of it was recorded.
        return NEARLY_ALL if count >= epoch.size * NEARLY_ALL else count / epoch.size / 2
    return NEARLY_ALL


def _check_pairs(comparison: ShardComparison) -> RuleResult | None:
    """Report the first two ranks that have the same samples, in the same order or in a different order."""
    if comparison.identical_pair:
        first, second = comparison.identical_pair
        by_index = comparison.by_index and first.indices[:64] == second.indices[:64]
        samples, others = (set(shard.sample_ids(by_index)) for shard in comparison.identical_pair)
        return _report(comparison, first, second, len(samples & others), min(len(samples), len(others)))
    shards_and_samples = zip(comparison.shards, comparison.distinct_by_rank, strict=True)
    for (first, samples), (second, others) in pairwise(shards_and_samples):
        shared = len(samples & others)
        count = min(len(samples), len(others))
        if comparison.overlaps and shared >= count * _min_shared_fraction(comparison, count):
            return _report(comparison, first, second, shared, count)
    return None


def _repeated_batch(first: DataShard, second: DataShard) -> list[str]:
    """Describe a batch that the ranks use at different times, as they do if the seed is the step plus the rank."""
    for number, (batch, other) in enumerate(zip(first.batches, second.batches, strict=False), 1):
        if batch != other and batch in second.batches:
            other_number = second.batches.index(batch) + 1
            return [f"Batch {number} of rank {first.rank} is batch {other_number} of rank {second.rank}."]
    return []


def _report(comparison: ShardComparison, first: DataShard, second: DataShard, shared: int, count: int) -> RuleResult:
    epoch = comparison.epoch
    location = location_of(first.position)
    message = f"Ranks {first.rank} and {second.rank} train on the same samples."
    evidence = [f"Of the first {count} distinct samples, {shared} are identical on both ranks."]
    if not epoch:
        evidence += _repeated_batch(first, second)
        repeats_one_batch = len(set(map(tuple, first.batches))) == 1
        if repeats_one_batch:
            evidence.append("Every recorded step uses the same batch, as in a benchmark.")
        return RuleResult(message, location, evidence, subject=location, is_advice=repeats_one_batch, fix=_SEED_FIX)
    if comparison.samplers and comparison.is_complete and epoch.size:
        unused = max(0, epoch.size - comparison.num_distinct)
        evidence.append(f"In this epoch, {unused} of the dataset's {epoch.size} samples were not used by any rank.")
    sampler_ranks = [sampler.rank for sampler in comparison.samplers]
    if len(set(sampler_ranks)) < len(sampler_ranks) and sampler_ranks[0] is not None:
        evidence.append(f"The `rank` argument of each sampler: {join_with_limit(list(map(str, sampler_ranks)))}")
    if epoch.built_at and epoch.built_at != epoch.position:
        evidence.append(f"The DataLoader is created at {epoch.built_at.location}.")
    if epoch.replaces:
        return RuleResult(message, location, evidence, subject=location, fix=_SEED_FIX)
    if epoch.iterable:
        return RuleResult(message, location, evidence, "iterable_not_sharded", subject=location)
    return RuleResult(message, location, evidence, "missing_sampler" if epoch.is_unsplit else None, subject=location)


def find(recording: Recording) -> Iterator[RuleResult]:
    results = {comparison: _check_pairs(comparison) for comparison in shard_comparisons(recording)}
    # Without a DataLoader, the inputs of every model must match. The inputs of a GAN's generator are noise, which the
    # ranks may share while the samples of another model differ.
    if all(result for comparison, result in results.items() if not comparison.epoch):
        yield from [result for result in results.values() if result][:1]


RULE = Rule(
    kind="silent",
    title="The ranks train on the same samples",
    fix="Give each rank its own data shard. Check the rank and the seed that the sampler uses to split the data.",
    checks="samples across ranks",
    needs=required_evidence.SAMPLES,
    supersedes=("shards_overlap",),
    cases=("missing_sampler", "iterable_not_sharded"),
    example="""\
same_samples at train.py:13
  Ranks 0 and 1 train on the same samples.
  Of the first 64 distinct samples, 64 are identical on both ranks.
  Case: missing_sampler
  Fix: ...""",
)
