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
    for entry in json.loads(uv.ask("python", "list", "--only-installed", "--output-format=json")):
        if entry["implementation"] == "cpython" and entry["variant"] == "default":
            found.append((Version(entry["version"]), os.path.abspath(entry["path"])))
    # uv sees only those of pyenv's Pythons that are switched on.
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for python in pyenv.glob("versions/*/bin/python"):
        if re.fullmatch(r"3\.\d+\.\d+", python.parent.parent.name):
            found.append((Version(python.parent.parent.name), str(python)))
    # A shim may mean another Python in another folder.
    return {f"{v.major}.{v.minor}": path for v, path in sorted(found) if "/shims/" not in path and not v.is_prerelease}
