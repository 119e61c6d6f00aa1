"""A `DistributedSampler` computes its shuffle from its seed and its epoch number.

Neither changed between the epochs that trained one model on one dataset, so every epoch had the same order. This also
applies to a sampler that is created again in each epoch. For any other sampler that has a `set_epoch` method, this rule
compares the indices that the sampler gave in the first three epochs.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.data.rank_samples import dataloader_shards
from ddprepro.check.data.shard_comparison import DataShard
from ddprepro.check.replicas.group_by_model import model_key
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import TrainingEpoch

_MIN_INDICES = 16


def _check_custom_samplers(recording: Recording) -> Iterator[RuleResult]:
    shards_by_loop: dict[object, list[DataShard]] = {}
    for shard in dataloader_shards(recording):
        epoch = shard.epoch
        if epoch and epoch.has_epochs and not epoch.sampler and len(shard.indices) >= _MIN_INDICES:
            shards_by_loop.setdefault((shard.rank, model_key(epoch), epoch.position, epoch.built_at), []).append(shard)
    for shards in shards_by_loop.values():
        orders = {tuple(shard.indices[:_MIN_INDICES]) for shard in shards}
        if len(shards) > 1 and shards[0].is_shuffled and len(orders) == 1:
            message = f"A sampler gave the same shuffled order in all {len(shards)} training epochs compared."
            reason = "The sampler has a set_epoch method. Either it was not called, or it had no effect."
            yield RuleResult(message, location_of(shards[0].position), [reason])
            return


def find(recording: Recording) -> Iterator[RuleResult]:
    seeds: dict[object, list[int]] = {}  # for each training loop, the shuffle seed of each epoch
    locations: dict[object, str | None] = {}
    for logged in recording.logged_events(TrainingEpoch):
        sampler = logged.event.sampler
        if sampler and sampler.shuffle:
            loop = logged.process_key, logged.event.ddp.number, sampler.source
            seeds.setdefault(loop, []).append(sampler.order)
            locations.setdefault(loop, location_of(logged.event.position))
    epoch_counts = {locations[loop]: len(used) for loop, used in seeds.items() if len(used) > 1 and len(set(used)) == 1}
    for location, count in epoch_counts.items():
        message = f"A shuffling DistributedSampler gave the same order in all {count} training epochs compared."
        yield RuleResult(message, location, ["The sampler's epoch number never changed."], "missing_set_epoch")
    yield from _check_custom_samplers(recording)


RULE = Rule(
    kind="silent",
    title="A shuffling sampler gives the same order in every epoch",
    fix="Call `sampler.set_epoch(epoch)` before each epoch, and make the sampler seed its shuffle with that number.",
    checks="reshuffling in each epoch",
    needs=required_evidence.TWO_EPOCHS,
    cases=("missing_set_epoch",),
    example="""\
same_order_each_epoch at train.py:14
  A shuffling DistributedSampler gave the same order in all 3 training epochs compared.
  The sampler's epoch number never changed.
  Case: missing_set_epoch
  Fix: ...""",
)
