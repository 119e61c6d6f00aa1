"""The observers that `ddprepro check` adds. They issue no collective, draw no random number and change no tensor."""

from ..callbacks import install_observers
from ..error_topics import Topic
from . import flush_files, non_finite, step_counters, step_limit
from .collectives import (
    autograd_graph,
    collective_hooks,
    ddp_before_2_14,
    flight_recorder_status,
    process_groups,
    timeouts_and_backends,
    user_collectives,
)
from .data import (
    dataloader_epochs,
    dataset_identity,
    loader_batches,
    model_inputs,
    pipeline_batches,
    rng_state,
    sampler_indices,
    tensor_parallel_inputs,
)
from .processes import dataloader_worker_stacks, pickling_errors, shared_tensors
from .training import (
    checked_steps,
    ddp_forward,
    deferred_reads,
    module_origins,
    object_origins,
    pipeline_stages,
    sharding_wrappers,
    trained_models,
    unwrapped_parameters,
)
from .weights import (
    backward_reach,
    buffer_broadcast,
    buffer_updates,
    checkpoint_writes,
    distributed_checkpoints,
    eval_mode,
    fsdp_grad_clipping,
    gradient_sync,
    hyperparameters,
    load_state_dict,
    optimizer_inputs,
    parameter_checksums,
    untrained_parameters,
    unused_parameters,
)


def install() -> None:
    """Install the observers. When several have a callback for one event, they are called in this order."""
    install_observers(
        (timeouts_and_backends, Topic.TIMEOUTS),
        (step_counters, Topic.STEP_COUNTERS),
        (process_groups, Topic.PROCESS_GROUPS),
        (collective_hooks, Topic.COLLECTIVES),
        (user_collectives, Topic.USER_COLLECTIVES),
        (flight_recorder_status, Topic.COLLECTIVE_STATUS),
        (dataloader_worker_stacks, Topic.DATALOADER_WORKERS),
        (object_origins, Topic.OBJECT_CREATION),
        (module_origins, Topic.OBJECT_CREATION),
        (pickling_errors, Topic.PICKLING),
        (shared_tensors, Topic.SHARED_TENSORS),
        (unused_parameters, Topic.UNUSED_PARAMETERS),
        (backward_reach, Topic.UNUSED_PARAMETERS),
        (checkpoint_writes, Topic.CHECKPOINT_WRITES),
        (distributed_checkpoints, Topic.DISTRIBUTED_CHECKPOINTS),
        (pipeline_stages, Topic.PIPELINE_STAGES),
        (unwrapped_parameters, Topic.UNWRAPPED_PARAMETERS),
        (trained_models, Topic.TRAINED_MODELS),
        (sharding_wrappers, Topic.SHARDING_WRAPPERS),
        (fsdp_grad_clipping, Topic.GRADIENT_CLIPPING),
        (ddp_forward, Topic.FORWARD_PASSES),
        (gradient_sync, Topic.GRADIENT_SYNC),
        (hyperparameters, Topic.HYPERPARAMETERS),
        (load_state_dict, Topic.CHECKPOINT_LOADS),
        (optimizer_inputs, Topic.OPTIMIZER_INPUTS),
        (parameter_checksums, Topic.PARAMETERS),
        (untrained_parameters, Topic.UNTRAINED_PARAMETERS),
        (eval_mode, Topic.EVAL_MODE),
        (non_finite, Topic.NON_FINITE_VALUES),
        (ddp_before_2_14, Topic.DDP_COLLECTIVES),
        (autograd_graph, Topic.AUTOGRAD_GRAPH),
        (buffer_broadcast, Topic.BUFFER_BROADCASTS),
        (buffer_updates, Topic.BUFFER_UPDATES),
        (dataset_identity, Topic.DATALOADER_EPOCHS),
        (dataloader_epochs, Topic.DATALOADER_EPOCHS),
        (sampler_indices, Topic.SAMPLER_INDICES),
        (loader_batches, Topic.BATCHES),
        (model_inputs, Topic.MODEL_INPUTS),
        (tensor_parallel_inputs, Topic.TENSOR_PARALLEL_INPUTS),
        (pipeline_batches, Topic.PIPELINE_BATCHES),
        (rng_state, Topic.RNG_STATE),
        (checked_steps, Topic.OPTIMIZER_STEPS),
        (deferred_reads, Topic.OPTIMIZER_STEPS),
        (flush_files, Topic.STEP_LIMIT),
        (step_limit, Topic.STEP_LIMIT),  # It must be last, because its callback never returns from the last step.
    )
