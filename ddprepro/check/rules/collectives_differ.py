from collections.abc import Iterator
from dataclasses import replace

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import LOOK_AHEAD, Mismatch, RanksAtCall, collective_matches, makes_later
from ddprepro.check.hangs.collective_table import describe_arguments, side_by_side
from ddprepro.check.hangs.desync import GENERIC_HANG_RULES, Desync, find_desync, is_in_a_step
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.collectives import Collective
from ddprepro.evidence.recording import Recording
from ddprepro.probe.library_frames import WRAPPERS_CALLS

_MAX_KEYS = 64  # in one loop
_MAX_FAULTS = 5
_Pair = tuple[tuple[RanksAtCall, Collective], tuple[RanksAtCall, Collective]]


def _pairs(parting: Mismatch) -> list[_Pair]:
    """Each side against the largest."""
    made = [(side, side.call) for side in parting.sides if side.call]
    return [(one, made[-1]) for one in made[:-1][:8]]


def _against(pair: _Pair, what: str, ours: object, theirs: object) -> str:
    return f"the {what} is {ours} on {pair[0][0].name}, and {theirs} on {pair[1][0].name}"


def _keys_are_swapped(pair: _Pair) -> bool:
    (one, ours), (other, theirs) = pair
    is_one_loop = ours.site.place == theirs.site.place and ours.arguments.key != theirs.arguments.key
    return is_one_loop and makes_later(one.history, theirs, _MAX_KEYS) and makes_later(other.history, ours, _MAX_KEYS)


def _text(call: Collective) -> list[str]:
    return [frame.source.partition("#")[0].strip() for frame in call.site.stack]


def _lines_are_swapped(pair: _Pair) -> bool:
    """By their text, since the two orders may be written out in the two branches of an `if`."""
    (one, ours), (other, theirs) = pair

    def comes_to(side: RanksAtCall, call: Collective) -> bool:
        later = side.history.calls(call.number + 1, call.number + LOOK_AHEAD)
        return any((_text(it), it.arguments.signature) == (_text(call), call.arguments.signature) for it in later)

    is_known = all(_text(ours)) and all(_text(theirs)) and _text(ours) != _text(theirs)
    return is_known and comes_to(one, theirs) and comes_to(other, ours)


def _unequal_calls_are_swapped(pair: _Pair) -> bool:
    (one, ours), (other, theirs) = pair
    differ = ours.identity != theirs.identity and ours.arguments.signature != theirs.arguments.signature
    return differ and makes_later(one.history, theirs) and makes_later(other.history, ours)


def _in_another_order(pair: _Pair) -> tuple[str, str | None] | None:
    (_, ours), (_, theirs) = pair
    if _keys_are_swapped(pair):
        keys = _against(pair, "key", repr(ours.arguments.key), repr(theirs.arguments.key))
        return f"the ranks go through the same keys in different orders: {keys}", "collective_order"
    if _lines_are_swapped(pair) or _unequal_calls_are_swapped(pair):
        return "the ranks make the same calls in different orders", None
    return None


def _with_other_arguments(pair: _Pair) -> tuple[str, str | None] | None:
    ours, theirs = pair[0][1].arguments, pair[1][1].arguments
    if ours.root != theirs.root:
        return _against(pair, "root", ours.root, theirs.root), None
    if ours.dtype and theirs.dtype and ours.dtype != theirs.dtype:
        return _against(pair, "dtype", ours.dtype, theirs.dtype), "collective_dtype"
    if ours.reduce and theirs.reduce and ours.reduce != theirs.reduce:
        return _against(pair, "reduce operation", ours.reduce, theirs.reduce), None
    if ours.size != theirs.size:
        sizes = (ours.shape, theirs.shape) if ours.shape != theirs.shape else (f"{ours.size} bytes", theirs.size)
        is_the_users = pair[0][1].site.via not in WRAPPERS_CALLS
        return _against(pair, "size", *sizes), "collective_mismatch" if is_the_users else None
    return None


def _were_meant_to_meet(pair: _Pair) -> bool:
    """They are one call in the source, or two under tests of the rank."""
    (_, ours), (_, theirs) = pair
    is_by_rank = ours.site.surroundings.rank_tests and theirs.site.surroundings.rank_tests
    return ours.name == theirs.name and (
        ours.identity == theirs.identity or bool(is_by_rank and not ours.arguments.key)
    )


