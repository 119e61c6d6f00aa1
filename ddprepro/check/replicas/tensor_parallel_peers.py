"""This module compares the inputs of tensor-parallel peers, and the tensors that they declare to be replicated."""

from collections import defaultdict
from dataclasses import dataclass

from ddprepro.check.replicas.group_by_model import first_job_events
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import TensorParallelInputs


@dataclass(frozen=True)
class PeerInputs:
    """What two tensor-parallel peers put into the model in one step."""

    ranks: tuple[int, int]
    first: TensorParallelInputs
    second: TensorParallelInputs

    @property
    def samples_differ(self) -> bool:
        return self.first.samples != self.second.samples

    @property
    def samples_are_equal(self) -> bool:
        return self.first.samples is not None and not self.samples_differ

    @property
    def replicated_tensors_differ(self) -> bool:
        return any(ours != theirs for ours, theirs in zip(self.first.replicated, self.second.replicated, strict=False))


@cached_per_recording
def peer_inputs(recording: Recording) -> list[PeerInputs]:
    """Pair the first rank of each tensor-parallel group with each of its peers, earliest step first."""
    groups: dict[tuple[int, tuple[int, ...]], dict[int, TensorParallelInputs]] = defaultdict(dict)
    for rank, logged in first_job_events(recording, TensorParallelInputs):
        groups[logged.event.step, tuple(logged.event.peers)][rank] = logged.event
    pairs = []
    for _, by_rank in sorted(groups.items()):
        first, *others = sorted(by_rank)
        pairs += [PeerInputs((first, other), by_rank[first], by_rank[other]) for other in others]
    return pairs


def first_with_different_samples(recording: Recording) -> PeerInputs | None:
    """Return the first peers whose samples differ and reach a layer that needs them to be equal."""
    return next(
        (pair for pair in peer_inputs(recording) if pair.samples_differ and pair.replicated_tensors_differ), None
    )


def first_with_different_activations(recording: Recording) -> PeerInputs | None:
    """Return the first peers that computed different replicated tensors from the same samples."""
    pairs = peer_inputs(recording)
    return next((pair for pair in pairs if pair.samples_are_equal and pair.replicated_tensors_differ), None)
