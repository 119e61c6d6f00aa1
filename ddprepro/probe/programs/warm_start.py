"""What `python script` and `torchrun script` do, in a fork of the preloaded server."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import gc
import multiprocessing.process
import os
import signal
import sys
import tempfile
import threading
import types
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from .. import events, quick_imports
from ..protocol import FOLDER_VARIABLE, Reaped
from . import private_shm
from .descendants import returncode_of
from .keeper import Job


def _become_fresh_interpreter(script: str) -> types.ModuleType:
    # Forks share the server's generators; real processes each seed their own. `random` reseeds itself.
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()  # type: ignore[attr-defined]
    main = types.ModuleType("__main__")
    path = os.path.abspath(script)
    vars(main).update(__file__=path, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path))
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    sys.argv[:] = [script]
    sys.path[0] = os.path.dirname(path)
    return main


def _run_main(main: types.ModuleType) -> int:
    try:
        with open(str(main.__file__), "rb") as file:
            code = compile(file.read(), str(main.__file__), "exec", dont_inherit=True)
        exec(code, vars(main))
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback = error.__traceback__.tb_next if error.__traceback__ else None
        sys.audit("sys.excepthook", sys.excepthook, type(error), error, traceback)
        sys.excepthook(type(error), error, traceback)
        return 1
    return 0


def _run_script(script: str) -> NoReturn:
    main = _become_fresh_interpreter(script)
    status = _run_main(main)
    # The visible steps of interpreter shutdown. Unloading torch's modules as well would take longer than most scripts.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    vars(main).clear()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status & 0xFF)


def _rank_environment(rank: int, ranks: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _run_ranks(script: str, ranks: int) -> NoReturn:
    # The store has threads, so it starts after the forks; the ranks wait for it at this gate.
    gate, opener = os.pipe()
    running = set()
    for rank in range(ranks):
        os.environ.update(_rank_environment(rank, ranks))
        pid = os.fork()
        if not pid:
            os.setsid()
            os.close(opener)
            os.read(gate, 1)
            os.close(gate)
            _run_script(script)
        running.add(pid)
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    _store = sys.modules["torch.distributed"].TCPStore(address, port, 1, True, wait_for_workers=False)
    os.close(opener)
    failed = False
    while running:
        pid, status = os.wait()
        running.discard(pid)
        events.emit(Reaped(pid, returncode_of(status)))
        if status and not failed:
            failed = True
            for survivor in running:
                with contextlib.suppress(OSError):
                    os.killpg(survivor, signal.SIGTERM)
    os._exit(int(failed))


def run(job: Job, preloaded: list[str]) -> None:
    os.environ[quick_imports.VARIABLE] = " ".join(preloaded)
    events.record_into(os.environ[FOLDER_VARIABLE])
    if job["shm_size"]:
        private_shm.enter(job["shm_size"])
    if job["ranks"]:
        _run_ranks(job["script"], job["ranks"])
    _run_script(job["script"])
