from collections.abc import Iterator
from itertools import pairwise

from ddprepro.check import required_evidence
from ddprepro.check.data.rank_samples import comparisons
from ddprepro.check.data.shard_overlap import MOST, Shard, ShardComparison
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.text import some_of

_OF_A_STREAM = 0.75  # a buffer that shuffles it leaves the ends of the windows unlike
_OWN_SEED = "Seed what draws the batches with the rank added, or give each rank its own part of the data."


def _telling_share(found: ShardComparison, count: int) -> float:
    training = found.training
    if training and training.iterable:
        return _OF_A_STREAM
    is_one_dataset = len({dataset.split for dataset in found.datasets}) <= 1
    if training and training.is_unsplit and training.size and is_one_dataset and not found.shards[0].is_whole:
        # Two different shuffles of one unsplit dataset overlap in proportion to how much of it was seen.
        return MOST if count >= training.size * MOST else count / training.size / 2
    return MOST


def _same(found: ShardComparison) -> tuple[Shard, Shard, int, int] | None:
    """Two ranks, how many distinct samples they share, and out of how many."""
    if found.in_step:
        ours, theirs = found.in_step
        by_index = found.by_index and ours.indices[:64] == theirs.indices[:64]
        here, there = (set(one.indices if by_index else one.fingerprints) for one in (ours, theirs))
        return ours, theirs, len(here & there), min(len(here), len(there))
    for (ours, here), (theirs, there) in pairwise(zip(found.shards, found.distinct, strict=True)):
        shared, count = len(here & there), min(len(here), len(there))
        if found.overlaps and shared >= count * _telling_share(found, count):
            return ours, theirs, shared, count
    return None


def _fault(found: ShardComparison, ours: Shard, theirs: Shard, shared: int, count: int) -> RuleResult:
    training, location = found.training, location_of(ours.position)
    message = f"ranks {ours.rank} and {theirs.rank} train on the same samples"
    evidence = [f"{shared} of the first {count} distinct samples are identical on both"]
    if not training:
        is_one_batch = len(set(map(tuple, ours.batches))) == 1
        evidence += ["it is one batch throughout, as in a benchmark"] * is_one_batch
        return RuleResult(message, location, evidence, subject=location, is_advice=is_one_batch, fix=_OWN_SEED)
    if found.samplers and found.is_whole and training.size:
        evidence.append(
            f"{max(0, training.size - len(set().union(*found.distinct)))} of {training.size} are never seen"
        )
    if len({one.rank for one in found.samplers}) < len(found.samplers) and found.samplers[0].rank is not None:
        evidence.append(f"the samplers were given the ranks {some_of([str(one.rank) for one in found.samplers])}")
    if training.built_at and training.built_at != training.position:
        evidence.append(f"the loader is built at {training.built_at.location}")
    if training.replaces:
        return RuleResult(message, location, evidence, subject=location, fix=_OWN_SEED)
    case = "iterable_not_sharded" if training.iterable else "missing_sampler" if training.is_unsplit else None
    return RuleResult(message, location, evidence, case, subject=location)


def find(recording: Recording) -> Iterator[RuleResult]:
    pairs = [(found, _same(found)) for found in comparisons(recording)]
    # A generator's inputs are noise, which ranks may share while another model's samples differ.
    if all(same for found, same in pairs if not found.training):
        yield from [_fault(found, *same) for found, same in pairs if same][:1]


RULE = Rule(
    id="same_samples",
    kind="silent",
    title="The ranks train on the same samples",
    explanation="""\
Two ranks' samples are nearly all the same: by their indices, where the ranks' datasets are seen to be one, or else by
their values. With no DataLoader, the inputs of the wrapper's forward are compared. One batch that is used for every
step is only advice.""",
    fix="Give each rank its own part of the data: look at the rank and the seed by which the sampler splits it.",
    checks="samples across ranks",
    needs=required_evidence.SAMPLES,
    supersedes=("shards_overlap",),
    cases=("missing_sampler", "iterable_not_sharded"),
    example="""\
same_samples at train.py:13
  ranks 0 and 1 train on the same samples
  64 of the first 64 distinct samples are identical on both
  Case: missing_sampler
  Fix: Pass a `DistributedSampler` instead of `shuffle=True`, and see `missing_set_epoch`. A seed
  per rank, as in these scripts, makes the batches differ, but one epoch is still as many passes as
  there are ranks, which upsets any schedule counted in epochs.""",
    find=find,
)
