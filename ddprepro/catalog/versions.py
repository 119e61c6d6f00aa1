"""Which of a case's expectations holds on which versions."""

import re

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ddprepro.catalog.record import Expectation, Record

# The last minor release of each finished major series of torch.
_LAST_MINOR = {1: 13}


def release_of(version: str) -> Version:
    """The release numbers alone: 2.12.0a0+abc matches neither <2.12 nor >=2.12, but 2.12.0 does."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return Version(numbers[0] if numbers else "0")


def is_prerelease(version: str) -> bool:
    return bool(re.match(r"[\d.]+(a|b|rc|dev)", version))


def in_range(version: str, allowed: str) -> bool:
    return release_of(version) in SpecifierSet(allowed)


def release_before(version: Version) -> str:
    if version.micro:
        return f"{version.major}.{version.minor}.{version.micro - 1}"
    if version.minor:
        return f"{version.major}.{version.minor - 1}"
    return f"{version.major - 1}.{_LAST_MINOR.get(version.major - 1, 0)}"


def _fitting(record: Record, python: str, backend: str | None) -> list[Expectation]:
    """A `backend` of None is one that is not known yet."""
    return [e for e in record.expect if in_range(python, e.python) and (not backend or e.backend in (None, backend))]


def expectation_for(record: Record, torch: str, python: str, backend: str | None = "gloo") -> Expectation | None:
    return next((e for e in _fitting(record, python, backend) if in_range(torch, e.torch)), None)


def fixed_upstream_in(record: Record, torch: str, python: str, backend: str) -> Version | None:
    """The newest declared end of the failure, if this torch is past it."""
    ends = [
        Version(bound.version)
        for expected in _fitting(record, python, backend)
        for bound in SpecifierSet(expected.torch)
        if bound.operator == "<"
    ]
    return max((end for end in ends if end <= release_of(torch)), default=None)


def declared_ranges(record: Record) -> str:
    ranges = [
        " with ".join(filter(None, [e.torch and f"torch {e.torch}", e.python and f"Python {e.python}", e.backend]))
        for e in record.expect
    ]
    return "all versions" if "" in ranges else "; ".join(ranges)
