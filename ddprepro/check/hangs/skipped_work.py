"""Decide from the step counters whether one rank has skipped work that another rank did.

A higher counter alone does not show that. A rank may fetch its batches ahead, or run an extra pass that leaves it in
step with the others.
"""

from collections.abc import Iterator

from ddprepro.check.hangs.collective_matching import SKIP_COUNTERS, MismatchSide
from ddprepro.probe.collective_ring_buffer import StepCounters

_CounterPair = tuple[StepCounters, StepCounters]


def _shared_reductions(ours: MismatchSide, theirs: MismatchSide, mismatch_number: int) -> Iterator[_CounterPair]:
    """Yield both sides' counters at each gradient reduction before the mismatch, with the latest first.

    Both ranks were at the same point of a step there, so each had fetched equally far ahead.
    """
    number, last_pass = mismatch_number - 1, None
    while (our_call := ours.history.get(number)) and (their_call := theirs.history.get(number)):
        if our_call.site.via == their_call.site.via == "backward" and our_call.counters.backwards != last_pass:
            last_pass = our_call.counters.backwards
            yield our_call.counters, their_call.counters
        number -= 1


def _are_in_same_iteration(now: _CounterPair, before: _CounterPair) -> bool:
    """Return True if two ranks reduce the gradients of the same iteration. `before` is their previous reduction."""
    ours, theirs = now
    if ours.steps != theirs.steps or ours.batches != theirs.batches:
        return False
    if not ours.batches:
        return ours.forwards == theirs.forwards
    return all(earlier.batches < ours.batches for earlier in before)  # Otherwise the count does not show the batch.


def _is_in_usual_training_step(side: MismatchSide, peer: MismatchSide) -> bool:
    """Return True if this side is in a forward or backward pass that its peer has run before, but does not run now."""
    if not side.collective or (peer.collective and peer.collective.identity == side.collective.identity):
        return False
    site = side.collective.site
    is_training = site.via == "backward" or (site.via in ("DDP.forward", "FSDP.forward") and not site.evaluating)
    return is_training and peer.history.has_called_from(site)


def _may_have_fetched_ahead(ours: MismatchSide, theirs: MismatchSide) -> bool:
    """Return True if our batches without a backward pass may be ones that the peer would fetch next, to train on."""
    is_further = ours.counters.batches > theirs.counters.batches
    return is_further and theirs.counters.dropped_batches > 0 and not _is_in_usual_training_step(theirs, ours)


def skip_counters(ours: MismatchSide, theirs: MismatchSide, mismatch_number: int) -> list[str]:
    """Return the counters which show that our side skipped more than the other, with the most specific first."""
    reductions, at_start = _shared_reductions(ours, theirs, mismatch_number), (StepCounters(), StepCounters())
    our_counts, their_counts = latest = next(reductions, at_start)
    were_in_step = _are_in_same_iteration(latest, next(reductions, at_start))
    names = []
    for name in SKIP_COUNTERS:
        excess = getattr(ours.counters, name) - getattr(theirs.counters, name)
        earlier_excess = getattr(our_counts, name) - getattr(their_counts, name)
        if were_in_step:  # What happened before that has had no effect.
            excess, earlier_excess = excess - earlier_excess, 0
        is_unproved = name == "dropped_batches" and earlier_excess <= 0 and _may_have_fetched_ahead(ours, theirs)
        if excess > 0 and not is_unproved:
            names.append(name)
    return names
