from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import Drift
from ddprepro.check.replicas.divergence_search import drifts
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.text import some_of


def _what_went_in(drift: Drift) -> Iterator[str]:
    if drift.gradients:
        yield f"in this step the gradients differ too: {some_of(drift.gradients)}"
    elif drift.before:
        yield "they differed before this step too"
    elif all(one.before and one.gradients for one in drift.inputs):
        yield "the weights before this step were equal, and so were its gradients"


def find(recording: Recording) -> Iterator[RuleResult]:
    for drift in drifts(recording):
        evidence = [*drift.measurement, *_what_went_in(drift)]
        yield RuleResult(drift.message, location_of(drift.pair.ours.position), evidence, subject=drift.model)


RULE = Rule(
    id="parameters_differ",
    kind="silent",
    title="The ranks' parameters differ, for no reason that was seen",
    explanation="""\
Each rank should hold the same weights. They differ by more than rounding explains, and no cause
was seen, so no fix is given. If the step's inputs were equal, look at the optimizer itself: it may draw random
numbers, or use a rank's own loss. If the ranks parted between two sampled steps, look at what runs now and then.""",
    checks="parameters across ranks",
    needs=required_evidence.WEIGHTS,
    example="""\
parameters_differ at train.py:12
  parameters differ between ranks 0 and 1 after step 3
  differing: bias
  size: up to 0.25, among weights of up to 0.17
  the weights before this step were equal, and so were its gradients""",
    find=find,
)
