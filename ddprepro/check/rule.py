"""The definition of a rule: a function that looks for one problem in a recording, and the text that describes it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from ddprepro.check.required_evidence import RequiredEvidence
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.recording import Recording

RuleKind = Literal["failure", "hang", "silent", "advice"]  # a report lists its findings in this order


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One rule of `check`. A rule of the kind "advice" finds something often harmless, and changes no exit status.

    A rule's module does not pass `id`, `explanation` or `find`. They are the module's name, its docstring (Markdown,
    for the rule's page) and its function `find`, and `all_rules` fills them in.
    """

    id: str = ""
    explanation: str = ""
    find: Callable[[Recording], Iterable[RuleResult]] = lambda _: ()
    kind: RuleKind
    title: str
    fix: str = ""  # shown for a finding that has no case; empty if the evidence shows no cause
    checks: str  # the label of its check in the summary, which related rules share; empty if it has no check
    needs: RequiredEvidence
    supersedes: tuple[str, ...] = ()  # the more general rules whose findings are hidden when this rule has a finding
    cases: tuple[str, ...] = ()  # the cases that its findings can name
    example: str  # example output, which the rule's test compares with that of a real job; "..." stands for any text
