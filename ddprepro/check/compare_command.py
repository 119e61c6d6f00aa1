"""Builds the `compare` command that judges what `check` cannot: the loss, and the scale of the gradients."""

import shlex

from ddprepro.check.replicas.parallelism import model_kinds, uses_pipeline, uses_tensor_parallelism
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import OptimizerStepped, ProcessGroupInitialized


def compare_command(recording: Recording) -> str | None:
    """Return None unless several ranks trained on one node. `compare` cannot match DeepSpeed's flat parameters.

    A model-parallel job can seldom run on one rank, so its command has a place for the user's own reference.
    """
    starts = recording.events_of(ProcessGroupInitialized)
    world_size = max((event.world_size for event in starts), default=0)
    is_on_one_node = len(recording.nodes) == 1 and len({event.rank for event in starts}) == world_size
    has_trained = world_size > 1 and recording.events_of(OptimizerStepped)
    if not (has_trained and is_on_one_node and recording.nodes[0].command) or "deepspeed" in model_kinds(recording):
        return None
    is_model_parallel = uses_tensor_parallelism(recording) or uses_pipeline(recording)
    reference = "--against 'COMMAND WITHOUT MODEL PARALLELISM' " if is_model_parallel else ""
    return f"ddprepro compare {reference}-- {shlex.join(recording.nodes[0].command)}"
