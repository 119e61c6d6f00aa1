"""Some parameters differ between the ranks because no DDP or FSDP wrapper averages their gradients.

They may belong to a separate head, to a loss module, or to a model that was never wrapped. They may also have been
unfrozen, added or replaced after DDP was built.

Some jobs train a different model on each rank on purpose. So if the job has no wrapper at all, this is a finding only
when there is evidence that the ranks should train one model:

- the job uses a `DistributedSampler`;
- it all-reduces a tensor of the parameters' size;
- it saves a single checkpoint of the model; or
- it starts from equal weights and runs to its end, and no DataLoader gives all the data to each rank.

It is only advice if each rank saves its own checkpoint, if the ranks use different hyperparameters, if only some of the
parameters are averaged, or if the model is a short-lived copy. In a job that also has a wrapped model, it is advice if
the unwrapped model is trained at another time and is never saved. It is also advice for a plain parameter that differs
between tensor-parallel peers, which the program may have split by hand. To silence the advice, pass
`--ignore parameters_outside_ddp`.
"""

from collections.abc import Iterator
from dataclasses import replace

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import Divergence
from ddprepro.check.replicas.divergence_search import find_divergences, replica_histories
from ddprepro.check.replicas.unwrapped_models import has_wrapped_model
from ddprepro.check.replicas.weight_diff import parameter_names
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.text import join_with_limit

_ADVICE_FIX = (
    "If each rank is meant to train its own model, pass `--ignore parameters_outside_ddp`. "
    "If not, wrap the model in `DistributedDataParallel`."
)
_TENSOR_PARALLEL_FIX = (
    "If the peers should share these parameters, add their layer to the tensor-parallel plan, for example with "
    "`SequenceParallel()`, or all-reduce their gradients between the peers."
)


def _describe_optimizer(divergence: Divergence) -> str:
    built_at = divergence.pair.first.built_at
    optimizer = f"The optimizer built at {built_at.location}" if built_at else "An optimizer"
    return f"Their gradients differ too. {optimizer} trains them"


def _report_with_wrapper(divergence: Divergence) -> RuleResult:
    """Report parameters that are not averaged, in a job that has a DDP or FSDP model."""
    weights = divergence.pair.first
    if not divergence.is_unwrapped:
        where = f"at {weights.built_at.location}" if weights.built_at else "by a library"
        reason = f"They were frozen or absent when DDP was built {where}, so DDP never averages their gradients."
        return divergence.as_result(weights.position, reason, case="late_parameters")
    created_at = dict(zip(parameter_names(divergence.pair.layout), divergence.pair.layout.made_at, strict=False))
    position = created_at.get(divergence.differing_gradients[0]) or weights.built_at
    reason = f"{_describe_optimizer(divergence)}, but they are in no DDP or FSDP wrapper."
    return divergence.as_result(position, reason, case="unwrapped_parameters")


def _report_without_wrapper(divergence: Divergence, *others: Divergence) -> RuleResult:
    """Report a job that wraps no model. This one cause explains the divergence of every model, so it has no subject."""
    built_at = divergence.pair.first.built_at
    reasons = [f"{_describe_optimizer(divergence)}, but the job built no DistributedDataParallel."]
    if any("all_reduce" in inputs.exchanges for inputs in divergence.inputs):
        reasons.append("The program all-reduces a tensor of their size, but the step did not use the result.")
    locations = {location_of(other.pair.first.built_at) for other in others} - {location_of(built_at)}
    if other_locations := sorted(filter(None, locations)):
        reasons.append(f"The same is true of the optimizers built at {join_with_limit(other_locations)}.")
    return replace(divergence.as_result(built_at, *reasons), subject=None)


def _advise_on_tensor_parallel_peers(divergence: Divergence, doubt: str) -> RuleResult:
    reason = (
        "The two ranks are tensor-parallel peers. These parameters are not DTensors on that mesh, so nothing reduces "
        f"their gradients between the peers. This may be intended, because {doubt}."
    )
    result = divergence.as_result(divergence.pair.first.position, reason, fix=_TENSOR_PARALLEL_FIX)
    return replace(result, subject=None, is_advice=True)


def find(recording: Recording) -> Iterator[RuleResult]:
    divergences = [divergence for divergence in find_divergences(recording) if divergence.cause == "outside_ddp"]
    if has_wrapped_model(recording):
        yield from map(_report_with_wrapper, divergences)
    elif divergences:
        yield _report_without_wrapper(*divergences)
    for history in replica_histories(recording):
        if history.divergence and history.advice_reason and history.divergence.cause != "start":
            if history.divergence.pair.layout.is_undeclared:
                yield _advise_on_tensor_parallel_peers(history.divergence, history.advice_reason)
                return
            reason = f"They are in no DDP or FSDP wrapper. This may be intended, because {history.advice_reason}."
            result = history.divergence.as_result(history.divergence.pair.first.built_at, reason, fix=_ADVICE_FIX)
            yield replace(result, subject=None, is_advice=True)
            return


RULE = Rule(
    kind="silent",
    title="An optimizer trains parameters whose gradients DDP does not average",
    fix="Wrap the model in `DistributedDataParallel` on every code path, or average its gradients before each step.",
    checks="parameters across ranks",
    needs=required_evidence.REPLICAS,
    supersedes=("parameters_differ", "gradients_not_averaged", "hyperparameters_differ"),
    cases=("late_parameters", "unwrapped_parameters"),
    example="""\
parameters_outside_ddp at train.py:42
  The parameters of ranks 0 and 1 differ after step 4.
  Parameters that differ: 0.weight, 0.bias
  They differ by up to 0.044, and their largest absolute value is 0.48.
  They were frozen or absent when DDP was built at train.py:48, so DDP never averages their
  gradients.
  Case: late_parameters
  Fix: ...""",
)
