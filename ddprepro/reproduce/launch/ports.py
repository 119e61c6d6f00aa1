"""Free ports that stay free."""

import contextlib
import random
import socket
from collections.abc import Iterator

# Below Linux's ephemeral range, from which any outgoing connection could take the port first, and below torch's 29500.
_PORTS = range(20000, 29000)


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    for port in random.SystemRandom().sample(_PORTS, 200):
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                # Other runs try the same abstract name, which vanishes with this process.
                claim.bind(f"\0ddprepro-port-{port}")
                with socket.socket() as trial:
                    trial.bind(("", port))
            except OSError:
                continue
            yield port
            return
    raise OSError(f"no free port from {_PORTS.start} to {_PORTS.stop}")
