"""Loads the probe into every Python process under test, then runs the sitecustomize that this one shadows."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_probe() -> None:
    folder = os.environ.get("DDPREPRO_EVIDENCE")
    # A user's job may start helpers on a Python older than the probe's syntax, or after the check is over.
    if folder and os.path.isdir(folder) and sys.version_info[:2] >= (3, 8):
        importlib.import_module("ddprepro_probe.event_log").record_into(folder)
        importlib.import_module("ddprepro_probe.install").install()


def _restore_path() -> None:
    """Take this folder out of `sys.path`.

    If PYTHONPATH was unset, a script's `PYTHONPATH=$PYTHONPATH:src` would have made an empty entry where this folder
    now is. An empty entry means the working folder, so that is put in its place.
    """
    was_empty = os.environ.get("DDPREPRO_NO_PYTHONPATH") and os.pathsep in os.environ["PYTHONPATH"]
    place = sys.path.index(_HERE)
    sys.path[place : place + 1] = [os.getcwd()] if was_empty else []


def _run_shadowed() -> None:
    elsewhere = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


try:
    _start_probe()
finally:
    if os.environ.get("DDPREPRO_CHECK") and _HERE in sys.path:
        _restore_path()
    _run_shadowed()
