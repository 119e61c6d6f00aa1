"""This module says why some parameters were not compared between the ranks."""

from collections.abc import Iterator

from ddprepro.check.replicas.divergence_search import count_compared_steps, replica_histories
from ddprepro.check.replicas.parallelism import uses_pipeline
from ddprepro.check.replicas.weight_diff import layouts_by_number
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import WeightChecksums

_WITHOUT_REPLICAS = {  # by the kind of model
    "ddp": "DDP's process group has one rank",
    "fsdp": "no two ranks hold the same FSDP2 shard",
    "fsdp1": "no two ranks hold the same FSDP1 shard",
    "dtensor": "no two ranks hold the same shard of a DTensor",
    "deepspeed": "ddprepro does not know which ranks DeepSpeed keeps equal",
}


def _reasons_in_wrappers(recording: Recording) -> Iterator[str]:
    layouts = layouts_by_number(recording)
    for weights in recording.events_of(WeightChecksums):
        model, layout = weights.ddp, layouts.get(weights.layout)
        if layout and model.kind == "fsdp" and layout.may_differ and layout.is_broadcast:
            yield "this recording does not say which ranks hold the same FSDP2 shard"
        elif layout and model.kind in _WITHOUT_REPLICAS and (len(layout.replicas) or model.size) == 1:
            yield _WITHOUT_REPLICAS[model.kind]


def why_parameters_not_compared(recording: Recording) -> Iterator[str]:
    """Yield a sentence for each reason. A shard without replicas is no limitation if other replicas were compared."""
    has_compared = bool(count_compared_steps(recording))
    reasons = [history.skip_reason for history in replica_histories(recording) if history.skip_reason]
    compared = {history.steps[0][0].ddp.kind for history in replica_histories(recording)}
    sharded = {reason for kind, reason in _WITHOUT_REPLICAS.items() if kind in compared}
    reasons += [reason for reason in dict.fromkeys(_reasons_in_wrappers(recording)) if reason not in sharded]
    is_pipeline = uses_pipeline(recording)
    if is_pipeline and not (has_compared or reasons):
        reasons.append("no two ranks were seen to train the same pipeline stage")
    subject = "Some parameters" if has_compared else "Parameters"
    yield from (f"{subject} were not compared, because {reason}." for reason in reasons)
    if is_pipeline and has_compared:
        yield "Parameters of different pipeline stages, such as the two copies of a tied embedding, were not compared."
