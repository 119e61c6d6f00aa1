"""--with: the packages that a user's own code needs in a built environment."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ddprepro.errors import UsageError

Extras = tuple[str, ...]  # lines of a requirements file


def _as_line(text: str) -> str:
    folder = Path(text).expanduser()
    if (text.startswith(".") or "/" in text) and folder.is_dir():
        # Editable, or an environment that is used again would hold yesterday's code.
        return f"-e {folder.resolve().as_uri()}"
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise UsageError(
            f"--with takes one requirement, such as timm or 'timm>=1', or a project's folder, not '{text}'"
        ) from None
    if canonicalize_name(requirement.name) == "torch":
        raise UsageError("--torch chooses torch's version; --with is for other packages")
    return str(requirement)


def parse_extras(given: Iterable[str]) -> Extras:
    return tuple(sorted(set(map(_as_line, given))))


def key_of(extras: Extras) -> str:
    """Tells apart the environments of one torch."""
    return hashlib.sha256("\n".join(extras).encode()).hexdigest()[:8] if extras else ""
