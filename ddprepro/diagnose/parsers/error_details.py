"""Extracting devices, memory sizes, shapes and collectives from an error message, and stating them in sentences."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature import Signature
from ddprepro.diagnose.model import Occurrence

_DEVICE = r"\bcuda:\d{1,3}|\bcpu\b|torch\.(?:cuda\.)?\w+Tensor|\d{1,3}(?= does not equal)|(?<=does not equal )\d{1,3}"
_MAX_SENTENCE_CHARS = 260
_BYTES_PER_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = r"(\d{1,12}(?:\.\d{1,2})?) (bytes|[KMG]iB)"
_MAX_OVERHEAD_BYTES = 3 * 2**30  # for a process's CUDA context and NCCL buffers, which torch does not count
# These are the numbers of the causes on the page of cuda_oom.
_OWN_TENSORS, _RANKS_ON_GPU_0, _OTHER_JOB, _FRAGMENTED, _HUGE_ALLOCATION = 1, 2, 3, 5, 6


class Details(NamedTuple):
    """Sentences about the values in an error, and the numbers of the causes that these values leave."""

    facts: list[str]
    causes: list[int]
    is_general: bool = False  # True if the frames of the error may show a more specific cause


def _device_name(word: str) -> str:
    if word.startswith("torch."):
        return "a GPU" if ".cuda." in word else "cpu"
    return f"cuda:{word}" if word.isdigit() else word


def _device_details(error: Occurrence) -> Iterator[str]:
    line = error.error_text.partition("\n")[0][:_MAX_SENTENCE_CHARS].replace("either on cpu or", "")
    devices = list(dict.fromkeys(map(_device_name, re.findall(_DEVICE, line))))
    if len(devices) >= 2:
        operation = f"An operation at {error.location}" if error.location else "An operation"
        yield f"{operation} received one tensor on {devices[0]} and another on {devices[1]}."


def _find_bytes(message: str, *patterns: str) -> float | None:
    """Return the size that the first matching pattern finds. Each pattern has {} in the place of the size."""
    match = next(filter(None, (re.search(pattern.format(_SIZE), message) for pattern in patterns)), None)
    return float(match[1]) * _BYTES_PER_UNIT[match[2]] if match else None


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def _oom_details(error: Occurrence) -> Details:
    """Say what occupies the GPU's memory, according to a CUDA out-of-memory message.

    In a container, the message lists the failing process as if it were another one. It is taken to be the smallest
    listed process that is large enough to contain the memory that torch has reserved.
    """
    message = " ".join(error.error_text.split())
    requested = _find_bytes(message, "Tried to allocate {}")
    total = _find_bytes(message, "{} total capacity", "total capaci?ty of {}")
    free = _find_bytes(message, "{} (?:is )?free")
    used = _find_bytes(message, "{} already allocated", "{} is allocated by PyTorch")
    unused = _find_bytes(message, "{} cached", "{} is reserved by PyTorch but unallocated")
    if used is not None and (reserved := _find_bytes(message, "{} reserved in total")) is not None:
        unused = reserved - used
    if requested is not None and total is not None and requested > total:
        fact = f"A single allocation of {_gib(requested)} is larger than the GPU's total memory of {_gib(total)}."
        return Details([fact], [_HUGE_ALLOCATION])
    if requested is None or total is None or free is None or used is None or unused is None:
        return Details([], [])
    listed = [float(size) * _BYTES_PER_UNIT[unit] for size, unit in re.findall(rf"Process \d+ has {_SIZE}", message)]
    smallest_fit = min((size for size in listed if size >= used + unused), default=None)
    this_process = _find_bytes(message, "this process has {}") or smallest_fit
    others = total - free - (used + unused if this_process is None else this_process)
    own = f"The tensors of this process use {_gib(used)} of the GPU's {_gib(total)}."
    shared = [_OTHER_JOB] if re.search(r"GPU [1-9]", message) else [_RANKS_ON_GPU_0, _OTHER_JOB]
    if this_process is not None and others > max(requested - free, total / 20):
        fact = f"Other processes use {_gib(others)}. They belong to another job, or are other ranks on the same GPU."
        return Details([own, fact], shared)
    if this_process is None and others > max(requested - free, _MAX_OVERHEAD_BYTES, total / 10):
        fact = f"Another {_gib(others)} is in use outside this process's torch allocator, probably by other processes."
        return Details([own, fact], shared)
    if unused > max(requested, total / 10):
        fact = f"Another {_gib(unused)} is reserved but unused. It is split into blocks too small for this allocation."
        return Details([own, fact], [_FRAGMENTED])
    return Details([own], [_OWN_TENSORS], is_general=True)


def _collective_details(error: Occurrence) -> Iterator[str]:
    """Say which collective each rank was running, according to torch's report of a collective mismatch."""
    fingerprints = re.findall(
        r"Rank (\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
        r"(?:SequenceNumber=(\d{1,12}),? ?)?OpType=(\w{1,40})(?:, TensorShape=(\[[\d, ]{0,80}\]))?",
        " ".join(error.error_text.split()),
    )
    for rank, number, operation, shape in fingerprints[:2]:
        if number != "0" or shape:  # torch prints number 0 for a fingerprint that it could not decode
            collective = f"{operation} with shape {shape}" if shape else operation
            yield f"Rank {rank} called {collective}" + (f" as its collective {number}." if number else ".")


def shape_ratio(error_text: str) -> float | None:
    """Return the number of elements in the shape that a view asks for, divided by the number in its input."""
    message = "".join(error_text.split())
    match = re.search(r"\[((?:-?\d{1,12},){0,15}-?\d{1,12})\]\W{0,2}isinvalidforinputofsize", message)
    size = re.search(r"input\s+of\s+size\s+(\d{1,18})", error_text)
    if not (match and size):
        return None
    return math.prod(map(int, match[1].split(","))) / int(size[1]) if int(size[1]) else math.inf


def _is_whole_multiple(ratio: float) -> bool:
    return ratio >= 2 and ratio.is_integer()


def _shape_details(error: Occurrence) -> Iterator[str]:
    if (ratio := shape_ratio(error.error_text)) and _is_whole_multiple(ratio):
        yield f"The requested shape has {ratio:.0f} times as many elements as the tensor."


def details_rule_out(signature: Signature, error: Occurrence) -> bool:
    """Return True if the signature is about a tensor that is one equal part of a shape, and this tensor is not."""
    ratio = shape_ratio(error.error_text) if signature.details == "shape" else None
    return ratio is not None and not _is_whole_multiple(ratio)


def error_details(item: CatalogItem, error: Occurrence) -> Details:
    """Describe the values in an error, if the `details` key of the item's signature asks for them."""
    parsers = {"devices": _device_details, "collectives": _collective_details, "shape": _shape_details}
    name = item.record.signature.details if item.record.signature else None
    if name == "gpu_memory":
        details = _oom_details(error)
        return details if item.id == "cuda_oom" else Details(details.facts, [])
    return Details(list(parsers[name](error)) if name in parsers else [], [])
