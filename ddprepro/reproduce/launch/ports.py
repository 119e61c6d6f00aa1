"""Reserves a free TCP port, so that concurrent ddprepro runs do not choose the same one."""

import contextlib
import random
import socket
from collections.abc import Iterator

# These are below torch's default of 29500, and below Linux's ephemeral ports, which any outgoing connection may take.
_PORTS = range(20000, 29000)


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """Yield a free port that no other ddprepro run will choose until the context exits.

    The reservation is an abstract Unix socket named after the port, which disappears when this process exits.
    """
    for port in random.SystemRandom().sample(_PORTS, 200):
        with socket.socket(socket.AF_UNIX) as reservation:
            try:
                reservation.bind(f"\0ddprepro-port-{port}")
                with socket.socket() as test_socket:
                    test_socket.bind(("", port))
            except OSError:
                continue
            yield port
            return
    raise OSError(f"no free port from {_PORTS.start} to {_PORTS.stop}")
