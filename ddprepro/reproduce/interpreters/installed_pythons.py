"""Finds the Python interpreters that are installed on this machine."""

import json
import os
import re
import sys
from pathlib import Path

from packaging.version import Version

from ddprepro.reproduce.interpreters import uv


def installed_pythons() -> dict[str, str]:
    """Return, for each minor version such as '3.9', the executable of its newest installed patch release."""
    pythons = [(Version(".".join(map(str, sys.version_info[:3]))), os.path.realpath(sys.executable))]
    # Leave out shims: the Python that a shim runs depends on the current folder, and uv takes seconds to query them.
    path = os.pathsep.join(folder for folder in os.get_exec_path() if Path(folder).name != "shims")
    listed = uv.query("python", "list", "--only-installed", "--output-format=json", env=os.environ | {"PATH": path})
    for item in json.loads(listed):
        if item["implementation"] == "cpython" and item["variant"] == "default":
            pythons.append((Version(item["version"]), os.path.abspath(item["path"])))
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for python in pyenv.glob("versions/*/bin/python"):
        if re.fullmatch(r"3\.\d+\.\d+", python.parent.parent.name):
            pythons.append((Version(python.parent.parent.name), str(python)))
    return {f"{v.major}.{v.minor}": executable for v, executable in sorted(pythons) if not v.is_prerelease}
