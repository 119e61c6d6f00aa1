"""Names, lines and modules for the parameters that no wrapper holds, found among the program's variables."""

from __future__ import annotations

import sys
import weakref
from itertools import islice
from typing import Any, Iterator

from ... import safe_introspection, stack_frames
from ...library_frames import is_library_file
from ...patching import observe, when_imported
from ...protocol import Frame
from ...topics import Topic

TOPIC = Topic.UNWRAPPED_PARAMETERS
_MAX_VARIABLES = 2000  # of one frame or object
# With no wrapper in sight, a larger tensor that is no Parameter is a sharded optimizer's partition.
_LARGEST_BARE_TENSOR = 16
_MARKS_OF_A_SHARD = ("_fsdp_flattened", "ds_id", "tensor_model_parallel")  # FSDP1, DeepSpeed, Megatron
_MAX_LINES = 50_000
# By a parameter's id, which the next one to have it overwrites. A weak reference would stop torch from swapping it.
_made_at: dict[int, Frame | None] = {}
_copies: set[int] = set()  # the ids of those that copy.deepcopy made


def possible_replicas(tensors: list[Any], has_a_wrapper: bool) -> list[Any]:
    torch = sys.modules["torch"]
    is_large = any(type(one) is torch.Tensor and one.numel() > _LARGEST_BARE_TENSOR for one in tensors)
    kinds = (torch.nn.Parameter,) if is_large and not has_a_wrapper else (torch.nn.Parameter, torch.Tensor)
    return [
        one
        for one in tensors
        if type(one) in kinds and all(getattr(one, mark, False) is False for mark in _MARKS_OF_A_SHARD)
    ]


def _variables() -> Iterator[tuple[str, Any]]:
    """Those of the user's frames, with the attributes of each `self`."""
    for frame in stack_frames.enclosing(sys._getframe()):
        if not is_library_file(frame.f_code.co_filename):
            own = stack_frames.variables_of(frame)
            for scope in (own, safe_introspection.attributes(own.get("self")), frame.f_globals):
                yield from list(islice(scope.items(), _MAX_VARIABLES))


class Loose:
    """It keeps none of them alive."""

    def __init__(self, parameters: list[Any]) -> None:
        wanted = set(map(id, parameters))
        names: dict[int, str] = {}
        self.modules: dict[str, weakref.ref[Any]] = {}
        for variable, value in _variables():
            if safe_introspection.is_a(
                value, sys.modules["torch"].nn.Module
            ) and "_modules" in safe_introspection.attributes(value):
                named = safe_introspection.named_parameters(value).items()
                held = {id(one): f"{variable}.{name}" for name, one in named if id(one) in wanted}
                if held.keys() - names.keys():
                    self.modules[variable], names = weakref.ref(value), {**held, **names}
            elif id(value) in wanted:
                names.setdefault(id(value), variable)
        self.names: dict[int, str] = {}  # by id
        taken: set[str] = set()
        for number, parameter in enumerate(parameters, 1):
            name = names.get(id(parameter), f"a tensor of shape {list(parameter.shape)}")
            self.names[id(parameter)] = f"{name} #{number}" if name in taken else name
            taken.add(name)
        is_parameter = [isinstance(one, sys.modules["torch"].nn.Parameter) for one in parameters]
        self.is_copy = all(is_parameter) and _copies.issuperset(self.names)
        self.made_at = {
            name: _made_at.get(key) if is_one else None for (key, name), is_one in zip(self.names.items(), is_parameter)
        }


def _building_position() -> Frame | None:
    """Past the constructors of the user's modules, which are told by their call of the base class's."""
    for frame in stack_frames.enclosing(sys._getframe()):
        code = frame.f_code
        if not is_library_file(code.co_filename) and not (code.co_name == "__init__" and "__init__" in code.co_names):
            return stack_frames.at_line(code.co_filename, frame.f_lineno or 0, code.co_name)
    return None


def _made(parameter: Any, *_: Any, **__: Any) -> None:
    if len(_made_at) == _MAX_LINES:
        _made_at.clear()
        _copies.clear()
    _made_at[id(parameter)] = _building_position()
    is_copy = sys._getframe(2).f_code.co_name == "__deepcopy__"  # past the wrapper
    (_copies.add if is_copy else _copies.discard)(id(parameter))


def _watch(module: Any) -> None:
    """Not Module.register_parameter, which torch.compile would have to trace."""
    observe(module.Parameter, "__new__", after=_made)
    module.Parameter.__new__ = staticmethod(module.Parameter.__new__)


def install() -> None:
    when_imported("torch.nn.parameter", _watch)
