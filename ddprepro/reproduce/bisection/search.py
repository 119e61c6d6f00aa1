"""Halving a list of releases, of which some cannot be tried."""

from collections.abc import Callable, Hashable

from ddprepro.errors import UsageError


def search(releases: list[str], behaviour_on: Callable[[str, int], Hashable | None]) -> tuple[str, str] | None:
    """Two neighbours, of which the older behaves as the oldest does and the newer does not; None if the ends are alike.

    `behaviour_on` gets a release and the number of others still in question. It answers None if it cannot be tried.
    """
    untried = list(releases)
    ends: list[tuple[str, Hashable]] = []
    while untried and len(ends) < 2:
        release = untried.pop(-1 if ends else 0)
        if (behaviour := behaviour_on(release, len(untried))) is not None:
            ends.append((release, behaviour))
    if len(ends) < 2:
        raise UsageError(f"{'only one' if ends else 'none'} of the {len(releases)} releases could be tried")
    (before, old), (after, new) = ends
    if old == new:
        return None

    while untried:
        middle = len(untried) // 2
        release = untried.pop(middle)
        behaviour = behaviour_on(release, len(untried))
        if behaviour == old:
            before, untried = release, untried[middle:]
        elif behaviour is not None:
            after, untried = release, untried[:middle]
    return before, after
