"""Every rank should hold the same weights, but they differ by more than rounding errors explain.

ddprepro found no cause, so it suggests no fix. If the inputs of the step were equal, look at the optimizer itself: it
may draw random numbers, or use the loss of its own rank. If the replicas diverged between two checked steps, look at
code that runs in only some steps.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.grouping import group_by
from ddprepro.check.replicas.divergence_cause import Divergence
from ddprepro.check.replicas.divergence_search import find_divergences
from ddprepro.check.replicas.tensor_parallel_peers import peer_inputs
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import RngStates
from ddprepro.text import join_with_limit


def _describe_step_inputs(divergence: Divergence) -> Iterator[str]:
    if divergence.differing_gradients:
        yield f"Gradients that also differ in this step: {join_with_limit(divergence.differing_gradients)}"
    elif divergence.differing_before_step:
        yield "The parameters already differed before this step."
    elif all(inputs.before and inputs.gradients for inputs in divergence.inputs):
        yield "The parameters were equal before this step, and the gradients were equal too."


def _describe_peers(recording: Recording, divergence: Divergence) -> Iterator[str]:
    """Say if the ranks are tensor-parallel peers. Unlike data-parallel ranks, they need the same random numbers."""
    ranks = {divergence.pair.first.ddp.rank, divergence.pair.second.ddp.rank}
    if any(ranks <= set(pair.first.peers) for pair in peer_inputs(recording)):
        yield "The ranks are tensor-parallel peers. Nothing averages these gradients, so both must compute equal ones."
        draws = [event for event in recording.events_of(RngStates) if event.ddp.rank in ranks and event.states]
        if any(len({str(event.states) for event in step}) > 1 for step in group_by(draws, lambda event: event.step)):
            yield "Their steps draw different random numbers, which would give them different dropout masks."


def find(recording: Recording) -> Iterator[RuleResult]:
    for divergence in find_divergences(recording):
        evidence = *_describe_step_inputs(divergence), *_describe_peers(recording, divergence)
        yield divergence.as_result(divergence.pair.first.position, *evidence)


RULE = Rule(
    kind="silent",
    title="The ranks' parameters differ, and the cause is unknown",
    checks="parameters across ranks",
    needs=required_evidence.REPLICAS,
    example="""\
parameters_differ at train.py:12
  The parameters of ranks 0 and 1 differ after step 3.
  Parameters that differ: bias
  They differ by up to 0.25, and their largest absolute value is 0.15.
  The parameters were equal before this step, and the gradients were equal too.""",
)
