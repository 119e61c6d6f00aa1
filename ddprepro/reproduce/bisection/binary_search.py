"""Binary search over torch releases, some of which may have to be skipped."""

from collections.abc import Callable, Hashable

from ddprepro.errors import UsageError


def bisect_releases(releases: list[str], behaviour_on: Callable[[str, int], Hashable | None]) -> tuple[str, str] | None:
    """Return the two releases between which the oldest release's behaviour ends, or None if both ends behave the same.

    `behaviour_on` takes a release and the number of other candidates that remain. It returns None if the release must
    be skipped.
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
            before = release
            untried = untried[middle:]
        elif behaviour is not None:
            after = release
            untried = untried[:middle]
    return before, after
