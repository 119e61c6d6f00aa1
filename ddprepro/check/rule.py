"""What a rule is, and what it finds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from ddprepro.check.required_evidence import RequiredEvidence
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.recording import Recording

# In the order of a report. Advice is for what is often harmless, and changes no exit status.
Kind = Literal["failure", "hang", "silent", "advice"]


@dataclass(frozen=True, kw_only=True)
class Rule:
    id: str
    kind: Kind
    title: str
    explanation: str  # Markdown
    fix: str = ""  # for a fault that has no case; empty where the evidence shows no cause
    checks: str  # for the list of what was checked; empty to be left out of it
    needs: RequiredEvidence
    supersedes: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    example: str  # of its output, which its test compares with a real job's; "..." stands for any text
    find: Callable[[Recording], Iterable[RuleResult]]
