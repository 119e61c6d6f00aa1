"""The ranks' TCP connections, over which gloo moves every byte, from the kernel's tables."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_ESTABLISHED = "01"
_IPV4_AS_IPV6 = "0000000000000000FFFF0000"


@dataclass(frozen=True)
class Connection:
    rank: int
    here: str  # an address and a port, in the kernel's hexadecimal
    there: str
    unsent: int  # bytes that the other end has not acknowledged
    unread: int


def _sockets(pid: int) -> set[str]:
    targets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.add(os.readlink(descriptor))
    return {target[len("socket:[") : -1] for target in targets if target.startswith("socket:[")}


def _established(pid: int) -> Iterator[tuple[str, str, str, str]]:
    """Each connection in a process's network namespace: its inode, its two ends, and its queues."""
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()):
            if row[3] == _ESTABLISHED:
                yield row[9], row[1].removeprefix(_IPV4_AS_IPV6), row[2].removeprefix(_IPV4_AS_IPV6), row[4]


def read_connections(pid_by_rank: dict[int, int]) -> set[Connection]:
    """Raises OSError or psutil.Error if a rank cannot be looked at."""
    tables: dict[str, list[tuple[str, str, str, str]]] = {}
    pids, found = set(pid_by_rank.values()), set()
    # torchrun's agent holds the store, which only helps to set groups up.
    ports = {psutil.Process(pid).environ().get("MASTER_PORT", "") for pid in pids}
    stores = tuple(f":{int(port):04X}" for port in ports if port.isdigit())
    for rank, pid in pid_by_rank.items():
        process, namespace = psutil.Process(pid), os.readlink(f"/proc/{pid}/ns/net")
        if namespace not in tables:
            tables[namespace] = list(_established(pid))
        own = _sockets(pid)
        if process.ppid() not in pids:
            own -= _sockets(process.ppid())  # what a fork copied, such as a notebook kernel's
        for inode, here, there, queues in tables[namespace]:
            if inode in own and not here.endswith(stores) and not there.endswith(stores):
                unsent, unread = (int(queue, 16) for queue in queues.split(":"))
                found.add(Connection(rank, here, there, unsent, unread))
    return found


def leaving_the_job(connections: set[Connection]) -> set[tuple[int, str]]:
    """The rank, and the far end, of each connection whose far end is not a rank's."""
    ends = {(connection.here, connection.there) for connection in connections}
    return {(one.rank, one.there) for one in connections if (one.there, one.here) not in ends}
