"""The ranks pass the values of a dict to collectives, but its keys differ between the ranks.

This is common with a dict of metrics or losses, to which a rank adds a key only if its batch has the data for it. If
the values are stacked, the tensors differ in size. If each value has its own collective, their number differs.

ddprepro finds the dict in the source lines before the call. It names this cause only if the call is in a loop over that
dict, or if the dict's length accounts for the size of the tensor on each rank.

If the ranks have equally many keys, torch raises no error, and reduces values that have different names. This rule then
only gives advice, because correct code can also have different names for one value.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ddprepro.check import required_evidence
from ddprepro.check.grouping import outside_majority
from ddprepro.check.hangs.collective_matching import Mismatch, collective_matches, mismatch_at
from ddprepro.check.hangs.collective_table import format_mismatch_table
from ddprepro.check.hangs.desync import GENERIC_HANG_RULES, find_desync
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.collectives import Collective, DictKeys
from ddprepro.evidence.recording import Recording
from ddprepro.text import format_ranks, join_with_limit

_MAX_SIDES = 8


@dataclass(frozen=True)
class _DictCall:
    """A collective that some ranks called, and the keys of the dict that they had."""

    ranks: list[int]
    collective: Collective
    source: DictKeys

    @property
    def is_per_key(self) -> bool:
        """Return True if the loop around the call runs once for each key."""
        return self.source.is_looped or repr(self.collective.arguments.key) in self.source.keys


def _dict_calls(mismatch: Mismatch) -> list[_DictCall]:
    calls = [(side.ranks, side.collective) for side in mismatch.sides if side.collective]
    return [_DictCall(ranks, call, call.dict_keys) for ranks, call in calls if call.dict_keys]


def _explains_sizes(ours: _DictCall, theirs: _DictCall) -> bool:
    """Return True if each key adds the same number of values to the tensor, or one value to a fixed number."""
    our_keys, their_keys = len(ours.source.keys), len(theirs.source.keys)
    our_values, their_values = ours.collective.arguments.numel, theirs.collective.arguments.numel
    if our_values is None or their_values is None or our_values < our_keys:
        return False
    if our_keys == their_keys:
        return our_values == their_values == our_keys > 1
    is_proportional = our_values * their_keys == their_values * our_keys and our_values != their_values
    return is_proportional or our_values - their_values == our_keys - their_keys


def _differing_pair(calls: list[_DictCall]) -> tuple[_DictCall, _DictCall] | None:
    """Return two calls that carry the values of the same variable, although its keys differ."""
    for ours in calls[:-1][:_MAX_SIDES]:
        theirs = calls[-1]
        is_same_call = ours.collective.site.key == theirs.collective.site.key
        are_per_key = ours.is_per_key and theirs.is_per_key
        if is_same_call and ours.source.keys != theirs.source.keys and (are_per_key or _explains_sizes(ours, theirs)):
            return ours, theirs
    return None


def _calls_that_led_to(mismatch: Mismatch) -> list[_DictCall]:
    """Return the calls with different keys at the mismatch, or earlier in the loop that some ranks are still in."""
    calls = _dict_calls(mismatch)
    if _differing_pair(calls):
        return calls
    looped = {call.source.variable for call in calls if call.is_per_key}
    for number in range(mismatch.number - 1, 0, -1):
        earlier = _dict_calls(mismatch_at(number, mismatch.histories))
        if not (earlier and all(call.is_per_key and call.source.variable in looped for call in earlier)):
            break
        if _differing_pair(earlier):
            return earlier
    return []


def _describe(ours: _DictCall, theirs: _DictCall) -> str:
    operation, variable = ours.collective.name, ours.source.variable
    text = f"The values of the dict `{variable}` are passed to {operation}, but its keys differ."
    for owner, other in (ours, theirs), (theirs, ours):
        if keys := [key for key in owner.source.keys if key not in other.source.keys]:
            with_keys, without_keys = format_ranks(owner.ranks), format_ranks(other.ranks)
            text += f" It has {join_with_limit(keys)} on {with_keys}, but not on {without_keys}."
    return text


def _outlying_ranks(calls: list[_DictCall]) -> list[int]:
    return outside_majority((rank, call.source.keys) for call in calls for rank in call.ranks)


def _advise_on_silent_mismatches(recording: Recording) -> Iterator[RuleResult]:
    """Yield advice for each reduction that combined values with different names."""
    for mismatch in (mismatch for match in collective_matches(recording) for mismatch in match.silent):
        calls = _dict_calls(mismatch)
        if not (pair := _differing_pair(calls)):
            continue
        ours, theirs = (call.collective for call in pair)
        has_same_key = ours.arguments.key and ours.arguments.key == theirs.arguments.key
        is_equally_long = len(pair[0].source.keys) == len(pair[1].source.keys)
        if "reduce" in ours.arguments.operation and is_equally_long and not has_same_key:
            message = f"Collective mismatch at {mismatch.name}. torch raised no error."
            evidence, suspects = [_describe(*pair), *format_mismatch_table(mismatch)], _outlying_ranks(calls)
            location = ours.site.frame.location
            yield RuleResult(message, location, evidence, is_advice=True, suspect_ranks=suspects, mismatch=mismatch)


def find(recording: Recording) -> Iterator[RuleResult]:
    desync = find_desync(recording)
    calls = _calls_that_led_to(desync.mismatch) if desync and desync.mismatch else []
    if desync and (pair := _differing_pair(calls)):
        location = pair[0].collective.site.frame.location
        yield desync.to_result(location, _describe(*pair), "metric_keys_differ", _outlying_ranks(calls))
    else:
        yield from list(_advise_on_silent_mismatches(recording))[:1]


RULE = Rule(
    kind="hang",
    title="The ranks reduce a dict whose keys differ between them",
    fix="Give the dict the same keys on every rank, and go through them in sorted order.",
    checks="collective mismatches",
    needs=required_evidence.COLLECTIVES,
    supersedes=(*GENERIC_HANG_RULES, "collectives_differ", "collective_skipped", "loop_left_early"),
    cases=("metric_keys_differ",),
    example="""\
dict_keys_differ at train.py:9
  Collective mismatch at collective 1. ...
  ranks 0-2 in all_reduce at train.py:9: dist.all_reduce(torch.stack([scores[name] for name in ...
  The values of the dict `scores` are passed to all_reduce, but its keys differ. It has 'recall' on
  rank 1, but not on ranks 0, 2.
  ...
  Case: metric_keys_differ
  Fix: ...""",
)
