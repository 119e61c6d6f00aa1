"""What an error's own figures say, beyond the page of its family."""

import re
from collections.abc import Callable, Iterator

from ddprepro.catalog.signature import Signature
from ddprepro.diagnose.model import Sighting

_DEVICE = r"\bcuda:\d{1,3}|\bcpu\b|torch\.(?:cuda\.)?\w+Tensor|\d{1,3}(?= does not equal)|(?<=does not equal )\d{1,3}"
_LONGEST_SENTENCE = 260
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = r"(\d{1,12}(?:\.\d{1,2})?) (bytes|[KMG]iB)"
# A process's own CUDA context and NCCL's buffers are outside torch's count too, and can take about this much.
_OWN_OVERHEAD = 3 * 2**30


def _device(word: str) -> str:
    if word.startswith("torch."):
        return "a GPU" if ".cuda." in word else "cpu"
    return f"cuda:{word}" if word.isdigit() else word


def _devices(said: str, location: str | None) -> Iterator[str]:
    line = said.partition("\n")[0][:_LONGEST_SENTENCE].replace("either on cpu or", "")
    names = list(dict.fromkeys(map(_device, re.findall(_DEVICE, line))))
    if len(names) >= 2:
        yield f"Tensors on {names[0]} and on {names[1]} met" + (f" at {location}." if location else ".")


def _size(said: str, *patterns: str) -> float | None:
    found = next(filter(None, (re.search(pattern.format(_SIZE), said) for pattern in patterns)), None)
    return float(found[1]) * _UNITS[found[2]] if found else None


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def _card(said: str, _: str | None) -> Iterator[str]:
    said = " ".join(said.split())
    wanted = _size(said, "Tried to allocate {}")
    total = _size(said, "{} total capacity", "total capaci?ty of {}")
    free = _size(said, "{} (?:is )?free")
    used = _size(said, "{} already allocated", "{} is allocated by PyTorch")
    unused = _size(said, "{} cached", "{} is reserved by PyTorch but unallocated")
    if used is not None and (reserved := _size(said, "{} reserved in total")) is not None:
        unused = reserved - used
    if wanted is None or total is None:
        return
    if wanted > total:
        yield f"One request, of {_gib(wanted)}, is more than the whole card's {_gib(total)}."
    if wanted > total or free is None or used is None or unused is None:
        return
    # In a container the message lists this very process as another: the smallest that could hold what torch has.
    listed = [float(size) * _UNITS[unit] for size, unit in re.findall(rf"Process \d+ has {_SIZE}", said)]
    own = _size(said, "this process has {}") or min((size for size in listed if size >= used + unused), default=None)
    others = total - free - (used + unused if own is None else own)
    yield f"This process's tensors hold {_gib(used)} of the card's {_gib(total)}."
    if own is not None and others > max(wanted - free, total / 20):
        yield f"Other processes hold {_gib(others)}: another job, or other ranks on this card."
    elif own is None and others > max(wanted - free, _OWN_OVERHEAD, total / 10):
        yield f"{_gib(others)} is held outside its allocator, most likely by other processes."
    elif unused > max(wanted, total / 10):
        yield f"{_gib(unused)} more is reserved but unused, in pieces that are too small for the request."


def _collectives(said: str, _: str | None) -> Iterator[str]:
    sides = re.findall(
        r"Rank (\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
        r"(?:SequenceNumber=(\d{1,12}),? ?)?OpType=(\w{1,40})(?:, TensorShape=(\[[\d, ]{0,80}\]))?",
        " ".join(said.split()),
    )
    for rank, number, operation, shape in sides[:2]:
        if number != "0" or shape:  # a side that torch could not decode is printed as number 0
            call = operation + (f" of shape {shape}" if shape else "")
            yield f"Rank {rank} is in {call}" + (f", its collective {number}." if number else ".")


_READERS: dict[str, Callable[[str, str | None], Iterator[str]]] = {
    "devices": _devices,
    "gpu_memory": _card,
    "collectives": _collectives,
}


def facts_of(signature: Signature | None, sighting: Sighting) -> list[str]:
    reader = _READERS[signature.details] if signature and signature.details else None
    return list(reader(sighting.said, sighting.location)) if reader else []
