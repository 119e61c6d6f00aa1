"""Autograd does not track `dist.all_reduce` and `dist.all_gather`.

If the loss uses the result of one of them, the gradient leaves out the effect of this rank's tensor on the other ranks'
losses. This rule searches the autograd graph of the backward pass for a use of the tensor after the collective.

It does not report a loss that is all-reduced only for logging, a loss that is multiplied by the world size, or a
collective inside an `autograd.Function`. It assumes that a collective on a detached tensor, or on `tensor.data`, is
intended. If the program puts this rank's own tensor back into the gathered list, the rule gives only advice, because
the gradient may be wrong only by a constant factor.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import GradientDropped

_ALL_GATHER_FIX = "Use a differentiable all_gather, whose backward sums the ranks' gradients. See `all_reduce_in_loss`."


def _result_for(event: GradientDropped) -> RuleResult:
    location = location_of(event.position)
    backward = f"The backward pass at {event.backward_at.location}" if event.backward_at else "A backward pass"
    too_small = f"the gradient is 1/{event.ranks} of its true value"
    if event.how == "reduced":
        message = f"{backward} uses the result of an all_reduce, which autograd does not track."
        reason = f"Only this rank's term of the sum gets a gradient. After DDP averages it, {too_small}."
        return RuleResult(message, location, [reason], "all_reduce_in_loss")
    if event.how == "gathered":
        message = f"{backward} uses a product with the result of an all_gather, which has no gradient."
        reason = "Autograd treats all the gathered tensors as constants, including the one from this rank."
        return RuleResult(message, location, [reason], fix=_ALL_GATHER_FIX)
    message = f"{backward} uses the result of an all_gather, in which only this rank's tensor has a gradient."
    reason = f"If every rank computes the whole loss and you do not scale it, {too_small}."
    return RuleResult(message, location, [reason], is_advice=True, fix=_ALL_GATHER_FIX)


def find(recording: Recording) -> Iterator[RuleResult]:
    yield from {result.location: result for result in map(_result_for, recording.events_of(GradientDropped))}.values()


RULE = Rule(
    kind="silent",
    title="The loss uses the result of a collective that autograd does not track",
    checks="collectives in the loss",
    needs=required_evidence.AUTOGRAD_GRAPHS,
    cases=("all_reduce_in_loss",),
    example="""\
collective_drops_gradient at train.py:14
  The backward pass at train.py:15 uses the result of an all_reduce, which autograd does not track.
  Only this rank's term of the sum gets a gradient. After DDP averages it, the gradient is 1/2 of
  its true value.
  Case: all_reduce_in_loss
  Fix: ...""",
)
