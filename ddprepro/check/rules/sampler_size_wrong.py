"""The `num_replicas` of the training `DistributedSampler` differs from the size of the model's process group.

If it is larger, no rank reads some of the data shards. If it is smaller, several ranks read the same samples.
"""

from collections.abc import Iterator

from ddprepro.check import model_evidence
from ddprepro.check.data.sampler_sizes import group_size, sampler_size_mismatches
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording


def find(recording: Recording) -> Iterator[RuleResult]:
    mismatches = {
        location_of(epoch.position): (epoch.sampler.replicas, group_size(epoch))
        for epoch, is_wrong in sampler_size_mismatches(recording)
        if is_wrong and epoch.sampler
    }
    for location, (num_replicas, ranks) in mismatches.items():
        message = f"The sampler has num_replicas={num_replicas}, but the model's process group has size {ranks}."
        if num_replicas > ranks:
            yield RuleResult(message, location, ["Each epoch misses some samples."], "sampler_replicas", location)
        else:
            yield RuleResult(message, location, ["Several ranks train on the same samples."], subject=location)


RULE = Rule(
    kind="silent",
    title="A sampler splits the data among the wrong number of ranks",
    fix="Leave out `num_replicas` and `rank`, or take both from the process group that DDP uses.",
    checks="number of data shards",
    needs=model_evidence.SAMPLER_SIZE,
    supersedes=("same_samples", "shards_overlap"),
    cases=("sampler_replicas",),
    example="""\
sampler_size_wrong at train.py:13
  The sampler has num_replicas=4, but the model's process group has size 2.
  Each epoch misses some samples.
  Case: sampler_replicas
  Fix: ...""",
)
