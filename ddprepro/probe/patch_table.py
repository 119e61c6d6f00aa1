"""Every function that the probe wraps, and the private names that it calls or looks for in stacks.

A `Patch` is wrapped and a `Symbol` is only used. If a row is missing from a torch that should have it, the checks that
depend on it are reported as not checked. Under `compare`, replay/ replaces some of the functions, and may change calls.
"""

import sys

from .hide_from_compile import is_tracing
from .patching import Patch, Symbol

C10D = "torch.distributed.distributed_c10d"
DISTRIBUTED = "torch.distributed"
_NATIVE_C10D = "torch._C._distributed_c10d"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_DDP = "torch.nn.parallel.distributed"
_OPTIMIZER = "torch.optim.optimizer"
_LOADER = "torch.utils.data.dataloader"
_NN_FUNCTIONAL = "torch.nn.functional"
_CHECKPOINT = "torch.distributed.checkpoint"
_PIPELINING = "torch.distributed.pipelining"
_DEEPSPEED = "deepspeed.runtime.engine"


def _has_cuda() -> bool:
    return bool(sys.modules["torch"].version.cuda)


# Process groups and collectives
INIT_PROCESS_GROUP = Patch(C10D, "init_process_group")
NEW_GROUP = Patch(C10D, "_new_group_with_tag", "2.1", fallback=Symbol(C10D, "new_group"))
SPLIT_GROUP = Patch(C10D, "split_group", "2.5")
CREATE_BACKEND = Patch(C10D, "_new_process_group_helper")
SET_TIMEOUT = Patch(C10D, "set_timeout|_set_pg_timeout", "2.3")
BARRIER = Patch(C10D, "barrier")
DESTROY_PROCESS_GROUP = Patch(C10D, "destroy_process_group")
COLLECTIVES = {
    "all_reduce": Patch(DISTRIBUTED, r"ProcessGroup.all_?reduce\w*"),
    "all_gather": Patch(DISTRIBUTED, r"ProcessGroup._?all_?gather\w*"),
    "all_to_all": Patch(DISTRIBUTED, r"ProcessGroup.all_?to_?all\w*"),
    "reduce_scatter": Patch(DISTRIBUTED, r"ProcessGroup._?reduce_scatter\w*"),
    "reduce": Patch(DISTRIBUTED, "ProcessGroup.reduce"),
    "broadcast": Patch(DISTRIBUTED, "ProcessGroup.broadcast"),
    "gather": Patch(DISTRIBUTED, r"ProcessGroup.gather\w*"),
    "scatter": Patch(DISTRIBUTED, "ProcessGroup.scatter"),
    "barrier": Patch(DISTRIBUTED, "ProcessGroup.barrier"),
}
SEND_OR_RECV = Patch(DISTRIBUTED, r"ProcessGroup.send|recv\w*")
FUNCTIONAL_ALL_REDUCE = Patch(_FUNCTIONAL, r"all_reduce\w*", "2.1")
FUNCTIONAL_TRANSFER = Patch(_FUNCTIONAL, r"_?(all_gather|all_to_all|reduce|gather|scatter|broadcast)\w*", "2.1")
COLLECTIVE_PRE_HOOK = Symbol(DISTRIBUTED, "ProcessGroup.register_pre_hook", "2.14")
SEQUENCE_NUMBER = Symbol(DISTRIBUTED, "ProcessGroup._get_sequence_number_for_group", "1.9")
FLIGHT_RECORDER_DUMP = Symbol(_NATIVE_C10D, "_dump_fr_trace", "2.8")
NCCL_DUMP = Symbol(_NATIVE_C10D, "_dump_nccl_trace", "2.2", is_required=_has_cuda)
WORK_WAIT = Patch(_NATIVE_C10D, "Work.wait", "1.8", fallback=Symbol(DISTRIBUTED, "Work.wait"))
WORK_GET_FUTURE = Patch(_NATIVE_C10D, "Work.get_future", "1.8")
FUTURE_WAIT = Patch("torch._C", "Future.wait")
TCP_STORE = Symbol(DISTRIBUTED, "TCPStore")  # `run` replaces its constructor, in store_on_loopback.py

