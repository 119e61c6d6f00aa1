"""When multiprocessing fails to pickle a new process, finds the path to each object at fault."""

from __future__ import annotations

import inspect
import io
import sys
from types import FunctionType, MethodType
from typing import Any

from ... import stack_frames
from ...event_log import emit
from ...library_frames import is_library_file
from ...patching import observe, when_imported
from ...protocol import PicklingFailed, UnpicklableKind, UnpicklableObject
from ...safe_introspection import is_a
from ...topics import Topic
from .find_unpicklable import Node, chooses_own_state, find_unpicklable

TOPIC = Topic.PICKLING
# Library classes that only carry what the user put into them.
_CARRIERS = {
    "Module",
    "Dataset",
    "DataLoader",
    "Namespace",
    "SimpleNamespace",
    "partial",
    "dict",
    "list",
    "tuple",
    "set",
}
_LMDB_TYPES = ("Environment", "Transaction")  # which claim to be built in


def _roots(process: Any) -> tuple[str, list[tuple[str, Any]]]:
    """Who was to receive the objects, and the objects by the names that the user gave them."""
    target, args = process._target, process._args
    name = target.__name__ if type(target) is FunctionType else ""
    if name == "_worker_loop":
        return "a DataLoader worker", list(zip(inspect.signature(target).parameters, args))
    receiver, others = "a new process", [("kwargs", process._kwargs), ("self", process)]
    if name == "_wrap" and target.__module__ == "torch.multiprocessing.spawn":
        receiver, target, args, others = "a rank", args[0], args[2], []
    return receiver, [
        ("self", target.__self__) if type(target) is MethodType else ("target", target),
        ("args", args),
        *others,
    ]


def _is_users(value: Any) -> bool:
    if type(value) is FunctionType:
        return not is_library_file(value.__code__.co_filename)
    module = (value if is_a(value, type) else type(value)).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or "<string>"
    return module in ("__main__", "__mp_main__") or not is_library_file(file)


def _is_in_a_dataset(culprit: Node) -> bool:
    data, node = sys.modules.get("torch.utils.data"), culprit.parent
    while data and node:
        if is_a(node.value, data.Dataset):
            return True
        node = node.parent
    return False


def _known_object(culprit: Node) -> Node:
    """The outermost library object with nothing of the user's between it and the fault."""
    known = culprit
    while known.parent and not known.label:  # such as a defaultdict's factory, which has no path of its own
        known = known.parent
    node = known.parent
    while node and not _is_users(known.value) and not _is_users(node.value):
        kinds = {kind.__name__ for kind in type(node.value).__mro__}
        if not kinds & _CARRIERS and type(node.value) is not MethodType:
            known = node
        node = node.parent
    return known


def _kind(culprit: Node) -> UnpicklableKind:
    problem = culprit.problem
    if "parametrized modules" in problem:
        return "parametrized"
    if "non-leaf tensor" in problem:
        return "nonleaf"
    if "received from another process" in problem:
        return "received_cuda"
    if is_a(culprit.value, (FunctionType, type)):
        return "local"
    kind = type(culprit.value)
    is_database = kind.__module__.partition(".")[0] in ("h5py", "lmdb", "sqlite3") or kind.__name__ in _LMDB_TYPES
    if is_a(culprit.value, io.IOBase) or (is_database and not _is_users(culprit.value)):
        return "handle"
    return "lock" if kind.__name__ in ("lock", "RLock") else "other"


def _is_doubtful(culprit: Node, error: BaseException) -> bool:
    """Return True for an object that the user's `__getstate__` may have left out, and that the error does not name."""
    node = culprit.parent
    while node and not chooses_own_state(node.value):
        node = node.parent
    return node is not None and culprit.problem != f"{type(error).__name__}: {error}"


def _dump_failed(error: BaseException, process: Any, *__: Any, **___: Any) -> None:
    if not isinstance(process, sys.modules["multiprocessing.process"].BaseProcess):
        return
    receiver, roots = _roots(process)
    culprits, complete = find_unpicklable(roots)
    culprits = [culprit for culprit in culprits if not _is_doubtful(culprit, error)]
    found: dict[str, UnpicklableObject] = {}
    for culprit in sorted(culprits, key=lambda node: _kind(node) != "lock"):
        known = _known_object(culprit)
        if known.path not in found:
            found[known.path] = UnpicklableObject(
                path=known.path[:300],
                kind=_kind(culprit),
                type=type(known.value).__name__,
                problem=culprit.problem[:300],
                holds=None if known is culprit else type(culprit.value).__name__,
                name=getattr(culprit.value, "__qualname__", "") if _kind(culprit) == "local" else "",
                in_dataset=_is_in_a_dataset(culprit),
            )
    emit(PicklingFailed(receiver, list(found.values()), complete, stack_frames.user_position()))


def install() -> None:
    when_imported("multiprocessing.reduction", lambda m: observe(m, "dump", failed=_dump_failed))
