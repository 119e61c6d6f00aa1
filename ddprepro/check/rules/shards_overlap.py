from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.data.rank_samples import comparisons, passes_compared
from ddprepro.check.data.shard_overlap import ShardComparison
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import Frame
from ddprepro.text import some_of

_SPLIT_ONCE = "Leave out the DistributedSampler where a library, as in Accelerate's `prepare`, splits the data itself."
_Cause = tuple[str, Frame | None, str | None]  # the evidence, the line and the case


def _counts(found: ShardComparison) -> Iterator[str]:
    if not found.repeated:
        return
    seen, training = len(set().union(*found.distinct)), found.training
    when = f"epoch {training.number + 1}" if training else f"the first {len(found.epoch[0])} steps"
    when = when if found.is_whole or not training else f"the part of {when} that was recorded"
    yield f"in {when}, the ranks drew {found.drawn} samples, and {found.repeated} were repeated on another rank"
    if found.is_whole and training and training.size and training.size >= found.drawn - len(found.shards):
        whole = found.datasets[0].size if found.by_index else training.size
        meant = training.size if found.samplers else min(training.size, found.drawn)
        held_out = f", where {whole - meant} were meant to be left out" if whole > meant else ""
        yield f"{whole - seen} of the dataset's {whole} were never seen{held_out}"
    else:
        yield f"only {seen} were distinct, so {found.drawn - seen} others went unseen"


def _of_the_samplers(found: ShardComparison) -> _Cause | None:
    """A DistributedSampler takes its share of a shuffle that every rank must make alike."""
    samplers = found.samplers
    if not samplers or len({one.training.size for one in found.shards if one.training}) > 1:
        return None
    if all(one.shuffle for one in samplers) and len({one.order for one in samplers}) > 1:
        seeds = [str(one.seed) for one in samplers]
        if len(set(seeds)) > 1:
            return f"the samplers' seeds differ: {some_of(seeds)}", samplers[0].made_at, "sampler_seed"
        epochs = [str(one.order - (one.seed or 0)) for one in samplers]
        position = next(filter(None, (one.epoch_set_at for one in samplers)), None)
        return f"the samplers' epochs differ: {some_of(epochs)}; give set_epoch the same on every rank", position, None
    if found.by_index and len({dataset.split for dataset in found.datasets}) > 1:
        if found.is_whole and not found.overlaps:
            why = "each rank has its own Subset, and its DistributedSampler then takes only a part of that"
            return why, samplers[0].made_at, None
        why = "the Subset that the samplers divide, as from random_split, differs between the ranks"
        return why, found.datasets[0].split_at, "split_per_rank" if found.overlaps else None
    return None


def _split_twice(found: ShardComparison) -> RuleResult | None:
    """Each rank has a share of its share."""
    training, ranks = found.training, len(found.shards)
    if not (training and training.inner_sampler and training.size and found.is_whole):
        return None
    shares, batch = training.inner_sampler.replicas * ranks, len(found.epoch[0][0])
    if training.inner_sampler.replicas == 1 or abs(found.drawn / ranks - training.size / shares) > batch:
        return None
    if training.size - found.drawn < batch * ranks:  # drop_last can lose that many
        return None
    evidence = [
        f"in an epoch, {training.size - found.drawn} of the dataset's {training.size} were never seen",
        "a DistributedSampler takes this rank's share, and the sampler that wraps it takes a share of that",
    ]
    return RuleResult(
        "the ranks' shards miss samples", location_of(training.inner_sampler.made_at), evidence, fix=_SPLIT_ONCE
    )


def _fault(found: ShardComparison, cause: _Cause | None) -> RuleResult:
    loop, built_at = found.shards[0].position, found.training.built_at if found.training else None
    why, position, case = cause or ("", None, None)
    if not cause and len({dataset.split for dataset in found.datasets}) > 1:
        why, position = "the ranks have different Subsets of one dataset" * found.by_index, found.datasets[0].split_at
    elif not cause and found.samplers and not found.samplers_disagree:
        why = "the samplers agree, so it is the datasets that hold their samples in different orders"
    elif not cause and found.by_index:
        why = "the ranks have one dataset, so it is their samplers that disagree on its order or its bounds"
    message = "the ranks' shards repeat some samples and miss others"
    if cause and found.is_whole and not found.repeated:
        message = "the ranks' shards miss samples"
    evidence = [*_counts(found), *filter(None, [why])]
    return RuleResult(message, location_of(position or built_at or loop), evidence, case, subject=location_of(loop))


def find(recording: Recording) -> Iterator[RuleResult]:
    for found in (*comparisons(recording), *passes_compared(recording)):
        cause = _of_the_samplers(found)
        if cause or (found in comparisons(recording) and found.overlaps):
            yield _fault(found, cause)
            return
        if found.is_telling and (fault := _split_twice(found)):
            yield fault
            return


RULE = Rule(
    id="shards_overlap",
    kind="silent",
    title="The ranks' shards repeat some samples and miss others",
    explanation="""\
Ranks divide an epoch without talking: each makes the same shuffle of the same dataset, and keeps its share. Here the
shares overlap, so the shuffles or the datasets differ: a seed with the rank in it, a `random_split` or a list of files
that each rank orders in its own way, or bounds that are wrong. Data that is split twice only misses samples, and is
reported here too.

Padding, drawing with replacement, and one step's repeated augmentation of a sample are left alone.""",
    fix="Order and split the data with one seed on every rank, and only then take this rank's share, once.",
    checks="overlap of shards",
    needs=required_evidence.SHARDS,
    cases=("sampler_seed", "split_per_rank"),
    example="""\
shards_overlap at train.py:13
  the ranks' shards repeat some samples and miss others
  in epoch 1, the ranks drew 64 samples, and 15 were repeated on another rank
  15 of the dataset's 64 were never seen
  the samplers' seeds differ: 0, 1
  Case: sampler_seed
  Fix: ...""",
    find=find,
)
