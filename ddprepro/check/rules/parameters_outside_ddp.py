from collections.abc import Iterator

from ddprepro.check import needs
from ddprepro.check.drift import drifts
from ddprepro.check.rule import Fault, Rule, location_of
from ddprepro.evidence.recording import Recording


def find(recording: Recording) -> Iterator[Fault]:
    for drift in drifts(recording):
        if drift.late.issuperset(drift.differing):
            built = location_of(drift.ours.built_at) or "a line of a library"
            why = f"they were frozen or absent when DDP was built at {built}, so it never averages them"
            yield drift.as_fault(why, case="late_parameters")


RULE = Rule(
    id="parameters_outside_ddp",
    kind="silent",
    title="An optimizer trains parameters that DDP does not average",
    explanation="""\
DDP chooses the parameters to average when it is built. The only ones that differ between the ranks were unfrozen,
or added to the wrapped model, after that. Parameters outside the wrapped model are not compared.""",
    checks="parameters across ranks",
    needs=needs.WEIGHTS,
    supersedes=("parameters_differ", "gradients_not_averaged"),
    cases=("late_parameters",),
    sample="""\
parameters_outside_ddp at train.py:42
  parameters differ between ranks 0 and 1 after step 4
  differing: 0.weight, 0.bias
  size: up to 0.044, among weights of up to 0.48
  they were frozen or absent when DDP was built at train.py:48, so it never averages them
  Case: late_parameters
  Fix: Wrap `model.module` again, on every rank, after the change, and drop the old wrapper. The
  optimizer can stay, since wrapping keeps the same parameter objects; only new parameters must be
  added to it.""",
    find=find,
)
