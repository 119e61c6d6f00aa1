"""The buffers that the ranks update in different ways."""

from collections import Counter
from collections.abc import Iterator

from ddprepro.check.replicas.divergence_search import is_data_parallel
from ddprepro.check.replicas.group_by_model import by_model_and_step
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import BufferChecksums, Frame

_MIN_STEPS = 2


def updated_apart(recording: Recording, is_broadcast: bool) -> Iterator[tuple[list[str], Frame | None]]:
    """For each model that has any: their names, and the line that updates the first."""
    for series in by_model_and_step(recording, BufferChecksums).values():
        if series[0][0].is_broadcast != is_broadcast or not is_data_parallel(recording, series[0][0]):
            continue
        steps = Counter(
            name
            for first, *others in series
            for name, checksum in first.checksums.items()
            if any(other.checksums.get(name, checksum) != checksum for other in others)
        )
        if names := [name for name, count in steps.items() if count >= _MIN_STEPS]:
            yield names, next(filter(None, (ranks[0].updated_at.get(names[0]) for ranks in series)), None)
