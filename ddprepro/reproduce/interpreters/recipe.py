"""Choosing the release, the Python and the packages for a requested torch version."""

import contextlib
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain

from packaging.version import Version

from ddprepro.catalog.versions import in_range, release_of
from ddprepro.errors import UsageError
from ddprepro.reproduce.interpreters import uv
from ddprepro.reproduce.interpreters.extras import Extras
from ddprepro.reproduce.interpreters.pythons import installed_pythons

_OLDEST = "1.6"
VERSION = r"v?\d{1,3}\.\d{1,3}(\.\d{1,3})?"
# In order of preference. 3.14 comes late because it changes how DataLoader workers start, and so what most users see.
_PYTHONS = ["3.13", "3.12", "3.11", "3.10", "3.9", "3.8", "3.14", "3.15"]
_PACKAGES = {
    "torchvision>=0.7": "",  # older ones accept any torch, and would hide a missing wheel
    "tensorboard": "",
    "ipykernel": "",
    "easydict": "",
    "attrdict": "",
    "numpy": "",
    "numpy<2": "<2.3",  # built against NumPy 1
    "setuptools<59.6": "<1.11",  # these import pkg_resources and distutils.version
}
MODULES = {re.split("[<>]", package)[0] for package, torches in _PACKAGES.items() if not torches}
_INDEX_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
_COMPILE = ("pip", "compile", "-", "--python", sys.executable, "--no-header", "--no-annotate")


@dataclass(frozen=True)
class Release:
    version: str
    pythons: list[str]  # those that have a wheel of it, in order of preference


@dataclass(frozen=True)
class Recipe:
    python: str  # an executable, or a version for uv to download
    python_version: str
    pins: list[str]
    index_flags: list[str]
    limits: list[str]  # what must still hold once a user's packages are added


def parse_version(text: str) -> str:
    version = text.strip().lower()
    if version == "latest":
        return version
    if not re.fullmatch(VERSION, version):
        raise UsageError(
            f"--torch takes a version such as 2.11 or 2.11.0, or latest (in a run, also affected), not '{text}'"
        )
    version = version.removeprefix("v")
    if not in_range(version, f">={_OLDEST}"):
        raise UsageError(f"--torch reaches back to {_OLDEST}.0, and {version} is older")
    return version


def is_exact(request: str) -> bool:
    return request.count(".") == 2


def version_range(request: str) -> str:
    return "" if request == "latest" else f"=={request}" if is_exact(request) else f"=={request}.*"


def _pins(requirements: list[str], python: str, *flags: str, variables: dict[str, str] | None = None) -> list[str]:
    flags = ("--only-binary=:all:", "--python-version", python, *flags)
    answer = uv.ask(*_COMPILE, *flags, stdin="\n".join(requirements), variables=variables)
    return [line for line in answer.splitlines() if re.match(r"[\w.-]+==", line)]


def _newest_for(python: str, allowed: str) -> Version | None:
    """Each Python sees only the releases that have a wheel for it."""
    try:
        pin = _pins([f"torch>={_OLDEST}", f"torch{allowed}"], python, "--no-deps")[0]
    except uv.NoSolution:
        return None
    return release_of(pin.partition("==")[2])


def all_releases(allowed: str) -> list[str]:
    """Oldest first. uv lists no versions, so it is asked for the newest below the last one, again and again."""

    def seen_by(python: str) -> list[Version]:
        found: list[Version] = []
        while newest := _newest_for(python, f"{allowed},<{found[-1]}" if found else allowed):
            found.append(newest)
        return found

    with ThreadPoolExecutor(len(_PYTHONS)) as pool:
        return [str(release) for release in sorted(set(chain.from_iterable(pool.map(seen_by, _PYTHONS))))]


def newest_release(allowed: str) -> Release | None:
    newest = {python: version for python in _PYTHONS if (version := _newest_for(python, allowed))}
    if not newest:
        return None
    version = max(newest.values())
    return Release(str(version), [python for python in newest if newest[python] == version])


def preferred_pythons(release: Release) -> list[str]:
    installed = installed_pythons()
    # There, torchrun ends with a segmentation fault in its exit barrier, whatever the script did.
    unsound = "3.10" if in_range(release.version, "==1.11.*") else None
    return sorted(release.pythons, key=lambda python: (python == unsound, python not in installed))


def _user_chose_an_index() -> bool:
    if any(name in os.environ for name in (*_INDEX_VARIABLES, "UV_TORCH_BACKEND")):
        return True
    show = (*_COMPILE, "--emit-index-url", "--emit-find-links")
    if uv.ask(*show) != uv.ask(*show, "--no-config"):
        return True
    with contextlib.suppress(UsageError):  # the flag is one that uv does not promise to keep
        return "torch_backend: Some" in uv.ask(*_COMPILE, "--show-settings")
    return False


def _resolve(requirements: list[str], python: str) -> tuple[list[str], list[str]]:
    """The pins, and the flags that they were found with."""
    if not _user_chose_an_index():
        # PyTorch's own index has a build for each driver, and a small one for no GPU. It may be out of reach.
        flags = ["--torch-backend=auto"]
        impatient = {**os.environ, "UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": "10"}
        with contextlib.suppress(UsageError):
            return _pins(requirements, python, *flags, variables=impatient), flags
    return _pins(requirements, python), []


def choose_recipe(release: Release, extras: Extras = ()) -> Recipe:
    requirements = [f"torch=={release.version}"]
    requirements += [package for package, torches in _PACKAGES.items() if in_range(release.version, torches)]
    installed = installed_pythons()
    problem = None
    for python in preferred_pythons(release):
        try:
            pins, flags = _resolve(requirements, python)
            if extras:  # said now, and not after gigabytes of downloads; these need not come as wheels
                # uv keeps a folder's dependencies in its cache when only requirements.txt has changed. --upgrade makes
                # it read them again, and also works offline, which --refresh does not.
                wanted = "\n".join([*requirements, *extras])
                uv.ask(*_COMPILE, "--upgrade", "--python-version", python, *flags, stdin=wanted)
            return Recipe(installed.get(python, python), python, pins, flags, requirements)
        except uv.NoSolution as error:
            problem = problem or error
    raise UsageError(f"no set of packages fits torch {release.version} (uv: {problem})")
