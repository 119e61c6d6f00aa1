"""Collectives with the same number in one process group differ in size, dtype, reduce operation, root or order.

A different order shows in the later collectives. If the ranks hang in two different collectives, and the evidence does
not show whether one was skipped or two were swapped, the finding shows both and says so. If both come from one line
that calls a library, such as `trainer.train()`, it names the library's function on each rank.

The fix for different sizes depends on the operation. Only the tensors of a gather can be padded.

Mismatched collectives of equal size complete without an error, and give wrong values. ddprepro detects their order from
the text of their source lines, or from the loop key: the variable of a loop around the call, if it is a string. This
rule only gives advice where correct code can look the same: swapped lines, a loop key that does not select the tensor,
a different shape of the same size, or a tensor that is sent as raw bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ddprepro.check import required_evidence
from ddprepro.check.grouping import outside_majority
from ddprepro.check.hangs.collective_matching import Mismatch, MismatchSide, collective_matches
from ddprepro.check.hangs.collective_table import describe_arguments, format_mismatch_table
from ddprepro.check.hangs.desync import GENERIC_HANG_RULES, Desync, find_desync
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.collectives import Collective
from ddprepro.evidence.rank_states import is_in_training_step
from ddprepro.evidence.recording import Recording
from ddprepro.probe.library_frames import DDP_AND_FSDP_CALLS
from ddprepro.text import join_with_limit

_MAX_LOOP_KEYS = 64
_MAX_SILENT_RESULTS = 5
_ORDER_FIX = "Call the collectives in the same order on every rank."
_ROOT_FIX = "Pass the same `src` or `dst` on every rank."
_REDUCE_FIX = "Pass the same reduce operation on every rank."
_SAME_SHAPE_FIX = "Pass a tensor of the same shape on every rank. Do not let its shape depend on the rank's own data."
_RECEIVE_FIX = "Broadcast the shape first, so that each rank can allocate a tensor of the size that it will receive."
_SIZE_FIXES = {
    "broadcast": _RECEIVE_FIX,
    "scatter": _RECEIVE_FIX,
    "gather": "Gather the lengths first. Then pad each tensor to the longest, and remove the padding afterwards.",
}
_MODEL_SIZE_FIX = "Give the model the same parameters and buffers on every rank, and run the same modules in each step."
_MODEL_DTYPE_FIX = "Give the model's parameters, buffers and activations the same dtypes on every rank."


class _Explanation(NamedTuple):
    """Why two collectives differ. Without a case or a fix, the rule's own fix applies."""

    reason: str
    case: str | None = None
    fix: str | None = None


@dataclass(frozen=True)
class _CollectivePair:
    """The collective that one side of a mismatch called, and the one that the largest side called."""

    ours: Collective
    theirs: Collective
    our_side: MismatchSide
    their_side: MismatchSide

    def contrast(self, label: str, our_value: object, their_value: object) -> str:
        return f"The {label} is {our_value} on {self.our_side.name}, but {their_value} on {self.their_side.name}."

    def contrast_library_calls(self) -> str | None:
        """Describe the difference if both collectives come from one line, but through different library functions."""
        ours, theirs = self.ours.site, self.theirs.site
        functions = zip(ours.library_calls, theirs.library_calls, strict=False)
        first = next(((left, right) for left, right in functions if left != right), None)
        if not first or ours.key[1:] != theirs.key[1:]:
            return None
        return self.contrast("library function that led to the call", *(f"`{name}`" for name in first))

    def contrast_keys(self) -> str | None:
        """Describe the difference if both collectives come from one line, but for different keys of a loop."""
        if self.ours.site.key != self.theirs.site.key or self.ours.arguments.key == self.theirs.arguments.key:
            return None
        return self.contrast("loop key", repr(self.ours.arguments.key), repr(self.theirs.arguments.key))


def _pairs(mismatch: Mismatch) -> list[_CollectivePair]:
    """Pair each side of the mismatch that called a collective with the largest such side."""
    callers = [(side.collective, side) for side in mismatch.sides if side.collective]
    return [_CollectivePair(ours, callers[-1][0], side, callers[-1][1]) for ours, side in callers[:-1][:8]]


def _source_lines(collective: Collective) -> list[str]:
    return [frame.source.partition("#")[0].strip() for frame in collective.site.stack]


def _runs_same_source_later(side: MismatchSide, collective: Collective) -> bool:
    """Return True if this side soon calls a compatible collective from lines that have the same text."""
    following = side.following(collective.number)
    wanted = _source_lines(collective), collective.arguments.signature
    return any((_source_lines(later), later.arguments.signature) == wanted for later in following)


