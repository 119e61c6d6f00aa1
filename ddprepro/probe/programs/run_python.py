"""What `python FILE`, `python -c CODE` and `python -m MODULE` do, in a fork of the preloaded server."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import gc
import multiprocessing.process
import os
import runpy
import sys
import tempfile
import threading
import types
from importlib.machinery import BuiltinImporter, SourceFileLoader
from typing import NoReturn

from .. import event_log
from ..protocol import FOLDER_VARIABLE


def _start_afresh() -> types.ModuleType:
    event_log.record_into(os.environ[FOLDER_VARIABLE])
    # Forks share the server's generators; real processes each seed their own. `random` reseeds itself.
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()  # type: ignore[attr-defined]
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    return main


def _run_main(main: types.ModuleType, arguments: list[str]) -> int:
    """One frame, which is left out of the traceback."""
    try:
        if arguments[0] == "-c":
            sys.argv[:], sys.path[0] = ["-c", *arguments[2:]], ""
            exec(compile(arguments[1], "<string>", "exec", dont_inherit=True), vars(main))
        elif arguments[0] == "-m":
            sys.argv[:], sys.path[0] = ["-m", *arguments[2:]], os.getcwd()
            runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
        else:
            path = os.path.abspath(arguments[0])
            sys.argv[:], sys.path[0] = arguments, os.path.dirname(path)
            vars(main).update(__file__=path, __loader__=SourceFileLoader("__main__", path))
            with open(path, "rb") as file:
                code = compile(file.read(), path, "exec", dont_inherit=True)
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


def run(arguments: list[str]) -> NoReturn:
    """`arguments` are what follows `python` on a command line."""
    main = _start_afresh()
    status = _run_main(main, arguments)
    # The visible steps of interpreter shutdown. Unloading torch's modules as well would take longer than most scripts.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    vars(main).clear()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status & 0xFF)