# DDP, FSDP and DeepSpeed
DDP_INIT = Patch(_DDP, "DistributedDataParallel.__init__")
_DDP_FORWARD = Symbol(_DDP, "DistributedDataParallel.forward")
# torch.compile may trace `forward` itself, but the traced code then returns before it reaches this method.
DDP_FORWARD_START = Patch(_DDP, "DistributedDataParallel._check_sync_bufs_pre_fwd", "1.11", fallback=_DDP_FORWARD)
DDP_FORWARD_END = Patch(_DDP, "DistributedDataParallel._check_sync_bufs_post_fwd", "1.11")
# replicate() calls this method without `forward`.
DDP_PRE_FORWARD = Patch(_DDP, "DistributedDataParallel._pre_forward", "2.1", fallback=_DDP_FORWARD)
DDP_SYNC_BUFFERS = Patch(_DDP, "DistributedDataParallel._sync_buffers", "1.11")
DDP_BROADCAST = Patch(_DDP, "DistributedDataParallel._distributed_broadcast_coalesced")
# A graph break inside a `with` statement would leave the whole function uncompiled.
DDP_NO_SYNC = Patch(_DDP, "DistributedDataParallel.no_sync", skip_if=is_tracing)
FSDP_ROOT_PRE_FORWARD = Patch(
    "torch.distributed.fsdp._fully_shard._fsdp_state",
    "FSDPState._root_pre_forward",
    "2.6",
    fallback=Symbol("torch.distributed._composable.fsdp._fsdp_state", "FSDPState._root_pre_forward", "2.3"),
    package="torch.distributed.fsdp",
)
FSDP1_ROOT_PRE_FORWARD = Patch(
    "torch.distributed.fsdp._runtime_utils", "_root_pre_forward", "2.1", package="torch.distributed.fsdp"
)
DEEPSPEED_FORWARD = Patch(_DEEPSPEED, "DeepSpeedEngine.forward")
DEEPSPEED_EVAL = Patch(_DEEPSPEED, "DeepSpeedEngine.eval")
DEEPSPEED_STEP = Patch(_DEEPSPEED, "DeepSpeedEngine._take_model_step")
MODEL_AVERAGER_INIT = Patch("torch.distributed.algorithms.model_averaging.averagers", "ModelAverager.__init__", "1.10")

# Tensor parallelism, pipeline parallelism and distributed checkpoints
# torch.compile knows DTensor.from_local by its identity, so the function that it calls is wrapped in its place.
DTENSOR_FROM_LOCAL = Patch(
    "torch.distributed.tensor._api",
    "_FromTorchTensor.forward",
    "2.5",
    fallback=Symbol("torch.distributed._tensor.api", "_FromTorchTensor.forward", "2.3"),
    package="torch.distributed.tensor",
)
PIPELINE_STAGE_INIT = Patch(f"{_PIPELINING}.stage", "_PipelineStageBase.__init__", "2.5", package=_PIPELINING)
PIPELINE_STEP = Patch(f"{_PIPELINING}.schedules", "PipelineSchedule(Single|Multi).step", "2.5", package=_PIPELINING)
DISTRIBUTED_SAVE = Patch(
    f"{_CHECKPOINT}.state_dict_saver", "save|async_save|save_state_dict", "2.0", package=_CHECKPOINT
)
DISTRIBUTED_WRITE = Patch(f"{_CHECKPOINT}.state_dict_saver", "_save_state_dict", "2.2", package=_CHECKPOINT)
SAVE_PLAN = Patch(f"{_CHECKPOINT}.default_planner", "create_default_local_save_plan", "2.0", package=_CHECKPOINT)
LOAD_PLAN = Patch(f"{_CHECKPOINT}.default_planner", "DefaultLoadPlanner.create_local_plan", "2.0", package=_CHECKPOINT)
INIT_OPTIMIZER_STATE = Patch(f"{_CHECKPOINT}.state_dict", "_init_optim_state", "2.2", package=_CHECKPOINT)