def _explain_order(pair: _CollectivePair) -> _Explanation | None:
    """Explain two sides that call the same collectives in different orders.

    Lines are also compared by their text, because the two orders may be written out in the two branches of an `if`.
    """
    ours, theirs = pair.ours, pair.theirs
    peers_collectives = (pair.our_side, theirs), (pair.their_side, ours)
    keys = pair.contrast_keys()
    if keys and all(side.calls_later(collective, _MAX_LOOP_KEYS) for side, collective in peers_collectives):
        return _Explanation(f"The ranks iterate over the same keys in different orders. {keys}", "collective_order")
    swapped = _Explanation("The ranks call the same collectives in different orders.", fix=_ORDER_FIX)
    our_lines, their_lines = _source_lines(ours), _source_lines(theirs)
    lines_differ = all(our_lines) and all(their_lines) and our_lines != their_lines
    if lines_differ and all(_runs_same_source_later(side, collective) for side, collective in peers_collectives):
        return swapped
    are_unrelated = ours.identity != theirs.identity and ours.arguments.signature != theirs.arguments.signature
    if are_unrelated and all(side.calls_later(collective) for side, collective in peers_collectives):
        return swapped
    return None


def _may_be_different_iterations(pair: _CollectivePair) -> bool:
    """Return True if a loop can skip this call, and each side has made it with the size that the other has now."""

    def has_used_size_of(side: MismatchSide, call: Collective) -> bool:
        earlier = side.history.between(call.number - _MAX_LOOP_KEYS, call.number - 1)
        return any((each.site.key, each.arguments.size) == (call.site.key, call.arguments.size) for each in earlier)

    has_both = has_used_size_of(pair.our_side, pair.theirs) and has_used_size_of(pair.their_side, pair.ours)
    return bool(pair.ours.site.surroundings.skips) and has_both


def _explain_sizes(pair: _CollectivePair) -> _Explanation:
    """Explain two collectives of different sizes. Only a gather can be fixed by padding."""
    ours, theirs = pair.ours.arguments, pair.theirs.arguments
    sizes = (ours.shape, theirs.shape) if ours.shape != theirs.shape else (f"{ours.size} bytes", theirs.size)
    reason = pair.contrast("size", *sizes)
    if pair.ours.site.via in DDP_AND_FSDP_CALLS:
        return _Explanation(reason, fix=_MODEL_SIZE_FIX)
    if _may_be_different_iterations(pair):
        skips = join_with_limit(pair.ours.site.surroundings.skips)
        doubt = f"The evidence does not show whether one tensor differs in size, or the code at {skips} skipped a call."
        return _Explanation(f"{reason} {doubt}")
    if ours.operation == "all_gather":
        return _Explanation(reason, "collective_mismatch")
    return _Explanation(reason, fix=_SIZE_FIXES.get(ours.operation, _SAME_SHAPE_FIX))


def _explain_arguments(pair: _CollectivePair) -> _Explanation | None:
    """Explain two collectives that have different arguments."""
    ours, theirs = pair.ours.arguments, pair.theirs.arguments
    if ours.root != theirs.root:
        return _Explanation(pair.contrast("root", pair.ours.root, pair.theirs.root), fix=_ROOT_FIX)
    if ours.dtype and theirs.dtype and ours.dtype != theirs.dtype:
        reason = pair.contrast("dtype", ours.dtype, theirs.dtype)
        if pair.ours.site.via in DDP_AND_FSDP_CALLS:
            return _Explanation(reason, fix=_MODEL_DTYPE_FIX)
        return _Explanation(reason, "collective_dtype")
    if ours.reduce and theirs.reduce and ours.reduce != theirs.reduce:
        return _Explanation(pair.contrast("reduce operation", ours.reduce, theirs.reduce), fix=_REDUCE_FIX)
    return _explain_sizes(pair) if ours.size != theirs.size else None


def _are_meant_to_match(ours: Collective, theirs: Collective) -> bool:
    """Return True if these are one call in the source, or two calls that are each under a rank-dependent condition."""
    is_split_by_rank = ours.site.surroundings.rank_tests and theirs.site.surroundings.rank_tests
    is_same_call = ours.identity == theirs.identity or bool(is_split_by_rank and not ours.arguments.key)
    return ours.name == theirs.name and is_same_call


def _explain_loop_keys(pair: _CollectivePair) -> str:
    """Say why two ranks may be at different keys of one loop."""
    skips = pair.ours.site.surroundings.skips
    has_same_keys = pair.ours.dict_keys is not None and pair.ours.dict_keys == pair.theirs.dict_keys
    causes = ["a different order of keys"] if has_same_keys else ["different keys", "a different order of keys"]
    skipped = f", or the code at {join_with_limit(skips)} skipped a call" if skips else ""
    return f"The ranks have {', or '.join(causes)}{skipped}."


