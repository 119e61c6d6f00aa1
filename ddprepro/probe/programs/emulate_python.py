"""Emulates `python FILE`, `python -c CODE` and `python -m MODULE` in a fork of a server that has imported torch."""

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
from pathlib import Path
from typing import NoReturn

from .. import event_log
from ..protocol import FOLDER_VARIABLE


def _reset_interpreter_state() -> types.ModuleType:
    """Reset the state that a new interpreter would not inherit, and return a new, empty `__main__` module.

    A fork inherits the server's RNG state, but a new process would get its own seed. `random` reseeds itself.
    """
    event_log.record_into(os.environ[FOLDER_VARIABLE])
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
    """Run the user's code in `main`, and return the exit status.

    This must stay a single function, because exactly one stack frame is removed from the printed traceback.
    """
    sys.argv[:] = [arguments[0], *arguments[2:]] if arguments[0] in ("-c", "-m") else arguments
    try:
        if arguments[0] == "-c":
            sys.path[0] = ""
            exec(compile(arguments[1], "<string>", "exec", dont_inherit=True), vars(main))
        elif arguments[0] == "-m":
            sys.path[0] = os.getcwd()
            runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
        else:
            path = os.path.abspath(arguments[0])
            sys.path[0] = os.path.dirname(path)
            vars(main).update(__file__=path, __loader__=SourceFileLoader("__main__", path))
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as system_exit:
        if system_exit.code is None or isinstance(system_exit.code, int):
            return system_exit.code or 0
        print(system_exit.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback = error.__traceback__.tb_next if error.__traceback__ else None
        sys.audit("sys.excepthook", sys.excepthook, type(error), error, traceback)
        sys.excepthook(type(error), error, traceback)
        return 1
    return 0


def run(arguments: list[str]) -> NoReturn:
    """Act like `python *arguments`, then exit the process.

    At exit this does only the steps of interpreter shutdown that a script can observe. It does not unload torch's
    modules, which would take longer than most scripts run.
    """
    main = _reset_interpreter_state()
    status = _run_main(main, arguments)
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    vars(main).clear()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status & 0xFF)
