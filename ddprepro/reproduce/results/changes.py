"""What changes from one torch of a matrix to the next, by what the scripts did and not by what their records say."""

from dataclasses import dataclass, field
from itertools import pairwise

from ddprepro.reproduce.results.model import AnyReport, Behaviour, CaseResult, RunReport, ScriptResult

KINDS = {
    "gone": "Failures that go away",
    "new": "Failures that appear",
    "turned_silent": "Errors that turn silent",
    "other": "Failures that take another form",
    "fix_broke": "Fixes that stop working",
}


@dataclass(frozen=True)
class Change:
    case: str
    kind: str  # a key of KINDS
    seen: str  # the failure: as it was if it is gone, and otherwise as it now is


@dataclass(frozen=True)
class Comparison:
    before: str
    after: str
    also_differs: list[str]  # what else than torch may be a change's cause
    changes: list[Change] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)  # the cases whose broken script did not run on both


def other_differences(before: tuple[str, str], after: tuple[str, str]) -> list[str]:
    """Given each side's Python and device."""
    pythons = [".".join(side[0].split(".")[:2]) for side in (before, after)]
    pairs = {"Python": pythons, "the device": [before[1], after[1]]}
    return [f"{name} ({old}, then {new})" for name, (old, new) in pairs.items() if old != new]


def _differ(old: ScriptResult, new: ScriptResult) -> bool:
    return old.form != new.form if old.form and new.form else old.behaviour != new.behaviour


def _kind(before: Behaviour, after: Behaviour) -> str:
    if "success" in (before, after):
        return "gone" if after == "success" else "new"
    return "turned_silent" if (before, after) == ("error", "silent") else "other"


def _add_case(before: CaseResult, after: CaseResult, comparison: Comparison) -> None:
    (old, *old_fixes), (new, *new_fixes) = before.scripts, after.scripts
    if not (old.behaviour and new.behaviour):
        comparison.not_compared.append(after.id)
    elif _differ(old, new):
        kind = _kind(old.behaviour, new.behaviour)
        comparison.changes.append(Change(after.id, kind, old.seen if kind == "gone" else new.seen))
    worked = {fix.name for fix in old_fixes if fix.outcome == "succeeded"}
    for fix in new_fixes:
        if fix.name in worked and fix.outcome == "unexpected":
            comparison.changes.append(Change(after.id, "fix_broke", f"{fix.name}: {fix.seen}"))


def _compare(before: RunReport, after: RunReport) -> Comparison:
    one, other = before.environment, after.environment
    differences = other_differences((one.python, one.device), (other.python, other.device))
    comparison = Comparison(one.torch, other.torch, differences)
    old, new = ({case.id: case for case in run.cases if case.scripts} for run in (before, after))
    for case_id in old | new:
        if case_id in old and case_id in new:
            _add_case(old[case_id], new[case_id], comparison)
        else:
            comparison.not_compared.append(case_id)
    return comparison


def comparisons(report: AnyReport) -> list[Comparison]:
    """Of each version with the next, in the order given, among those on which something is known to have run."""
    ran = [run for run in report.runs if any(script.behaviour for case in run.cases for script in case.scripts)]
    return [_compare(before, after) for before, after in pairwise(ran)]