def _explain_desync(desync: Desync, mismatch: Mismatch) -> RuleResult:
    for pair in _pairs(mismatch):
        location = pair.ours.site.frame.location
        explanation = _explain_order(pair)
        if not explanation and _are_meant_to_match(pair.ours, pair.theirs) and not pair.contrast_library_calls():
            explanation = _explain_arguments(pair)
        if explanation:
            return desync.to_result(location, explanation.reason, explanation.case, fix=explanation.fix)
        if keys := pair.contrast_keys():
            return desync.to_result(location, f"{keys} {_explain_loop_keys(pair)}")
    callers = [rank_set for rank_set in desync.rank_sets if rank_set.state.call] or desync.rank_sets
    suspect = min(callers, key=lambda rank_set: (is_in_training_step(rank_set.state), len(rank_set.ranks)))
    collectives = [each.side.collective for each in desync.rank_sets if each.side and each.side.collective]
    called = " versus ".join(list(dict.fromkeys(map(describe_arguments, collectives)))[:3])
    if len({(each.side.history.log.name, *each.side.history.log.members) for each in callers if each.side}) > 1:
        called += " in different process groups"
    reason = f"The ranks called {called}. The evidence does not show whether one was skipped, or their order differs."
    library_calls = filter(None, (pair.contrast_library_calls() for pair in _pairs(mismatch)[:1]))
    return desync.to_result(suspect.state.frame.location, " ".join([reason, *library_calls]))


def _explain_silent_mismatch(mismatch: Mismatch, pair: _CollectivePair) -> RuleResult | None:
    """Explain two collectives that differ but raise no error. It is only advice if correct code can look the same."""
    ours, theirs = pair.ours.arguments, pair.theirs.arguments
    operation, dtypes = ours.operation, {ours.dtype, theirs.dtype}
    if operation in ("barrier", "new_group", "all_to_all") and len(dtypes) == 1:
        return None
    if explanation := _explain_order(pair):
        # Ranks that take turns to supply a tensor look the same, unless the loop key selects the tensor.
        is_advice = not (explanation.case and ours.selects)
    elif explanation := _explain_arguments(pair):
        is_advice = "uint8" in dtypes and len(dtypes) > 1 and "reduce" not in operation  # a tensor sent as raw bytes
    elif "reduce" in operation and ours.shape != theirs.shape and pair.ours.identity == pair.theirs.identity:
        explanation = _Explanation(pair.contrast("shape", ours.shape, theirs.shape), fix=_SAME_SHAPE_FIX)
        is_advice = True
    else:
        return None
    reason, case, fix = explanation
    message = f"Collective mismatch at {mismatch.name}. torch raised no error."
    location, evidence = pair.ours.site.frame.location, [reason, *format_mismatch_table(mismatch)]
    calls = ((rank, side.collective.arguments) for side in mismatch.sides if side.collective for rank in side.ranks)
    result = RuleResult(message, location, evidence, None if is_advice else case, subject=location, is_advice=is_advice)
    return replace(result, fix=fix, suspect_ranks=outside_majority(calls), mismatch=mismatch)


def _find_silent_mismatches(recording: Recording) -> Iterator[RuleResult]:
    for match in collective_matches(recording):
        explained = (_explain_silent_mismatch(mismatch, pair) for mismatch in match.silent for pair in _pairs(mismatch))
        results = list(filter(None, explained))
        yield from results
        if match.after_evicted and not results and not match.after_evicted.is_in_new_group_calls:
            message = f"The ranks used different dtypes, sizes or reduce operations before {match.after_evicted.name}."
            reason = "The collective that differed is too old to be in the log. Use --steps to record a shorter run."
            yield RuleResult(message, None, [reason], is_advice=True)


def find(recording: Recording) -> Iterator[RuleResult]:
    """Yield the cause of a desync, then the silent mismatches. A swap has the same reason twice, but is given once."""
    desync = find_desync(recording)
    if desync and desync.mismatch:
        yield _explain_desync(desync, desync.mismatch)
    by_location: dict[str | None, RuleResult] = {}
    for result in _find_silent_mismatches(recording):
        is_repeat = any(result.evidence[0] == earlier.evidence[0] for earlier in by_location.values())
        if not is_repeat and len(by_location) < _MAX_SILENT_RESULTS:
            by_location.setdefault(result.location, result)
    yield from by_location.values()


RULE = Rule(
    kind="hang",
    title="The ranks call collectives with different arguments, or in different orders",
    fix="Call the same collectives in the same order on all ranks, with equal size, dtype, reduce operation and root.",
    checks="collective mismatches",
    needs=required_evidence.COLLECTIVES,
    supersedes=GENERIC_HANG_RULES,
    cases=("collective_mismatch", "collective_dtype", "collective_order"),
    example="""\
collectives_differ at train.py:7
  Collective mismatch at collective 1. torch raised no error.
  The reduce operation is SUM on rank 0, but MAX on rank 1.
  |   #  rank 0                        rank 1
  | > 1  all_reduce float32[1] line 7  all_reduce float32[1] MAX line 7
  |   2  barrier line 9                barrier line 9
  Fix: Pass the same reduce operation on every rank.""",
)
