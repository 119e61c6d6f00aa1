from collections.abc import Iterator

from ddprepro.check import needs
from ddprepro.check.drift import drifts
from ddprepro.check.rule import Fault, Rule
from ddprepro.evidence.recording import Recording


def find(recording: Recording) -> Iterator[Fault]:
    for drift in drifts(recording):
        yield drift.as_fault()


RULE = Rule(
    id="parameters_differ",
    kind="silent",
    title="The ranks' parameters differ, for no reason that was seen",
    explanation="""\
Each rank of a DDP should hold the same weights, bit for bit. An exact checksum of each parameter is compared after
the first 8 steps, then 4 times in each doubling, and at the last two multiples of 512.

The size is from the first of those steps at which they differ, and from up to 1,024 evenly spaced values. One that
is a millionth of the weights or less is rounding. No cause was seen, so no fix is given: look at what runs on some
ranks only, such as a scheduler's step or the loading of a checkpoint.""",
    checks="parameters across ranks",
    needs=needs.WEIGHTS,
    sample="""\
parameters_differ at train.py:12
  parameters differ between ranks 0 and 1 after step 3
  differing: bias
  size: up to 0.25, among weights of up to 0.17""",
    find=find,
)
