"""Implements --with, which adds the packages that a user's code needs to a built environment."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ddprepro.errors import UsageError

Extras = tuple[str, ...]  # lines of a requirements file
_DEPENDENCY_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt", "requirements/*.txt")


def _requirement_line(text: str) -> str:
    """Convert one value of --with to a line of a requirements file.

    A folder is installed in editable mode, so that a reused environment has its current code.
    """
    path = re.sub(r"\[[\w, -]*\]$", "", text)  # as in .[dev]
    if (path.startswith(".") or "/" in path) and os.path.isdir(folder := os.path.expanduser(path)):
        return f"-e {Path(folder).resolve().as_uri()}{text.removeprefix(path)}"
    invalid = UsageError(f"--with takes one requirement, such as 'timm>=1', or a folder, such as ./mine, not '{text}'")
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise invalid from None
    if requirement.name.endswith((".txt", ".toml", ".whl", ".tar.gz")):
        raise invalid
    if canonicalize_name(requirement.name) == "torch":
        raise UsageError("--with cannot install torch; choose the torch version with --torch")
    return str(requirement)


def parse_extras(values: Iterable[str]) -> Extras:
    """Convert the values of --with to sorted, distinct lines of a requirements file."""
    return tuple(sorted(set(map(_requirement_line, values))))


def hash_extras(extras: Extras) -> str:
    """Return a hash that identifies an environment's --with packages. It changes with a project's dependencies."""
    digest = hashlib.sha256("\n".join(extras).encode())
    for line in extras:
        if line.startswith("-e "):  # a project's folder
            folder = Path(unquote(line.removeprefix("-e file://").partition("[")[0]))
            paths = sorted(path for pattern in _DEPENDENCY_FILES for path in folder.glob(pattern) if path.is_file())
            digest.update(b"".join(path.read_bytes() for path in paths))
    return digest.hexdigest()[:8] if extras else ""
