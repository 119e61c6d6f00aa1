"""When multiprocessing fails to pickle a new process, finds the path to each object that cannot be pickled."""

from __future__ import annotations

import inspect
import io
import sys
from types import FunctionType, MethodType
from typing import Any

from ... import patch_table, stack_frames
from ...event_log import emit
from ...library_frames import is_library_file
from ...protocol import PicklingFailed, UnpicklableKind, UnpicklableObject
from ...safe_introspection import function_name, is_instance
from .find_unpicklable import ObjectNode, find_unpicklable, has_custom_state

# These library classes only hold what the user put into them.
_TORCH_CONTAINERS = {"Module", "Dataset", "DataLoader"}
_CONTAINERS = _TORCH_CONTAINERS | {"Namespace", "SimpleNamespace", "partial", "dict", "list", "tuple", "set"}
_LMDB_TYPES = ("Environment", "Transaction")  # Their `__module__` says that they are built in.


def _pickled_roots(process: Any) -> tuple[str, list[tuple[str, Any]]]:
    """Return the kind of process that was being started, and the objects sent to it, with the user's names for them."""
    target, args = process._target, process._args
    if function_name(target).endswith(f".{patch_table.WORKER_TARGET.name}"):
        return "a DataLoader worker", list(zip(inspect.signature(target).parameters, args))
    receiver, others = "a new process", [("kwargs", process._kwargs), ("self", process)]
    if target is not None and target is patch_table.SPAWN_TARGET.get():
        receiver, others = "a rank", []
        target, args = args[0], args[2]
    first = ("self", target.__self__) if type(target) is MethodType else ("target", target)
    return receiver, [first, ("args", args), *others]


def _is_user_defined(value: Any) -> bool:
    if type(value) is FunctionType:
        return not is_library_file(value.__code__.co_filename)
    module = (value if is_instance(value, type) else type(value)).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or "<string>"
    return module in ("__main__", "__mp_main__") or not is_library_file(file)


def _is_in_a_dataset(refused: ObjectNode) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and any(is_instance(node.value, data.Dataset) for node in refused.ancestors())


def _library_holder(refused: ObjectNode) -> ObjectNode:
    """Return the outermost library object that holds the refused one, with no object of the user's between them."""
    holder = refused
    while holder.parent and not holder.label:  # An object such as a defaultdict's factory has no path of its own.
        holder = holder.parent
    node = holder.parent
    while node and not _is_user_defined(holder.value) and not _is_user_defined(node.value):
        class_names = {base.__name__ for base in type(node.value).__mro__}
        if not class_names & _CONTAINERS and type(node.value) is not MethodType:
            holder = node
        node = node.parent
    return holder


def _classify(refused: ObjectNode) -> UnpicklableKind:
    problem = refused.problem
    if "parametrized modules" in problem:
        return "parametrized"
    if "non-leaf tensor" in problem:
        return "nonleaf"
    if "received from another process" in problem:
        return "received_cuda"
    if is_instance(refused.value, (FunctionType, type)):
        return "local"
    module, name = type(refused.value).__module__, type(refused.value).__name__
    is_database = module.partition(".")[0] in ("h5py", "lmdb", "sqlite3") or name in _LMDB_TYPES
    if is_instance(refused.value, io.IOBase) or (is_database and not _is_user_defined(refused.value)):
        return "handle"
    return "lock" if name in ("lock", "RLock") else "other"


def _may_be_left_out(refused: ObjectNode, error: BaseException) -> bool:
    """Return True for an object that the user's `__getstate__` may have left out, and that the error does not name."""
    is_in_custom_state = any(has_custom_state(node.value) for node in refused.ancestors())
    return is_in_custom_state and refused.problem != f"{type(error).__name__}: {error}"


def _on_pickling_error(error: BaseException, process: Any, *__: Any, **___: Any) -> None:
    if not isinstance(process, sys.modules["multiprocessing.process"].BaseProcess):
        return
    receiver, roots = _pickled_roots(process)
    refused_nodes, complete = find_unpicklable(roots)
    refused_nodes = [refused for refused in refused_nodes if not _may_be_left_out(refused, error)]
    by_path: dict[str, UnpicklableObject] = {}
    for refused in sorted(refused_nodes, key=lambda node: _classify(node) != "lock"):
        holder = _library_holder(refused)
        if holder.path not in by_path:
            by_path[holder.path] = UnpicklableObject(
                path=holder.path[:300],
                kind=_classify(refused),
                type=type(holder.value).__name__,
                problem=refused.problem[:300],
                holds=None if holder is refused else type(refused.value).__name__,
                name=getattr(refused.value, "__qualname__", "") if _classify(refused) == "local" else "",
                in_dataset=_is_in_a_dataset(refused),
            )
    emit(PicklingFailed(receiver, list(by_path.values()), complete, stack_frames.user_frame()))


def install() -> None:
    patch_table.PICKLE_DUMP.observe(failed=_on_pickling_error)
