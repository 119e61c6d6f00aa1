"""The Pythons that are already on this machine."""

import json
import os
import re
import sys
from pathlib import Path

from packaging.version import Version

from ddprepro.reproduce.interpreters import uv


def installed_pythons() -> dict[str, str]:
    """An executable for each minor version, such as '3.9', taking its newest patch."""
    found = [(Version(".".join(map(str, sys.version_info[:3]))), os.path.realpath(sys.executable))]
    # A shim may mean another Python in another folder, and asking each one takes uv seconds.
    path = os.pathsep.join(folder for folder in os.get_exec_path() if Path(folder).name != "shims")
    listed = uv.ask("python", "list", "--only-installed", "--output-format=json", variables=os.environ | {"PATH": path})
    for entry in json.loads(listed):
        if entry["implementation"] == "cpython" and entry["variant"] == "default":
            found.append((Version(entry["version"]), os.path.abspath(entry["path"])))
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for python in pyenv.glob("versions/*/bin/python"):
        if re.fullmatch(r"3\.\d+\.\d+", python.parent.parent.name):
            found.append((Version(python.parent.parent.name), str(python)))
    return {f"{v.major}.{v.minor}": executable for v, executable in sorted(found) if not v.is_prerelease}
