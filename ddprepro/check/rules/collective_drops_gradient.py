from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import GradientDropped

_GATHER = "Use a differentiable all_gather, whose backward sums the ranks' gradients; see `all_reduce_in_loss`."


def _fault(event: GradientDropped) -> RuleResult:
    location = location_of(event.position)
    backward = f"the backward at {event.backward_at.location}" if event.backward_at else "backward"
    if event.how == "reduced":
        message = f"{backward} goes through the result of an all_reduce, which autograd does not see"
        why = f"only this rank's term gets a gradient, and DDP then averages: that is 1/{event.ranks} of the true one"
        return RuleResult(message, location, [why], "all_reduce_in_loss")
    if event.how == "gathered":
        message = f"{backward} goes through a product with the result of an all_gather, which has no gradient"
        return RuleResult(
            message, location, ["the gathered tensors count as constants, this rank's own too"], fix=_GATHER
        )
    message = f"{backward} goes through the result of an all_gather, in which only this rank's part has a gradient"
    why = f"if every rank computes the whole loss, the gradient is 1/{event.ranks} of the true one, unless you scale it"
    return RuleResult(message, location, [why], is_advice=True, fix=_GATHER)


def find(recording: Recording) -> Iterator[RuleResult]:
    return iter({fault.location: fault for fault in map(_fault, recording.of(GradientDropped))}.values())


RULE = Rule(
    id="collective_drops_gradient",
    kind="silent",
    title="Backward goes through a collective that autograd does not see",
    explanation="""\
`dist.all_reduce` and `dist.all_gather` fill tensors behind autograd's back, so the gradient leaves out what this rank's
tensor did to the other ranks' losses. The graph of the backward is searched for a use of the tensor after the call.

A loss that is summed for the log is left alone, as is one that is multiplied by the number of ranks, and a collective
inside an `autograd.Function`. A gather with this rank's own tensor put back is only advice: the gradient may just be
scaled. A collective on a detached tensor, or on `tensor.data`, is taken to be meant.""",
    checks="collectives in the loss",
    needs=required_evidence.GRAPHS,
    cases=("all_reduce_in_loss",),
    example="""\
collective_drops_gradient at train.py:14
  the backward at train.py:15 goes through the result of an all_reduce, which autograd does not see
  only this rank's term gets a gradient, and DDP then averages: that is 1/2 of the true one
  Case: all_reduce_in_loss
  Fix: ...""",
    find=find,
)
