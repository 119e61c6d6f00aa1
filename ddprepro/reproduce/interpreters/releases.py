"""A range of torch versions such as 2.4..2.14, and the releases in it."""

import re
from dataclasses import dataclass

from ddprepro.catalog.versions import in_range, release_of
from ddprepro.errors import UsageError
from ddprepro.reproduce.interpreters.recipe import VERSION, all_releases, is_exact, parse_version, version_range


@dataclass(frozen=True)
class Span:
    """An end with two numbers takes in its whole series."""

    oldest: str
    newest: str

    @classmethod
    def parse(cls, text: str) -> "Span":
        ends = [end.strip() for end in text.lower().split("..")]
        if len(ends) != 2 or not re.fullmatch(VERSION, ends[0]) or not re.fullmatch(f"{VERSION}|latest", ends[1]):
            raise UsageError(f"--torch takes a range such as 2.4..2.14, 2.4.1..2.6.0 or 2.4..latest, not '{text}'")
        span = cls(*map(parse_version, ends))
        if not in_range(span.oldest, span.allowed):
            raise UsageError(f"--torch {text} runs backwards; write {span.newest}..{span.oldest}")
        return span

    @property
    def allowed(self) -> str:
        if self.newest == "latest":
            return f">={self.oldest}"
        newest = release_of(self.newest)
        limit = f"<={newest}" if is_exact(self.newest) else f"<{newest.major}.{newest.minor + 1}"
        return f">={self.oldest},{limit}"


def releases_in(span: Span) -> list[str]:
    """Oldest first."""
    releases = all_releases(span.allowed)
    for end in (span.oldest, span.newest):
        if not any(in_range(release, version_range(end)) for release in releases):
            raise UsageError(f"the package index has no torch {end} for this platform")
    if len(releases) < 2:
        raise UsageError(f"torch {releases[0]} is the only release in that range, and bisect needs two")
    return releases