# Modules, autograd and optimizers
PARAMETER_NEW = Patch("torch.nn.parameter", "Parameter.__new__")  # torch.compile would trace register_parameter
MODULE_LOAD_STATE_DICT = Patch("torch.nn.modules.module", "Module.load_state_dict")
MODULE_EVAL = Patch("torch.nn.modules.module", "Module.eval", skip_if=is_tracing)
DROPOUT_BASE = Symbol("torch.nn.modules.dropout", "_DropoutNd")
NORM_BASE = Symbol("torch.nn.modules.batchnorm", "_NormBase")
BACKWARD = Patch("torch.autograd", "backward")
GRAD = Patch("torch.autograd", "grad")
AUTOGRAD_SEQUENCE_NUMBER = Symbol("torch._C._autograd", "_get_sequence_nr", "2.1")
CLIP_GRADS = Patch("torch.nn.utils.clip_grad", "_clip_grads_with_norm_", "2.6")
STEP_PRE_HOOK = Symbol(_OPTIMIZER, "register_optimizer_step_pre_hook", "2.0")
STEP_POST_HOOK = Symbol(_OPTIMIZER, "register_optimizer_step_post_hook", "2.0")
STEP_WRAPPER = Symbol(_OPTIMIZER, "Optimizer.profile_hook_step", "2.0")  # its `wrapper` is looked for in stacks
OPTIMIZER_INIT = Patch(_OPTIMIZER, "Optimizer.__init__")
OPTIMIZER_ADD_PARAM_GROUP = Patch(_OPTIMIZER, "Optimizer.add_param_group")
OPTIMIZER_SETSTATE = Patch(_OPTIMIZER, "Optimizer.__setstate__")
OPTIMIZER_LOAD_STATE_DICT = Patch(_OPTIMIZER, "Optimizer.load_state_dict")
SCHEDULER_STEP = Patch("torch.optim.lr_scheduler", r"(?!Optimizer)\w+.step")
SAVE = Patch("torch.serialization", "save")

# Data and random numbers
LOADER_INIT = Patch(_LOADER, "DataLoader.__init__")
LOADER_ITER = Patch(_LOADER, "DataLoader.__iter__")
LOADER_NEXT = Patch(_LOADER, "_BaseDataLoaderIter.__next__")
LOADER_NEXT_INDEX = Patch(_LOADER, "_BaseDataLoaderIter._next_index")
LOADER_RESET = Patch(_LOADER, "_BaseDataLoaderIter._reset", "1.7")
LOADER_GET_DATA = Symbol(_LOADER, "_MultiProcessingDataLoaderIter._get_data")  # it is looked for in stacks
SAMPLER_INIT = Patch("torch.utils.data.distributed", "DistributedSampler.__init__")
SAMPLER_SET_EPOCH = Patch("torch.utils.data.distributed", "DistributedSampler.set_epoch")
SUBSET_INIT = Patch("torch.utils.data.dataset", "Subset.__init__")
LEN = [Patch(f"torch.utils.data.{module}", "len") for module in ("sampler", "distributed", "dataset")]
MANUAL_SEED = Patch("torch.random", "manual_seed")
SET_RNG_STATE = Patch("torch.random", "set_rng_state")

# Processes and devices
SPAWN_TARGET = Symbol("torch.multiprocessing.spawn", "_wrap")
WORKER_TARGET = Symbol("torch.utils.data._utils.worker", "_worker_loop")
REBUILD_CUDA_TENSOR = Patch("torch.multiprocessing.reductions", "rebuild_cuda_tensor")
CUDA_INIT = Patch("torch._C", "_cuda_init", is_required=_has_cuda)
CUDA_DEVICE_COUNT = Patch("torch._C", "_cuda_getDeviceCount", is_required=_has_cuda)
EXTENSION_DEVICE_NAME = Symbol("torch._C", "_get_privateuse1_backend_name", "2.1")

# torch.compile and dispatch modes
TRACER_STATE = Symbol("torch._dynamo.symbolic_convert", "tls", "2.2")
TRACER_INIT = Patch("torch._dynamo.symbolic_convert", "InstructionTranslator.__init__", "2.2")
SKIP_CODE = Symbol("torch._dynamo.eval_frame", "skip_code", "2.0")
SKIP_PACKAGE = Symbol("torch._dynamo.trace_rules", "add", "2.3")
DISABLE_TORCH_FUNCTION = Symbol("torch._C", "DisableTorchFunction", "1.7")
DISPATCH_MODE_COUNT = Symbol("torch._C", "_len_torch_dispatch_stack", "2.0")
DISABLE_DISPATCH_MODES = Symbol("torch.utils._python_dispatch", "_disable_current_modes", "2.0")

# Python and other libraries
PROCESS_BOOTSTRAP = Patch("multiprocessing.process", "BaseProcess._bootstrap")
POPEN_INIT = Patch("multiprocessing.popen_fork", "Popen.__init__")  # the spawn and forkserver classes inherit it
POPEN_POLL = [Patch(f"multiprocessing.{module}", "Popen.poll") for module in ("popen_fork", "popen_forkserver")]
PICKLE_DUMP = Patch("multiprocessing.reduction", "dump")
SUBPROCESS_EXIT = Patch("subprocess", "Popen._handle_exitstatus")
THREAD_START = Patch("threading", "Thread.start")
CELL_TRACEBACK = Patch("IPython.core.interactiveshell", "InteractiveShell.showtraceback")
RUN_CELL = Patch("IPython.core.interactiveshell", "InteractiveShell.run_cell")
CELL_CACHE = Patch("IPython.core.compilerop", "CachingCompiler.cache")
SAFETENSORS_SAVE = Patch("safetensors.torch", "save_file")
LIGHTNING_ON_EXCEPTION = [
    Patch(f"{package}.strategies.ddp", "DDPStrategy.on_exception", is_required=lambda: False)  # it is new in 2.0
    for package in ("lightning.pytorch", "pytorch_lightning")
]

