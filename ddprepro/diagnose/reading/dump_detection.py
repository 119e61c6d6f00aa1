"""Detecting Flight Recorder dumps and py-spy stacks among the inputs, so that they can be analysed separately."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from ddprepro.errors import UsageError

_PICKLE_HEADER = re.compile(rb"\x80[\x02-\x05]")
_DUMP_KEY = re.compile(rb"entries|pg_config|pg_status")
_JSON_DUMP = re.compile(rb'\W{0,8}\{\s*"(version|entries|pg_\w+|\w+_version|nccl_comm_state)"\s*:')
_JSON_DUMP_KEY = re.compile(rb'"(collective_seq_id|pg_config|nccl_comm_state)"\s*:')
_PY_SPY_THREAD = re.compile(r"(?:^|[\r\n])[ \t]*Thread (\d+|0x[\dA-Fa-f]+) \((idle|active)")
_MAX_STACK_CHUNKS = 512
# Both old and recent releases of torch read these two names. Older ones record nothing unless both are set.
HOW_TO_TURN_ON_DUMPS = "Set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1 before the job starts."
WHERE_DUMPS_ARE = (
    "Flight Recorder dumps can show the rank that the others waited for. Copy ~/.cache/torch/comm_lib_trace_rank_N "
    "(or /tmp/nccl_trace_rank_N) from every node into one folder, and run: ddprepro diagnose FOLDER. "
    f"An older torch may not write them by default. {HOW_TO_TURN_ON_DUMPS}"
)


@dataclass
class DumpsAndStacks:
    """The inputs that show the state of a job at one moment. They are collected while the logs are read."""

    dumps: list[str] = field(default_factory=list)  # the paths of Flight Recorder dumps
    stacks: dict[str, str] = field(default_factory=dict)  # py-spy's output, by the name of its source
    other_pickles: list[str] = field(default_factory=list)
    has_logs: bool = False

    def collect_dump(self, name: str, stream: io.BufferedReader) -> bool:
        """If the stream is a dump in JSON, or any pickle, remember its name and return True. Nothing is loaded."""
        head = stream.peek()
        text = head.replace(b"\0", b"")  # JSON may have been saved as UTF-16.
        is_json_dump = bool(_JSON_DUMP.match(text) and _JSON_DUMP_KEY.search(text))
        if not (is_json_dump or _PICKLE_HEADER.match(head)):
            return False
        if name == "-":
            kind = "a Flight Recorder dump" if is_json_dump else "a binary file"
            raise UsageError(f"standard input is {kind}, not a log; give Flight Recorder dumps as a folder")
        (self.dumps if is_json_dump or _DUMP_KEY.search(head) else self.other_pickles).append(name)
        return True

    def collect_stacks(self, name: str, first_chunk: str, other_chunks: Iterator[str]) -> Iterator[str]:
        """Keep a copy of the text if it is py-spy's output. Yield all of it anyway, as it may also contain an error."""
        head = [first_chunk]
        if _PY_SPY_THREAD.search(first_chunk):
            head += islice(other_chunks, _MAX_STACK_CHUNKS)
            self.stacks[name] = "".join(head)
        else:
            self.has_logs = True
        yield from head
        yield from other_chunks
