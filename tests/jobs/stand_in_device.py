"""Registers a device called "standin", so that the tests can run the probe's device code without a GPU.

The device's memory is the host's, and each operator runs torch's CPU kernel. To the job and to the probe it looks like
an accelerator: its tensors are not CPU tensors and cannot be mixed with them, it has its own random number generator,
and torch runs its backward passes in a separate thread. It has no streams, asynchronous execution, pinned memory,
graphs or NCCL, so a run on it is not a GPU run.

Use it with `init_process_group(BACKEND)`.
"""

import contextlib
import functools
import sys
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
BACKEND = f"cpu:gloo,{NAME}:gloo"
_HOST = torch.device("cpu")
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ACCEPT_HOST_TENSORS = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")  # as indices
# torch has a kernel for these on every device, but it only raises an error on one that it does not know.
_UNIMPLEMENTED_BY_DEFAULT = ("aten::convolution", "aten::convolution_backward")

probe_operators = []  # the name of each operator that the probe has run on the device
probe_waits = []  # one item for each time that the probe has made the host wait for the device
# The storages that the probe allocated during a backward pass, and that are still alive.
probe_storages_from_backward = weakref.WeakSet()


class DeviceModule:
    """The functions of `torch.standin`, which are named as those of `torch.cuda`."""

    default_generators = (torch.Generator(),)
    is_capturing = False  # A test sets this, to see what the probe would do during the capture of a graph.

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def is_current_stream_capturing(self):
        return self.is_capturing

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, _):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.default_generators[0].manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.default_generators[0].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[0].set_state(state)


module = DeviceModule()
_setup_privateuseone_for_python_backend(NAME, module)
DEVICE = torch.device(NAME, 0)


def _is_called_by_probe():
    """Return True if the innermost caller outside torch and this file is the probe."""
    frame = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", __name__):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("ddprepro_probe")


def _note_wait(operator_name):
    if _is_called_by_probe():
        probe_waits.append(operator_name)


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def _point_to(tensor, storage, layout_of):
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    layout = layout_of.storage_offset(), layout_of.shape, layout_of.stride()
    with torch._C._AutoDispatchBelowADInplaceOrView():
        set_storage.redispatch(_CPU_KERNELS, tensor, storage, *layout)
    return tensor


def _as_host_tensor(tensor):
    """Return a CPU tensor that shares the memory of a device tensor."""
    storage = getattr(tensor.untyped_storage(), "host_storage", None) or torch.UntypedStorage(device=_HOST)
    return _point_to(torch.empty(0, dtype=tensor.dtype, device=_HOST), storage, tensor)


def _as_device_tensor(host_tensor, tensor=None):
    """Return a device tensor that shares the memory of a CPU tensor. It is `tensor`, if that is given."""
    host_storage = host_tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host_storage.data_ptr(), DEVICE, host_storage.nbytes())
    storage.host_storage = host_storage  # This frees the memory together with the device's storage.
    if torch._C._current_graph_task_id() != -1 and _is_called_by_probe():
        probe_storages_from_backward.add(storage)
    tensor = torch._C._acc.create_empty_tensor((0,), host_tensor.dtype) if tensor is None else tensor
    return _point_to(tensor, storage, host_tensor)


@contextlib.contextmanager
def _use_device_generator():
    host_state = torch.get_rng_state()
    torch.set_rng_state(module.get_rng_state())
    try:
        yield
    finally:
        module.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _refuse_host_tensors(operator, values):
    """Raise the error that CUDA raises for tensors on two devices. It allows a CPU tensor with no dimensions."""
    has_host_tensor = any(isinstance(value, torch.Tensor) and value.is_cpu and value.dim() for value in values)
    if has_host_tensor and operator._schema.name not in _ACCEPT_HOST_TENSORS:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {DEVICE} and cpu")


def _run_on_host(operator, *args, **kwargs):
    if operator.is_view or (torch.Tag.inplace_view in operator.tags and "resize" not in operator.name()):
        return operator.redispatch(_CPU_KERNELS, *args, **kwargs)  # It changes no values.
    values = tree_leaves((args, kwargs))
    _refuse_host_tensors(operator, values)
    if _is_called_by_probe():
        probe_operators.append(operator.name())
    has_mask = any(_is_on_device(value) and value.dtype == torch.bool for value in values[1:])
    has_dynamic_shape = torch.Tag.dynamic_output_shape in operator.tags and (has_mask or "index" not in operator.name())
    if has_dynamic_shape or torch.Tag.data_dependent_output in operator.tags:
        _note_wait(operator.name())
    host_tensors = {id(value): _as_host_tensor(value) for value in values if _is_on_device(value)}
    originals = {id(host_tensors[id(value)]): value for value in values if _is_on_device(value)}

    def to_host(value):
        return _HOST if isinstance(value, torch.device) else host_tensors.get(id(value), value)

    def to_device(result):
        if not isinstance(result, torch.Tensor):
            return result
        original = originals.get(id(result))
        if original is not None and (original.shape, original.data_ptr()) == (result.shape, result.data_ptr()):
            return original
        return _as_device_tensor(result, original)  # The result is new, or the operator has resized its argument.

    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with _use_device_generator() if is_random else contextlib.nullcontext():
        results = operator(*tree_map(to_host, args), **tree_map(to_host, kwargs))
    return tree_map(to_device, results)


def _copy(source, destination, non_blocking=False):
    if source.device != destination.device:  # Without pinned memory, a copy in either direction waits.
        _note_wait("aten::copy_")
    host_source, host_destination = (_as_host_tensor(t) if _is_on_device(t) else t for t in (source, destination))
    host_destination.copy_(host_source)
    return destination


def _needs_own_kernel(name):
    """Return True if the dispatcher would prefer a kernel that does not work here to the fallback."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    if name.startswith("c10d::"):
        return has_kernel("PrivateUse1")
    has_default = has_kernel("CompositeExplicitAutograd") or has_kernel("CompositeExplicitAutogradNonFunctional")
    return name in _UNIMPLEMENTED_BY_DEFAULT or (name.startswith("aten::") and has_default and has_kernel("CPU"))


def _register_kernels():
    """Return the libraries, because their kernels are removed when they are freed."""
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten", "c10d")}
    libraries["_"].fallback(_run_on_host, "PrivateUse1")
    libraries["aten"].impl("_copy_from", _copy, "PrivateUse1")
    names = {*filter(_needs_own_kernel, torch._C._dispatch_get_all_op_names())}
    names |= {"aten::arange", "aten::arange.start", "aten::arange.start_step", "aten::abs", "aten::eye"}
    for name in names:
        namespace, _, short_name = name.partition("::")
        packet, _, overload = short_name.partition(".")
        operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        kernel = functools.partial(_run_on_host, operator)
        libraries[namespace].impl(short_name, kernel, "PrivateUse1", allow_override=True)
    return libraries


_libraries = _register_kernels()
