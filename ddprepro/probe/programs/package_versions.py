"""Prints, as JSON, the package and the version that provide each of the modules in `sys.argv[1:]`."""

from __future__ import annotations

import contextlib
import json
import sys
from importlib import metadata


def _describe(module: str, packages: dict[str, list[str]]) -> str:
    package = packages.get(module, [module])[0]
    with contextlib.suppress(metadata.PackageNotFoundError):
        return f"{package} {metadata.version(package)}"
    return module


if __name__ == "__main__":
    by_module: dict[str, list[str]] = getattr(metadata, "packages_distributions", dict)()  # It is new in Python 3.10.
    print("\n" + json.dumps([_describe(module, by_module) for module in sys.argv[1:]]))
