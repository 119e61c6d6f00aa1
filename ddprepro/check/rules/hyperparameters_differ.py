from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import Drift, inputs_of
from ddprepro.check.replicas.divergence_search import Series, drifts, settings_compared
from ddprepro.check.replicas.group_by_model import model_of
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import CLIPPING_FACTOR, Hyperparameter, WeightChecksums
from ddprepro.text import some_of

_CLIP_BY_THE_WHOLE = "Clip the DTensor parameters themselves, or all-reduce the square of the norm before using it."


def _first_difference(series: Series) -> tuple[WeightChecksums, WeightChecksums, list[str]] | None:
    for ours, *others in series:
        for theirs in others:
            is_sharded = ours.ddp.kind == "fsdp" or inputs_of(ours).shares_weights
            here, there = inputs_of(ours).settings, inputs_of(theirs).settings
            keys = [key for key in here if key in there and here[key].values != there[key].values]
            if keys and (ours.checksums != theirs.checksums or is_sharded):
                return ours, theirs, keys
    return None


def _describe(weights: WeightChecksums, key: str) -> str:
    setting = inputs_of(weights).settings[key]
    where = f", set at {setting.set_at.location}" if setting.set_at else ""
    return f"rank {weights.ddp.rank}: {key} = {some_of(setting.values)}{where}"


def _recency(setting: Hyperparameter) -> tuple[int, bool, int]:
    return setting.set_after, setting.by_scheduler, setting.set_at.line if setting.set_at else 0


def _for_a_while(drift: Drift) -> RuleResult:
    rates = [inputs.settings["lr"] for inputs in drift.inputs if "lr" in inputs.settings]
    position = max(rates, key=_recency).set_at if rates else None
    why = "the learning rates agree now, but add up to {:.6g} and {:.6g} over the steps so far"
    evidence = [*drift.measurement, why.format(*(inputs.rates for inputs in drift.inputs))]
    return RuleResult(drift.message, location_of(position or drift.pair.ours.position), evidence, subject=drift.model)


def find(recording: Recording) -> Iterator[RuleResult]:
    by_model = {drift.model: drift for drift in drifts(recording)}
    differences = list(filter(None, map(_first_difference, settings_compared(recording))))
    explained = {model_of(ours) for ours, _, _ in differences}
    for model, parted in by_model.items():
        if model not in explained and not parted.cause and not parted.has_equal_rates:
            yield _for_a_while(parted)
    for ours, theirs, keys in differences:
        evidence = [_describe(weights, key) for key in keys[:3] for weights in (ours, theirs)]
        drift = by_model.get(model_of(ours))
        if drift and drift.pair.ours.step == ours.step:
            evidence += drift.measurement
        earlier, latest = sorted((inputs_of(weights).settings[keys[0]] for weights in (ours, theirs)), key=_recency)
        # Schedulers that stepped alike only pass on a difference from elsewhere.
        is_by_a_scheduler = latest.by_scheduler and latest.set_after > earlier.set_after
        yield RuleResult(
            f"ranks {ours.ddp.rank} and {theirs.ddp.rank} took step {ours.step} with different settings",
            location_of(latest.set_at or ours.position),
            evidence,
            "scheduler_per_rank" if is_by_a_scheduler else None,
            subject=model_of(ours),
            fix=_CLIP_BY_THE_WHOLE if keys[0] == CLIPPING_FACTOR else None,
        )


RULE = Rule(
    id="hyperparameters_differ",
    kind="silent",
    title="The ranks' optimizers have different settings",
    explanation="""\
DDP averages gradients, and leaves each rank to apply them. With another learning rate, momentum or weight decay, a rank
gets other weights, and nothing brings them back. The line is where the value was last set: by a scheduler, by the
optimizer's constructor or `load_state_dict`, or by the program's only assignment to that key. Under FSDP2, the factor
by which the gradients are clipped counts too: it differs if each rank takes the norm of its own shards.""",
    fix="Set it on every rank, from values that all of them have: all-reduce a loss or a count before using it.",
    checks="the optimizers' settings",
    needs=required_evidence.SETTINGS,
    supersedes=("parameters_differ",),
    cases=("scheduler_per_rank",),
    example="""\
hyperparameters_differ at train.py:17
  ranks 0 and 1 took step 3 with different settings
  rank 0: lr = 0.01, set at train.py:17
  rank 1: lr = 0.1, set at train.py:8
  differing: weight, bias
  size: up to 0.041, among weights of up to 0.31
  Case: scheduler_per_rank
  Fix: ...""",
    find=find,
)
