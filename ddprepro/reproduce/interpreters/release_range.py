"""Parses a range of torch versions such as 2.4..2.14, and lists the releases in it."""

import re
from dataclasses import dataclass

from ddprepro.catalog.versions import in_range, release_of
from ddprepro.errors import UsageError
from ddprepro.reproduce.interpreters.resolver import VERSION_RE, all_releases, is_exact, parse_version, to_specifier


@dataclass(frozen=True)
class ReleaseRange:
    """An inclusive range of torch versions. An end with two numbers, such as 2.14, includes all its patch releases."""

    oldest: str
    newest: str

    @classmethod
    def parse(cls, text: str) -> "ReleaseRange":
        ends = [end.strip() for end in text.lower().split("..")]
        if not re.fullmatch(rf"{VERSION_RE}\.\.({VERSION_RE}|latest)", "..".join(ends)):
            raise UsageError(f"--torch takes a range such as 2.4..2.14, 2.4.1..2.6.0 or 2.4..latest, not '{text}'")
        span = cls(*map(parse_version, ends))
        if not in_range(span.oldest, span.specifier):
            raise UsageError(f"--torch {text} has the newer version first; write {span.newest}..{span.oldest}")
        return span

    @property
    def specifier(self) -> str:
        """The range as a version specifier, such as ">=2.4,<2.15"."""
        if self.newest == "latest":
            return f">={self.oldest}"
        newest = release_of(self.newest)
        limit = f"<={newest}" if is_exact(self.newest) else f"<{newest.major}.{newest.minor + 1}"
        return f">={self.oldest},{limit}"


def releases_in(span: ReleaseRange) -> list[str]:
    """Return the releases in a range, oldest first. Both ends must exist, and they must differ."""
    releases = all_releases(span.specifier)
    for end in (span.oldest, span.newest):
        if not any(in_range(release, to_specifier(end)) for release in releases):
            raise UsageError(f"the package index has no torch {end} for this platform")
    if len(releases) < 2:
        raise UsageError(f"torch {releases[0]} is the only release in that range, and bisect needs two")
    return releases
