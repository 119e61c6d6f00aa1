"""This module tells which kinds of parallelism a job uses."""

from ddprepro.check.replicas.weight_diff import layouts_by_number
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import ModelEvent, PipelineStageCreated, TensorParallelismUsed

_WRAPPER_NAMES = {"ddp": "DDP", "fsdp": "FSDP2", "fsdp1": "FSDP1", "deepspeed": "DeepSpeed"}


@cached_per_recording
def model_kinds(recording: Recording) -> set[str]:
    return {event.ddp.kind for event in recording.events_of(ModelEvent)}


def uses_tensor_parallelism(recording: Recording) -> bool:
    has_peers = any(layout.is_undeclared for layout in layouts_by_number(recording).values())
    has_only_dtensors = model_kinds(recording) & {"dtensor", "fsdp"} == {"dtensor"}  # FSDP2 makes DTensors too.
    return has_only_dtensors or has_peers or bool(recording.events_of(TensorParallelismUsed))


def uses_pipeline(recording: Recording) -> bool:
    return any(len(stage.group) > 1 for stage in recording.events_of(PipelineStageCreated))


def describe_parallelism(recording: Recording) -> str:
    """Return words such as "FSDP2 and tensor parallelism", or "" if the job was seen to use none of them."""
    names = [name for kind, name in _WRAPPER_NAMES.items() if kind in model_kinds(recording)]
    names += ["tensor parallelism"] * uses_tensor_parallelism(recording)
    names += ["pipeline parallelism"] * uses_pipeline(recording)
    return " and ".join(names)
