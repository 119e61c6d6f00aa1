"""What each rank trained on, from its loaders or from its model's inputs, grouped with its peers'."""

from collections import defaultdict

from ddprepro.check.data.shard_overlap import Shard, ShardComparison
from ddprepro.check.replicas.divergence_search import is_data_parallel
from ddprepro.check.replicas.group_by_model import model_of, of_the_first_job
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import Batches, ModelInputs, Samples, TrainingEpoch

_A_SLICE = 0.55  # of a loader's values, at most, reach the model


@cached_per_recording
def loaded_shards(recording: Recording) -> list[Shard]:
    shards: dict[tuple[int, int], Shard] = {}
    for rank, seen in of_the_first_job(recording, TrainingEpoch):
        shards.setdefault((rank, seen.event.number), Shard(rank, seen.event.position, seen.event))
    for rank, samples in of_the_first_job(recording, Samples):
        if (rank, 0) in shards:
            shards[rank, 0].batches.append(samples.event.fingerprints)
    for rank, batches in of_the_first_job(recording, Batches):
        if shard := shards.get((rank, batches.event.number)):
            shard.batches += batches.event.fingerprints
            shard.entry_batches += batches.event.entries
            shard.index_batches += batches.event.indices
            shard.is_whole, shard.is_scrambled = batches.event.is_last, batches.event.is_scrambled
    return list(shards.values())


@cached_per_recording
def passes_compared(recording: Recording) -> list[ShardComparison]:
    """Earliest first. Only the first few have samples."""
    groups: dict[tuple[int, str], list[Shard]] = defaultdict(list)
    for shard in sorted(loaded_shards(recording), key=lambda shard: shard.rank):
        if shard.training and is_data_parallel(recording, shard.training):
            groups[shard.training.number, model_of(shard.training)].append(shard)
    return [ShardComparison(groups[key]) for key in sorted(groups) if len(groups[key]) > 1]


def _inputs_compared(recording: Recording) -> list[ShardComparison]:
    groups: dict[str, dict[int, Shard]] = defaultdict(dict)
    for rank, seen in of_the_first_job(recording, ModelInputs):
        shard = groups[model_of(seen.event)].setdefault(rank, Shard(rank, seen.event.position))
        shard.batches += seen.event.steps
        shard.share = seen.event.share or shard.share
    return [ShardComparison([by_rank[rank] for rank in sorted(by_rank)]) for by_rank in groups.values()]


@cached_per_recording
def comparisons(recording: Recording) -> list[ShardComparison]:
    """The loaders' batches, unless the models' inputs show that each rank takes its own slice of them."""
    loaded = [one for one in passes_compared(recording) if one.is_telling]
    forwarded = [one for one in _inputs_compared(recording) if len(one.shards) > 1]
    is_sliced = any((one.shards[0].share or 1) <= _A_SLICE and not one.in_step for one in forwarded)
    if loaded and not (is_sliced and loaded[0].in_step):
        return loaded
    return [one for one in forwarded if one.is_telling]