def _that_cannot_meet(found: Desync, parting: Mismatch) -> RuleResult:
    for pair in _pairs(parting):
        if reason := _in_another_order(pair) or (_with_other_arguments(pair) if _were_meant_to_meet(pair) else None):
            return found.fault(pair[0][1].site.frame.location, *reason)
        (_, ours), (_, theirs) = pair
        if ours.site.place == theirs.site.place and ours.arguments.key != theirs.arguments.key:
            keys = _against(pair, "key", repr(ours.arguments.key), repr(theirs.arguments.key))
            return found.fault(ours.site.frame.location, f"{keys}: the ranks have different keys, or another order")
    odd = min(found.parties, key=lambda party: (not party.wait.call, is_in_a_step(party.wait), len(party.ranks)))
    calls = [party.side.call for party in found.parties if party.side and party.side.call]
    both = " against ".join(list(dict.fromkeys(map(describe_arguments, calls)))[:3])
    why = f"{both}: the evidence does not tell whether a call was skipped, or the ranks make them in different orders"
    return found.fault(odd.wait.frame.location, why)


def _that_met(parting: Mismatch, pair: _Pair) -> RuleResult | None:
    (_, ours), (_, theirs) = pair
    operation, dtypes = ours.arguments.operation, {ours.arguments.dtype, theirs.arguments.dtype}
    if operation in ("barrier", "new_group", "all_to_all") and len(dtypes) == 1:
        return None
    if reason := _in_another_order(pair):
        # Ranks that take turns to supply a tensor look the same, unless a key picks the tensor out.
        is_advice = not (reason[1] and ours.arguments.selects)
    elif reason := _with_other_arguments(pair):
        is_advice = "uint8" in dtypes and len(dtypes) > 1 and "reduce" not in operation  # it is sent as its bytes
    elif "reduce" in operation and ours.arguments.shape != theirs.arguments.shape and ours.identity == theirs.identity:
        shapes = ours.arguments.shape, theirs.arguments.shape
        reason, is_advice = (_against(pair, "shape", *shapes), None), True
    else:
        return None
    why, case = reason
    message = f"the ranks differ at {parting.name}, and torch says nothing"
    fault = RuleResult(message, ours.site.frame.location, [why, *side_by_side(parting)], None if is_advice else case)
    return replace(fault, subject=fault.location, is_advice=is_advice)


def _silent(recording: Recording) -> Iterator[RuleResult]:
    for lineup in collective_matches(recording):
        faults = [fault for one in lineup.oddities for pair in _pairs(one) if (fault := _that_met(one, pair))]
        yield from faults
        if lineup.forgotten and not faults and not lineup.forgotten.is_of_new_groups:
            message = f"the ranks differed in a dtype, a size or a reduce operation before {lineup.forgotten.name}"
            yield RuleResult(
                message, None, ["that call is no longer kept; --steps makes a shorter run"], is_advice=True
            )


def find(recording: Recording) -> Iterator[RuleResult]:
    found = find_desync(recording)
    if found and found.parting:
        yield _that_cannot_meet(found, found.parting)
    by_line: dict[str | None, RuleResult] = {}
    for fault in _silent(recording):
        is_other_half = fault.evidence[0] in (one.evidence[0] for one in by_line.values())
        if not is_other_half and len(by_line) < _MAX_FAULTS:
            by_line.setdefault(fault.location, fault)
    yield from by_line.values()


RULE = Rule(
    id="collectives_differ",
    kind="hang",
    title="The ranks make a call with different arguments, or their calls in different orders",
    explanation="""\
Calls of the same number in one group differ in size, dtype, reduce operation or root, or later calls show that their
order does. Where the ranks stick at two different calls and nothing tells a skipped call from a swapped one, this shows
both and says so.

Calls of equal size meet without an error, and give wrong values. Their order is told by the text of their lines, or by
the variable of a loop around them if it is a string. It is advice where sound code can look the same: swapped lines, a
key that picks no tensor out, another shape of the same size, or a tensor that is sent as its bytes.""",
    fix="Every rank must make the same calls in the same order, with the same size, dtype, reduce operation and root.",
    checks="collective calls",
    needs=required_evidence.CALLS,
    supersedes=GENERIC_HANG_RULES,
    cases=("collective_mismatch", "collective_dtype", "collective_order"),
    example="""\
collectives_differ at train.py:7
  the ranks differ at call 1, and torch says nothing
  the reduce operation is SUM on rank 0, and MAX on rank 1
  | call  rank 0                        rank 1
  |  > 1  all_reduce float32[1] line 7  all_reduce float32[1] MAX line 7
  |    2  barrier line 9                barrier line 9
  Fix: Every rank must make the same calls in the same order, with the same size, dtype, reduce
  operation and root.""",
    find=find,
)
