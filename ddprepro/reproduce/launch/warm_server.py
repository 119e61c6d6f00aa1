"""Starts and controls the warm-start server, which imports torch once and then forks for each script."""

import select
import socket
import threading
from collections.abc import Iterable
from multiprocessing.reduction import sendfds

from ddprepro.process.start_probe_program import start_program
from ddprepro.reproduce.launch.command_line import LaunchPlan

# A DDP script imports these modules before its first optimizer step.
_ALWAYS_IMPORTED = ["torch.distributed", "torch.multiprocessing", "torch._dynamo", "numpy.random"]
_IMPORTED_IF_REQUIRED = {"torchvision": "torchvision", "tensorboard": "torch.utils.tensorboard"}


def modules_to_import(plans: Iterable[LaunchPlan]) -> list[str]:
    """Return the slow modules that the scripts need, apart from those that the server always imports."""
    required = {name for plan in plans for name in plan.script.requires.modules}
    return [module for name, module in _IMPORTED_IF_REQUIRED.items() if name in required]


class WarmServer:
    """A handle to a running warm-start server, which has imported torch and `modules`."""

    def __init__(
        self, executable: str, modules: list[str], program: str = "warm_server", variables: dict[str, str] | None = None
    ) -> None:
        self._requests, remote = socket.socketpair()
        with remote:
            self._process = start_program(
                executable,
                program,
                remote.fileno(),
                *_ALWAYS_IMPORTED,
                *modules,
                variables=variables,
                pass_fds=[remote.fileno()],
            )
        self._lock = threading.Lock()
        self._ready = False

    def fork_supervisor(self, stop: threading.Event) -> socket.socket | None:
        """Return a socket to a newly forked case supervisor, or None if the script must start cold instead."""
        with self._lock:
            try:
                while not self._ready:
                    if stop.is_set():
                        return None
                    if select.select([self._requests], [], [], 0.1)[0]:
                        if not self._requests.recv(16):
                            return None
                        self._ready = True
                local, remote = socket.socketpair()
                with remote:
                    sendfds(self._requests, [remote.fileno()])
                return local
            except OSError:
                return None

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()
