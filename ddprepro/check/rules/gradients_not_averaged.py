from collections.abc import Iterator

from ddprepro.check import needs
from ddprepro.check.drift import drifts
from ddprepro.check.rule import Fault, Rule
from ddprepro.evidence.recording import Recording

_REASONS = {
    "never_called": "no forward has gone through the wrapper",
    "no_forward": "no forward went through the wrapper since the step before",
    "no_sync": "the forwards before this step had synchronisation off",
}


def find(recording: Recording) -> Iterator[Fault]:
    for drift in drifts(recording):
        ours, theirs = drift.ours.unreduced, drift.theirs.unreduced
        # Gradients that agree were averaged in some other way.
        if not ours or not theirs or ours.gradients == theirs.gradients:
            continue
        case = "bypass_wrapper" if ours.why == theirs.why == "never_called" else None
        yield drift.as_fault(f"the gradients differ too, and {_REASONS[ours.why]}", case=case)


RULE = Rule(
    id="gradients_not_averaged",
    kind="silent",
    title="A step used gradients that DDP did not reduce",
    explanation="""\
At the step where the parameters are first seen to differ, so do the gradients, and no forward had told DDP to
reduce them: it went round the wrapper, ran under `no_sync()`, or had already served another
backward.""",
    fix="Give the last backward before each step a forward of its own, through the wrapper and outside `no_sync()`.",
    checks="parameters across ranks",
    needs=needs.WEIGHTS,
    supersedes=("parameters_differ",),
    cases=("bypass_wrapper",),
    sample="""\
gradients_not_averaged at train.py:12
  parameters differ between ranks 0 and 1 after step 1
  differing: weight, bias
  size: up to 0.042, among weights of up to 0.45
  the gradients differ too, and no forward has gone through the wrapper
  Case: bypass_wrapper
  Fix: Send everything that needs gradients through `model(...)`. Move a custom method's work into
  `forward`, with an argument to choose it if need be.""",
    find=find,
)
