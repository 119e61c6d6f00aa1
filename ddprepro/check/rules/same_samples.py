from collections.abc import Iterator

from ddprepro.check import needs
from ddprepro.check.peers import compared_samples
from ddprepro.check.rule import Fault, Rule, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import TrainingPass

_FEWEST_SHARED = 8


def _telling_share(training: TrainingPass, count: int) -> float:
    if training.sampler and training.sampler.replicas > 1:
        return 0.9
    # Two different shuffles of one unsplit dataset overlap in proportion to how much of it was seen.
    if_unsplit = min(1.0, count / training.size) if training.size else 1.0
    return max(0.1, if_unsplit / 2)


def find(recording: Recording) -> Iterator[Fault]:
    for one, other in compared_samples(recording):
        ours, theirs, training = set(one.fingerprints), set(other.fingerprints), one.training
        count, shared = min(len(ours), len(theirs)), len(ours & theirs)
        if shared >= max(_FEWEST_SHARED, count * _telling_share(training, count)):
            yield Fault(
                f"ranks {training.ddp.rank} and {other.training.ddp.rank} train on the same samples",
                location_of(training.position),
                [f"{shared} of the first {count} distinct samples are identical on both"],
                "iterable_not_sharded" if training.iterable else "missing_sampler" if training.is_unsplit else None,
                subject=location_of(training.position),
            )
            return


RULE = Rule(
    id="same_samples",
    kind="silent",
    title="The ranks train on the same samples",
    explanation="""\
Hashes of the samples in two ranks' batches are the same. Random augmentation hides this, and so do different
shuffles of over 40,000 samples.""",
    fix="Give each rank its own part of the data: look at the rank and the seed by which the sampler splits it.",
    checks="samples across ranks",
    needs=needs.SAMPLES,
    cases=("missing_sampler", "iterable_not_sharded"),
    sample="""\
same_samples at train.py:13
  ranks 0 and 1 train on the same samples
  64 of the first 64 distinct samples are identical on both
  Case: missing_sampler
  Fix: Pass a `DistributedSampler` instead of `shuffle=True`, and see `missing_set_epoch`. A seed
  per rank, as in these scripts, makes the batches differ, but one epoch is still as many passes as
  there are ranks, which upsets any schedule counted in epochs.""",
    find=find,
)
