"""Runs the finished case cold, with the real launcher, and judges it as `ddprepro run` does."""

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from ddprepro.catalog.case import load_case
from ddprepro.errors import UsageError
from ddprepro.evidence.failure_order import sorted_failures
from ddprepro.evidence.rank_states import describe_rank_states
from ddprepro.reduce import marks
from ddprepro.reduce.case_folder import CaseDraft
from ddprepro.reduce.symptom import RAISED_AT
from ddprepro.reduce.trials import TrialRunner
from ddprepro.reproduce.execution import PeerNodes, ScriptLimits, execute_script
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.results.model import Verdict
from ddprepro.reproduce.scheduling.script_runner import deadlock_seconds
from ddprepro.reproduce.script_evidence import ScriptEvidence
from ddprepro.reproduce.verdicts.judge import judge_script


@dataclass(frozen=True)
class ColdRun:
    """The result of running a case cold."""

    problem: str | None  # what the script did, if it did not fail as the case expects
    evidence: ScriptEvidence

    def describe_failure(self) -> str:
        """Return the traceback, the positions of the ranks in a hang, or the finding."""
        evidence = self.evidence
        if evidence.findings:
            finding = evidence.findings[0]
            place = f" at {finding.location}" if finding.location else ""
            return "\n  ".join([f"{finding.rule}{place}", finding.message, *finding.evidence])
        if evidence.ending == "deadlock":
            return "\n  ".join(
                ["The job hangs. Every rank waits for another rank:", *describe_rank_states(evidence.waits)]
            )
        failure = next(iter(sorted_failures(evidence.processes)), None)
        if not (failure and failure.raised):
            return "\n".join([failure.describe() if failure else "", evidence.output.stderr_tail]).strip()
        frames = "".join(failure.raised.formatted_frames())
        return f"Traceback (most recent call last):\n{frames}{failure.raised.type}: {failure.raised.message.strip()}"


def _has_moved(draft: CaseDraft, evidence: ScriptEvidence) -> bool:
    """Return True if the failure is at a statement that is not one of its places. case.toml does not give them."""
    symptom = draft.symptom
    frames = [state.frame for state in evidence.waits] if symptom.kind == "hang" else []
    expected = {mark for label, mark in draft.target.marks}
    if symptom.kind == "error" and any(label == RAISED_AT and mark for label, mark in draft.target.marks):
        raised = [failure.raised for failure in sorted_failures(evidence.processes) if failure.raised]
        own = [frame for error in raised for frame in error.frames if frame.file in draft.program.files]
        return bool(own) and not any(marks.mark_at(draft.program, frame.file, frame.line) for frame in own)
    return any(marks.mark_at(draft.program, frame.file, frame.line) not in {None, *expected} for frame in frames)


def run_cold(draft: CaseDraft, runner: TrialRunner, timeout: float) -> ColdRun:
    if reserved := [path for path in draft.files if re.fullmatch(r"fixed(\.py|/.*)|(fixed|control)_\w+\.py", path)]:
        raise UsageError(
            f"the case is written, but `run` would take your module {reserved[0]} for a fix; rename it there"
        )
    with tempfile.TemporaryDirectory(prefix="ddp") as name, runner.sandbox() as sandbox:
        draft.write(Path(name, "case"), with_links=True)
        case = load_case(Path(name, "case"))
        plan = LaunchPlan.for_script(case, case.scripts[0], runner.interpreter, draft.program.ranks)
        plan = replace(plan, inherited_variables=runner.variables)
        limits = ScriptLimits(timeout, deadlock_seconds(case.record.expect), runner.stop)
        evidence = execute_script(
            plan, Path(name, "log"), limits, PeerNodes(), wrapper=sandbox.wrapper if sandbox else ()
        )
        judged = judge_script(plan, evidence)
    is_same = judged.verdict is Verdict.REPRODUCED and not _has_moved(draft, evidence)
    return ColdRun(None if is_same else judged.result.seen, evidence)
