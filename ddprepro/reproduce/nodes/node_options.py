"""Parses the flags that describe a multi-node run: --nnodes, --node-rank, --rdzv-endpoint and --rdzv-timeout."""

import os
import re
import socket
from dataclasses import dataclass

import psutil

from ddprepro.errors import UsageError, check_seconds

_TORCHRUN_PORT = 29400


@dataclass(frozen=True)
class Topology:
    """The number of nodes, this node's rank, the address of node 0, and the seconds to wait for all nodes to join."""

    nodes: int
    node_rank: int
    host: str
    port: int
    timeout: float

    @classmethod
    def parse(cls, nodes: int, node_rank: int | None, endpoint: str | None, timeout: float) -> "Topology | None":
        """Validate the flags. Return None for a run on a single node."""
        if nodes < 1:
            raise UsageError(f"--nnodes must be at least 1, not {nodes}")
        if node_rank is not None and not 0 <= node_rank < nodes:
            raise UsageError(f"--node-rank must be from 0 to {nodes - 1} with --nnodes {nodes}, not {node_rank}")
        if nodes == 1:
            return None
        if node_rank is None or not endpoint:
            raise UsageError("--nnodes above 1 needs --node-rank K and --rdzv-endpoint HOST:PORT")
        check_seconds("--rdzv-timeout", timeout)
        parts = re.fullmatch(r"(?:\[([^\]]+)\]|([^:]+))(?::(\d{1,5}))?", endpoint)
        port = int(parts[3] or _TORCHRUN_PORT) if parts else 0
        if not parts or not 0 < port < 65536:
            raise UsageError(f"--rdzv-endpoint takes HOST:PORT, not '{endpoint}'")
        return cls(nodes, node_rank, parts[1] or parts[2], port, timeout)

    def interface(self) -> str:
        """Return the network interface that leads to node 0.

        By default, gloo uses the interface of the host name, which is often the loopback interface.
        """
        if configured := os.environ.get("GLOO_SOCKET_IFNAME"):
            return configured
        try:
            family, _, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(address)  # looks up the route, and sends nothing
                local_address = route.getsockname()[0]
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot reach --rdzv-endpoint {self.host}: {error}") from None
        interfaces = psutil.net_if_addrs()
        return next((name for name in interfaces if local_address in [a.address for a in interfaces[name]]), "lo")
