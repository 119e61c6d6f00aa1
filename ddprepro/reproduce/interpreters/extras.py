"""--with: the packages that a user's own code needs in a built environment."""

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


def _as_line(text: str) -> str:
    path = re.sub(r"\[[\w, -]*\]$", "", text)  # as in .[dev]
    if (path.startswith(".") or "/" in path) and os.path.isdir(folder := os.path.expanduser(path)):
        # Editable, or an environment that is used again would hold yesterday's code.
        return f"-e {Path(folder).resolve().as_uri()}{text.removeprefix(path)}"
    refusal = UsageError(f"--with takes one requirement, such as 'timm>=1', or a folder, such as ./mine, not '{text}'")
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise refusal from None
    if requirement.name.endswith((".txt", ".toml", ".whl", ".tar.gz")):
        raise refusal
    if canonicalize_name(requirement.name) == "torch":
        raise UsageError("--torch chooses torch's version; --with is for other packages")
    return str(requirement)


def parse_extras(given: Iterable[str]) -> Extras:
    return tuple(sorted(set(map(_as_line, given))))


def _dependency_files(line: str) -> list[Path]:
    """Return the files in which a project's folder declares its dependencies."""
    if not line.startswith("-e "):
        return []
    folder = Path(unquote(line.removeprefix("-e file://").partition("[")[0]))
    return sorted(path for pattern in _DEPENDENCY_FILES for path in folder.glob(pattern) if path.is_file())


def key_of(extras: Extras) -> str:
    """Tell apart the environments of one torch. A project whose dependencies have changed gets a new one."""
    digest = hashlib.sha256("\n".join(extras).encode())
    for line in extras:
        for path in _dependency_files(line):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8] if extras else ""
