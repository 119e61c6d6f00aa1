"""--with: the packages that a user's own code needs in a built environment."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ddprepro.errors import UsageError

Extras = tuple[str, ...]  # lines of a requirements file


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


def key_of(extras: Extras) -> str:
    """Tells apart the environments of one torch."""
    return hashlib.sha256("\n".join(extras).encode()).hexdigest()[:8] if extras else ""
