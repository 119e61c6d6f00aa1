from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import ProcessGroupInitialized, TrainingEpoch


def find(recording: Recording) -> Iterator[RuleResult]:
    world_size = max((joined.world_size for joined in recording.of(ProcessGroupInitialized)), default=0)
    sizes = {
        location_of(one.position): (one.sampler.replicas, ranks)
        for one in recording.of(TrainingEpoch)
        if one.sampler and one.sampler.replicas != (ranks := one.ddp.size or len(one.ddp.group))
        # Under tensor or context parallelism, several ranks of a mesh rightly take the same part.
        if one.ddp.kind == "ddp" or one.sampler.replicas > ranks == world_size
    }
    for location, (replicas, ranks) in sizes.items():
        message = f"the sampler splits the data {replicas} ways, but {ranks} train on it"
        if replicas > ranks:
            yield RuleResult(message, location, ["some samples are never seen"], "sampler_replicas", subject=location)
        else:
            yield RuleResult(message, location, ["ranks repeat each other's samples"], subject=location)


RULE = Rule(
    id="sampler_size_wrong",
    kind="silent",
    title="A sampler splits the data among another number of ranks than train on it",
    explanation="""\
The `num_replicas` of the training loader's `DistributedSampler` is not the size of the DDP's process group.""",
    fix="Leave out `num_replicas` and `rank`, or take both from the DDP's own process group.",
    checks="the sampler's size",
    needs=required_evidence.SAMPLER,
    supersedes=("same_samples", "shards_overlap"),
    cases=("sampler_replicas",),
    example="""\
sampler_size_wrong at train.py:13
  the sampler splits the data 4 ways, but 2 train on it
  some samples are never seen
  Case: sampler_replicas
  Fix: Leave out `num_replicas` and `rank`: they default to the process group's.
  `torch.cuda.device_count()` is right on one node only.""",
    find=find,
)
