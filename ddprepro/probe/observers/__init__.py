"""What `ddprepro check` watches besides. These only read: no collective, no random number, no change to a tensor."""

from . import non_finite, step_counters, step_limit
from .collectives import ddp_before_2_14
from .collectives import flight_recorder_status
from .collectives import collective_hooks
from .collectives import process_groups
from .collectives import timeouts_and_backends
from .data import dataloader_epochs, loader_batches, model_inputs, rng_state, sampler_indices
from .processes import dataloader_worker_stacks, pickling_errors, shared_tensors
from .training import ddp_forward
from .training import object_origins
from .training import checked_steps
from .training import trained_models
from .training import unwrapped_parameters
from .weights import (
    buffer_broadcast,
    buffer_updates,
    checkpoint_writes,
    fsdp_grad_clipping,
    gradient_sync,
    hyperparameters,
    load_state_dict,
    parameter_checksums,
    unused_parameters,
)

_OF_CALLS = (
    timeouts_and_backends,
    step_counters,
    process_groups,
    collective_hooks,
    ddp_before_2_14,
    flight_recorder_status,
    dataloader_worker_stacks,
)
_OF_PROCESSES = (object_origins, pickling_errors, shared_tensors, unused_parameters, checkpoint_writes)
_OF_WEIGHTS = (
    unwrapped_parameters,
    trained_models,
    fsdp_grad_clipping,
    ddp_forward,
    gradient_sync,
    hyperparameters,
    load_state_dict,
    parameter_checksums,
    non_finite,
)
_OF_DATA = (
    buffer_broadcast,
    buffer_updates,
    dataloader_epochs,
    sampler_indices,
    loader_batches,
    model_inputs,
    rng_state,
)


def install() -> None:
    # The last one may end the process, so the others see each step first.
    for check in (*_OF_CALLS, *_OF_PROCESSES, *_OF_WEIGHTS, *_OF_DATA, checked_steps, step_limit):
        check.install()