# Only `compare` uses the rows from here on.
LAUNCH_AGENT = Patch("torch.distributed.launcher.api", "launch_agent", "1.9")
START_PROCESSES = Patch("torch.multiprocessing.spawn", "start_processes")
HASH_STORE = Symbol(DISTRIBUTED, "HashStore", "1.7")
LIGHTNING_INIT = [
    *(Patch(f"{name}.trainer.trainer", "Trainer.__init__") for name in ("lightning.pytorch", "pytorch_lightning")),
    *(Patch(f"{name}.fabric", "Fabric.__init__") for name in ("lightning.fabric", "lightning_fabric")),
]
MODULE_CALL = Patch("torch.nn.modules.module", "Module._call_impl")
DROPOUT = Patch(_NN_FUNCTIONAL, r"(feature_)?(alpha_)?dropout([123]d)?")
ATTENTION = Patch(_NN_FUNCTIONAL, "scaled_dot_product_attention", "2.0")
RECURRENT_INIT = Patch("torch.nn.modules.rnn", "RNNBase.__init__")
BATCH_NORM = Patch(_NN_FUNCTIONAL, "batch_norm")
SYNC_BATCH_NORM = Patch("torch.nn.modules.batchnorm", "SyncBatchNorm.forward")
LOSS_FUNCTIONS = Patch(
    _NN_FUNCTIONAL, r"(binary_)?cross_entropy(_with_logits)?|(nll|mse|l1|smooth_l1|huber)_loss|kl_div"
)
CLIP_FUNCTIONS = Patch("torch.nn.utils.clip_grad", "clip_grad_(norm|value)_")
SCALER_INIT = Patch(
    "torch.amp.grad_scaler",
    "GradScaler.__init__",
    "2.3",
    fallback=Symbol("torch.cuda.amp.grad_scaler", "GradScaler.__init__"),
)
SCALER_SCALE = Patch(
    "torch.amp.grad_scaler",
    "GradScaler.scale",
    "2.3",
    fallback=Symbol("torch.cuda.amp.grad_scaler", "GradScaler.scale"),
)
DISABLE_AUTOCAST = Symbol("torch._C", "_DisableAutocast", "2.0")
FAKE_MODE = Symbol("torch._guards", "detect_fake_mode", "2.1")
SHARD_OFFSET = Symbol(
    "torch.distributed.tensor._utils",
    "compute_local_shape_and_global_offset",
    "2.5",
    fallback=Symbol("torch.distributed._tensor._utils", "compute_local_shape_and_global_offset", "2.2"),
    package="torch.distributed.tensor",
)
LOADER_LENGTH = Patch(_LOADER, "DataLoader.__len__")
FETCHER_INIT = Patch("torch.utils.data._utils.fetch", "_BaseDatasetFetcher.__init__")
RANDOM_FUNCTIONS = Patch(
    "torch",
    r"(rand|randn|randint)(_like)?|randperm|bernoulli|multinomial|normal|poisson|_standard_gamma|_sample_dirichlet",
)
RANDOM_METHODS = Patch(
    "torch._C",
    r"_?TensorBase.(bernoulli|normal|uniform|random|exponential|log_normal|cauchy|geometric)_|bernoulli|multinomial",
)
LOADS = [
    Patch("torch.serialization", "load"),
    Patch(f"{_CHECKPOINT}.state_dict_loader", "load|load_state_dict", "2.0", package=_CHECKPOINT),
    Patch("safetensors.torch", "load_file"),
]
WANDB_INIT = Patch("wandb", "init")
MLFLOW_URI = Patch("mlflow.tracking._tracking_service.utils", "_resolve_tracking_uri")
HUB_WRITES = Patch("huggingface_hub.hf_api", r"HfApi.create_(commit|repo)|upload_(file|folder|large_folder)")
FSSPEC_OPEN = Patch("fsspec.spec", "AbstractFileSystem.open")
AWS_CALLS = [
    Patch("botocore.client", "BaseClient._make_api_call"),
    Patch("aiobotocore.client", "AioBaseClient._make_api_call"),
]
