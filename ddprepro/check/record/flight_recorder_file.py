"""One file from torch's Flight Recorder. It is a pickle, which is read as plain data, and so runs nothing."""

import pickle
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel, Field, ValidationError

from ddprepro.text import one_line

_MAX_BYTES = 128_000_000
_MAX_ENTRIES = 20_000  # the latest


class BadDump(Exception):
    pass


class Entry(BaseModel):
    record_id: int = -1
    pg_id: int = 0
    process_group: tuple[str, str] = ("", "")  # its name and its description
    collective_seq_id: int = Field(ge=0, lt=2**32)
    profiling_name: str
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    output_sizes: list[list[int]] = []
    output_dtypes: list[str] = []
    state: str = ""
    retired: bool = False
    is_p2p: bool = False
    frames: Any = ()  # innermost first; checked once for each place, since they are most of a dump


class DumpFrame(BaseModel):
    filename: str
    line: int
    name: str


class Group(BaseModel):
    ranks: str | list[int] = "[]"


class Status(BaseModel):
    last_enqueued_collective: int = -1


class Dump(BaseModel):
    entries: list[Entry] = []
    pg_config: dict[str, Group] = {}
    pg_status: dict[str | int, Status] = {}


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise BadDump(f"it asks for {one_line(f'{module}.{name}', 80)}, and only plain data is loaded")


def read_dump(path: Path) -> Dump:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise BadDump(f"it is over the limit of {_MAX_BYTES // 10**6} MB")
        with path.open("rb") as file:
            data = _PlainData(file).load()
        if not {"entries", "pg_config"} & data.keys():
            raise BadDump("it is no Flight Recorder dump")
        return Dump.model_validate(data | {"entries": data.get("entries", [])[-_MAX_ENTRIES:]})
    except BadDump:
        raise
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadDump(one_line(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}")) from None
    except OSError as error:
        raise BadDump(error.strerror) from None
    except Exception:  # pickle documents no end to what damaged data may raise
        raise BadDump("it is cut short, or damaged") from None
