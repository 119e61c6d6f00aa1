"""Keeps torch's store, which has no authentication, off the network when `run` has all its ranks on one host.

torch listens on every interface, whatever address it is given. A recent torch accepts a socket that is already
listening. Where it does not get one, a filter in the kernel drops what comes from any interface but loopback.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import os
import socket
import struct
import time
from typing import Any, Iterator

from .callbacks import call_safely
from .hide_from_compile import traceable
from .patching import is_torch_at_least
from .protocol import LOOPBACK_VARIABLE

_FIRST_PARAMETERS = ("host_name", "port", "world_size", "is_master")
_SO_ATTACH_FILTER = 26
# Classic BPF, as (code, jump if true, jump if false, operand). Loopback is interface 1 in every network namespace.
_ONLY_LOOPBACK = (
    (0x20, 0, 0, 0xFFFFF008),  # load the index of the packet's interface
    (0x15, 0, 1, 1),  # compare it with 1
    (0x06, 0, 0, 0xFFFFFFFF),  # accept
    (0x06, 0, 0, 0),  # drop
)


def _listen_on_loopback(host: str, port: int) -> socket.socket | None:
    """Return a listening socket, or None if the port is in use, so that torch tries it and raises its own error."""
    if host == "localhost" or host.startswith("127."):
        with contextlib.suppress(OSError, OverflowError):
            return socket.create_server(("127.0.0.1" if host == "localhost" else host, port), backlog=socket.SOMAXCONN)
    return None


def _filter_listening_sockets() -> None:
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _ONLY_LOOPBACK))
    option = struct.pack("HP", len(_ONLY_LOOPBACK), ctypes.addressof(program))
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it is not a socket, or it has been closed
            candidate = socket.socket(fileno=descriptor)
            try:
                is_listening = candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_listening and candidate.getsockname()[0] in ("0.0.0.0", "::"):
                    candidate.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)
            finally:
                candidate.detach()


@contextlib.contextmanager
def _filtering() -> Iterator[None]:
    """Filter the store's socket from a thread, because the store already listens while its constructor waits."""
    is_building = [True]

    def filter_meanwhile() -> None:
        while is_building:
            _filter_listening_sockets()
            time.sleep(0.01)

    _thread.start_new_thread(call_safely, (filter_meanwhile,))
    try:
        yield
    finally:
        is_building.clear()
        call_safely(_filter_listening_sockets)


def _refuses_sockets() -> bool:
    """Return True if the constructor has a parameter for a socket, but its default backend, libuv, cannot use one."""
    return is_torch_at_least("2.4") and not is_torch_at_least("2.8")


def restrict(store_class: Any) -> None:
    """Replace the constructor of TCPStore with one that listens on loopback only."""
    original = store_class.__init__
    takes_a_socket = "master_listen_fd" in (original.__doc__ or "")

    @functools.wraps(original)
    @traceable
    def __init__(store: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(_FIRST_PARAMETERS, args)), **kwargs}
        guard: Any = contextlib.nullcontext()
        if os.environ.get(LOOPBACK_VARIABLE) and given.get("is_master"):
            has_own_socket = len(args) > 7 or given.get("master_listen_fd") is not None
            can_use_socket = takes_a_socket and not _refuses_sockets()
            can_replace = can_use_socket and not has_own_socket and type(given.get("port")) is int
            listener = _listen_on_loopback(str(given.get("host_name")), given["port"]) if can_replace else None
            if listener:
                port = listener.getsockname()[1]  # torch refuses port 0 together with a socket
                if len(args) > 1:
                    args = (args[0], port, *args[2:])
                else:
                    kwargs["port"] = port
                kwargs["master_listen_fd"] = listener.detach()
            else:
                guard = _filtering()
        with guard:
            try:
                original(store, *args, **kwargs)
            except BaseException as error:
                if error.__traceback__:  # keeps this frame out of the case's traceback
                    error.__traceback__ = error.__traceback__.tb_next
                raise

    store_class.__init__ = __init__
