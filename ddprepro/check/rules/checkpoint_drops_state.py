"""`torch.distributed.checkpoint` loses state without an error in two ways.

A save takes every value that is not a DTensor to be equal on all ranks, and writes it from only one of them. So if the
ranks save their RNG states, or their positions in the data, under one key, every rank gets the same one back. This rule
compares the ranks' values for each key. It leaves out BatchNorm's statistics, keys that end in `rank`, and rounding
errors. A single float or a string, such as the last loss or a host name, gets only advice.

A load fills in the keys of the state dict that it is given, and ignores the other keys of the checkpoint. A new
optimizer's `state_dict()` has no state yet, so none of the saved state is read. This rule does not report a load that
leaves out the whole optimizer, or state that a later load reads.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from ddprepro.check import model_evidence
from ddprepro.check.grouping import group_by
from ddprepro.check.replicas.divergence_search import find_divergences
from ddprepro.check.replicas.group_by_model import first_job_events
from ddprepro.check.replicas.parallelism import uses_pipeline
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import DistributedLoad, DistributedSave, SavedValue
from ddprepro.text import join_with_limit

_ADVICE_FIX = "If each rank needs its own value after a resume, put the rank in the key."
_ARRAYS_FIX = "Save a shard as a DTensor, and not as a plain tensor. Or put the rank in the key."
_STAGES_FIX = "Give the layers of each pipeline stage the names that they have in the whole model."
_PARAM_GROUPS_FIX = (
    "If the ranks optimize different parameters, as pipeline stages do, pass "
    "`StateDictOptions(flatten_optimizer_state_dict=True)`. It saves each parameter's group under the parameter's name."
)
RankValue = tuple[int, SavedValue]


def _differs(first: SavedValue, second: SavedValue) -> bool:
    if first.kind == second.kind == "floats":
        return abs(first.total - second.total) > max(first.tolerance, second.tolerance)
    return first.checksum != second.checksum


def _differing_keys(saves: list[tuple[int, DistributedSave]]) -> dict[str, tuple[RankValue, RankValue]]:
    """Return two ranks' values for each key of one save under which the ranks give different values."""
    by_key: dict[tuple[str, str], list[RankValue]] = defaultdict(list)
    for rank, save in sorted(saves, key=lambda entry: entry[0]):
        for key, value in save.values.items():
            by_key[key, value.shard].append((rank, value))
    differing: dict[str, tuple[RankValue, RankValue]] = {}
    for (key, _), (first, *others) in by_key.items():
        if second := next((other for other in others if _differs(first[1], other[1])), None):
            differing.setdefault(key, (first, second))
    return differing


def _report_save(
    save: DistributedSave, differing: dict[str, tuple[RankValue, RankValue]], is_pipeline: bool
) -> RuleResult:
    kinds = {first[1].kind for first, _ in differing.values()}
    keys = sorted(differing, key=lambda key: ("exact", "floats", "scalar").index(differing[key][0][1].kind))
    (rank, value), (other_rank, other) = differing[keys[0]]
    example = f"{value.text} on rank {rank} and {other.text} on rank {other_rank}"
    example = (
        example
        if value.text and other.text and value.text != other.text
        else f"different on ranks {rank} and {other_rank}"
    )
    evidence = [
        f"Keys whose values differ: {join_with_limit(keys, 4)}",
        f"The value of {keys[0]} is {example}. The checkpoint keeps only one rank's value, and loads it on every rank.",
    ]
    message, location = "The ranks save different values under one key.", location_of(save.position)
    if kinds == {"scalar"}:
        return RuleResult(message, location, evidence, is_advice=True, fix=_ADVICE_FIX)
    if re.search(r"param_groups\.\d+\.params$", keys[0]):
        return RuleResult(message, location, evidence, fix=_PARAM_GROUPS_FIX)
    if "exact" not in kinds:
        return RuleResult(message, location, evidence, fix=_STAGES_FIX if is_pipeline else _ARRAYS_FIX)
    return RuleResult(message, location, evidence, "dcp_one_key_for_all_ranks")


def _find_in_saves(recording: Recording) -> Iterator[RuleResult]:
    saves = [(rank, logged.event) for rank, logged in first_job_events(recording, DistributedSave)]
    results = []
    for one_save in group_by(saves, lambda entry: (entry[1].number, tuple(entry[1].group))):
        differing = _differing_keys(one_save)
        if find_divergences(
            recording
        ):  # Another rule reports the weights, and the optimizer's state follows from them.
            differing = {key: values for key, values in differing.items() if values[0][1].kind != "floats"}
        if differing:
            results.append(_report_save(one_save[0][1], differing, uses_pipeline(recording)))
    for same_line in group_by(sorted(results, key=lambda result: result.is_advice), lambda result: result.location):
        yield same_line[0]


def _find_in_loads(recording: Recording) -> Iterator[RuleResult]:
    loads = [logged.event for _, logged in first_job_events(recording, DistributedLoad)]
    read = {optimizer for load in loads for optimizer in load.read}
    for load in loads:
        for optimizer, names in load.unread.items():
            if optimizer not in read:
                key = f"{optimizer}.state".lstrip(".")
                evidence = [
                    f"The checkpoint has {join_with_limit(names)} under {key}.",
                    "A load reads only the keys of the state dict that it is given, "
                    "and the optimizer's state was empty.",
                ]
                message = "The load reads none of the optimizer's saved state."
                yield RuleResult(message, location_of(load.position), evidence, "dcp_empty_optimizer")
                return


def find(recording: Recording) -> Iterator[RuleResult]:
    yield from _find_in_saves(recording)
    yield from _find_in_loads(recording)


RULE = Rule(
    kind="silent",
    title="A distributed checkpoint loses state",
    checks="distributed checkpoints",
    needs=model_evidence.DISTRIBUTED_CHECKPOINTS,
    cases=("dcp_one_key_for_all_ranks", "dcp_empty_optimizer"),
    example="""\
checkpoint_drops_state at train.py:92
  The ranks save different values under one key.
  Keys whose values differ: rng
  The value of rng is different on ranks 0 and 1. The checkpoint keeps only one rank's value, and
  loads it on every rank.
  Case: dcp_one_key_for_all_ranks
  Fix: ...""",
)
