"""The harness's end of the preloaded server."""

import select
import socket
import threading
from collections.abc import Iterable
from multiprocessing.reduction import sendfds

from ddprepro.process.programs import start_program
from ddprepro.reproduce.launch.plan import Plan

# What a DDP script imports on its way to its first optimizer step.
_ALWAYS = ["torch.distributed", "torch.multiprocessing", "torch._dynamo", "numpy.random"]
_WHEN_REQUIRED = {"torchvision": "torchvision", "tensorboard": "torch.utils.tensorboard"}


class WarmServer:
    def __init__(self, executable: str, plans: Iterable[Plan]) -> None:
        required = {name for plan in plans for name in plan.script.requires.modules}
        modules = _ALWAYS + [module for name, module in _WHEN_REQUIRED.items() if name in required]
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = start_program(
                executable, "warm_server", theirs.fileno(), *modules, pass_fds=[theirs.fileno()]
            )
        self._lock = threading.Lock()
        self._ready = False

    def new_keeper(self, stop: threading.Event) -> socket.socket | None:
        """The socket of a fresh keeper, or None if the server is gone and the script must start cold."""
        with self._lock:
            try:
                while not self._ready:
                    if stop.is_set():
                        return None
                    if select.select([self._requests], [], [], 0.1)[0]:
                        if not self._requests.recv(16):
                            return None
                        self._ready = True
                ours, theirs = socket.socketpair()
                with theirs:
                    sendfds(self._requests, [theirs.fileno()])
                return ours
            except OSError:
                return None

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()
