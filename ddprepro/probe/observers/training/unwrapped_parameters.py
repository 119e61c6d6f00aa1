"""Finds names, modules and lines for parameters that are in no DDP or FSDP wrapper, from the job's variables."""

from __future__ import annotations

import sys
import weakref
from itertools import islice
from typing import Any, Iterator

from ... import patch_table, stack_frames
from ...library_frames import is_library_file
from ...protocol import Frame
from ...safe_introspection import attributes, is_instance, named_parameters
from . import meshes, module_origins

_MAX_VARIABLES = 2000  # of one frame or object
# In a job without a wrapper, a larger tensor that is not a Parameter is taken to be a sharded optimizer's partition.
_MAX_NUMEL_OF_BARE_TENSOR = 16
_SHARD_ATTRIBUTES = ("_fsdp_flattened", "ds_id", "tensor_model_parallel")  # of FSDP1, DeepSpeed and Megatron
_MAX_TRACKED_PARAMETERS = 50_000
# The key is a parameter's id, which a later one may take over. A weak reference would stop torch from swapping it.
_created_at: dict[int, Frame | None] = {}
_deep_copies: set[int] = set()


def possible_replicas(tensors: list[Any], has_a_wrapper: bool) -> list[Any]:
    """Return the DTensors, and the tensors that may be meant to be equal on every rank, which excludes other shards."""
    torch = sys.modules["torch"]
    has_large = any(type(tensor) is torch.Tensor and tensor.numel() > _MAX_NUMEL_OF_BARE_TENSOR for tensor in tensors)
    classes = (torch.nn.Parameter,) if has_large and not has_a_wrapper else (torch.nn.Parameter, torch.Tensor)
    candidates = [tensor for tensor in tensors if type(tensor) in classes or meshes.is_dtensor(tensor)]
    return [tensor for tensor in candidates if all(getattr(tensor, name, False) is False for name in _SHARD_ATTRIBUTES)]


def _user_variables() -> Iterator[tuple[str, Any]]:
    """Yield the variables of the user's frames, and the attributes of each `self`."""
    for frame in stack_frames.walk_stack(sys._getframe()):
        if not is_library_file(frame.f_code.co_filename):
            variables = stack_frames.local_variables(frame)
            for scope in (variables, attributes(variables.get("self")), frame.f_globals):
                yield from list(islice(scope.items(), _MAX_VARIABLES))


def _is_module(value: Any) -> bool:
    return is_instance(value, sys.modules["torch"].nn.Module) and "_modules" in attributes(value)


def user_modules() -> dict[str, Any]:
    """Return the modules in the user's variables, by the variable's name."""
    return {variable: value for variable, value in reversed(list(_user_variables())) if _is_module(value)}


class UnwrappedParameters:
    """The names and origins of one optimizer's unwrapped parameters. It keeps no parameter or module alive."""

    def __init__(self, parameters: list[Any]) -> None:
        nn = sys.modules["torch"].nn
        self.modules: dict[str, weakref.ref[Any]] = {}
        names = self._find_names(set(map(id, parameters)))
        self.names: dict[int, str] = {}  # by the parameter's id
        self.created_at: dict[str, Frame | None] = {}
        for number, parameter in enumerate(parameters, 1):
            name = names.get(id(parameter), f"a tensor of shape {list(parameter.shape)}")
            name = f"{name} #{number}" if name in self.created_at else name
            self.names[id(parameter)] = name
            self.created_at[name] = _created_at.get(id(parameter)) if isinstance(parameter, nn.Parameter) else None
        self.is_deep_copy = all(isinstance(p, nn.Parameter) and id(p) in _deep_copies for p in parameters)

    def _find_names(self, parameter_ids: set[int]) -> dict[int, str]:
        names: dict[int, str] = {}
        for variable, value in _user_variables():
            if _is_module(value):
                members = named_parameters(value).items()
                held = {id(member): f"{variable}.{name}" for name, member in members if id(member) in parameter_ids}
                if held.keys() - names.keys():
                    self.modules[variable] = weakref.ref(value)
                    names = {**held, **names}
            elif id(value) in parameter_ids:
                names.setdefault(id(value), variable)
        return names


def _line_that_creates_the_module() -> Frame | None:
    """Return the user's line outside the constructors of modules, which are known by their call to `__init__`."""
    for frame in stack_frames.walk_stack(sys._getframe()):
        code = frame.f_code
        if not is_library_file(code.co_filename) and not (code.co_name == "__init__" and "__init__" in code.co_names):
            return stack_frames.frame_at(code.co_filename, frame.f_lineno or 0, code.co_name)
    return None


def _after_parameter_new(parameter: Any, *_: Any, **__: Any) -> None:
    if len(_created_at) == _MAX_TRACKED_PARAMETERS:
        _created_at.clear()
        _deep_copies.clear()
    _created_at[id(parameter)] = _line_that_creates_the_module()
    _deep_copies.discard(id(parameter))
    caller = stack_frames.caller_frame()
    if caller.f_code.co_name == "__deepcopy__":
        _deep_copies.add(id(parameter))
    elif "self" in caller.f_code.co_varnames and _is_module(module := stack_frames.local_variables(caller).get("self")):
        module_origins.record(module, _created_at[id(parameter)])


def install() -> None:
    patch_table.PARAMETER_NEW.observe(after=_after_parameter_new)
