"""This module decides whether a model in no DDP or FSDP wrapper was meant to be the same on every rank.

An ensemble, a hyperparameter search and the inner loop of meta-learning all train a different model on each rank.
"""

from ddprepro.check.replicas.divergence_cause import Divergence, step_inputs
from ddprepro.check.replicas.group_by_model import first_job_events, has_wrapper, model_key
from ddprepro.check.replicas.weight_diff import layouts_by_number
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import DdpCreated, FileSaved, ParameterLayout, TrainingEpoch, WeightChecksums


@cached_per_recording
def has_wrapped_model(recording: Recording) -> bool:
    """Return True if the job built a DDP model or trained a model in another wrapper."""
    return any(map(has_wrapper, recording.events_of(WeightChecksums))) or bool(recording.events_of(DdpCreated))


def _checkpoints_by_rank(recording: Recording, layout: ParameterLayout) -> dict[int, set[str]]:
    """Return each rank's checkpoints of a model: the files that hold a tensor of the size of one of its matrices."""
    sizes = {layout.sizes[index] for index in layout.matrices} or {max(layout.sizes)}
    files: dict[int, set[str]] = {}
    for rank, logged in first_job_events(recording, FileSaved):
        if not sizes.isdisjoint(logged.event.sizes):
            files.setdefault(rank, set()).add(logged.event.file)
    return files


def _is_saved_per_rank(recording: Recording, layout: ParameterLayout) -> bool:
    """Return True if several ranks save the model, each to different files."""
    files = _checkpoints_by_rank(recording, layout)
    return len(files) > 1 and len(set(map(frozenset, files.values()))) == len(files)


def _is_saved_as_ensemble(recording: Recording, layout: ParameterLayout) -> bool:
    """Return True if each rank saves its own checkpoint of the unwrapped model, but not of any wrapped model.

    A job that also saves a wrapped model on each rank does so even when the replicas are equal.
    """
    layouts = layouts_by_number(recording)
    wrapped = {weights.layout for weights in recording.events_of(WeightChecksums) if has_wrapper(weights)}
    saves_everything = any(_is_saved_per_rank(recording, layouts[number]) for number in wrapped & layouts.keys())
    return _is_saved_per_rank(recording, layout) and not saves_everything


def _ran_to_the_end(recording: Recording) -> bool:
    return all(node.ending == "exit" for node in recording.nodes)


def _is_inner_loop_copy(recording: Recording, divergence: Divergence) -> bool:
    """Return True if the model is one of several short-lived copies, whose results the job may combine."""
    pair = divergence.pair
    numbers = {number for number, layout in layouts_by_number(recording).items() if layout.sizes == pair.layout.sizes}
    same_shape = [weights for weights in recording.events_of(WeightChecksums) if weights.layout in numbers]
    has_other_copies = any(model_key(weights) != divergence.model for weights in same_shape)
    if pair.layout.is_copy and (has_other_copies or not _ran_to_the_end(recording)):
        return True
    # Look for ranks that exchanged weights, and then restarted from equal weights with a new optimizer from that line.
    restarts: dict[str, list[str]] = {}
    for weights in same_shape:
        if weights.step == 1 and weights.built_at == pair.first.built_at and step_inputs(weights).exchanges:
            restarts.setdefault(model_key(weights), []).append(step_inputs(weights).before)
    return has_other_copies and any(len(starts) > 1 and len(set(starts)) == 1 for starts in restarts.values())


def _looks_data_parallel(recording: Recording, divergence: Divergence) -> bool:
    """Return True if the samplers, initial weights or checkpoints show that the ranks should train one model."""
    epochs = recording.events_of(TrainingEpoch)
    if any(sampler.replicas > 1 for epoch in epochs for sampler in (epoch.sampler, epoch.inner_sampler) if sampler):
        return True
    starts_equal = divergence.last_equal_step > 0 or not divergence.differing_before_step
    has_unsplit_data = any(epoch.is_unsplit for epoch in epochs)
    if _checkpoints_by_rank(recording, divergence.pair.layout):  # The job keeps one rank's model as its result.
        return starts_equal or not has_unsplit_data
    return starts_equal and not has_unsplit_data and _ran_to_the_end(recording)


def _is_partly_averaged(divergence: Divergence, steps: list[list[WeightChecksums]]) -> bool:
    """Return True if a later all_reduce of the weights' size made some of the differing parameters equal again."""
    pair = divergence.pair
    for first, second, *_ in steps:
        checksums_before = step_inputs(first).before, step_inputs(second).before
        is_later = first.step > pair.first.step and first.layout == pair.first.layout
        is_averaged = is_later and "all_reduce" in step_inputs(first).exchanges and all(checksums_before)
        if is_averaged and not set(pair.compare_checksums(*checksums_before)).issuperset(pair.differing_names):
            return True
    return False


def why_divergence_may_be_intended(
    recording: Recording, divergence: Divergence, steps: list[list[WeightChecksums]]
) -> str:
    """Return a clause that says why an unwrapped model may be meant to diverge, or "" if there is no such reason."""
    if _is_inner_loop_copy(recording, divergence):
        return "they are a copy of a model or are averaged later, as in meta-learning or federated learning"
    if _is_saved_as_ensemble(recording, divergence.pair.layout):
        return "each rank saves them to a different file, as in an ensemble"
    if _is_partly_averaged(divergence, steps):
        return "some of them are averaged later and the rest are not, as in federated learning"
    if any("all_reduce" in inputs.exchanges for inputs in divergence.inputs):
        return ""  # The program tries to average them.
    if has_wrapped_model(recording):
        # The wrapped model trains at the same time if gradients were reduced between the first and last checked step.
        is_concurrent = len(steps) == 1 or step_inputs(steps[0][0]).reductions != step_inputs(steps[-1][0]).reductions
        if is_concurrent or _checkpoints_by_rank(recording, divergence.pair.layout):
            return ""
        return "they are trained separately from the wrapped model and are not saved, as in linear probing"
    if not divergence.has_equal_hyperparameters:
        return "the ranks' optimizers have different hyperparameters, as in a hyperparameter search"
    if not _looks_data_parallel(recording, divergence):
        return "nothing shows that the ranks are meant to train the same model"
    return ""
