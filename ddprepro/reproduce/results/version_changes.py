"""Finds what changes between consecutive torch versions of a matrix.

It compares what the scripts did, not what their case.toml files declare.
"""

from dataclasses import dataclass, field
from itertools import pairwise

from ddprepro.reproduce.results.model import AnyReport, Behaviour, CaseResult, RunReport, ScriptResult

CHANGE_HEADINGS = {
    "gone": "Failures that go away",
    "new": "Failures that appear",
    "turned_silent": "Errors that become silent failures",
    "other": "Failures that change into a different failure",
    "fix_broke": "Fixes that stop working",
}


@dataclass(frozen=True)
class BehaviourChange:
    """A difference in how one case behaves on two torch versions."""

    case: str
    kind: str  # a key of CHANGE_HEADINGS
    seen: str  # describes the old failure if the kind is "gone", and otherwise the new failure


@dataclass(frozen=True)
class VersionComparison:
    """The result of comparing the runs on two torch versions, `before` and `after`."""

    before: str
    after: str
    also_differs: list[str]  # differences other than the torch version, which may also cause a change
    changes: list[BehaviourChange] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)  # the cases whose broken script did not run on both versions


def other_differences(before: tuple[str, str], after: tuple[str, str]) -> list[str]:
    """Describe how two environments differ apart from torch. Each is given as (Python version, device)."""
    pythons = [".".join(side[0].split(".")[:2]) for side in (before, after)]
    pairs = {"Python": pythons, "the device": [before[1], after[1]]}
    return [f"{name} ({old}, then {new})" for name, (old, new) in pairs.items() if old != new]


def _behaviour_differs(old: ScriptResult, new: ScriptResult) -> bool:
    """Compare two results by `form`, or by the coarser `behaviour` if an older report has no `form`."""
    return old.form != new.form if old.form and new.form else old.behaviour != new.behaviour


def _classify_change(before: Behaviour, after: Behaviour) -> str:
    if "success" in (before, after):
        return "gone" if after == "success" else "new"
    return "turned_silent" if (before, after) == ("error", "silent") else "other"


def _compare_case(before: CaseResult, after: CaseResult, comparison: VersionComparison) -> None:
    (old, *old_fixes), (new, *new_fixes) = before.scripts, after.scripts
    if not (old.behaviour and new.behaviour):
        comparison.not_compared.append(after.id)
    elif _behaviour_differs(old, new):
        kind = _classify_change(old.behaviour, new.behaviour)
        comparison.changes.append(BehaviourChange(after.id, kind, old.seen if kind == "gone" else new.seen))
    working_fixes = {fix.name for fix in old_fixes if fix.outcome == "succeeded"}
    for fix in new_fixes:
        if fix.name in working_fixes and fix.outcome == "unexpected":
            comparison.changes.append(BehaviourChange(after.id, "fix_broke", f"{fix.name}: {fix.seen}"))


def _compare_runs(before: RunReport, after: RunReport) -> VersionComparison:
    differences = other_differences(*((run.environment.python, run.environment.device) for run in (before, after)))
    comparison = VersionComparison(before.environment.torch, after.environment.torch, differences)
    old, new = ({case.id: case for case in run.cases if case.scripts} for run in (before, after))
    for case_id in old | new:
        if case_id in old and case_id in new:
            _compare_case(old[case_id], new[case_id], comparison)
        else:
            comparison.not_compared.append(case_id)
    return comparison


def compare_versions(report: AnyReport) -> list[VersionComparison]:
    """Compare each torch version with the next, in the order given. Leave out versions on which no script ran."""
    ran = [run for run in report.runs if any(script.behaviour for case in run.cases for script in case.scripts)]
    return [_compare_runs(before, after) for before, after in pairwise(ran)]
