"""DDP averages the gradients, but each rank applies them with its own optimizer.

A rank with a different learning rate, momentum or weight decay gets different weights, and nothing makes them equal
again. The finding points to the line that last set the value: a scheduler, the optimizer's constructor,
`load_state_dict`, or the program's only assignment to that key.

Under FSDP2, this rule also compares the factor by which the gradients are clipped. That factor differs if each rank
computes the norm of only its own FSDP shards.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.grouping import outside_majority
from ddprepro.check.replicas.divergence_cause import Divergence, step_inputs
from ddprepro.check.replicas.divergence_search import CheckedSteps, find_divergences, hyperparameter_comparisons
from ddprepro.check.replicas.group_by_model import model_key
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import CLIPPING_FACTOR, Hyperparameter, WeightChecksums
from ddprepro.text import join_with_limit

_CLIPPING_FIX = "Clip the DTensor parameters themselves, or all-reduce the squared norm before you use it."


def _first_difference(steps: CheckedSteps) -> tuple[WeightChecksums, WeightChecksums, list[str], list[int]] | None:
    """Find the first step where different hyperparameters had an effect.

    Return two ranks' records of that step, the names of the hyperparameters, and the ranks that differ from most ranks.
    """
    for first, *others in steps:
        is_sharded = first.ddp.kind not in ("ddp", "loose") or step_inputs(first).shares_weights
        for second in others:
            left, right = step_inputs(first).settings, step_inputs(second).settings
            names = [name for name in left if name in right and left[name].values != right[name].values]
            if names and (first.checksums != second.checksums or is_sharded):
                settings = {
                    weights.ddp.rank: step_inputs(weights).settings.get(names[0]) for weights in (first, *others)
                }
                values = ((rank, tuple(setting.values)) for rank, setting in settings.items() if setting)
                return first, second, names, outside_majority(values)
    return None


def _describe_value(weights: WeightChecksums, name: str) -> str:
    hyperparameter = step_inputs(weights).settings[name]
    label = "gradient clipping factor" if name == CLIPPING_FACTOR else name
    where = f", set at {hyperparameter.set_at.location}" if hyperparameter.set_at else ""
    return f"Rank {weights.ddp.rank}: {label} = {join_with_limit(hyperparameter.values)}{where}"


def _time_set(value: Hyperparameter) -> tuple[int, bool, int]:
    """Return a sort key that puts the most recently set value last."""
    return value.set_after, value.by_scheduler, value.set_at.line if value.set_at else 0


def _report_earlier_difference(divergence: Divergence) -> RuleResult:
    """Report learning rates that differed only in steps that were not checked."""
    rates = [inputs.settings["lr"] for inputs in divergence.inputs if "lr" in inputs.settings]
    position = max(rates, key=_time_set).set_at if rates else None
    sums = " and ".join(f"{inputs.rates:.6g}" for inputs in divergence.inputs)
    reason = f"The two ranks' learning rates are equal now, but their sums over all steps so far are {sums}."
    return divergence.as_result(position or divergence.pair.first.position, reason)


def find(recording: Recording) -> Iterator[RuleResult]:
    divergences = {divergence.model: divergence for divergence in find_divergences(recording)}
    differences = list(filter(None, map(_first_difference, hyperparameter_comparisons(recording))))
    explained_models = {model_key(first) for first, *_ in differences}
    for model, divergence in divergences.items():
        if model not in explained_models and not divergence.cause and not divergence.has_equal_lr_history:
            yield _report_earlier_difference(divergence)
    for first, second, names, outlying in differences:
        model = model_key(first)
        evidence = [_describe_value(weights, name) for name in names[:3] for weights in (first, second)]
        if model in divergences and divergences[model].pair.first.step == first.step:
            evidence += divergences[model].describe()
        earlier, later = sorted((step_inputs(weights).settings[names[0]] for weights in (first, second)), key=_time_set)
        # If both schedulers stepped at the same time, they only passed on a difference that has another cause.
        is_caused_by_scheduler = later.by_scheduler and later.set_after > earlier.set_after
        message = f"Ranks {first.ddp.rank} and {second.ddp.rank} took step {first.step} with different hyperparameters."
        case = "scheduler_per_rank" if is_caused_by_scheduler else None
        fix = _CLIPPING_FIX if names[0] == CLIPPING_FACTOR else None
        location = location_of(later.set_at or first.position)
        yield RuleResult(message, location, evidence, case, subject=model, fix=fix, suspect_ranks=outlying)


RULE = Rule(
    kind="silent",
    title="The ranks' optimizers have different hyperparameters",
    fix="Set the same value on every rank. If it depends on a loss or a count, all-reduce that number first.",
    checks="optimizer hyperparameters",
    needs=required_evidence.HYPERPARAMETERS,
    supersedes=("parameters_differ",),
    cases=("scheduler_per_rank",),
    example="""\
hyperparameters_differ at train.py:17
  Ranks 0 and 1 took step 3 with different hyperparameters.
  Rank 0: lr = 0.01, set at train.py:17
  Rank 1: lr = 0.1, set at train.py:8
  Parameters that differ: weight, bias
  They differ by up to 0.044, and their largest absolute value is 0.37.
  Case: scheduler_per_rank
  Fix: ...""",
)
