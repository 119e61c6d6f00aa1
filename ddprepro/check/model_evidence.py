"""The evidence for rules about model parallelism, distributed checkpoints and the model's own modules.

Some of it applies only to jobs that use a feature. Other jobs' reports do not list those checks.
"""

from collections.abc import Iterator

from ddprepro.check.data.pipeline_samples import stage_batches
from ddprepro.check.data.sampler_sizes import sampler_size_mismatches
from ddprepro.check.replicas.parallelism import uses_pipeline, uses_tensor_parallelism
from ddprepro.check.replicas.tensor_parallel_peers import peer_inputs
from ddprepro.check.required_evidence import CHECKED_STEP, OPTIMIZER_STEP, PROBE, SAMPLER, RequiredEvidence
from ddprepro.evidence.recording import Recording
from ddprepro.probe import protocol
from ddprepro.probe.error_topics import Topic


def _inputs_not_compared(recording: Recording) -> Iterator[str]:
    pairs = peer_inputs(recording)
    if uses_tensor_parallelism(recording) and not any(
        pair.samples_are_equal or pair.replicated_tensors_differ for pair in pairs
    ):
        if any(pair.samples_differ for pair in pairs):
            yield "The tensor-parallel peers' inputs differ. That may be correct, as they are not declared Replicate()."
        else:
            yield "No input of a DTensor layer was recorded on two ranks. Inputs are not recorded in compiled code."
    if uses_pipeline(recording) and not stage_batches(recording):
        yield (
            "The pipeline's inputs and targets were not compared. That needs a first and a last stage on different "
            "ranks, which each load whole samples from a DataLoader and do not send them to each other."
        )


def _why_sampler_size_is_unknown(recording: Recording) -> str | None:
    if all(is_wrong for _, is_wrong in sampler_size_mismatches(recording)):
        return None
    return (
        "The sampler's num_replicas is not the number of data-parallel ranks, but model parallelism may explain that."
    )


def _observes_modules(recording: Recording) -> bool:
    return any(event.observes_modules for event in recording.events_of(protocol.OptimizerStepped))


def _why_no_checkpoint_values(recording: Recording) -> str | None:
    has_values = any(save.values for save in recording.events_of(protocol.DistributedSave))
    if has_values or recording.events_of(protocol.DistributedLoad):
        return None
    return "No value of a distributed checkpoint was recorded."


MODEL_PARALLEL_INPUTS = RequiredEvidence(
    "tensor parallelism with DTensor, or a schedule of `torch.distributed.pipelining`",
    OPTIMIZER_STEP,
    lambda recording: next(_inputs_not_compared(recording), None),
    topics=(Topic.TENSOR_PARALLEL_INPUTS, Topic.PIPELINE_BATCHES),
    applies=lambda recording: uses_tensor_parallelism(recording) or uses_pipeline(recording),
)
SAMPLER_SIZE = RequiredEvidence(SAMPLER.description, SAMPLER, _why_sampler_size_is_unknown)
DISTRIBUTED_CHECKPOINTS = RequiredEvidence(
    "one of the first 4 saves of `torch.distributed.checkpoint`, or a load",
    PROBE,
    _why_no_checkpoint_values,
    topics=(Topic.DISTRIBUTED_CHECKPOINTS,),
    applies=lambda recording: any(map(recording.events_of, (protocol.DistributedSave, protocol.DistributedLoad))),
)
OPTIMIZER_PARAMETERS = RequiredEvidence(
    "the gradients after two optimizer steps, of a wrapped model or of a module in one of the program's variables",
    OPTIMIZER_STEP,
    topics=(Topic.UNTRAINED_PARAMETERS,),
    applies=_observes_modules,
)
MODULE_MODES = RequiredEvidence(
    "a call of `eval()`, and a checked step after it",
    CHECKED_STEP,
    topics=(Topic.EVAL_MODE,),
    applies=_observes_modules,
)
