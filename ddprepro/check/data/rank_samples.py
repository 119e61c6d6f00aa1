"""This module collects the samples that each rank trained on, and groups the ranks that train the same model.

The samples come from the rank's DataLoaders, or else from the inputs of the model's forward passes.
"""

from collections import defaultdict

from ddprepro.check.data.shard_comparison import DataShard, ShardComparison
from ddprepro.check.replicas.divergence_search import is_data_parallel
from ddprepro.check.replicas.group_by_model import first_job_events, model_key
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import Batches, ModelInputs, Samples, TrainingEpoch

_MAX_SLICE_FRACTION = 0.55  # If no more of a DataLoader's values reach the model, the rank slices each batch.


@cached_per_recording
def dataloader_shards(recording: Recording) -> list[DataShard]:
    """Return one data shard for each training epoch of each rank."""
    shards: dict[tuple[int, int], DataShard] = {}
    for rank, epoch in first_job_events(recording, TrainingEpoch):
        shards.setdefault((rank, epoch.event.number), DataShard(rank, epoch.event.position, epoch.event))
    for rank, samples in first_job_events(recording, Samples):  # Old recordings have these in place of Batches.
        if (rank, 0) in shards:
            shards[rank, 0].batches.append(samples.event.fingerprints)
    for rank, batches in first_job_events(recording, Batches):
        if shard := shards.get((rank, batches.event.number)):
            shard.batches += batches.event.fingerprints
            shard.entry_batches += batches.event.entries
            shard.index_batches += batches.event.indices
            shard.is_complete = batches.event.is_last
            shard.is_shuffled = batches.event.is_scrambled
    return list(shards.values())


@cached_per_recording
def epoch_comparisons(recording: Recording) -> list[ShardComparison]:
    """Return a comparison for each training epoch of each model, earliest first. Only the first few have samples."""
    groups: dict[tuple[int, str], list[DataShard]] = defaultdict(list)
    for shard in sorted(dataloader_shards(recording), key=lambda shard: shard.rank):
        if shard.epoch and is_data_parallel(recording, shard.epoch):
            groups[shard.epoch.number, model_key(shard.epoch)].append(shard)
    return [ShardComparison(groups[key]) for key in sorted(groups) if len(groups[key]) > 1]


def _model_input_comparisons(recording: Recording) -> list[ShardComparison]:
    groups: dict[str, dict[int, DataShard]] = defaultdict(dict)
    for rank, inputs in first_job_events(recording, ModelInputs):
        shard = groups[model_key(inputs.event)].setdefault(rank, DataShard(rank, inputs.event.position))
        shard.batches += inputs.event.steps
        shard.used_fraction = inputs.event.share or shard.used_fraction
    return [ShardComparison([group[rank] for rank in sorted(group)]) for group in groups.values() if len(group) > 1]


@cached_per_recording
def shard_comparisons(recording: Recording) -> list[ShardComparison]:
    """Return the comparisons that best show what the ranks trained on.

    These are the comparisons of the DataLoaders' batches. The models' inputs are compared instead if there are too
    few such batches, or if the ranks load the same batches and each takes its own slice of them.
    """
    of_loaders = [comparison for comparison in epoch_comparisons(recording) if comparison.has_enough_samples]
    of_inputs = _model_input_comparisons(recording)
    is_sliced = any(
        (comparison.shards[0].used_fraction or 1) <= _MAX_SLICE_FRACTION and not comparison.identical_pair
        for comparison in of_inputs
    )
    if of_loaders and not (is_sliced and of_loaders[0].identical_pair):
        return of_loaders
    return [comparison for comparison in of_inputs if comparison.has_enough_samples]
