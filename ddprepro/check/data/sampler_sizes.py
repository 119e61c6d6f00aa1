"""This module compares the number of a DistributedSampler's shards with the number of data-parallel ranks."""

from collections.abc import Iterator

from ddprepro.check.replicas.tensor_parallel_peers import peer_inputs
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import ProcessGroupInitialized, TrainingEpoch


def group_size(epoch: TrainingEpoch) -> int:
    return epoch.ddp.size or len(epoch.ddp.group)


def sampler_size_mismatches(recording: Recording) -> Iterator[tuple[TrainingEpoch, bool]]:
    """Yield each epoch in which the two numbers differ, and whether that is certainly wrong.

    Under tensor or context parallelism, several ranks of a device mesh may correctly read the same data shard. Under
    sequence parallelism, each tensor-parallel peer may read its own.
    """
    world_size = max((event.world_size for event in recording.events_of(ProcessGroupInitialized)), default=0)
    peers_read_own_samples = any(pair.samples_differ for pair in peer_inputs(recording))
    for epoch in recording.events_of(TrainingEpoch):
        is_one_model = epoch.ddp.kind == "dtensor" and group_size(epoch) == world_size
        if epoch.sampler and epoch.sampler.replicas != (1 if is_one_model else group_size(epoch)):
            is_plain_ddp = epoch.ddp.kind == "ddp" and not peers_read_own_samples
            yield epoch, is_plain_ddp or epoch.sampler.replicas > group_size(epoch) == world_size
