"""Applies the rules of `check` to a script that has run with the probe of `check`.

The modules of `check` are imported late, because few cases need them.
"""

import time
from dataclasses import replace
from pathlib import Path

from ddprepro.catalog.selection import BuiltInCatalog
from ddprepro.errors import UsageError
from ddprepro.evidence.finding import Finding
from ddprepro.evidence.model import RankState
from ddprepro.evidence.recording import Node, Recording
from ddprepro.masking import Masker
from ddprepro.reproduce.script_evidence import Ending


def read_recording(
    scratch: Path, ending: Ending, returncode: int | None, states: list[RankState], masker: Masker
) -> Recording:
    """Read what the probe has written. Call this before the script's processes are killed."""
    from ddprepro.check.record.recorder import Recorder
    from ddprepro.check.record.scratch_and_sources import JobFiles

    files = JobFiles(scratch / "evidence", scratch / "case")
    states = [replace(state, surroundings=files.control_flow_of(tuple(state.stack))) for state in states]
    node = Node(
        "timeout" if ending == "flood" else ending,
        returncode=returncode,
        ended_at=time.time(),
        waits=states,
        deadlock=states if ending == "deadlock" else [],
        evidence_lost=files.why_evidence_was_lost(),
    )
    return Recorder(files, None, masker, lambda _: None).read_all(node)


def apply_rules(recording: Recording, names: list[str]) -> tuple[list[Finding], list[str]]:
    """Return the findings of the named rules, and those of the rules that did not have enough data."""
    from ddprepro.check.analysis import analyse
    from ddprepro.check.rules import find_rule

    for name in names:
        if find_rule(name).id != name:
            raise UsageError(f"write the rule '{name}' as '{find_rule(name).id}' in case.toml")
    report = analyse(recording, BuiltInCatalog())
    findings = [finding for finding in report.findings if finding.rule in names]
    return findings, [name for name in names if name in report.unchecked_rules]
