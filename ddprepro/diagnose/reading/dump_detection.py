"""Setting aside, from among the logs, what shows a job's state: Flight Recorder dumps, and py-spy's stacks."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from ddprepro.errors import UsageError

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_DUMP_KEY = re.compile(rb"entries|pg_config|pg_status")
_PY_SPY_THREAD = re.compile(r"(?:^|[\r\n])[ \t]*Thread (\d+|0x[\dA-Fa-f]+) \((idle|active)")
_MAX_CHUNKS_OF_STACKS = 512


@dataclass
class Snapshots:
    dumps: list[str] = field(default_factory=list)  # their paths
    stacks: dict[str, str] = field(default_factory=dict)  # each text, by its source's name
    other_pickles: list[str] = field(default_factory=list)
    has_logs: bool = False

    def takes_pickle(self, name: str, stream: io.BufferedReader) -> bool:
        head = stream.peek()
        if not _PICKLE.match(head):
            return False
        if name == "-":
            raise UsageError("standard input is a binary file, not a log; give Flight Recorder dumps as a folder")
        (self.dumps if _DUMP_KEY.search(head) else self.other_pickles).append(name)
        return True

    def copying_stacks(self, name: str, first: str, rest: Iterator[str]) -> Iterator[str]:
        """The whole text, which may hold an error as well."""
        head = [first]
        if _PY_SPY_THREAD.search(first):
            head += islice(rest, _MAX_CHUNKS_OF_STACKS)
            self.stacks[name] = "".join(head)
        else:
            self.has_logs = True
        yield from head
        yield from rest
