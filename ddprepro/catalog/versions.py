"""Comparing versions of torch and Python, and choosing which of a case's expectations applies to them."""

import re

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ddprepro.catalog.case_toml_schema import CaseRecord, Expectation

_LAST_MINOR_OF_MAJOR = {1: 13}  # torch 1.13 was followed by torch 2.0


def release_of(version: str) -> Version:
    """Return a version without its suffixes.

    A build such as 2.12.0a0+abc matches neither <2.12 nor >=2.12, but its release, 2.12.0, matches the second.
    """
    numbers = re.match(r"\d+(\.\d+)*", version)
    return Version(numbers[0] if numbers else "0")


def is_prerelease(version: str) -> bool:
    return bool(re.match(r"[\d.]+(a|b|rc|dev)", version))


def in_range(version: str, allowed: str) -> bool:
    return release_of(version) in SpecifierSet(allowed)


def release_before(version: Version) -> str:
    """Return the torch release that came just before this one."""
    if version.micro:
        return f"{version.major}.{version.minor}.{version.micro - 1}"
    if version.minor:
        return f"{version.major}.{version.minor - 1}"
    return f"{version.major - 1}.{_LAST_MINOR_OF_MAJOR.get(version.major - 1, 0)}"


def _expectations_for(record: CaseRecord, python: str, backend: str | None) -> list[Expectation]:
    """Return the expectations for this Python and backend, on any torch. `backend` is None if not yet known."""
    for_python = [expected for expected in record.expect if in_range(python, expected.python)]
    return [expected for expected in for_python if not backend or expected.backend in (None, backend)]


def expectation_for(record: CaseRecord, torch: str, python: str, backend: str | None = "gloo") -> Expectation | None:
    """Return how the broken script is expected to fail on these versions, or None if it is not expected to fail."""
    candidates = _expectations_for(record, python, backend)
    return next((expected for expected in candidates if in_range(torch, expected.torch)), None)


def upstream_fix_version(record: CaseRecord, torch: str, python: str, backend: str) -> Version | None:
    """Return the newest release, no later than `torch`, in which the record says that the failure was fixed."""
    candidates = _expectations_for(record, python, backend)
    bounds = [bound for expected in candidates for bound in SpecifierSet(expected.torch)]
    fixed_in = [Version(bound.version) for bound in bounds if bound.operator == "<"]
    return max((version for version in fixed_in if version <= release_of(torch)), default=None)


def declared_ranges(record: CaseRecord) -> str:
    """Describe the versions and backends on which the case is expected to fail."""
    ranges = []
    for expected in record.expect:
        versions = {"torch": expected.torch, "Python": expected.python}
        conditions = [f"{name} {allowed}" for name, allowed in versions.items() if allowed]
        ranges.append(" with ".join(filter(None, [*conditions, expected.backend])))
    return "all versions" if "" in ranges else "; ".join(ranges)
