"""This module finds the buffers that the ranks update to different values."""

from collections import Counter
from collections.abc import Iterator

from ddprepro.check.replicas.divergence_search import is_data_parallel
from ddprepro.check.replicas.group_by_model import events_by_model_and_step
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import BufferChecksums, Frame

_MIN_DIFFERING_STEPS = 2


def differing_buffers(recording: Recording, is_broadcast: bool) -> Iterator[tuple[list[str], Frame | None]]:
    """Yield, for each model, the names of the buffers that differ between ranks and the line that updates the first.

    `is_broadcast` selects either the models whose buffers DDP broadcasts, or all other models.
    """
    for steps in events_by_model_and_step(recording, BufferChecksums):
        if steps[0][0].is_broadcast != is_broadcast or not is_data_parallel(recording, steps[0][0]):
            continue
        differing_steps = Counter(
            name
            for first, *others in steps
            for name, checksum in first.checksums.items()
            if any(other.checksums.get(name, checksum) != checksum for other in others)
        )
        if names := [name for name, count in differing_steps.items() if count >= _MIN_DIFFERING_STEPS]:
            yield names, next(filter(None, (ranks[0].updated_at.get(names[0]) for ranks in steps)), None)
