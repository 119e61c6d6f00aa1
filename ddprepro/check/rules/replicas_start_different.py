"""Ranks that must hold the same values of a parameter had different values before the first step.

DDP broadcasts rank 0's weights when it is built. FSDP2 does not: each rank keeps its shard of the weights that it has
created itself. Under HSDP, the ranks along the replicated mesh dimension then apply the same gradients to different
weights, and stay different. The same happens in DDP with `init_sync=False`, and to a layer that a tensor-parallel plan
leaves out.

The finding points to a `load_state_dict` call that only one of the ranks made, or to the `torch.manual_seed` call if
the ranks had different seeds. Otherwise it points to the line that creates the parameters.

A parameter that is not a DTensor on the tensor-parallel mesh may be a shard that the program has split by hand. So it
gets only advice, unless the difference reaches a tensor that is declared as `Replicate()`.
"""

from collections.abc import Iterator
from dataclasses import replace

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import Divergence
from ddprepro.check.replicas.divergence_search import replica_histories
from ddprepro.check.replicas.group_by_model import first_job_events
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import ModuleOrigin, ModuleOrigins, WeightChecksums
from ddprepro.text import join_with_limit

_WHY_NOT_EQUAL = {  # by the kind of model
    "ddp": "DDP did not broadcast them, because it was built with init_sync=False.",
    "fsdp": "The mesh makes these ranks replicas of each other, but FSDP2 does not broadcast the first weights.",
    "fsdp1": "FSDP1 makes these ranks replicas of each other. It broadcasts weights only with sync_module_states=True.",
}
_LOAD_FIX = "Load the checkpoint on every rank, or use `set_model_state_dict` with `broadcast_from_rank0=True`."
_ADVICE_FIX = (
    "If these parameters are shards, pass `--ignore replicas_start_different`. "
    "If the peers should share them, build them with the same seed on every rank."
)


def _origin(recording: Recording, weights: WeightChecksums, parameter: str) -> ModuleOrigin | None:
    """Return where one rank created the module that holds a parameter."""
    events = (logged.event for rank, logged in first_job_events(recording, ModuleOrigins) if rank == weights.ddp.rank)
    origins = [origin for event in events if event.ddp == weights.ddp for origin in event.origins]
    exact = (origin for origin in origins if parameter.rpartition(".")[0] in origin.names)
    return next(exact, origins[0] if len(origins) == 1 else None)  # FSDP1 joins the parameters of several modules.


def _why_not_equal(divergence: Divergence) -> str:
    if divergence.pair.layout.is_undeclared:
        return (
            "The ranks are tensor-parallel peers. These parameters are not DTensors on their mesh, "
            "so nothing broadcasts them."
        )
    return _WHY_NOT_EQUAL.get(
        divergence.pair.first.ddp.kind, "Their placement is Replicate(), which does not make them equal."
    )


def _report(recording: Recording, divergence: Divergence) -> RuleResult:
    pair, names = divergence.pair, divergence.differing_before_step
    ranks = pair.first.ddp.rank, pair.second.ddp.rank
    evidence = [f"Parameters that differ: {join_with_limit(names)}", _why_not_equal(divergence)]
    first, second = (_origin(recording, weights, names[0]) for weights in (pair.first, pair.second))
    position, case = (first and first.created_at) or pair.first.built_at, None
    fix = None
    if first and second and bool(first.loaded_at) != bool(second.loaded_at):
        evidence.append(
            f"Of these two ranks, only rank {ranks[0] if first.loaded_at else ranks[1]} called load_state_dict."
        )
        position, fix = first.loaded_at or second.loaded_at, _LOAD_FIX
    elif first and second and first.seed != second.seed:
        where = f" at {first.created_at.location}" if first.created_at else ""
        if first.seeded_at or second.seeded_at:
            seeds = f"with the seed {first.seed} on rank {ranks[0]}, and {second.seed} on rank {ranks[1]}"
            evidence.append(f"They were created{where} {seeds}.")
        else:
            evidence.append(f"They were created{where} before any call of torch.manual_seed, so with random seeds.")
        position = first.seeded_at or second.seeded_at or position
        case = "hsdp_unsynced_init" if pair.first.ddp.kind == "fsdp" and not pair.layout.is_undeclared else None
    message = f"The parameters of ranks {ranks[0]} and {ranks[1]} differ before the first step."
    return RuleResult(message, location_of(position), evidence, case, fix=fix, suspect_ranks=divergence.outlying_ranks)


def find(recording: Recording) -> Iterator[RuleResult]:
    histories = sorted(replica_histories(recording), key=lambda history: bool(history.advice_reason))
    for history in histories:
        if history.divergence and history.divergence.cause == "start":
            result = _report(recording, history.divergence)
            if history.advice_reason:
                doubt = f"This may be intended, because {history.advice_reason}."
                result = replace(result, evidence=[*result.evidence, doubt], is_advice=True, fix=_ADVICE_FIX)
            yield result
            return


RULE = Rule(
    kind="silent",
    title="The replicas of a parameter start with different values",
    fix="Build the model with the same seed on every rank, or broadcast one rank's weights before the first step.",
    checks="parameters across ranks",
    needs=required_evidence.REPLICAS,
    supersedes=("parameters_differ",),
    cases=("hsdp_unsynced_init",),
    example="""\
replicas_start_different at train.py:26
  The parameters of ranks 0 and 1 differ before the first step.
  Parameters that differ: 0.weight, 0.bias, 1.weight, 1.bias, 3.weight, 3.bias and 2 more
  The mesh makes these ranks replicas of each other, but FSDP2 does not broadcast the first weights.
  They were created at train.py:27 with the seed 0 on rank 0, and 1 on rank 1.
  Case: hsdp_unsynced_init
  Fix: ...""",
)
