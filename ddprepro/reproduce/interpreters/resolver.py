"""Chooses the torch release, the Python version and the packages to install for a requested torch version."""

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
from ddprepro.reproduce.interpreters.extra_packages import Extras
from ddprepro.reproduce.interpreters.installed_pythons import installed_pythons

_MIN_TORCH_VERSION = "1.6"
VERSION_RE = r"v?\d{1,3}\.\d{1,3}(\.\d{1,3})?"
# In order of preference. 3.14 is late because it starts DataLoader workers differently from what most users have.
_PYTHON_VERSIONS = ["3.13", "3.12", "3.11", "3.10", "3.9", "3.8", "3.14", "3.15"]
_PACKAGES = {  # each package, with the torch versions that need it ("" for all)
    "torchvision>=0.7": "",  # older versions accept any torch, which would hide a missing wheel
    "tensorboard": "",
    "ipykernel": "",
    "easydict": "",
    "attrdict": "",
    "numpy": "",
    "numpy<2": "<2.3",  # these torch versions were built against NumPy 1
    "setuptools<59.6": "<1.11",  # these torch versions import pkg_resources and distutils.version
}
PREINSTALLED_MODULES = {re.split("[<>]", package)[0] for package, torches in _PACKAGES.items() if not torches}
_INDEX_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
_COMPILE = ("pip", "compile", "-", "--python", sys.executable, "--no-header", "--no-annotate")


@dataclass(frozen=True)
class TorchRelease:
    """A torch release, such as 2.11.0, that is available for this platform."""

    version: str
    pythons: list[str]  # the Python versions that it has wheels for, in order of preference


@dataclass(frozen=True)
class BuildRecipe:
    """The Python and the exact package versions from which an environment is built."""

    python: str  # an executable, or a version for uv to download
    python_version: str
    pins: list[str]
    index_flags: list[str]
    constraints: list[str]  # the requirements that must still hold after the --with packages are added


def parse_version(text: str) -> str:
    """Validate and normalize a value of --torch: "latest", or a version with two or three numbers."""
    version = text.strip().lower()
    if version == "latest":
        return version
    if not re.fullmatch(VERSION_RE, version):
        accepted = "a version such as 2.11 or 2.11.0, or 'latest' (run and run-all also take 'affected')"
        raise UsageError(f"--torch takes {accepted}, not '{text}'")
    version = version.removeprefix("v")
    if not in_range(version, f">={_MIN_TORCH_VERSION}"):
        raise UsageError(f"torch {version} is too old; --torch supports {_MIN_TORCH_VERSION}.0 and later")
    return version


def is_exact(request: str) -> bool:
    """Return True if a requested version names one release (2.11.0), not a series (2.11)."""
    return request.count(".") == 2


def to_specifier(request: str) -> str:
    """Convert a requested torch version to a version specifier, which is empty for "latest"."""
    if request == "latest":
        return ""
    return f"=={request}" if is_exact(request) else f"=={request}.*"


def _resolve_pins(requirements: list[str], python: str, *flags: str, env: dict[str, str] | None = None) -> list[str]:
    """Resolve the requirements with uv, and return one `name==version` line for each package."""
    flags = ("--only-binary=:all:", "--python-version", python, *flags)
    output = uv.query(*_COMPILE, *flags, stdin="\n".join(requirements), env=env)
    return [line for line in output.splitlines() if re.match(r"[\w.-]+==", line)]


def _newest_torch_for(python: str, specifier: str) -> Version | None:
    """Return the newest torch release that matches the specifier and has a wheel for this Python version."""
    try:
        pin = _resolve_pins([f"torch>={_MIN_TORCH_VERSION}", f"torch{specifier}"], python, "--no-deps")[0]
    except uv.NoSolution:
        return None
    return release_of(pin.partition("==")[2])


def all_releases(specifier: str) -> list[str]:
    """Return all torch releases that match a specifier, oldest first.

    uv cannot list versions, so it is asked repeatedly for the newest release below the previous answer.
    """

    def releases_for(python: str) -> list[Version]:
        releases: list[Version] = []
        while newest := _newest_torch_for(python, f"{specifier},<{releases[-1]}" if releases else specifier):
            releases.append(newest)
        return releases

    with ThreadPoolExecutor(len(_PYTHON_VERSIONS)) as pool:
        return [str(release) for release in sorted(set(chain(*pool.map(releases_for, _PYTHON_VERSIONS))))]


def newest_release(specifier: str) -> TorchRelease | None:
    newest = {python: version for python in _PYTHON_VERSIONS if (version := _newest_torch_for(python, specifier))}
    if not newest:
        return None
    version = max(newest.values())
    return TorchRelease(str(version), [python for python in newest if newest[python] == version])


def preferred_pythons(release: TorchRelease) -> list[str]:
    """Sort the Python versions of a release so that the installed ones come first.

    Python 3.10 comes last for torch 1.11, because there torchrun always has a segmentation fault in its exit barrier.
    """
    installed = installed_pythons()
    crashing = "3.10" if in_range(release.version, "==1.11.*") else None
    return sorted(release.pythons, key=lambda python: (python == crashing, python not in installed))


def _user_chose_an_index() -> bool:
    """Return True if uv's environment variables or configuration select a package index or a torch backend."""
    if any(name in os.environ for name in (*_INDEX_VARIABLES, "UV_TORCH_BACKEND")):
        return True
    arguments = (*_COMPILE, "--emit-index-url", "--emit-find-links")
    if uv.query(*arguments) != uv.query(*arguments, "--no-config"):
        return True
    with contextlib.suppress(UsageError):  # --show-settings is not a stable flag of uv
        return "torch_backend: Some" in uv.query(*_COMPILE, "--show-settings")
    return False


def resolve_on_pytorch_index(requirements: list[str], python: str) -> tuple[list[str], list[str]] | None:
    """Return the pinned packages and uv's index flags, or None if the user chose an index or this one fails.

    PyTorch's own index has a build for each driver and a small CPU build, but it may be unreachable.
    """
    if not _user_chose_an_index():
        flags = ["--torch-backend=auto"]
        fail_fast = {**os.environ, "UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": "10"}
        with contextlib.suppress(UsageError):
            return _resolve_pins(requirements, python, *flags, env=fail_fast), flags
    return None


def choose_recipe(release: TorchRelease, extras: Extras = ()) -> BuildRecipe:
    """Return the recipe for the most preferred Python version on which all requirements can be resolved.

    The --with packages are resolved here too, so that a conflict is reported before gigabytes are downloaded. They do
    not need to have wheels.
    """
    requirements = [f"torch=={release.version}"]
    requirements += [package for package, torches in _PACKAGES.items() if in_range(release.version, torches)]
    installed = installed_pythons()
    first_error = None
    for python in preferred_pythons(release):
        try:
            pins, flags = resolve_on_pytorch_index(requirements, python) or (_resolve_pins(requirements, python), [])
            if extras:
                # uv keeps a folder's dependencies in its cache when only requirements.txt has changed. --upgrade makes
                # it read them again, and also works offline, which --refresh does not.
                all_requirements = "\n".join([*requirements, *extras])
                uv.query(*_COMPILE, "--upgrade", "--python-version", python, *flags, stdin=all_requirements)
            return BuildRecipe(installed.get(python, python), python, pins, flags, requirements)
        except uv.NoSolution as error:
            first_error = first_error or error
    raise UsageError(f"the required packages cannot be resolved for torch {release.version} (uv: {first_error})")
