"""The `num_replicas` of the training `DistributedSampler` differs from the size of the model's process group.

If it is larger, no rank reads some of the data shards. If it is smaller, several ranks read the same samples.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import ProcessGroupInitialized, TrainingEpoch


def find(recording: Recording) -> Iterator[RuleResult]:
    world_size = max((event.world_size for event in recording.events_of(ProcessGroupInitialized)), default=0)
    mismatches: dict[str | None, tuple[int, int]] = {}
    for epoch in recording.events_of(TrainingEpoch):
        group_size = epoch.ddp.size or len(epoch.ddp.group)
        if not epoch.sampler or epoch.sampler.replicas == group_size:
            continue
        # Under tensor or context parallelism, several ranks of a device mesh correctly read the same data shard.
        if epoch.ddp.kind == "ddp" or epoch.sampler.replicas > group_size == world_size:
            mismatches[location_of(epoch.position)] = epoch.sampler.replicas, group_size
    for location, (num_replicas, group_size) in mismatches.items():
        message = f"The sampler has num_replicas={num_replicas}, but the model's process group has size {group_size}."
        if num_replicas > group_size:
            yield RuleResult(message, location, ["Each epoch misses some samples."], "sampler_replicas", location)
        else:
            yield RuleResult(message, location, ["Several ranks train on the same samples."], subject=location)


RULE = Rule(
    kind="silent",
    title="A sampler splits the data among the wrong number of ranks",
    fix="Leave out `num_replicas` and `rank`, or take both from the process group that DDP uses.",
    checks="number of data shards",
    needs=required_evidence.SAMPLER,
    supersedes=("same_samples", "shards_overlap"),
    cases=("sampler_replicas",),
    example="""\
sampler_size_wrong at train.py:13
  The sampler has num_replicas=4, but the model's process group has size 2.
  Each epoch misses some samples.
  Case: sampler_replicas
  Fix: ...""",
)
