"""Reading the ranks' TCP connections from the kernel's tables. gloo sends all of its data over these connections."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_ESTABLISHED = "01"
_IPV4_MAPPED_PREFIX = "0000000000000000FFFF0000"


@dataclass(frozen=True)
class TcpConnection:
    """One established TCP connection of a rank, with the sizes of its queues."""

    rank: int
    local: str  # an address and a port, in the kernel's hexadecimal notation
    remote: str
    unsent_bytes: int  # not yet acknowledged by the other end
    unread_bytes: int  # It is only compared: any change between two reads shows that data has moved.


def _socket_inodes(pid: int) -> set[str]:
    targets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.add(os.readlink(descriptor))
    return {target[len("socket:[") : -1] for target in targets if target.startswith("socket:[")}


def _read_tcp_tables(pid: int) -> Iterator[tuple[str, str, str, str]]:
    """Yield the inode, the two addresses and the queue sizes of each connection in a process's network namespace."""
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()):
            if row[3] == _ESTABLISHED:
                yield row[9], row[1].removeprefix(_IPV4_MAPPED_PREFIX), row[2].removeprefix(_IPV4_MAPPED_PREFIX), row[4]


def read_connections(pid_by_rank: dict[int, int]) -> set[TcpConnection]:
    """Return the connections of the ranks. Raise OSError or psutil.Error if a rank's process cannot be read.

    Connections to the store in torchrun's agent are left out, because it is only used to set up process groups.
    """
    tables_by_namespace: dict[str, list[tuple[str, str, str, str]]] = {}
    pids = set(pid_by_rank.values())
    ports = {psutil.Process(pid).environ().get("MASTER_PORT", "") for pid in pids}
    store_ports = tuple(f":{int(port):04X}" for port in ports if port.isdigit())
    connections = set()
    for rank, pid in pid_by_rank.items():
        namespace = os.readlink(f"/proc/{pid}/ns/net")
        if namespace not in tables_by_namespace:
            tables_by_namespace[namespace] = list(_read_tcp_tables(pid))
        inodes = _socket_inodes(pid)
        if (parent_pid := psutil.Process(pid).ppid()) not in pids:
            inodes -= _socket_inodes(parent_pid)  # A fork copies the parent's sockets, such as a notebook kernel's.
        for inode, local, remote, queues in tables_by_namespace[namespace]:
            if inode in inodes and not local.endswith(store_ports) and not remote.endswith(store_ports):
                connections.add(TcpConnection(rank, local, remote, *(int(size, 16) for size in queues.split(":"))))
    return connections


def external_connections(connections: set[TcpConnection]) -> set[tuple[int, str]]:
    """Return the rank and the remote address of each connection whose other end is not a rank."""
    endpoints = {(connection.local, connection.remote) for connection in connections}
    return {(tcp.rank, tcp.remote) for tcp in connections if (tcp.remote, tcp.local) not in endpoints}
