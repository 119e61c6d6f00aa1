"""Reading one dump file of torch's Flight Recorder. It is JSON or a pickle, from which only plain data is loaded."""

import json
import pickle
import re
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel, Field, ValidationError

from ddprepro.evidence.events import describe_validation_error
from ddprepro.probe.library_frames import AUTOGRAD_THREAD_NAME
from ddprepro.text import one_line

DEFAULT_GROUP = "0"
_MAX_FILE_BYTES = 128_000_000
_MAX_ENTRIES = 20_000  # Only the latest entries are read.


class BadDump(Exception):
    """A dump cannot be used. The message is a clause that says why."""


class DumpEntry(BaseModel):
    """One collective, send or receive in a dump. The fields have torch's names."""

    record_id: int = -1
    pg_id: int = 0
    process_group: tuple[str, str] = ("", "")  # its name and its description
    collective_seq_id: int = Field(ge=0, lt=2**32)
    p2p_seq_id: int = 0
    profiling_name: str  # such as "nccl:all_reduce" or "nccl:send 0->3"
    thread_name: str = ""
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    output_sizes: list[list[int]] = []
    output_dtypes: list[str] = []
    state: str = ""
    retired: bool = False
    is_p2p: bool = False
    frames: Any = ()  # innermost first; they are most of a dump, so each distinct stack is validated only once

    @property
    def group_name(self) -> str:
        """The name of the entry's process group. It is empty if an older gloo does not name that group."""
        name, description = self.process_group
        return DEFAULT_GROUP if description == "default_pg" or not (name or self.pg_id) else name

    @property
    def operation(self) -> str:
        """The operation as torch spells it, without the backend."""
        return self.profiling_name.partition(":")[2]

    @property
    def is_in_backward(self) -> bool:
        """True if the thread that runs a device's backward passes issued it. That thread has no Python caller."""
        return self.thread_name.startswith(AUTOGRAD_THREAD_NAME)


class DumpGroupConfig(BaseModel):
    """The members of one process group in a dump."""

    desc: str = ""
    ranks: str | list[int] = "[]"


class DumpGroupStatus(BaseModel):
    """The progress of one process group in a dump."""

    last_enqueued_collective: int = -1  # Under NCCL, these two also take the numbers of sends and receives.
    last_completed_collective: int = -1


class Dump(BaseModel):
    """The parts of one rank's Flight Recorder dump that ddprepro uses."""

    entries: list[DumpEntry] = []
    pg_config: dict[str, DumpGroupConfig] = {}
    pg_status: dict[int, DumpGroupStatus] = {}  # by pg_id, which counts the process groups of one rank

    def members(self, group_name: str) -> list[int]:
        """Return the global ranks of a process group, or no ranks if the dump does not list them."""
        ranks = self.pg_config[group_name].ranks if group_name in self.pg_config else ""
        return [int(rank) for rank in re.findall(r"\d+", str(ranks)) if len(rank) <= 6]


class _PlainDataUnpickler(pickle.Unpickler):
    """An unpickler that refuses to load any class or function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise BadDump(f"it refers to {one_line(f'{module}.{name}', 80)}, but for safety only plain data is loaded")


def read_dump(path: Path) -> Dump:
    """Read and validate a dump. Raise BadDump for any problem."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise BadDump(f"it is over the limit of {_MAX_FILE_BYTES // 10**6} MB")
        with path.open("rb") as file:
            data = _PlainDataUnpickler(file).load() if file.peek().startswith(pickle.PROTO) else json.load(file)
        if not {"entries", "pg_config"} & data.keys():
            raise BadDump("it is not a Flight Recorder dump")
        return Dump.model_validate(data | {"entries": data.get("entries", [])[-_MAX_ENTRIES:]})
    except BadDump:
        raise
    except ValidationError as error:
        raise BadDump(describe_validation_error(error)) from None
    except OSError as error:
        raise BadDump(error.strerror) from None
    except Exception:  # pickle's documentation says that damaged data can raise any exception.
        raise BadDump("it is cut short or damaged") from None
