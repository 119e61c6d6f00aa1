from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.data.rank_samples import loaded_shards
from ddprepro.check.data.shard_overlap import Shard
from ddprepro.check.replicas.group_by_model import model_of
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import TrainingEpoch

_MIN_INDICES = 16


def _of_other_samplers(recording: Recording) -> Iterator[RuleResult]:
    loops: dict[object, list[Shard]] = {}
    for shard in loaded_shards(recording):
        training = shard.training
        if training and training.has_epochs and not training.sampler and len(shard.indices) >= _MIN_INDICES:
            loops.setdefault((shard.rank, model_of(training), training.position, training.built_at), []).append(shard)
    for first, *later in loops.values():
        if later and first.is_scrambled and len({tuple(one.indices[:_MIN_INDICES]) for one in (first, *later)}) == 1:
            message = f"a sampler gave the same shuffled order in all {1 + len(later)} training epochs compared"
            yield RuleResult(
                message, location_of(first.position), ["it has a set_epoch, which changed nothing if it was called"]
            )
            return


def find(recording: Recording) -> Iterator[RuleResult]:
    orders: dict[object, list[int]] = {}
    locations: dict[object, str | None] = {}
    for seen in recording.seen(TrainingEpoch):
        training, sampler = seen.event, seen.event.sampler
        if sampler and sampler.shuffle:
            loop = seen.origin, training.ddp.number, sampler.source
            orders.setdefault(loop, []).append(sampler.order)
            locations.setdefault(loop, location_of(training.position))
    epochs = {locations[loop]: len(own) for loop, own in orders.items() if len(own) > 1 and len(set(own)) == 1}
    for location, count in epochs.items():
        message = f"a shuffling DistributedSampler gave the same order in all {count} training epochs compared"
        yield RuleResult(message, location, ["its epoch never changed"], "missing_set_epoch")
    yield from _of_other_samplers(recording)


RULE = Rule(
    id="same_order_each_epoch",
    kind="silent",
    title="A shuffling sampler gives the same order in every epoch",
    explanation="""\
A `DistributedSampler` shuffles by its seed and its epoch, and neither changed between the passes that trained one
DDP on one dataset. A sampler that is built anew in each epoch counts too. Any other sampler that has a
`set_epoch` is judged by its indices in the first three epochs.""",
    fix="Call `set_epoch(epoch)` on the sampler before each epoch, and have the sampler seed its shuffle with that.",
    checks="the sampler's epoch",
    needs=required_evidence.EPOCHS,
    cases=("missing_set_epoch",),
    example="""\
same_order_each_epoch at train.py:14
  a shuffling DistributedSampler gave the same order in all 3 training epochs compared
  its epoch never changed
  Case: missing_set_epoch
  Fix: Call `sampler.set_epoch(epoch)` before each epoch's iteration begins. `torch.manual_seed` has
  no effect on this sampler. A different `seed` on each rank is worse: some samples are then seen
  twice and others never.""",
    find=find,
)
