"""Whether a model outside any wrapper was meant to be the same on every rank.

An ensemble, a search over settings and the inner loop of meta-learning all train a different model on each rank.
"""

from ddprepro.check.replicas.divergence_cause import Drift, inputs_of
from ddprepro.check.replicas.group_by_model import model_of, of_the_first_job
from ddprepro.check.replicas.weight_diff import layouts
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import DdpCreated, FileSaved, ParameterLayout, TrainingEpoch, WeightChecksums


@cached_per_recording
def has_a_wrapper(recording: Recording) -> bool:
    return bool(recording.of(DdpCreated)) or any(one.ddp.kind == "fsdp" for one in recording.of(WeightChecksums))


def _files_holding(recording: Recording, layout: ParameterLayout) -> dict[int, set[str]]:
    """Return each rank's checkpoints that have a tensor of the size of one of the model's matrices."""
    sizes = {layout.sizes[place] for place in layout.matrices} or {max(layout.sizes)}
    files: dict[int, set[str]] = {}
    for rank, seen in of_the_first_job(recording, FileSaved):
        if not sizes.isdisjoint(seen.event.sizes):
            files.setdefault(rank, set()).add(seen.event.file)
    return files


def _is_saved_by_each_rank(recording: Recording, layout: ParameterLayout) -> bool:
    files = _files_holding(recording, layout)
    return len(files) > 1 and len({frozenset(own) for own in files.values()}) == len(files)


def _has_own_checkpoints(recording: Recording, layout: ParameterLayout) -> bool:
    """A job that also saves its wrapped model on each rank shows nothing by doing so for the loose one."""
    known = layouts(recording)
    wrapped = {one.layout for one in recording.of(WeightChecksums) if one.ddp.kind != "loose" and one.layout in known}
    saves_everything = any(_is_saved_by_each_rank(recording, known[number]) for number in wrapped)
    return _is_saved_by_each_rank(recording, layout) and not saves_everything


def _has_run_to_its_end(recording: Recording) -> bool:
    return all(node.ending == "exit" for node in recording.nodes)


def _is_an_inner_loop(recording: Recording, drift: Drift) -> bool:
    """Return True for one of several short-lived copies of a model, whose results the job may combine."""
    layout, known = drift.pair.layout, layouts(recording)
    alike = [
        one for one in recording.of(WeightChecksums) if one.layout in known and known[one.layout].sizes == layout.sizes
    ]
    others = [one for one in alike if model_of(one) != drift.model]
    if layout.is_copy and (others or not _has_run_to_its_end(recording)):
        return True
    # The ranks exchanged weights, and then each began again from equal ones with a new optimizer of the same line.
    restarts: dict[str, list[str]] = {}
    for one in alike:
        if one.step == 1 and one.built_at == drift.pair.ours.built_at and inputs_of(one).exchanges:
            restarts.setdefault(model_of(one), []).append(inputs_of(one).before)
    return bool(others) and any(len(starts) > 1 and len(set(starts)) == 1 for starts in restarts.values())


def _shows_data_parallelism(recording: Recording, drift: Drift) -> bool:
    passes = recording.of(TrainingEpoch)
    if any(sampler.replicas > 1 for one in passes for sampler in (one.sampler, one.inner_sampler) if sampler):
        return True
    starts_equal = drift.last_equal > 0 or not drift.before
    has_unsplit_data = any(one.is_unsplit for one in passes)
    if _files_holding(recording, drift.pair.layout):  # the job keeps one rank's model as its result
        return starts_equal or not has_unsplit_data
    return starts_equal and not has_unsplit_data and _has_run_to_its_end(recording)


def _is_partly_averaged(drift: Drift, series: list[list[WeightChecksums]]) -> bool:
    """Return True if a later collective of the weights' size made some of the differing parameters equal again."""
    for ours, theirs, *_ in series:
        inputs = inputs_of(ours), inputs_of(theirs)
        is_later = ours.step > drift.pair.ours.step and ours.layout == drift.pair.ours.layout
        if is_later and "all_reduce" in inputs[0].exchanges and all(one.before for one in inputs):
            still_differing = drift.pair.differing_in(*(one.before for one in inputs))
            if not set(still_differing).issuperset(drift.pair.differing):
                return True
    return False


def _trains_with_the_wrapped_model(series: list[list[WeightChecksums]]) -> bool:
    """Return False if no backward pass reduced any gradient between its first sampled step and its last."""
    return len(series) == 1 or inputs_of(series[0][0]).reductions != inputs_of(series[-1][0]).reductions


def why_it_may_be_meant(recording: Recording, drift: Drift, series: list[list[WeightChecksums]]) -> str:
    """Return the reason to doubt that a loose model's drift is a fault, or an empty string if there is none."""
    if _is_an_inner_loop(recording, drift):
        return "they are a copy of a model or are averaged later, as in meta-learning or federated learning"
    if _has_own_checkpoints(recording, drift.pair.layout):
        return "each rank saves its own to another file, as in an ensemble"
    if _is_partly_averaged(drift, series):
        return "some of them are averaged later and the rest are not, as in federated learning"
    if any("all_reduce" in one.exchanges for one in drift.inputs):
        return ""  # the program tries to average them
    if has_a_wrapper(recording):
        is_kept = _trains_with_the_wrapped_model(series) or _files_holding(recording, drift.pair.layout)
        return "" if is_kept else "they train apart from the wrapped model and are not saved, as a linear probe does"
    if not drift.has_equal_settings:
        return "the ranks' optimizers have different settings, as in a search over them"
    if not _shows_data_parallelism(recording, drift):
        return "nothing shows that the ranks are meant to share one model"
    return ""
